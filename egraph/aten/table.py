"""The table from ATen operators to their translations."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from eggfuse.egraph import ops
from eggfuse.egraph.graph import Check
from eggfuse.egraph.term import Term
from eggfuse.runtime.program import Failure
from eggfuse.runtime.types import TensorType


@dataclass
class Call:
    """What a translation knows about the call, beyond its arguments."""

    results: list[TensorType]  # as PyTorch inferred them
    checks: list[Check] = field(default_factory=list)

    @property
    def result(self) -> TensorType:
        return self.results[0]

    def raises(self, error: type[Exception], message: str, where: Term) -> None:
        """Makes the model's call fail if any element of `where` is true."""
        self.checks.append(Check(ops.any(where), Failure(error, message)))


# Takes the Call, every positional argument of the schema, and the keyword arguments that were
# given. Raises NotImplementedError to leave this use to a decomposition, or else to PyTorch.
Translation = Callable[..., Any]
F = TypeVar("F", bound=Translation)

_TABLE: dict[str, Translation] = {}


def translates(*names: str) -> Callable[[F], F]:
    """A name is one overload (`max.dim`), or stands for all that are not listed (`add`)."""

    def enrol(translation: F) -> F:
        for name in names:
            assert name not in _TABLE, f"{name} is translated twice"
            _TABLE[name] = translation
        return translation

    return enrol


def same_as(function: Callable[..., Any], *names: str) -> None:
    """For operators whose schema lists the arguments as `function` takes them."""
    translates(*names)(lambda call, *args, **kwargs: function(*args, **kwargs))


def as_in_ops(names: str) -> None:
    for name in names.split():
        same_as(getattr(ops, name.partition(".")[0]), name)


def translation_of(name: str, overload: str) -> Translation | None:
    return _TABLE.get(f"{name}.{overload}") or _TABLE.get(name)
