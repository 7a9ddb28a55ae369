"""Solve a small extraction problem as an integer program, under a counted work limit."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise

import highspy
import numpy as np
from numpy.typing import NDArray

from eggfuse.extract.solver.presolve import Option
from eggfuse.extract.solver.problem import components

# HiGHS's tolerances are absolute, so costs are scaled to make the one to beat this large.
SCALE = 1e4
TOLERANCE = 1e-6
PIVOTS_PER_COLUMN = 10


@dataclass(frozen=True)
class Window:
    """A small problem whose first `roots` classes are wanted. Equal ones have equal answers."""

    options: tuple[tuple[Option, ...], ...]
    roots: int


def beat(window: Window, bound: int, relaxations: int) -> dict[int, int]:
    """The cheapest solution below `bound` that so many relaxations find; empty if none.

    This is depth-first branch and bound over HiGHS's simplex. HiGHS's own search has no counted
    limit on its work at the root, and would need a variable for each class's rank to bar cycles.
    """
    # A thread's first solve fixes HiGHS's thread count for all its later ones, the user's too.
    # An executor would refuse the work once the main thread has ended.
    answer: Future[dict[int, int]] = Future()

    def search() -> None:
        try:
            answer.set_result(_branch_and_bound(window, bound, relaxations))
        except BaseException as error:
            answer.set_exception(error)

    thread = threading.Thread(target=search, name="eggfuse-highs")
    thread.start()
    thread.join()
    return answer.result()


def _branch_and_bound(window: Window, bound: int, relaxations: int) -> dict[int, int]:
    relaxation = _Relaxation(window, bound)
    best: dict[int, int] = {}
    branches: list[dict[int, float]] = [{}]
    for _ in range(relaxations):
        if not branches:
            break
        fixed = branches.pop()
        values = relaxation.solve(fixed, bound)
        if values is None:
            continue
        choice = relaxation.round(values)
        chosen = [options[index] for options, index in zip(window.options, choice, strict=True)]
        groups = components([children for _, children in chosen], range(window.roots))
        cycles = [group for group in groups if len(group) > 1]
        for cycle in cycles:
            relaxation.forbid(cycle)
        cost = sum(chosen[group[0]][0] for group in groups)
        if not cycles and cost < bound:
            best, bound = {eclass: choice[eclass] for (eclass,) in groups}, cost
        column = relaxation.undecided(values)
        if column is not None:
            branches += [fixed | {column: 0.0}, fixed | {column: 1.0}]
        elif cycles:
            branches.append(fixed)
    return best


class _Relaxation:
    """The linear program: a column for each class (is it made?), then one for each option."""

    def __init__(self, window: Window, bound: int) -> None:
        self._options = window.options
        self._starts = list(accumulate(map(len, window.options), initial=len(window.options)))
        width = self._starts[-1]
        self._scale = SCALE / bound
        self._fixed: dict[int, float] = {}
        self._highs = highs = highspy.Highs()
        highs.setOptionValue("output_flag", False)
        highs.setOptionValue("solver", "simplex")
        highs.setOptionValue("threads", 1)
        highs.setOptionValue("parallel", "off")
        highs.setOptionValue("random_seed", 0)
        highs.setOptionValue("presolve", "off")
        highs.setOptionValue("simplex_iteration_limit", PIVOTS_PER_COLUMN * width)

        costs = [0.0] * len(window.options)
        costs += [min(cost, 2 * bound) for options in window.options for cost, _ in options]
        lower = np.zeros(width)
        lower[: window.roots] = 1
        highs.addVars(width, lower, np.ones(width))
        prices = np.array(costs, np.float64) * self._scale
        highs.changeColsCost(width, np.arange(width, dtype=np.int32), prices)

        makes = []
        reads: list[list[int]] = []
        for eclass, options in enumerate(window.options):
            makes.append([eclass, *range(self._starts[eclass], self._starts[eclass + 1])])
            # One row for all of a class's options that read a child is tighter than one for each.
            rows: dict[int, list[int]] = {}
            for column, (_, children) in enumerate(options, self._starts[eclass]):
                for child in children:
                    if child >= window.roots:
                        rows.setdefault(child, [child]).append(column)
            reads += rows.values()
        self._add_rows(makes, 0.0)
        self._add_rows(reads, -np.inf)

    def _add_rows(self, rows: Sequence[Sequence[int]], lower: float) -> None:
        """Require of each row that its later columns less its first lie in `lower` to zero."""
        starts = np.array([*accumulate(map(len, rows), initial=0)], np.int32)
        columns = np.fromiter(chain.from_iterable(rows), np.int32)
        signs = np.ones(len(columns))
        signs[starts[:-1]] = -1
        bounds = np.full(len(rows), lower), np.zeros(len(rows))
        self._highs.addRows(len(rows), *bounds, len(columns), starts[:-1], columns, signs)

    def forbid(self, cycle: Sequence[int]) -> None:
        """Require that some class of `cycle` reads none of the others."""
        members = set(cycle)
        columns = [
            column
            for eclass in cycle
            for column, (_, children) in enumerate(self._options[eclass], self._starts[eclass])
            if not members.isdisjoint(children)
        ]
        indices = np.array(columns, np.int32)
        self._highs.addRow(-np.inf, len(cycle) - 1, len(columns), indices, np.ones(len(columns)))

    def solve(self, fixed: dict[int, float], bound: int) -> NDArray[np.float64] | None:
        """The optimum with some columns fixed, unless it cannot beat `bound` or work runs out."""
        highs = self._highs
        for column in self._fixed:
            highs.changeColBounds(column, 0.0, 1.0)
        for column, value in fixed.items():
            highs.changeColBounds(column, value, value)
        self._fixed = fixed
        cutoff = bound * self._scale - TOLERANCE
        highs.setOptionValue("objective_bound", cutoff)
        highs.run()
        if highs.getModelStatus() != highspy.HighsModelStatus.kOptimal:
            return None
        if highs.getObjectiveValue() >= cutoff:
            return None
        return np.array(highs.getSolution().col_value)

    def round(self, values: NDArray[np.float64]) -> list[int]:
        """Each class's option of greatest weight."""
        weights = values.tolist()
        spans = [weights[start:stop] for start, stop in pairwise(self._starts)]
        return [span.index(max(span)) for span in spans]

    def undecided(self, values: NDArray[np.float64]) -> int | None:
        """The column to branch on. Whether a class is made settles more than how it is made."""
        doubts = np.minimum(values, 1 - values)
        for candidates in doubts[: len(self._options)], doubts:
            column = int(candidates.round(6).argmax())
            if candidates[column] > TOLERANCE:
                return column
        return None
