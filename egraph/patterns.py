"""The variables of patterns, and what a match binds them to."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from eggfuse.egraph.term import Attributes, Operator, Role, Term, pattern


def _no_type(*_: Any, **__: Any) -> NoReturn:
    raise TypeError("A pattern has no type")


VARIABLE = Operator("variable", Role.SOURCE, _no_type, arity=0)
ANY_OF = Operator("any_of", Role.SOURCE, _no_type)


def variable(name: str) -> Term:
    return pattern(VARIABLE, (), {"name": name})


def is_variable(value: object) -> bool:
    return isinstance(value, Term) and value.op is VARIABLE


def spell_pattern(pattern: Term) -> str:
    if not pattern.operands:
        return str(pattern.attrs.get("name", pattern.attrs.get("value", "a number")))
    name = pattern.attrs["head"].name if pattern.op is ANY_OF else pattern.op.name
    return f"{name}({', '.join(map(spell_pattern, pattern.operands))})"


@dataclass(frozen=True)
class Head:
    """An operator with its attributes, waiting for operands."""

    op: Operator
    attrs: Attributes

    def __call__(self, *operands: Term, **changes: Any) -> Term:
        return self.op(*operands, **{**self.attrs, **changes})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name not in self.attrs:
            raise AttributeError(f"No attribute {name!r}")
        return self.attrs[name]


@dataclass(frozen=True)
class HeadVariable:
    """Stands in a pattern for any of `operators`, with any attributes."""

    name: str
    operators: tuple[Operator, ...]

    def __call__(self, *operands: Term, **_: Any) -> Term:
        return pattern(ANY_OF, operands, {"head": self})


@dataclass(slots=True)
class Match:
    """For each node of a pattern, a term of the class that it matched, and the e-node's head."""

    terms: Mapping[Term, Term]
    heads: Mapping[Term, Head]
