"""Puts questions to z3. Its effort is limited by a count of steps, so answers are repeatable."""

import contextlib
import enum
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import z3

from eggfuse.runtime.types import DType
from eggfuse.testing.proofs.formulas import (
    ARITHMETIC,
    FLOAT,
    INT,
    Formula,
    Model,
    OutOfReach,
    Truth,
    negation,
    value_of,
    walk,
)
from eggfuse.testing.proofs.theories import Theory

_STEPS_FOR_A_GUESS = 40_000
_STEPS_FOR_SIZES = 300_000
_STEPS_FOR_VALUES = 40_000_000
_STEPS_FOR_REALS = 500_000
_STEPS_IN_ALL = 120_000_000
_LARGEST_SIZE = 2**60
_NEAR = (2**20, 4096, 64, 3, 0)


class Unsolved(enum.Enum):
    IMPOSSIBLE = enum.auto()
    UNKNOWN = enum.auto()


Answer = dict[str, Any] | Unsolved


def relevant(facts: Sequence[Formula], variables: Iterable[Formula]) -> tuple[Formula, ...]:
    """The facts that bear on these variables, directly or through one another."""
    reached, count = set(variables), -1
    while count != len(reached):
        count = len(reached)
        for fact in facts:
            if not reached.isdisjoint(fact.variables):
                reached |= fact.variables
    return tuple(sorted({x for x in facts if not reached.isdisjoint(x.variables)}))


def _variables(formulas: Iterable[Formula]) -> list[Formula]:
    return sorted(frozenset[Formula]().union(*[each.variables for each in formulas]))


class Solver:
    """One proof's questions. It remembers its answers, since cases mostly ask the same ones."""

    def __init__(self) -> None:
        self._context = z3.Context()
        self._theories = {reals: Theory(self._context, reals) for reals in (False, True)}
        self._answers: dict[object, Answer] = {}
        self._ranges: dict[Formula, Any] = {}
        self._wished: dict[tuple[Formula, int], list[Any]] = {}
        self.steps, self._most = 0, _STEPS_IN_ALL

    @contextlib.contextmanager
    def limited(self, steps: int) -> Iterator[None]:
        """To so many more steps, which the rest of the proof does not lose."""
        most, start, self._most = self._most, self.steps, self.steps + steps
        try:
            yield
        finally:
            self._most = most + self.steps - start

    def solve(self, facts: Sequence[Formula], goal: Truth) -> Answer:
        """Values that meet the goal, for it and for the facts that bear on it."""
        if not isinstance(goal, Formula):
            return {} if goal else Unsolved.IMPOSSIBLE
        return self.satisfy((*relevant(facts, goal.variables), goal))

    def follows(self, facts: Sequence[Formula], claim: Truth) -> bool:
        return claim in facts or self.solve(facts, negation(claim)) is Unsolved.IMPOSSIBLE

    def satisfy(self, facts: tuple[Formula, ...]) -> Answer:
        if facts not in self._answers:
            solver = self._holding(facts, self._theories[False], _STEPS_FOR_SIZES)
            self._answers[facts] = self._answer(solver, _variables(facts), self._theories[False])
        return self._answers[facts]

    def nearest(self, facts: Sequence[Formula], wanted: Model) -> dict[str, Any] | None:
        """Values that meet the facts, and stray from those wanted only as they must."""
        variables = _variables(facts)
        if all(x in wanted for x in variables) and _are_met(facts, wanted):
            return dict(wanted)
        theory = self._theories[False]
        solver = self._holding(facts, theory, _STEPS_FOR_A_GUESS)
        solver.set("arith.nl.nra", False)  # which is slow out of all proportion to its steps
        wishes = {
            wish.get_id(): (strength, wish)
            for x in variables
            if x.sort == INT
            for strength, wish in enumerate(self._wishes(x, wanted.get(x, 0)))
        }
        while True:
            found = self._answer(solver, variables, theory, [wish for _, wish in wishes.values()])
            if isinstance(found, dict):
                return {**wanted, **found}
            core = solver.unsat_core() if found is Unsolved.IMPOSSIBLE else ()
            if not (unmet := [each.get_id() for each in core]):
                return None
            boldest = max(wishes[each][0] for each in unmet)
            wishes = {k: x for k, x in wishes.items() if k not in unmet or x[0] < boldest}

    def _wishes(self, x: Formula, aim: int) -> list[Any]:
        """The most modest first."""
        if (x, aim) not in self._wished:
            value = self._theories[False](x)
            widest, *near = (z3.And(aim - gap <= value, value <= aim + gap) for gap in _NEAR)
            self._wished[x, aim] = [widest, *[value > 0] * (x.op == "size" and aim > 0), *near]
        return self._wished[x, aim]

    def distinguish(
        self, left: Formula, right: Formula, facts: Sequence[Formula], reals: bool
    ) -> Answer:
        """Values at which two elements differ. Over the reals, the left divides by no zero."""
        facts = relevant(facts, left.variables | right.variables)
        key = left, right, facts, reals
        if key not in self._answers:
            theory, variables = self._theories[reals], _variables((left, right, *facts))
            floats = list(filter(_is_float, walk((left, right), lambda _: True)))
            limit = _STEPS_FOR_REALS if reals and floats else _STEPS_FOR_VALUES
            differ = [theory(left) != theory(right)]
            # Not beneath a `where` or a maximum, which could make a finite result of it.
            divisions = (x for x in walk([left] * reals, _is_arithmetic) if x.op == "div")
            differ += [theory(each.args[1]) != 0 for each in divisions]
            # Most differences show on any values, and a search of the floats' bits is slow.
            free = [x for x in map(theory, floats) if x.decl().kind() == z3.Z3_OP_UNINTERPRETED]
            guesses = [[x == 2 * at + 3 for at, x in enumerate(free)], [x == 0 for x in free]]
            for guess in (*filter(None, guesses), []):
                solver = self._holding(facts, theory, limit, z3.Solver(ctx=self._context))
                solver.add(*differ, *guess)
                self._answers[key] = self._answer(solver, variables, theory)
                if isinstance(self._answers[key], dict):
                    break
        return self._answers[key]

    def _holding(
        self, facts: Sequence[Formula], theory: Theory, limit: int, solver: Any = None
    ) -> Any:
        solver = z3.SimpleSolver(self._context) if solver is None else solver
        solver.set("rlimit", max(min(limit, self._most - self.steps), _STEPS_FOR_SIZES))
        ranges = [self._range(x) for x in _variables(facts) if x.op != "variable"]
        for each in (*ranges, *map(theory, facts)):
            z3.Z3_solver_assert(self._context.ref(), solver.solver, each.as_ast())
        return solver

    def _range(self, size: Formula) -> Any:
        if size not in self._ranges:
            x = self._theories[False](size)
            self._ranges[size] = z3.And(x >= 0, x <= _LARGEST_SIZE)
        return self._ranges[size]

    def _answer(
        self, solver: Any, variables: Sequence[Formula], theory: Theory, assumed: Sequence[Any] = ()
    ) -> Answer:
        if self.steps > self._most:
            raise OutOfReach("z3 has spent the effort that one rule is allowed")
        # The binding's own `check` takes longer to inspect its arguments than z3 to answer.
        asts = (z3.Ast * len(assumed))(*(each.as_ast() for each in assumed))
        outcome = z3.Z3_solver_check_assumptions(
            self._context.ref(), solver.solver, len(asts), asts
        )
        self.steps = solver.statistics().get_key_value("rlimit count")
        if outcome != z3.Z3_L_TRUE:
            return Unsolved.IMPOSSIBLE if outcome == z3.Z3_L_FALSE else Unsolved.UNKNOWN
        model = solver.model()
        return {x: theory.number(model.eval(theory(x), True), x.sort) for x in variables}


def _is_float(x: Formula) -> bool:
    return x.sort.is_float if isinstance(x.sort, DType) else bool(x.sort == FLOAT)


def _is_arithmetic(x: Formula) -> bool:
    return x.op in ARITHMETIC


def _are_met(facts: Sequence[Formula], model: Model) -> bool:
    reads_a_tensor = any(x.op == "index" for x in walk(facts, lambda _: True))
    return not reads_a_tensor and all(value_of(fact, model) for fact in facts)
