"""The table from ATen operators to their translations."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from eggfuse.egraph import ops
from eggfuse.egraph.graph import Check
from eggfuse.egraph.measuring import Measurer
from eggfuse.egraph.ops.random import Generator
from eggfuse.egraph.term import Term
from eggfuse.frontends.assumptions import Assumption
from eggfuse.frontends.torch.memory import Memory
from eggfuse.runtime.dims import Dim, Undecided
from eggfuse.runtime.errors import IllTyped
from eggfuse.runtime.program import Failure
from eggfuse.runtime.types import TensorType


@dataclass
class AtenCall:
    """What a translation knows about the call, beyond its arguments."""

    # As PyTorch inferred them; of a complex one, its real part's. None if they must be measured.
    results: list[TensorType]
    memory: Callable[[], Memory]  # under the first argument
    checks: list[Check | Term] = field(default_factory=list)  # and loops, in program order
    assumptions: list[Assumption] = field(default_factory=list)
    random: Generator | None = None  # only a program that runs alone draws its own numbers
    measurer: Measurer = field(default_factory=Measurer)  # the model's

    @property
    def result(self) -> TensorType:
        if not self.results:
            raise NotImplementedError("the size of its result depends on data")
        return self.results[0]

    def measure(self, count: Term, most: Dim | None) -> Dim:
        """A number from data, as a size."""
        return self.measurer.size(count, most, self.checks)

    def raises(self, error: type[Exception], message: str, where: Term) -> None:
        """Makes the model's call fail if any element of `where` is true."""
        self.checks.append(Check(ops.any(where), Failure(error, message)))


UNWANTED: Any = object()  # a result that the call did not ask for, and nothing reads


class InTraining(NotImplementedError):
    """The operator draws random numbers or gathers statistics, as layers do in training mode."""

    def __init__(self, layer: str) -> None:
        super().__init__(f"{layer} is in training mode. Call model.eval() first")


class _Entry(NamedTuple):
    function: Callable[..., Any]
    signature: inspect.Signature
    takes_call: bool


F = TypeVar("F", bound=Callable[..., Any])

_TABLE: dict[str, _Entry] = {}
_LIBRARIES = {"prims"}  # those other than ATen that have translations


def _enrol(names: Sequence[str], takes_call: bool, function: F) -> F:
    for name in names:
        assert name not in _TABLE, f"{name} is translated twice"
        _LIBRARIES.update(name.split(":")[-2:-1])
        _TABLE[name] = _Entry(function, inspect.signature(function), takes_call)
    return function


def translates(*names: str) -> Callable[[F], F]:
    """A name is one overload (`max.dim`), or stands for all that are not listed (`add`).

    The function takes the call, every positional argument of the schema, and the keyword arguments
    that were given. It raises NotImplementedError to leave a use to a decomposition or to PyTorch.
    """
    return functools.partial(_enrol, names, True)


def same_as(function: Callable[..., Any], *names: str) -> None:
    """Like `translates`, for a function that needs no AtenCall."""
    _enrol(names, False, function)


def as_in_ops(names: str) -> None:
    for name in names.split():
        same_as(getattr(ops, name.partition(".")[0]), name)


def has_library(namespace: str) -> bool:
    return namespace == "aten" or namespace in _LIBRARIES


def translate(name: str, call: AtenCall, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Raises NotImplementedError if the table has nothing for this use. Other errors are bugs."""
    entry = _TABLE.get(name) or _TABLE.get(name.partition(".")[0])
    if entry is None:
        raise NotImplementedError("it has no translation")
    if entry.takes_call:
        args = (call, *args)
    try:
        entry.signature.bind(*args, **kwargs)
    except TypeError:
        raise NotImplementedError("this overload has no translation") from None
    try:
        return entry.function(*args, **kwargs)
    except (IllTyped, Undecided) as error:
        raise NotImplementedError(str(error)) from error
