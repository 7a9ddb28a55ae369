"""The prover's formulas: of sizes and indices, of Python floats, and of a tensor's elements.

They share no code with the sizes and index formulas that rules compute with.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from fractions import Fraction
from typing import Any, TypeAlias, overload

import numpy as np

from eggfuse.runtime.types import DType

INT, TRUTH, FLOAT = "int", "truth", "float"  # the other sorts are dtypes, for elements
COMMUTATIVE = frozenset(("add", "mul", "eq", "ne", "bitwise_and", "bitwise_or", "bitwise_xor"))
ARITHMETIC = ("add", "mul", "div", "neg", "retyped")
_NATURAL = ("size", "position")
_VARIABLES = (*_NATURAL, "variable")
_LONGEST = 400_000
_SIMPLE = 2048


class OutOfReach(BaseException):
    """The prover cannot tell, and says why. It passes through a rule's own `except Exception`."""


class Formula(str):
    """It is its own canonical text, so that hashing and ordering are quick and repeatable."""

    op: str
    sort: Any
    args: tuple[Any, ...]
    variables: frozenset["Formula"]


Int: TypeAlias = int | Formula
Truth: TypeAlias = bool | Formula
Model: TypeAlias = Mapping[str, Any]
Monomial: TypeAlias = tuple[Formula, ...]


def _new(text: str, op: str, sort: Any, args: tuple[Any, ...]) -> Formula:
    if len(text) > _LONGEST:
        raise OutOfReach("its formulas are too long")
    made = Formula(text)
    made.op, made.sort, made.args = op, sort, args
    made.variables = frozenset().union(*[each.variables for each in parts(made)])
    return made


def node(op: str, sort: Any, *args: Any) -> Formula:
    if op in COMMUTATIVE:
        args = tuple(sorted(args))
    name = f"{op}.{sort}" if isinstance(sort, DType) else op
    return _new(f"{name}({', '.join(map(str, args))})", op, sort, args)


def variable(name: str, sort: Any = INT, op: str = "variable") -> Formula:
    """A "size" or a "position" is never negative."""
    made = _new(name, op, sort, ())
    made.variables = frozenset((made,))
    return made


def position(name: str) -> Formula:
    """An index or a counter. No variable of a rule can have its name."""
    return variable(f"@{name}", INT, "position")


def parts(formula: Formula) -> list[Formula]:
    if formula.op == "polynomial":
        return [atom for monomial, _ in formula.args for atom in monomial]
    return [each for each in formula.args if isinstance(each, Formula)]


def walk(roots: Iterable[Any], enters: Callable[[Formula], bool]) -> Iterator[Formula]:
    """Each distinct formula in `roots`, outermost first."""
    pending = [each for each in roots if isinstance(each, Formula)][::-1]
    seen: set[Formula] = set()
    while pending:
        if (formula := pending.pop()) not in seen:
            seen.add(formula)
            yield formula
            pending += parts(formula)[::-1] if enters(formula) else ()


def monomials(x: Int) -> tuple[tuple[Monomial, int], ...]:
    if not isinstance(x, Formula):
        return (((), x),) if x else ()
    return x.args if x.op == "polynomial" else (((x,), 1),)


def _polynomial(terms: Iterable[tuple[Monomial, int]]) -> Int:
    sums: dict[Monomial, int] = {}
    for monomial, factor in terms:
        sums[monomial] = sums.get(monomial, 0) + factor
    kept = sorted(each for each in sums.items() if each[1])
    if not kept or not kept[-1][0]:
        return sums.get((), 0)
    if len(kept) == 1 and kept[0][1] == 1 and len(kept[0][0]) == 1:
        return kept[0][0][0]
    text = " + ".join("*".join((str(factor), *monomial)) for monomial, factor in kept)
    return _new(f"({text})", "polynomial", INT, tuple(kept))


def plus(*terms: Int) -> Int:
    return _polynomial(each for term in terms for each in monomials(term))


def times(*factors: Int) -> Int:
    found: list[tuple[Monomial, int]] = [((), 1)]
    for factor in factors:
        found = [(tuple(sorted(a + b)), c * d) for a, c in found for b, d in monomials(factor)]
    return _polynomial(found)


def minus(a: Int, b: Int) -> Int:
    return _polynomial((*monomials(a), *((monomial, -c) for monomial, c in monomials(b))))


def split(x: Int, divisor: Int) -> tuple[Int, Int]:
    """Some `whole` and `rest` with `x == whole * divisor + rest`, by inspection."""
    if x == divisor:
        return 1, 0
    if len(monomials(divisor)) != 1:
        return 0, x
    ((atoms, scale),) = monomials(divisor)
    whole = []
    for monomial, factor in monomials(x):
        if factor % scale == 0 and all(monomial.count(a) >= atoms.count(a) for a in atoms):
            others = list(monomial)
            for atom in atoms:
                others.remove(atom)
            whole.append((tuple(others), factor // scale))
    found = _polynomial(whole)
    return found, minus(x, times(found, divisor))


def quotient(x: Int, divisor: Int) -> Int:
    """Rounded down. It means nothing unless the divisor is positive."""
    if divisor == 0 or (isinstance(x, int) and isinstance(divisor, int)):
        return x // divisor if divisor else 0  # type: ignore[operator]
    whole, rest = split(x, divisor)
    if isinstance(rest, int) and isinstance(divisor, int):
        return plus(whole, rest // divisor)
    if isinstance(rest, Formula) and rest.op == "floor_divide":  # as of one stride after another
        return plus(whole, quotient(rest.args[0], times(rest.args[1], divisor)))
    return whole if rest == 0 else plus(whole, node("floor_divide", INT, rest, divisor))


def is_natural(x: Int) -> bool:
    """Whether it is plainly never negative."""
    return x == 0 or _sign(x) > 0


def _sign(x: Int) -> int:
    """1 if it is plainly never negative, -1 if plainly never positive, or else 0."""
    terms = monomials(x)
    if any(atom.op not in _NATURAL for monomial, _ in terms for atom in monomial):
        return 0
    return all(c > 0 for _, c in terms) - all(c < 0 for _, c in terms)


def equal(a: Int, b: Int = 0) -> Truth:
    gap = minus(a, b)
    if not isinstance(gap, Formula):
        return gap == 0
    if _sign(gap) and not monomials(gap)[0][0]:
        return False
    return node("zero", TRUTH, gap if monomials(gap)[-1][1] > 0 else minus(0, gap))


def at_most(small: Int, large: Int) -> Truth:
    gap = minus(large, small)
    if not isinstance(gap, Formula):
        return gap >= 0
    if (sign := _sign(gap)) > 0 or (sign < 0 and not monomials(gap)[0][0]):
        return sign > 0
    if monomials(gap)[-1][1] < 0:  # so that a test and its opposite have one atom
        return negation(node("natural", TRUTH, minus(-1, gap)))
    return node("natural", TRUTH, gap)


def below(small: Int, large: Int) -> Truth:
    return at_most(plus(small, 1), large)


def negation(x: Truth) -> Truth:
    if not isinstance(x, Formula):
        return not x
    opposite: Truth = x.args[0] if x.op == "not" else node("not", TRUTH, x)
    return opposite


def conjunction(*each: Truth) -> Truth:
    open_ = list(dict.fromkeys(x for x in each if x is not True))
    if False in open_:
        return False
    return node("and", TRUTH, *open_) if len(open_) > 1 else open_[0] if open_ else True


def disjunction(*each: Truth) -> Truth:
    return negation(conjunction(*map(negation, each)))


@overload
def select(condition: Truth, a: Formula, b: Formula) -> Formula: ...
@overload
def select(condition: Truth, a: Int, b: Int) -> Int: ...
def select(condition: Truth, a: Int, b: Int) -> Int:
    """Of two integers or two elements, by a condition on sizes and indices."""
    if not isinstance(condition, Formula) or a == b:
        return a if condition else b
    return node("select", a.sort if isinstance(a, Formula) else INT, condition, a, b)


def scalar(value: Any, dtype: DType) -> Formula:
    """An element that holds a Python number, or the formula of one."""
    if isinstance(value, Formula):
        return node("scalar", dtype, value)
    with np.errstate(all="ignore"):
        return node("literal", dtype, np.asarray(value).astype(dtype.numpy).item())


def fraction_for(value: float, dtype: DType) -> Fraction:
    """The real number that a finite literal stands for: a simple one that rounds to it."""
    exact = Fraction(value)
    if exact.denominator == 1 or abs(exact.numerator) < _SIMPLE:
        return exact
    rounded = dtype.numpy.type
    simple = exact.limit_denominator(_SIMPLE), Fraction(1, round(1 / exact) or 1)
    found = (each for each in simple if rounded(float(each)) == rounded(value))
    return next(found, None) or Fraction(str(rounded(value)))


def _divided(a: float, b: float) -> float:
    return a / b if b else math.nan  # a run has stopped before it divides by zero


_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    "floor_divide": lambda a, b: a // b if b > 0 else 0,
    "zero": operator.not_,
    "natural": lambda x: x >= 0,
    "not": operator.not_,
    "and": lambda *each: all(each),
    "select": lambda condition, a, b: a if condition else b,
    "float": float,
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": _divided,
    "negated": operator.neg,
    "magnitude": abs,
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
}


def on_floats(op: str, sort: str, *args: Any) -> Any:
    """One of Python's operations on floats."""
    if any(isinstance(each, Formula) for each in args):
        return node(op, sort, *args)
    return _ON_NUMBERS[op](*args)


_BUILDERS: dict[str, Callable[..., Any]] = {
    "floor_divide": quotient,
    "zero": equal,
    "natural": functools.partial(at_most, 0),
    "not": negation,
    "and": conjunction,
    "select": select,
}


def substituted(root: Any, replacements: Mapping[Formula, Any]) -> Any:
    """With each of those formulas replaced, all at once."""
    if not isinstance(root, Formula) or not any(each in root for each in replacements):
        return root
    made = dict(replacements)

    def rebuilt(x: Any) -> Any:
        if not isinstance(x, Formula):
            return x
        if x not in made:
            made[x] = changed(x) if any(each in x for each in replacements) else x
        return made[x]

    def changed(x: Formula) -> Any:
        if x.op == "polynomial":
            return plus(*[times(c, *map(rebuilt, monomial)) for monomial, c in x.args])
        if x.op in _VARIABLES:
            return x
        args = list(map(rebuilt, x.args))
        if x.op in _BUILDERS:
            return _BUILDERS[x.op](*args)
        if x.op == "scalar":
            return scalar(args[0], x.sort)
        return (on_floats if x.op in _ON_NUMBERS else node)(x.op, x.sort, *args)

    return rebuilt(root)


def value_of(x: Any, model: Model) -> Any:
    """Of a formula that reads no tensor."""
    if not isinstance(x, Formula):
        return x
    if x.op in _VARIABLES:
        return model[x]
    if x.op == "polynomial":
        return sum(c * math.prod([value_of(a, model) for a in atoms]) for atoms, c in x.args)
    return _ON_NUMBERS[x.op](*[value_of(each, model) for each in x.args])
