"""Solve an extraction problem: greedy choices, then local search."""

import math
from collections.abc import Mapping

from eggfuse.extract.greedy import area_flow, critical_path
from eggfuse.extract.local import Selection
from eggfuse.extract.presolve import Presolved
from eggfuse.extract.problem import Problem


def solve(problem: Problem, start: Mapping[int, int] | None = None) -> dict[int, int]:
    """Choose a node for each class that the roots need, listed children first.

    The result has no cycle, costs no more than `start`, and is the same on every run.
    """
    problem.validate()
    start = None if start is None else problem.reached(start)
    presolved = Presolved(problem)
    core = presolved.core
    choices = [critical_path(core)]
    choices.append(area_flow(core, [max(count, 1) for count in core.references(choices[0])]))
    if start is not None and problem.cost(start) < math.inf:
        choices.append(presolved.narrow(start, choices[0]))
    selections = [Selection(core, choice) for choice in choices]
    for selection in selections:
        selection.descend()
    found = presolved.widen(min(selections, key=Selection.cost).choice)
    return found if start is None else min(start, found, key=problem.cost)
