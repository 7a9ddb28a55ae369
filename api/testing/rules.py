"""`check_rule`: tests any rule, given nothing but the rule."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from random import Random
from typing import Any, NamedTuple

import numpy as np

from eggfuse.egraph.term import Term
from eggfuse.lower.target import Target
from eggfuse.rules.equation import Equation, Rewrite
from eggfuse.rules.rule import Rule, each_rule
from eggfuse.runtime import dims
from eggfuse.runtime.errors import OptionError, RuleError
from eggfuse.runtime.types import Array, DType
from eggfuse.testing import sweeps
from eggfuse.testing.conditioning import Conditioner
from eggfuse.testing.counterexamples import described
from eggfuse.testing.instances import Instance, Instances, unusual_first
from eggfuse.testing.judging import Judge, flavours_of
from eggfuse.testing.placements import check_placement
from eggfuse.testing.values import Flavour, cropped, simplified

_FEWEST_TRIALS = 20
_ROOMY_CASES = 4
_FLAVOURS_PER_CASE = 4
# Budgets for each case that is asked for, in operators on small tensors, so that a seed decides
# what is tried. A rule with costly cases gets fewer.
_ATTEMPTS, _EFFORT, _WORK = 50, 1200, 500
_LENGTHS = (300, 1100, 2100, 4500, 70_000, 140_000)  # past what narrow types count, or add up
_LONGEST = 2**20
_GROSS = 200  # times what is allowed


class Coverage(NamedTuple):
    """What a check that passed had looked at."""

    cases: int  # distinct programs: shapes, dtypes and attributes
    trials: int  # sets of values on which a difference would have shown


def check_rule(
    rule: Rule,
    *,
    cases: int = 100,
    seed: int = 0,
    target: str | Target = "cpu",
    underflow: bool = False,
) -> Coverage:
    """Raises AssertionError unless the rule holds on all that was tried, and enough was.

    Args:
        rule: A rule, or a family of them.
        cases: How many combinations of shapes, dtypes and attributes to look for.
        seed: The same seed tries the same cases.
        target: Where a rule about fusion or layout is compiled.
        underflow: Hold a "rounding" rule to its accuracy even where a product that it has
            regrouped underflows. Nearly every such rule then needs a condition.
    """
    __tracebackhide__ = True
    if cases < 1:
        raise OptionError(f"check_rule needs at least one case, not {cases}")
    found = []
    for each in each_rule(rule):
        if isinstance(each, Equation):
            found += [Check(way, seed, underflow).run(cases) for way in each.directions]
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


def _is_roomy(instance: Instance) -> bool:
    leaves = instance.leaves
    is_plain = all(x.dtype is DType.float32 or not x.dtype.is_float for x in leaves)
    return is_plain and 8 * len(leaves) <= instance.size[0] <= 2000 and bool(leaves)


class Check:
    """The test of one direction of an equation."""

    def __init__(self, rule: Equation, seed: int, underflow: bool = False) -> None:
        self._rule, self._underflow = rule, underflow
        self._choices = Random(seed)
        self._instances = Instances(rule, self._choices)
        self._values = Conditioner(np.random.default_rng(seed), self._instances.notable)
        self._trials = self._work = 0
        self._tried: set[object] = set()
        self.flavours = flavours_of(rule)
        self.flavours += (Flavour.EXTREME,) * 12 * (underflow and Flavour.EXTREME in self.flavours)

    def run(self, cases: int) -> Coverage:
        __tracebackhide__ = True
        instances, scale = self._instances, max(cases, _FEWEST_TRIALS)
        try:
            found = instances.search(3 * scale * _ATTEMPTS, 3 * scale * _EFFORT)
            drawn = self._glance(found, scale // 4, cases)
            self._vary_values(drawn, cases, scale * _WORK // 2)
            self._lengthen(drawn, cases // 2, scale * _WORK // 2)
            self._sweep(sweeps.at_each_size(instances, drawn), cases * _WORK // 2, Flavour.ORDINARY)
            if isinstance(self._rule, Rewrite):
                edges = sweeps.at_the_edges(self._rule, instances, drawn)
                self._sweep(edges, cases * _WORK // 2, Flavour.SPREAD, *self._largest)
            more = self._glance(found, scale, 0)
            self._vary_values(more, cases, scale * _WORK // 2)
        except RuleError as error:
            raise AssertionError(str(error)) from error
        if self._trials < min(_FEWEST_TRIALS, cases):
            raise AssertionError(self._untested())
        return Coverage(len(self._tried), self._trials)

    def _untested(self) -> str:
        name, built, idle = self._rule.name, self._instances.built, self._instances.idle
        if idle and not self._tried:
            return (
                f"Rule {name} was not tested, as it changes nothing: its two sides were the same"
                f" term in each of the {idle} programs on which it fired. If they differ in"
                " others, give it examples=."
            )
        same = f" {idle} gave a right side that was the same term," * bool(idle)
        return (
            f"Rule {name} was not tested: too few valid cases. Of {built} well-typed left sides,"
            f"{same} {len(self._tried)} passed its guard with another right side of the same type,"
            f" and {self._trials} trials met its condition, if it has one, and had results to"
            " compare. If the rule is right, give it examples=."
        )

    @property
    def _largest(self) -> tuple[Flavour, ...]:
        return tuple(x for x in (Flavour.HUGE, Flavour.EXTREME) if x in self.flavours)

    def _sweep(self, found: Iterator[Instance | None], work: int, *flavours: Flavour) -> None:
        __tracebackhide__ = True
        most = self._work + self._instances.effort + work
        for instance in found:
            if instance and instance.equalities not in self._tried:
                self.trial(instance, *flavours, roughly=True)
            if self._work + self._instances.effort > most:
                break

    def _glance(self, found: Iterator[Instance], share: int, least: int) -> list[Instance]:
        """Most faults of shapes and attributes are gross, so many programs get one trial each."""
        __tracebackhide__ = True
        drawn, work = list[Instance](), self._work
        for instance in found:
            drawn.append(instance)
            self.trial(instance, Flavour.ORDINARY, roughly=True)
            spent = self._instances.effort + self._work - work
            if spent > share * _EFFORT * (1 if len(drawn) >= least else 4):
                break
        return drawn

    def _vary_values(self, drawn: Sequence[Instance], cases: int, work: int) -> None:
        __tracebackhide__ = True
        flavours, start = itertools.cycle(self.flavours), self._work
        drawn = unusual_first(drawn)[:cases]

        def has_spent(share: float) -> bool:
            return self._work - start > share * work and (
                self._trials >= _FEWEST_TRIALS or self._work - start > 10 * work
            )

        # Unusual programs are often tiny or full of literals, and special values need room.
        roomy = sorted(filter(_is_roomy, drawn), key=_floats_first)[:_ROOMY_CASES]
        for instance in itertools.islice(itertools.cycle(roomy), max(cases // 12, 2)):
            if not has_spent(0.4):
                self.trial(instance, *self.flavours)
        # A rule for one particular shape has few cases, and needs more values for them.
        for instance in itertools.islice(itertools.cycle(drawn), max(cases, _FEWEST_TRIALS)):
            if not has_spent(1):
                self.trial(instance, *itertools.islice(flavours, _FLAVOURS_PER_CASE))

    def _lengthen(self, drawn: Sequence[Instance], cases: int, work: int) -> None:
        """Counts and sums outgrow a dtype only along a long axis, the sooner if it is narrow."""
        __tracebackhide__ = True
        named = [int(n) for n in self._instances.notable if n > 64]
        edges = [each for n in named for each in (n, n + 1, 2 * n + n // 8)]
        lengths = [*_LENGTHS, *(n for n in edges if n <= _LONGEST)]
        large = Flavour.HUGE if Flavour.HUGE in self.flavours else Flavour.SPREAD
        start, effort, turns = self._work, self._instances.effort, Counter[object]()
        for instance in itertools.islice(_by_dtype(drawn), 2 * cases):
            if self._work - start + self._instances.effort - effort > work:
                break
            leaf, axis = self._long_axis(instance)
            turns[kind := _dtypes(instance)] += 1
            length = lengths[(3 * turns[kind] + turns[kind] // 2) % len(lengths)]
            longer = self._instances.resized(instance, leaf, axis, length)
            if longer and longer.equalities not in self._tried:
                is_whole = any(not x.dtype.is_float for x in longer.leaves)
                self.trial(longer, Flavour.POSITIVE, *[large] * 2 * is_whole, roughly=True)

    def _long_axis(self, instance: Instance) -> tuple[Term, int]:
        """Mostly one that the result seems to lack, and so is summed."""
        axes = [(x, axis) for x in instance.leaves for axis in range(x.ndim)]
        kept = {extent for left, _ in instance.equalities for extent in left.shape}
        summed = [(x, axis) for x, axis in axes if x.shape[axis] not in kept]
        return self._choices.choice(summed if summed and self._choices.random() < 0.8 else axes)

    def trial(self, instance: Instance, *flavours: Flavour, roughly: bool = False) -> None:
        __tracebackhide__ = True
        judge = Judge(self._rule, instance, self._underflow)
        self._tried.add(instance.equalities)
        draw = self._values.unconditioned if roughly else self._values.drawn
        for flavour in flavours:
            arrays = draw(judge, flavour)
            if arrays is not None and judge.mismatch(arrays, roughly):
                raise AssertionError(self._shrunk(judge, arrays, flavour))
        self._trials += judge.trials
        self._work += judge.work

    def _shrunk(self, judge: Judge, arrays: list[Array], flavour: Flavour) -> str:
        """Describes the smallest program nearby that fails too, on the plainest values."""
        failures, work, effort = [(judge, arrays)], 0, self._instances.effort
        plainer = [each for each in (Flavour.WHOLE, Flavour.ORDINARY) if each is not flavour]
        # A counterexample on the very edge of what is allowed would convince nobody.
        least = min(_severity(judge, arrays) or 0, _GROSS) / 2

        def fails(judge: Judge, arrays: Sequence[Array] | None) -> bool:
            severity = None if arrays is None else _severity(judge, arrays)
            return severity is not None and severity >= least

        for turn in range(200):
            if work + self._instances.effort - effort > 40 * _EFFORT:
                break
            other = self._smaller(judge.instance, turn)
            if other and other.size[0] > 0 and other.size < judge.instance.size:
                smaller = Judge(self._rule, other, self._underflow)
                if len(arrays) == len(smaller.leaves) and all(x.size for x in arrays):
                    pairs, share = zip(arrays, smaller.leaves, strict=True), self._choices.random()
                    if fails(smaller, kept := [cropped(x, leaf.type, share) for x, leaf in pairs]):
                        failures.append((judge := smaller, arrays := kept))
                        work += smaller.work
                        continue
                for each in (*plainer, *[flavour] * 10):
                    if smaller.work > 5 * _EFFORT:
                        break
                    if (trial := self._values.drawn(smaller, each)) and fails(smaller, trial):
                        failures.append((judge := smaller, arrays := trial))
                        flavour = each
                        break
                work += smaller.work
        before = judge.work
        fails(judge, arrays)
        tries = min(150, 40 * _EFFORT // (judge.work - before))
        plainest = simplified(arrays, lambda x: fails(judge, x), tries)
        return described([(judge, plainest), *failures[::-1]])

    def _smaller(self, instance: Instance, turn: int) -> Instance | None:
        axes = [(x, at, n) for x in instance.leaves for at, n in enumerate(x.shape) if n != 1]
        if turn % 4 == 1:
            return self._instances.plainer(instance)
        if turn % 2 or not axes:
            return self._instances.near(instance)
        leaf, axis, old = self._choices.choice(axes)
        share = self._choices.choice((0, 0, 0.5, 0.75, 0.9))
        extent = max(int(dims.example(old) * share), 1)
        return self._instances.resized(instance, leaf, axis, extent)


def _severity(judge: Judge, arrays: Sequence[Array]) -> float | None:
    mismatch = judge.mismatch(arrays)
    return mismatch and float(mismatch.severity.max())


def _floats_first(instance: Instance) -> tuple[int, int]:
    leaves = instance.leaves
    return -sum(x.dtype.is_float for x in leaves), sum(x.is_constant for x in leaves)


def _dtypes(instance: Instance) -> tuple[str, ...]:
    return tuple(sorted({x.dtype.name for x in instance.leaves}))


def _by_dtype(drawn: Sequence[Instance]) -> Iterator[Instance]:
    """Small ones with an axis to lengthen: each dtype's in turn, for ever."""
    groups: dict[object, list[Instance]] = {}
    for instance in drawn:
        leaves = instance.leaves
        if any(x.shape for x in leaves) and all(0 not in x.shape for x in leaves):
            narrowest = min((x.dtype for x in leaves), key=lambda x: (x is DType.bool, x.size))
            groups.setdefault(narrowest, []).append(instance)
    smallest = (
        sorted(each, key=lambda x: x.size[0])[: 1 + len(each) // 2] for each in groups.values()
    )
    for several in zip(*map(itertools.cycle, smallest), strict=False):
        yield from several
