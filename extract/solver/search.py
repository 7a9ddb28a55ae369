"""Solve an extraction problem: greedy choices, local search, sweeps, then integer programs."""

import math
from collections.abc import Mapping, Sequence

from eggfuse.extract.solver.frontier import sweep
from eggfuse.extract.solver.greedy import area_flow, critical_path
from eggfuse.extract.solver.local import Selection
from eggfuse.extract.solver.orders import by_branch, by_level
from eggfuse.extract.solver.presolve import Core, Presolved
from eggfuse.extract.solver.problem import Problem
from eggfuse.extract.solver.windows import improve_windows


def solve(problem: Problem, start: Mapping[int, int] | None = None) -> dict[int, int]:
    """Choose a node for each class that the roots need, listed children first.

    The result has no cycle, costs no more than `start`, and is the same on every run.
    """
    problem.validate()
    start = None if start is None else problem.reached(start)
    presolved = Presolved(problem)
    core = presolved.core
    best = Selection(core, critical_path(core))
    if start is not None and problem.cost(start) < math.inf:
        best = _merge(Selection(core, presolved.narrow(start, best.choice)), best)
    found = presolved.widen(_search(core, best).choice)
    # The search rounds costs, so only the true ones can keep the promise.
    return found if start is None else min(start, found, key=problem.cost)


def solve_greedily(problem: Problem) -> dict[int, int]:
    """A quick answer: the greedy choices and local search alone."""
    presolved = Presolved(problem)
    core = presolved.core
    return presolved.widen(_descended(core, Selection(core, critical_path(core))).choice)


def _descended(core: Core, best: Selection) -> Selection:
    best.descend()
    # Sharing is estimated from a real plan: most of the readers on offer are never used.
    flow = Selection(core, area_flow(core, [count > 1 for count in best.references]))
    flow.descend()
    return _merge(best, flow)


def _search(core: Core, best: Selection) -> Selection:
    best = _descended(core, best)

    # Two orders and two kinds of guess, because each pair prunes what the other would keep.
    cheapest = [options[0][0] for options in core.options]
    best = _swept(best, by_level(best), cheapest)
    order = by_branch(best)
    best = _swept(best, order, best.cones(order))
    best.descend()

    improve_windows(best, by_level(best))
    return best


def _swept(best: Selection, order: Sequence[int], guesses: Sequence[int]) -> Selection:
    solution = sweep(best.core, order, guesses)
    choice = [solution.get(eclass, index) for eclass, index in enumerate(best.choice)]
    return _merge(best, Selection(best.core, choice))


def _merge(first: Selection, second: Selection) -> Selection:
    """The cheaper selection, with the parts of the other that are cheaper still."""
    cheaper, dearer = sorted((first, second), key=Selection.cost)
    cheaper.adopt(dearer)
    return cheaper
