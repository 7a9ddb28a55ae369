"""Proves an equation case by case, for all values.

The cases are those that `check_rule` draws. Each has a form: its operators, ranks, axes and dtypes.
A form is proved for all sizes if it can be. Otherwise its cases are proved at their own shapes,
with more for each way that the rule's Python can branch on a size, which z3 finds.
"""

import contextlib
import functools
import itertools
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from random import Random
from typing import Any, NamedTuple

import numpy as np

from eggfuse.egraph.operators import elementwise, indexing, ordering
from eggfuse.egraph.term import Term, subterms
from eggfuse.rules.equation import Equality, Equation, Rewrite
from eggfuse.runtime import dims
from eggfuse.runtime.types import Array, DType
from eggfuse.testing.instances import Instance
from eggfuse.testing.mentions import mentioned_by
from eggfuse.testing.proofs import counterexamples, field
from eggfuse.testing.proofs import formulas as f
from eggfuse.testing.proofs.elements import leaves_of
from eggfuse.testing.proofs.equality import Prover, is_over_reals
from eggfuse.testing.proofs.formulas import Formula, OutOfReach, Truth
from eggfuse.testing.proofs.one_path import PathProver, Unproved
from eggfuse.testing.proofs.shadows import Shadow, shadow_of
from eggfuse.testing.proofs.solver import Solver, relevant
from eggfuse.testing.proofs.tracing import Path, Run, paths

_TYPE_RULES = "eggfuse.egraph.operators"
_TRIES_AT_A_BRANCH = 2
_MOST_STEPS, _STEPS_FOR_A_CASE, _STEPS_FOR_A_RUN = 20_000_000, 40_000, 10_000  # of z3
_MOST_VISITS = 4  # to one branch, as in a loop over axes, that are told apart
_STEPS_FOR_A_FORM, _RUNS_FOR_A_FORM = 1_500_000, 400  # of z3, and of the rule's Python
_CASES_FOR_FULL_EFFORT, _CASES_A_HARD_FORM = 25, 4
_FIRST_FORMS = 3  # after which it goes on only while a fair share are proved
_MOST_VALUES = 8  # of a number whose value that needs: enough for an axis
_MARGIN = 3
_MOST_SEEDS = 12
_DRAWS_OF_INDICES = 4
_LONG = (100, 5000)


class Shown(NamedTuple):
    cases: list[Sequence[Term]]  # their left sides
    over_reals: bool
    drawn: int  # in how many of them the indices had drawn values
    forms: Sequence[Sequence[Term]] = ()  # other cases, which hold for all sizes


class _Branching(Path):
    """A path that notes where in the rule's Python each decision is taken."""

    def __init__(self, model: f.Model, notable: Sequence[int]) -> None:
        super().__init__(model)
        self.sites: dict[Formula, tuple[object, bool]] = {}  # each with the way that it went
        self._notable, self._visits = notable, Counter[object]()

    def decide(self, condition: Truth, detail: object = None) -> bool:
        outcome = super().decide(condition)
        frame: Any = sys._getframe(1)
        stack = []
        while frame and isinstance(condition, Formula) and frame.f_code is not _traced.__code__:
            if str(frame.f_globals.get("__name__")).startswith(_TYPE_RULES):
                return outcome
            stack.append((frame.f_code, frame.f_lasti))
            frame = frame.f_back
        if isinstance(fact := condition if outcome else f.negation(condition), Formula):
            site = tuple(stack), detail
            self._visits[site] += 1
            self.sites.setdefault(fact, ((site, min(self._visits[site], _MOST_VISITS)), outcome))
        return outcome

    def divides(self, x: f.Int, divisor: f.Int) -> None:
        """A quotient that is always zero, or always exact, hides what else the rule does."""
        self.decide(f.below(x, divisor))
        self.decide(f.equal(x, f.times(divisor, f.quotient(x, divisor))))

    def pin(self, formula: Any) -> Any:
        """Python goes on with the bare value, and may compare it with any number that it names."""
        if isinstance(formula, Formula) and formula.sort == f.INT:
            for number in self._notable:
                self.decide(f.equal(formula, number), number)
            for number in _LONG if self._notable else ():
                self.decide(f.below(formula, number), number)
        return super().pin(formula)


def _traced(shadow: Shadow, path: _Branching) -> bool:
    with contextlib.suppress(Exception, OutOfReach):  # the decisions up to there still count
        return bool(shadow.outcome(path).equalities)
    return False


def _well_within(fact: Formula, margin: int) -> Truth:
    """False for what is no inequality."""
    if fact.op == "natural":
        return f.at_most(margin, fact.args[0])
    is_negative = fact.op == "not" and fact.args[0].op == "natural"
    return is_negative and f.below(fact.args[0].args[0], -margin)


def _programs(shadow: Shadow, model: f.Model | None) -> list[Sequence[Term]]:
    with contextlib.suppress(Exception):  # the sizes suit no left side
        return [shadow.program(Run(model))] if model else []
    return []


class Cases:
    def __init__(self, rule: Equation, solver: Solver, seed: int, cases: int = 1) -> None:
        self._rule, self._solver, self._random = rule, solver, Random(seed)
        self._cases = cases  # that were asked for, which sets the effort
        self._proved: dict[Equality, None] = {}
        self._shown, self._paths = Shown([], False, 0), PathProver(rule, solver)

    def prove(self, drawn: Sequence[Instance], suspects: Sequence[Sequence[Term]]) -> Shown:
        """Raises `Refuted` or `OutOfReach` unless every case is proved."""
        for program in suspects:
            self._prove(program)
        programs = [[left for left, _ in each.equalities] for each in drawn]
        shadows = [shadow_of(self._rule, each) for each in programs]
        forms = self._forms(list(filter(None, shadows)), self._cases)
        seeds = [shadow_of(self._rule, each) for each in suspects]
        general: dict[str, Sequence[Term]] = {}
        for program, shadow in zip(programs, shadows, strict=True):
            if shadow and shadow.form in forms:
                general.setdefault(shadow.form, program)
                continue
            with contextlib.suppress(field.TooLarge):  # its branches are taken at smaller sizes
                self._prove(program)
                seeds.append(shadow)
        for program in self._other_branches(list(filter(None, seeds)), len(drawn)):
            self._prove(program)
        if not (general or self._shown.cases):
            raise OutOfReach("no case was found in which it fires")
        over_reals = self._shown.over_reals or self._paths.over_reals
        return self._shown._replace(forms=list(general.values()), over_reals=over_reals)

    def _forms(self, shadows: Sequence[Shadow], cases: int) -> set[str]:
        """Those that hold for all sizes. Where one is in doubt becomes a case of its own."""
        solver, proved = self._solver, set[str]()
        share = min(cases / _CASES_FOR_FULL_EFFORT, 1)
        steps, runs = int(share * _STEPS_FOR_A_FORM), int(share * _RUNS_FOR_A_FORM)
        allowed = max(cases / _CASES_A_HARD_FORM, _FIRST_FORMS)  # forms that take all they may
        for tried, shadow in enumerate({each.form: each for each in shadows}.values()):
            if allowed <= 0 or tried >= _FIRST_FORMS + 3 * len(proved):
                break
            found = paths(
                functools.partial(self._paths.fires, shadow.outcome), solver, _MOST_VALUES
            )
            fired, start = list[bool](), solver.steps
            try:
                with solver.limited(steps):
                    fired.extend(each for _, each in itertools.islice(found, runs))
                if any(fired) and len(fired) < runs:
                    proved.add(shadow.form)
            except Unproved as error:
                for program in error.suspects:
                    self._prove(program)
            except OutOfReach:
                pass
            allowed -= max(len(fired) / runs, (solver.steps - start) / steps)
        return proved

    def _other_branches(self, shadows: Sequence[Shadow], cases: int) -> Iterator[Sequence[Term]]:
        rule = self._rule
        named = mentioned_by(rule.sides, rule.guard) if isinstance(rule, Rewrite) else ()
        notable = sorted(each for each in named if isinstance(each, int) and each > 0)
        pending: list[tuple[Shadow, f.Model]] = [(each, {}) for each in shadows[:_MOST_SEEDS]]
        taken, tries = set[object](), Counter[object]()
        # A rewrite must have all its branches taken. What reads an analysis has far too many.
        is_rewrite = isinstance(rule, Rewrite)
        most = self._solver.steps + (_MOST_STEPS if is_rewrite else cases * _STEPS_FOR_A_CASE)
        while pending:
            shadow, model = pending.pop(0)
            path = _Branching(model, notable)
            if _traced(shadow, path):
                taken.update(path.sites.values())
            yield from _programs(shadow, model)
            facts = path.facts
            for at, fact in enumerate(facts):
                if fact not in path.sites:
                    continue
                site, outcome = path.sites[fact]
                other = site, not outcome
                if other in taken or tries[other] >= _TRIES_AT_A_BRANCH:
                    continue
                if self._solver.steps + tries.total() * _STEPS_FOR_A_RUN > most:
                    if is_rewrite:
                        raise OutOfReach("its Python has too many branches on sizes")
                    break
                if found := self._turned(facts, at, path.model):
                    tries[other] += 1
                    pending.append((shadow, found))
                    # Just at its edge, the two ways of a `min` or a slice's end give the same.
                    yield from _programs(shadow, self._turned(facts, at, found, _MARGIN))

    def _turned(
        self, facts: Sequence[Formula], at: int, model: f.Model, margin: int = 0
    ) -> f.Model | None:
        """Sizes that go the other way at one decision, and if possible the same way at the rest."""
        opposite = f.negation(facts[at])
        assert isinstance(opposite, Formula)
        if margin and not isinstance(opposite := _well_within(opposite, margin), Formula):
            return None
        for kept in ((*facts[:at], *facts[at + 1 :]), facts[:at]):
            needed = (*relevant(kept, opposite.variables), opposite)
            if found := self._solver.nearest(needed, model):
                return found
        return None

    def _prove(self, program: Sequence[Term]) -> None:
        pairs = [x for x in counterexamples.fired(self._rule, program)[0] if x not in self._proved]
        senses = []
        for left, right in pairs:
            where = counterexamples.described([left])
            if left.type != right.type:
                raise OutOfReach(f"its sides have different types for {where}")
            try:
                senses.append(self._sense((left, right)))
            except OutOfReach as error:
                counterexamples.search(self._rule, program, {})
                raise type(error)(f"{error}, for {where}") from None
            self._proved[left, right] = None
        if pairs:
            cases, over_reals, drawn, _ = self._shown
            cases.append([left for left, _ in pairs])
            over_reals |= any(reals for reals, _ in senses)
            self._shown = Shown(cases, over_reals, drawn + any(each for _, each in senses))

    def _sense(self, equality: Equality) -> tuple[bool, bool]:
        """Whether it holds only over the reals, and whether only at drawn indices."""
        reals = is_over_reals(self._rule, *equality)
        prover = Prover(self._solver, reals)
        failure = OutOfReach(prover.reason)
        try:
            if field.agree(equality, reals, {}, self._random):
                return reals, False
        except (field.UnknownIndex, field.TooLarge) as error:
            failure = error
        with contextlib.suppress(OutOfReach):
            if prover.proves(*equality, ()):
                return reals, False
        for doubt in prover.doubts[-1:]:
            counterexamples.search(self._rule, equality[:1], doubt.elements)
        indices = _indices(equality)
        if indices and not isinstance(self._rule, Rewrite):
            draws = (self._drawn(indices, equality) for _ in range(_DRAWS_OF_INDICES))
            if all(field.agree(equality, reals, each, self._random) for each in draws):
                return reals, True
        raise failure

    def _drawn(self, indices: Sequence[Term], equality: Equality) -> dict[Term, Array]:
        """Mostly in range, with repeats."""
        extents = [dims.example(n) for x in subterms(equality) for n in x.shape]
        random = np.random.default_rng(self._random.getrandbits(32))
        most = self._random.choice(extents or [1])
        return {x: random.integers(-1, most + 2, x.shape, np.int64) for x in indices}


def _indices(equality: Equality) -> list[Term]:
    """The leaves that pick elements: by a gather, a scatter, or the comparison of a one-hot."""
    picking: list[Term] = []
    for term in subterms(equality):
        if term.op in (indexing.gather, ordering.scatter):
            picking += term.operands[1:] if term.op is indexing.gather else term.operands[1:2]
        elif term.op is elementwise.eq:
            picking += term.operands
    return [x for x in leaves_of(picking) if x.dtype is DType.int64]
