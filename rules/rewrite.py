"""`@rule`: makes a rule of a function that returns two equal terms, or says what is wrong."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from random import Random
from typing import Any, overload

from eggfuse.egraph.operators import sources
from eggfuse.egraph.patterns import HeadVariable, is_variable
from eggfuse.egraph.syntax import UnknownOperator, overload_of
from eggfuse.egraph.term import Term, flat, subterms
from eggfuse.rules import probes
from eggfuse.rules.equation import (
    UNSUITED,
    Declined,
    Equality,
    Equation,
    Patterns,
    Rewrite,
    Sides,
    malformed,
    mistake,
    parameters_of,
    several,
)
from eggfuse.rules.rule import RESERVED, Numerics, Rule
from eggfuse.rules.variables import Variables, variables_of
from eggfuse.runtime.errors import RuleError

__all__ = ["Declined", "Equality", "Equation", "Family", "Rewrite", "Sides", "rule"]

Definer = Callable[[Callable[..., Sides]], Rewrite]


@overload
def rule(sides: Callable[..., Sides], /) -> Rewrite: ...


@overload
def rule(
    *,
    numerics: str = ...,
    when: Callable[..., Any] | None = ...,
    condition: Callable[..., Any] | None = ...,
    both_ways: bool = ...,
    family: str = ...,
    name: str | None = ...,
    cost: Any = ...,
    tolerance: float = ...,
    examples: Callable[[Random], Iterable[Term]] | None = ...,
) -> Definer: ...


def rule(
    sides: Callable[..., Sides] | None = None,
    /,
    *,
    numerics: str = "exact",
    when: Callable[..., Any] | None = None,
    condition: Callable[..., Any] | None = None,
    both_ways: bool = False,
    family: str = "user",
    name: str | None = None,
    cost: Any = None,
    tolerance: float = Rule.tolerance,
    examples: Callable[[Random], Iterable[Term]] | None = None,
) -> Rewrite | Definer:
    """Makes a rule of a function that returns two equal terms, or two tuples of them.

    Args:
        numerics: How far it may move a result: "exact", "rounding" or "fast".
        when: A guard. Its parameters name the variables that it reads.
        condition: What a "rounding" rule needs of the values. Its parameters name variables, and
            it gives a bool tensor. In a call where any of that is false, the left side is computed.
        both_ways: Rewrite the right side to the left as well.
        family: The group that it belongs to, which `disable=` can name.
        name: By default, the function's.
        cost: The seconds that one call of its custom operator takes: a number, or a function of
            the operator's arguments. For several operators, a dict from each to its cost.
        tolerance: How far a "fast" approximation of a transcendental function may be off.
        examples: Builds a program on which it fires, if `check_rule` cannot derive one.
    """
    level = Numerics.named(numerics)

    def define(sides: Callable[..., Sides]) -> Rewrite:
        if not inspect.isfunction(sides):
            raise RuleError(f"@rule takes a function, and options by keyword; not {sides!r}")
        title = name or sides.__name__
        try:
            _refuse_duplicate(title, sides)
            made, named = rewrite_of(sides, when)
            if strangers := set(parameters_of(condition)) - set(made.variables):
                raise RuleError(
                    f"its condition reads {_listed(strangers)}, not one of its variables"
                )
            if condition and level is not Numerics.rounding:
                raise RuleError('only a rule with numerics="rounding" may have a condition')
            if both_ways:
                made = dataclasses.replace(made, reverse=_reversed(made))
                named = (named[0] | named[1],) * 2
            costs = _costs(cost, *named)
        except Exception as error:
            if isinstance(error, AttributeError) and inspect.ismodule(error.obj):
                error = UnknownOperator(str(error.name)).with_traceback(error.__traceback__)
            raise mistake(title, sides, error) from None
        shared: dict[str, Any] = {"name": title, "family": family, "numerics": level}
        shared |= {"tolerance": tolerance, "costs": costs, "condition": condition}
        reverse = made.reverse and dataclasses.replace(made.reverse, **shared)
        doc = inspect.getdoc(sides) or ""
        return dataclasses.replace(made, **shared, doc=doc, examples=examples, reverse=reverse)

    return define if sides is None else define(sides)


def in_range(rewrite: Rewrite) -> Rewrite:
    """Marks a built-in rule whose right side is provably finite wherever its left side is."""
    return dataclasses.replace(rewrite, keeps_range=lambda added: True)


class Family:
    """A named group of rules: `rules=` takes it, and `disable=` takes its name.

    Used as `rule` is, it defines a rule and keeps it. `defaults` are options for those.
    """

    def __init__(self, name: str, rules: Iterable[Rule] = (), **defaults: Any) -> None:
        self.name, self._defaults = name, defaults
        self._rules = {each.name: dataclasses.replace(each, family=name) for each in rules}

    def __call__(self, sides: Callable[..., Sides] | None = None, /, **options: Any) -> Any:
        if sides is None:
            return functools.partial(self, **options)
        made = rule(**{**self._defaults, **options}, family=self.name)(sides)
        self._rules[made.name] = made
        return made

    def __iter__(self) -> Iterator[Rule]:
        return iter(self._rules.values())


def rewrite_of(
    sides: Callable[..., Sides], when: Callable[..., Any] | None
) -> tuple[Rewrite, tuple[set[Any], set[Any]]]:
    """The rule, with default options, and the custom operators on each of its sides."""
    variables: Variables = variables_of(sides)
    guarded = parameters_of(when)
    if strangers := set(guarded) - set(variables):
        raise RuleError(f"its guard reads {_listed(strangers)}, which is not one of its variables")
    written = _written(sides, variables)
    optional = [name for name, each in variables.items() if each.is_optional]
    shorter = (_written(sides, variables, optional[at:]) for at in range(len(optional)))
    known = [each for each in (*shorter, written) if each]
    found: list[probes.Probe] = []
    if written:
        operands = {x.attrs["name"] for x in subterms(written) if is_variable(x)}
        variables = probes.sorted_as(variables, set(variables) - operands)
    # A rule in the tensor language's own types means the operators that it names, and no others.
    native = any(each.native for each in variables.values())
    if not (written and native and _mentioned(written) == set(variables)):
        variables, found = _probed(sides, variables, written or ())
    first, *others = probes.spellings(sides, variables, found, known) or [()]
    if not first:
        raise RuleError("its left side must apply an operator")
    made = Rewrite(
        name=sides.__name__,
        family="",
        patterns=first,
        other_spellings=tuple(others),
        sides=sides,
        variables=variables,
        guard=when,
        guarded=guarded,
    )
    lefts = [term for probe in found for term in probe.left]
    return made, (_custom_operators(lefts), _custom_operators(_rights(found)))


def _written(
    sides: Callable[..., Sides], variables: Variables, absent: Sequence[str] = ()
) -> Patterns | None:
    """The left side on variables, if it can be built without knowing their types."""
    try:
        result = sides(**{k: None if k in absent else x.symbol for k, x in variables.items()})
    except Exception as error:
        if probes.is_misspelling(error):
            raise
        return None
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise RuleError("it must return two sides, as in `return left, right`")
    left, right = several(result[0]), result[1]
    if complaint := malformed(left, right):
        raise RuleError(complaint)
    right_terms = subterms(each for each in several(right) if isinstance(each, Term))
    tensors = {name for name, each in variables.items() if not each.is_attribute}
    operands = {x.attrs["name"] for x in right_terms if is_variable(x)} & tensors
    if strangers := operands - _mentioned(left):
        raise _unbound(strangers)
    return left


def _probed(
    sides: Callable[..., Sides], variables: Variables, written: Patterns
) -> tuple[Variables, list[probes.Probe]]:
    errors: list[Exception] = []
    unread: list[set[str]] = []
    for sorting in probes.sortings(variables):
        if found := probes.probes(sides, sorting, errors):
            if complaint := malformed(found[0].left, found[0].right):
                raise RuleError(complaint)
            unread.append(probes.unread(sides, sorting, found) - _mentioned(written))
            if not unread[-1]:
                return sorting, found
    if unread:
        raise _unbound(min(unread, key=len))
    # Its shapes may be too particular to guess; but then a type rule is what refuses them.
    if written and any(isinstance(error, UNSUITED) for error in errors):
        return variables, []
    error = next((each for each in errors if not isinstance(each, UNSUITED)), errors[0])
    complaint = f"its sides could not be built on any tensors that were tried: {error}"
    raise RuleError(complaint).with_traceback(error.__traceback__)


def _rights(found: Sequence[probes.Probe]) -> list[Term]:
    """Runs lazy right sides too, so that their mistakes show now."""
    terms: list[Any] = []
    for probe in found:
        try:
            terms += several(probe.right() if callable(probe.right) else probe.right)
        except Exception as error:
            if probes.is_misspelling(error):
                raise
    return [each for each in terms if isinstance(each, Term)]


def _reversed(forward: Rewrite) -> Rewrite:
    @functools.wraps(forward.sides)
    def backward(**bindings: Any) -> Sides:
        left, right = forward.sides(**bindings)
        return right() if callable(right) else right, left

    try:
        return rewrite_of(backward, forward.guard)[0]
    except RuleError as error:
        raise RuleError(f"it cannot go both ways, since in reverse {error}") from None


def _custom_operators(terms: Iterable[Term]) -> set[Any]:
    uses = [term.attrs["call"].use for term in subterms(terms) if term.op is sources.opaque]
    return {use[0] for use in uses if isinstance(use, tuple)}


def _costs(cost: Any, left: set[Any], right: set[Any]) -> dict[Any, Any]:
    if isinstance(cost, Mapping):
        costs = {overload_of(operator): each for operator, each in cost.items()}
    elif cost is not None and len(right or left) != 1:
        raise RuleError("cost= is for one custom operator; for several, give a dict")
    else:
        costs = {} if cost is None else dict.fromkeys(right or left, cost)
    for operator, each in costs.items():
        if operator is None or not (
            callable(each) or (isinstance(each, int | float) and each >= 0)
        ):
            raise RuleError(f"a custom operator's cost is seconds or a function, not {cost!r}")
    if unpriced := right - set(costs):
        raise RuleError(f"{_listed(unpriced)} needs a price: give cost=, in seconds")
    return costs


def _refuse_duplicate(name: str, sides: Callable[..., Sides]) -> None:
    """Running a definition again, as a notebook does, is no duplicate."""
    if name in RESERVED:
        raise RuleError("duplicate name: a built-in rule has it")
    code, frame = sides.__code__, inspect.currentframe()
    while frame and not any(each is code for each in frame.f_code.co_consts):
        frame = frame.f_back
    for other in list(frame.f_locals.values()) if frame else ():
        if type(other) is Rewrite and other.name == name:
            earlier = other.sides.__code__
            if frame and earlier is not code and earlier in frame.f_code.co_consts:
                raise RuleError(f"duplicate name: the rule at line {earlier.co_firstlineno} has it")


def _mentioned(patterns: Sequence[Term]) -> set[str]:
    names = set()
    for node in subterms(patterns):
        for value in (node, *flat(node.attrs.values())):
            if is_variable(value):
                names.add(value.attrs["name"])
            elif isinstance(value, HeadVariable):
                names.add(value.name)
    return names


def _unbound(names: set[str]) -> RuleError:
    return RuleError(f"its left side does not use {_listed(names)}, so the right cannot have it")


def _listed(things: Iterable[Any]) -> str:
    return ", ".join(sorted(f"'{each}'" for each in things))
