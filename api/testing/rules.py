"""`check_rule`: tests any rule, given nothing but the rule."""

import itertools
from collections.abc import Callable, Sequence
from random import Random
from typing import Any, NamedTuple

import numpy as np

from eggfuse.egraph import interpreter
from eggfuse.egraph.term import Role, Term, subterms
from eggfuse.lower.target import Target
from eggfuse.rules.equation import Equation, Rewrite
from eggfuse.rules.rule import Numerics, Rule, each_rule
from eggfuse.runtime.errors import RuleError
from eggfuse.runtime.types import Array, DType
from eggfuse.testing import source
from eggfuse.testing.bounds import Bounds, Leeway, apart, enclose, is_sum, telling
from eggfuse.testing.instances import Instance, Instances
from eggfuse.testing.placements import check_placement
from eggfuse.testing.plans import difference
from eggfuse.testing.values import FINITE, VAST, Flavour, simplified, values

_FEWEST_TRIALS = 20
_ROOMY_CASES = 3
_WORK_PER_CASE = 80  # in operators on small tensors: a rule with costly cases gets fewer
_TRANSCENDENTAL = {"exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "erf", "pow", "sqrt"}


class Coverage(NamedTuple):
    """What a check that passed had looked at."""

    cases: int  # distinct programs: shapes, dtypes and attributes
    trials: int  # sets of values on which a difference would have shown


class _Mismatch(NamedTuple):
    left: Term
    right: Term
    want: Bounds
    got: Bounds


def check_rule(
    rule: Rule, *, cases: int = 100, seed: int = 0, target: str | Target = "cpu"
) -> Coverage:
    """Raises AssertionError unless the rule holds on all that was tried, and enough was.

    Args:
        rule: A rule, or a family of them.
        cases: How many combinations of shapes, dtypes and attributes to look for.
        seed: The same seed tries the same cases.
        target: Where a rule about fusion or layout is compiled.
    """
    __tracebackhide__ = True
    found = []
    for each in each_rule(rule):
        if isinstance(each, Equation):
            found += [Check(direction, seed).run(cases) for direction in each.directions]
        else:
            found.append(Coverage(*check_placement(each, max(cases // 25, 1), seed, target)))
    if not found:
        raise AssertionError("There is no rule to check")
    return Coverage(*map(sum, zip(*found, strict=True)))


def rule_tests(*rules: Any, **options: Any) -> Callable[..., None]:
    """A pytest test with a case for each rule: `test_rules = rule_tests(my_rules)`."""
    import pytest  # which only this function needs

    listed = list(each_rule(rules))

    def test(rule: Rule) -> None:
        __tracebackhide__ = True
        check_rule(rule, **options)

    return pytest.mark.parametrize("rule", listed, ids=[each.name for each in listed])(test)


def _reorders(left: Term, right: Term, want: Bounds, given: dict[Term, Bounds]) -> bool:
    """Whether the right side adds up the terms of the left side's one sum, in parts."""
    if [x for x in subterms([left]) if is_sum(x)] != [left] or not left.dtype.is_float:
        return False
    got = enclose([right], given, Leeway(rounds=False, splits_a_sum=True))[right]
    return not apart(want, got.rounded(right.dtype)).any()


def _is_roomy(instance: Instance) -> bool:
    leaves = instance.leaves
    is_plain = all(x.dtype is DType.float32 and not x.is_constant for x in leaves)
    return is_plain and instance.size[0] >= 8 * len(leaves) > 0


class Check:
    """The test of one direction of an equation."""

    def __init__(self, rule: Equation, seed: int) -> None:
        self._rule = rule
        self._instances = Instances(rule, Random(seed))
        self._random = np.random.default_rng(seed)
        self._trials = self._work = 0
        self.flavours = FINITE if rule.numerics is Numerics.fast else tuple(Flavour)

    def run(self, cases: int) -> Coverage:
        __tracebackhide__ = True
        rule, count = self._rule, 0
        flavours = itertools.cycle(self.flavours)
        try:
            drawn = self._instances.varied(cases)
            # Unusual programs are often tiny or full of literals, and special values need room.
            roomy = sorted(filter(_is_roomy, drawn), key=lambda each: -len(each.leaves))
            for instance, flavour in itertools.product(roomy[:_ROOMY_CASES], self.flavours):
                self.trial(instance, flavour)
            for instance in drawn[:cases]:
                count += 1
                for flavour in itertools.islice(flavours, 3):
                    self.trial(instance, flavour)
                last = instance
                if self._has_enough(cases):
                    break
            # A rule for one particular shape has few cases, and needs more values for them.
            for flavour in itertools.islice(flavours, 3 * (cases - count) if count else 0):
                if self._has_enough(cases):
                    break
                last = self._instances.near(last) or last
                self.trial(last, flavour)
        except RuleError as error:
            raise AssertionError(str(error)) from error
        if self._trials < min(_FEWEST_TRIALS, cases):
            raise AssertionError(
                f"Rule {rule.name} was not tested: too few valid cases. Of {self._instances.built}"
                f" well-typed left sides, {count} passed its guard with a right side of the same"
                f" type, and {self._trials} trials had results to compare. If the guard is right,"
                " give the rule examples=."
            )
        return Coverage(count, self._trials)

    def _has_enough(self, cases: int) -> bool:
        return self._work > cases * _WORK_PER_CASE and self._trials > max(
            cases // 2, _FEWEST_TRIALS
        )

    def trial(self, instance: Instance, flavour: Flavour) -> None:
        __tracebackhide__ = True
        arrays = self._values(instance, flavour)
        if self._mismatch(instance, arrays):
            raise AssertionError(self._described(*self._shrunk(instance, arrays, flavour)))

    def _values(self, instance: Instance, flavour: Flavour) -> list[Array]:
        # Folding constants into weights is allowed, and they would overflow on the way.
        tame = flavour in VAST and self._rule.numerics is not Numerics.exact
        notable = self._instances.notable
        return [
            values(
                self._random,
                *x.type,
                Flavour.SPREAD if tame and x.is_constant else flavour,
                notable,
            )
            for x in instance.leaves
        ]

    def _mismatch(self, instance: Instance, arrays: Sequence[Array]) -> _Mismatch | None:
        rule, fast = self._rule, self._rule.numerics is Numerics.fast
        given = dict(zip(instance.leaves, map(Bounds.at, arrays), strict=True))
        # How a custom operator orders its sums cannot be seen, so it is allowed to round.
        foreign = any(x.op.role is Role.OPAQUE for x in instance.terms)
        rounds = foreign or rule.numerics is not Numerics.exact
        loose = frozenset(x.dtype for x in given)
        lefts, rights = zip(*instance.equalities, strict=True)
        for left, right in instance.equalities:
            if left.type != right.type:
                raise AssertionError(f"Rule {rule.name} made {left.type} equal to {right.type}")
        try:
            wanted = enclose(lefts, given, Leeway(rounds, fast, loose))
            known = enclose(rights, given if fast else wanted, Leeway(rounds, False, loose))
        except Exception as error:
            if not foreign:
                raise
            types = ", ".join(f"{x.attrs['name']}: {x.type}" for x in given)
            raise AssertionError(
                f"Rule {rule.name} would call a custom operator that fails on {types}: {error}."
                " A guard can keep the rule from such operands."
            ) from error
        approximates = fast and any(x.op.name in _TRANSCENDENTAL for x in wanted)
        tells = False
        for left, right in instance.equalities:
            want, got = wanted[left], known[right]
            tells = tells or bool((telling(want) & telling(got)).any())
            if approximates:
                want = want.widened(rule.tolerance * np.maximum(want.size, 1))
            if apart(want, got, not fast).any() and not _reorders(left, right, want, given):
                is_claimed = self._meets_conditions(instance, arrays)
                return _Mismatch(left, right, want, got) if is_claimed else None
        self._work += sum(1 + np.size(each.low) // 400 for each in (wanted | known).values())
        self._trials += tells
        return None

    def _meets_conditions(self, instance: Instance, arrays: Sequence[Array]) -> bool:
        """On other values, a compiled program computes the left side."""
        given = dict(zip(instance.leaves, arrays, strict=True))
        return all(
            any(interpreter.evaluate(condition.tests, given))
            for _, matches in self._rule.derivations(instance.matches, [])
            for match in matches
            for condition in self._rule.conditions(match)
        )

    def _shrunk(
        self, instance: Instance, arrays: list[Array], flavour: Flavour
    ) -> tuple[Instance, list[Array]]:
        """The smallest program nearby that fails too, then the plainest values."""
        plainer = [each for each in (Flavour.WHOLE, Flavour.ORDINARY) if each is not flavour]
        for _ in range(300):
            other = self._instances.near(instance)
            if other and other.size[0] > 0 and other.size < instance.size:
                for each in (*plainer, *[flavour] * 12):
                    if self._mismatch(other, trial := self._values(other, each)):
                        instance, arrays, flavour = other, trial, each
                        break
        return instance, simplified(arrays, lambda x: bool(self._mismatch(instance, x)), 150)

    def _described(self, instance: Instance, arrays: list[Array]) -> str:
        rule, mismatch = self._rule, self._mismatch(instance, arrays)
        assert mismatch
        left, right, want, got = mismatch
        signed = rule.numerics is not Numerics.fast
        at = tuple(map(int, np.argwhere(apart(want, got, signed))[0]))
        if not apart(want, got, signed_zeros=False)[at]:
            claim = f"assert left[{at}].signbit() == right[{at}].signbit()"
        elif rule.numerics is Numerics.exact or not left.dtype.is_float:
            claim = "torch.testing.assert_close(right, left, rtol=0, atol=0, equal_nan=True)"
        else:
            with np.errstate(invalid="ignore"):
                allowed = np.nan_to_num((want.high - want.low + got.high - got.low)[at] / 2)
            limits = f"rtol=0, atol={allowed:.2g}, equal_nan=True"
            claim = f"torch.testing.assert_close(right[{at}], left[{at}], {limits})"
        used = set(subterms([left, right]))
        given = {x: array for x, array in zip(instance.leaves, arrays, strict=True) if x in used}
        lines = [*source.PRELUDE, *source.source({"left": left, "right": right}, given), claim]
        where = ""
        if isinstance(rule, Rewrite):
            code = getattr(rule.sides, "__wrapped__", rule.sides).__code__
            where = f" ({code.co_filename}:{code.co_firstlineno})"
        return (
            f"Rule {rule.name}{where} is wrong under numerics={rule.numerics.name!r}:"
            f" {difference(want, got, signed)}. To reproduce:\n\n" + "\n".join(lines)
        )
