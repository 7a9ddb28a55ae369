"""Judges one instance of a rule on one set of values, under the rule's numerics class."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from eggfuse.egraph import interpreter
from eggfuse.egraph.alternatives import Condition
from eggfuse.egraph.operators import elementwise
from eggfuse.egraph.term import Role, Term, subterms
from eggfuse.rules.checks import Derivation, hidden_by
from eggfuse.rules.conditions import GROWTH
from eggfuse.rules.equation import Equality, Equation
from eggfuse.rules.rule import Numerics
from eggfuse.runtime.errors import RuleError
from eggfuse.runtime.types import Array, DType
from eggfuse.testing import domain
from eggfuse.testing.bounds import (
    LIMITS,
    Bounds,
    Leeway,
    apart,
    enclose,
    is_product,
    is_sum,
    regrouped,
    telling,
)
from eggfuse.testing.instances import Instance
from eggfuse.testing.values import FINITE, Flavour

Values = Mapping[Term, Array]

_TRANSCENDENTAL = {"exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "erf", "pow", "sqrt"}
_ROUGHLY = 64  # units in the last place of the largest element
# Elements that take as long as one operator on a small tensor does: as values, and as intervals.
_PLAIN_ELEMENTS, _INTERVAL_ELEMENTS, _INTERVAL_COST = 4000, 400, 6


def flavours_of(rule: Equation) -> tuple[Flavour, ...]:
    """The values that its class speaks of. Cancellation needs the most luck, and comes thrice."""
    if rule.numerics is Numerics.fast:
        return FINITE
    return (*Flavour, *[Flavour.OFFSET] * 2 * (rule.numerics is Numerics.rounding))


class Mismatch(NamedTuple):
    left: Term
    right: Term
    want: Bounds
    got: Bounds
    is_inaccurate: bool = False  # the sides may be equal as real numbers

    @property
    def severity(self) -> Array:
        """The gap at each element, as a multiple of the width that is allowed."""
        want, got = self.want, self.got
        if want.low.dtype.kind != "f":
            return np.where(apart(want, got), np.inf, 0)
        with np.errstate(all="ignore"):
            gap = np.maximum(want.low - got.high, got.low - want.high) / (want.high - want.low)
        return np.where(apart(want, got, False), np.where(gap > 0, gap, np.inf), 0)


class Judge:
    """`work` and `trials` add up over its verdicts."""

    def __init__(self, rule: Equation, instance: Instance, underflow: bool = False) -> None:
        self.rule, self.instance, self._underflow = rule, instance, underflow
        self.leaves, self._terms = instance.leaves, instance.terms
        self.fallible = domain.fallible(rule, [left for left, _ in instance.equalities])
        self.work = 0  # in operators on small tensors
        self.trials = 0  # sets of values on which a difference would have shown
        # How a custom operator orders its sums cannot be seen, so it is allowed to round.
        self._is_foreign = any(x.op.role is Role.OPAQUE for x in self._terms)
        self._is_fast = rule.numerics is Numerics.fast
        self._leeway = Leeway(
            rounds=self._is_foreign or rule.numerics is not Numerics.exact,
            loose_casts=frozenset(x.dtype for x in self.leaves),
            regroups=rule.numerics is Numerics.rounding,
        )
        for left, right in instance.equalities:
            if left.type != right.type:
                raise AssertionError(f"Rule {rule.name} made {left.type} equal to {right.type}")

    def mismatch(self, arrays: Sequence[Array], roughly: bool = False) -> Mismatch | None:
        """`roughly` looks only for a gross difference, which takes much less time."""
        try:
            with np.errstate(all="ignore"):
                return self._mismatch(arrays, roughly)
        except Exception as error:
            if not self._is_foreign or isinstance(error, RuleError):
                raise
            types = ", ".join(f"{x.attrs['name']}: {x.type}" for x in self.leaves)
            raise AssertionError(
                f"Rule {self.rule.name} would call a custom operator that fails on {types}:"
                f" {error}. A guard can keep the rule from such operands."
            ) from error

    def evaluated(self, arrays: Sequence[Array]) -> Values:
        """Every term of both sides, in its own dtype."""
        given = dict(zip(self.leaves, arrays, strict=True))
        found = dict(zip(self._terms, interpreter.evaluate(self._terms, given), strict=True))
        self.work += sum(1 + np.size(each) // _PLAIN_ELEMENTS for each in found.values())
        return found

    def raises(self, arrays: Sequence[Array]) -> bool:
        """Whether the left side would, in PyTorch. So does a compiled program, with either side."""
        return any(domain.refused(self.fallible, dict(zip(self.leaves, arrays, strict=True))))

    def meets_conditions(self, arrays: Sequence[Array]) -> bool:
        """Whether the rule claims anything of these values."""
        return not self.raises(arrays) and any(
            self._is_claimed(each, arrays) for each in self.instance.equalities
        )

    @property
    def has_conditions(self) -> bool:
        return any(map(any, self._conditions.values()))

    @functools.cached_property
    def _conditions(self) -> dict[Equality, list[list[Condition]]]:
        """For each way in which each equality was derived."""
        found: dict[Equality, list[list[Condition]]] = {}
        for equality, matches in self.instance.derivations:
            stated = [each for match in matches for each in self.rule.conditions(match)]
            found.setdefault(equality, []).append(stated)
        return found

    def _is_claimed(self, equality: Equality, arrays: Sequence[Array]) -> bool:
        """On other values, a compiled program computes the left side."""
        given = dict(zip(self.leaves, arrays, strict=True))

        def holds(condition: Condition) -> bool:
            self.work += len(subterms(condition.tests))
            return any(interpreter.evaluate(condition.tests, given))

        return any(all(map(holds, each)) for each in self._conditions[equality])

    def _mismatch(self, arrays: Sequence[Array], roughly: bool) -> Mismatch | None:
        if self.raises(arrays):
            return None
        values, tells = self.evaluated(arrays), False
        given: dict[Term, Bounds] = {}
        for left, right in self.instance.equalities:
            if self._is_close(values[left], values[right], left.dtype, roughly):
                tells = tells or bool((values[left] == values[left]).any())
                continue
            if self._is_excused(left, right, values):
                continue
            given = given or dict(zip(self.leaves, map(Bounds.at, arrays), strict=True))
            found, told = self._on_intervals(left, right, given, Bounds.at(values[right]))
            if found and self._is_claimed((left, right), arrays):
                return found
            tells = tells or told
        self.trials += tells and not roughly
        return None

    def _is_close(self, want: Array, got: Array, dtype: DType, roughly: bool) -> bool:
        if want.tobytes() == got.tobytes():
            return True
        if not (dtype.is_float and self._leeway.rounds):
            return False
        want, got = want.astype(np.float64), got.astype(np.float64)
        if roughly:
            allowed = _ROUGHLY if not dtype.is_half else 2
            most = allowed * float(LIMITS[dtype].eps) * np.abs(want).max()
            return bool(np.abs(got - want).max() <= most < np.inf)
        is_near = np.abs(got - want) < float(LIMITS[dtype].eps) * np.abs(want)
        return bool((is_near | ((want == got) & (np.signbit(want) == np.signbit(got)))).all())

    def _enclosed(
        self, root: Term, given: Mapping[Term, Bounds], leeway: Leeway
    ) -> dict[Term, Bounds]:
        known = enclose([root], given, leeway)
        sizes = (np.size(each.low) for x, each in known.items() if x not in given)
        self.work += sum(_INTERVAL_COST * (1 + size // _INTERVAL_ELEMENTS) for size in sizes)
        return known

    def _on_intervals(
        self, left: Term, right: Term, given: dict[Term, Bounds], value: Bounds
    ) -> tuple[Mismatch | None, bool]:
        """Also whether a difference would have shown."""
        fast, leeway = self._is_fast, self._leeway
        wanted = self._enclosed(left, given, replace(leeway, assumes_finite=fast))
        want = wanted[left]
        if fast and left.dtype.is_float:
            want = want.freed(np.isinf(want.low))
        tells = bool(telling(want).any())
        if fast and any(x.op.name in _TRANSCENDENTAL for x in wanted):
            want = want.widened(self.rule.tolerance * np.maximum(want.size, 1))
        if not apart(want, value, not fast).any():
            return None, tells
        got = self._enclosed(right, given if fast else wanted, leeway)[right]
        if apart(want, got, not fast).any() and not _reorders(left, right, want, given):
            return Mismatch(left, right, want, got), True
        sees_inside = all(x.op.role is not Role.OPAQUE for x in wanted)
        if (
            fast
            and left.dtype.is_float
            and (got.free & telling(want) & ~np.isfinite(value.low)).any()
        ):
            return Mismatch(left, right, want, value), True
        if fast or not sees_inside or (left.dtype.is_float and not leeway.rounds):
            return None, bool((telling(want) & telling(got)).any())
        # The right side's interval grows with its own cancellation, so its value is judged too.
        if leeway.rounds and apart(_with_own_rounding(want, left.dtype), value, False).any():
            want = self._enclosed(left, given, replace(leeway, multiple=GROWTH))[left]
        allowed = _with_own_rounding(want, left.dtype)
        if apart(allowed, value, signed_zeros=False).any():
            return Mismatch(left, right, allowed, value, is_inaccurate=True), True
        return None, tells

    def _is_excused(self, left: Term, right: Term, values: Values) -> bool:
        """Whether a product left the range of its dtype in a way that a "rounding" rule may."""
        if self.rule.numerics is not Numerics.rounding:
            return False
        written = set(subterms([left]))
        added = [x for x in subterms([right]) if x not in written]
        joined = regrouped(subterms([right]))
        if not self._underflow and any(_underflows(x, values) for x in added if x in joined):
            return True
        hidden = [x for term in added for x in hidden_by(term) if x not in written]
        if all(_is_finite(x, values) for x in (right, *hidden)):
            return False
        derived = (x for pair, x in self.instance.derivations if pair == (left, right))
        if not all(Derivation(self.rule, left, right, x, added).needs_check for x in derived):
            return False
        # A check sees these too, but a side that is undefined on ordinary values is a mistake.
        is_given = not all(_is_finite(x, values) and 0 not in x.shape for x in written)
        return is_given or any(_overflows(x, values) for x in added)


def _with_own_rounding(bounds: Bounds, dtype: DType) -> Bounds:
    """A left side that is exact still allows the rounding of its result."""
    if not dtype.is_float:
        return bounds
    limits = LIMITS[dtype]
    size = float(limits.eps) * bounds.size + float(limits.smallest_subnormal)
    return bounds.widened(GROWTH * size)


def _is_finite(x: Term, values: Values) -> bool:
    return not x.dtype.is_float or bool(np.isfinite(values[x]).all())


def _overflows(x: Term, values: Values) -> bool:
    """As opposed to a pole, or an argument outside the domain."""
    if _is_finite(x, values) or not all(_is_finite(each, values) for each in x.operands):
        return False
    if x.op.role is not Role.ELEMENTWISE or not x.op.meaning:
        return x.op is not elementwise.rsqrt
    try:
        with np.errstate(divide="raise", invalid="raise"):
            x.op.meaning(*(values[each] for each in x.operands), **x.attrs)
    except FloatingPointError:
        return False
    return True


def _underflows(x: Term, values: Values) -> bool:
    if not (x.dtype.is_float and (is_product(x) or x.op is elementwise.cast) and x.op.meaning):
        return False
    tiny = float(LIMITS[x.dtype].tiny)
    if not (np.abs(values[x].astype(np.float64)) < tiny).any():
        return False
    sizes = [np.abs(values[each].astype(np.longdouble)) for each in x.operands]
    size = sizes[0] if x.op is elementwise.cast else x.op.meaning(*sizes, **x.attrs)
    return bool(((size > 0) & (size < tiny)).any())


def _reorders(left: Term, right: Term, want: Bounds, given: dict[Term, Bounds]) -> bool:
    """Whether the right side adds up the terms of the left side's one sum, in parts."""
    if [x for x in subterms([left]) if is_sum(x)] != [left] or not left.dtype.is_float:
        return False
    got = enclose([right], given, Leeway(rounds=False, splits_a_sum=True))[right]
    return not apart(want, got.rounded(right.dtype)).any()
