"""Rules that say two terms are equal.

A rewrite is a Python function that returns its two sides. Called on variables, it gives the
pattern that egglog looks for. Called again on what a match bound, it gives real, typed terms: the
left one confirms the match, attributes included, and the right one joins its class.
"""

import enum
import inspect
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from eggfuse.egraph.graph import Graph
from eggfuse.egraph.operators import sources
from eggfuse.egraph.patterns import ANY_OF, HeadVariable, Match, is_variable, variable
from eggfuse.egraph.term import Term, flat, subterms
from eggfuse.rules.rule import Numerics, Rule
from eggfuse.runtime.errors import IllTyped, RuleError

# The right side may be a function of no arguments, which runs only on real terms: it can read
# their shapes, and return None to decline.
Sides = tuple[Any, Any]
Bindings = Mapping[str, Any]
Equality = tuple[Term, Term]


class Declined(enum.Enum):
    """Why a structural match added nothing."""

    ATTRIBUTES = "the attributes differ from the pattern's"
    GUARD = "the guard declined"
    TYPES = "the two sides are not of one type"


@dataclass(frozen=True, eq=False, kw_only=True)
class Equation(Rule):
    """The lower level: patterns to look for, and any function from matches to equalities."""

    patterns: tuple[Term, ...]
    # An analysis of the model that says which matches are worth following. It only limits growth.
    scope: Callable[[Graph], Callable[[Match], bool]] | None = None

    def equalities(self, fresh: Sequence[Match], earlier: Sequence[Match]) -> Iterator[Equality]:
        """Pairs of a matched term and a term that equals it."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False, kw_only=True)
class Rewrite(Equation):
    sides: Callable[..., Sides]
    variables: Mapping[str, Term | HeadVariable]
    scalars: frozenset[str]  # variables that match a literal and bind its Python value
    guard: Callable[[Bindings], bool] | None

    def equalities(self, fresh: Sequence[Match], earlier: Sequence[Match]) -> Iterator[Equality]:
        for match in fresh:
            if not isinstance(outcome := self.apply(match), Declined):
                yield from outcome

    def apply(self, match: Match) -> list[Equality] | Declined:
        bindings = self._bind(match)
        if len(bindings) < len(self.variables):
            return Declined.ATTRIBUTES
        outcome = self.instantiate(bindings, lambda left: self._confirms(left, match))
        if isinstance(outcome, Declined):
            return outcome
        roots = [match.terms[root] for root in self.patterns]
        return [(root, right) for root, (_, right) in zip(roots, outcome, strict=True)]

    def instantiate(
        self, bindings: Bindings, accept: Callable[[Sequence[Term]], bool] = lambda left: True
    ) -> list[Equality] | Declined:
        """Both sides on real terms, if the rule holds for them."""
        try:
            left, right = self.sides(**bindings)
            if not accept(_several(left)):
                return Declined.ATTRIBUTES
            if self.guard and not self.guard(bindings):
                return Declined.GUARD
            right = right() if callable(right) else right
        except IllTyped:
            return Declined.TYPES
        if right is None:
            return Declined.GUARD
        pairs = list(zip(_several(left), _several(right), strict=True))
        return pairs if all(a.type == b.type for a, b in pairs) else Declined.TYPES

    def _bind(self, match: Match) -> dict[str, Any]:
        bindings: dict[str, Any] = {}
        for node, term in match.terms.items():
            if is_variable(node):
                name = node.attrs["name"]
                if name not in self.scalars:
                    bindings[name] = term
                elif term.op is sources.full and not term.shape:
                    bindings[name] = term.attrs["value"]
            elif node.op is ANY_OF:
                bindings[node.attrs["head"].name] = match.heads[node]
            else:
                for name, value in node.attrs.items():
                    _bind_attribute(value, match.heads[node].attrs.get(name), bindings)
        return bindings

    def _confirms(self, left: Sequence[Term], match: Match) -> bool:
        pending = list(zip(self.patterns, left, strict=True))
        while pending:
            node, term = pending.pop()
            if is_variable(node):
                if term is not match.terms[node]:
                    return False
                continue
            head = match.heads[node]
            if term.op is not head.op or term.label != repr(tuple(head.attrs.values())):
                return False
            if len(node.operands) != len(term.operands):
                return False
            pending += zip(node.operands, term.operands, strict=True)
        return True


def rule(
    *, numerics: str = "exact", family: str = "user", when: Callable[..., Any] | None = None, examples: Any = None
) -> Callable[[Callable[..., Sides]], Rewrite]:
    """Makes a rule of a function that returns two equal terms. `when` guards it, by parameter name."""
    level = Numerics.named(numerics)

    def define(sides: Callable[..., Sides]) -> Rewrite:
        variables, scalars = _variables(sides)
        try:
            left, _ = sides(**variables)
        except (AttributeError, TypeError, ValueError) as error:
            raise _mistake(sides, f"its sides cannot be built: {error}") from error
        patterns = _several(left)
        if not all(isinstance(root, Term) and not is_variable(root) for root in patterns):
            raise _mistake(sides, "its left side must apply an operator")
        if unbound := set(variables) - _mentioned(patterns):
            raise _mistake(sides, f"its left side does not bind {', '.join(sorted(unbound))}")
        return Rewrite(
            name=sides.__name__,
            family=family,
            doc=inspect.getdoc(sides) or "",
            numerics=level,
            examples=examples,
            patterns=patterns,
            sides=sides,
            variables=variables,
            scalars=scalars,
            guard=_guard(sides, when, variables) if when else None,
        )

    return define


def _several(side: Any) -> tuple[Term, ...]:
    return tuple(side) if isinstance(side, tuple | list) else (side,)


def _mistake(sides: Callable[..., Sides], complaint: str) -> RuleError:
    code = sides.__code__
    return RuleError(
        f"Rule {sides.__name__} ({code.co_filename}:{code.co_firstlineno}): {complaint}"
    )


def _variables(
    sides: Callable[..., Sides],
) -> tuple[dict[str, Term | HeadVariable], frozenset[str]]:
    variables: dict[str, Term | HeadVariable] = {}
    scalars = set()
    for name, parameter in inspect.signature(sides, eval_str=True).parameters.items():
        if typing.get_origin(parameter.annotation) is Annotated:
            variables[name] = HeadVariable(name, tuple(flat(parameter.annotation.__metadata__)))
        else:
            variables[name] = variable(name)
        if parameter.annotation in (int, float):
            scalars.add(name)
    return variables, frozenset(scalars)


def _mentioned(patterns: Sequence[Term]) -> set[str]:
    names = set()
    for node in subterms(patterns):
        for value in (node, *flat(node.attrs.values())):
            if is_variable(value):
                names.add(value.attrs["name"])
            elif isinstance(value, HeadVariable):
                names.add(value.name)
    return names


def _bind_attribute(written: Any, found: Any, bindings: dict[str, Any]) -> None:
    if is_variable(written):
        bindings.setdefault(written.attrs["name"], found)
    elif isinstance(written, tuple | list) and isinstance(found, tuple):
        for pair in zip(written, found, strict=False):
            _bind_attribute(*pair, bindings)


def _guard(
    sides: Callable[..., Sides], when: Callable[..., Any], variables: Bindings
) -> Callable[[Bindings], bool]:
    names = list(inspect.signature(when).parameters)
    if strangers := set(names) - set(variables):
        raise _mistake(sides, f"its guard reads {', '.join(sorted(strangers))}, which it lacks")
    return lambda bindings: bool(when(*[bindings[name] for name in names]))
