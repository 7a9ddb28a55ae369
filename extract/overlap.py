"""Orders work on units that run at the same time, and moves work to those that would stand idle.

The solver minimises a sum, so it gives each kernel to the unit that is fastest at it. A slower unit
is the better place if it is free meanwhile, which only the length of a whole schedule shows.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from eggfuse.extract.solver.problem import ExtractionError, Problem

HOST = ""

_DEEPEST_DETOUR = 4  # kernels, such as the pads and changes of layout around a launch
_MOST_JOBS_SCHEDULED = 500_000  # over all trials


class Job(NamedTuple):
    unit: str
    seconds: float
    needs: tuple[int, ...]  # earlier jobs


def schedule(jobs: Sequence[Job]) -> tuple[list[int], float]:
    """The order in which the host takes the jobs up, and when the last one ends.

    It is the best of three list schedules. The host cannot start a device while it is at work
    itself, so it may do better to feed the devices first, or even to stand idle for them.
    """
    readers: list[list[int]] = [[] for _ in jobs]
    ahead, feeding = [0.0] * len(jobs), [0.0] * len(jobs)  # paths, in all and on devices alone
    for number, job in reversed(list(enumerate(jobs))):
        for paths, own in ((ahead, job.seconds), (feeding, job.seconds * (job.unit != HOST))):
            paths[number] = own + max((paths[each] for each in readers[number]), default=0)
        for need in job.needs:
            readers[need].append(number)
    longest_first = [(-each, 0.0) for each in ahead]
    devices_first = [(-a, -b) for a, b in zip(feeding, ahead, strict=True)]
    ways = (longest_first, False), (devices_first, False), (devices_first, True)
    return min((_listed(jobs, readers, *each) for each in ways), key=lambda found: found[1])


def _listed(
    jobs: Sequence[Job],
    readers: Sequence[Sequence[int]],
    ranks: Sequence[tuple[float, float]],
    patient: bool,
) -> tuple[list[int], float]:
    """The host starts a job on each idle device, and only then does one of its own."""
    missing = [len(job.needs) for job in jobs]
    ready: dict[str, list[tuple[tuple[float, float], int]]] = defaultdict(list)
    running: dict[str, tuple[float, int]] = {}
    order, now, unstarted = list[int](), 0.0, sum(job.unit != HOST for job in jobs)
    freed = [number for number, job in enumerate(jobs) if not job.needs]
    while True:
        for number in freed:
            heapq.heappush(ready[jobs[number].unit], (ranks[number], number))
        idle = [unit for unit, waiting in ready.items() if waiting and unit not in running]
        for unit in sorted(idle, key=lambda unit: (unit == HOST, ready[unit][0])):
            number = ready[unit][0][1]
            end = now + jobs[number].seconds
            starves = running and unstarted and min(running.values())[0] < (now + end) / 2
            if not (patient and unit == HOST and starves):
                order.append(heapq.heappop(ready[unit])[1])
                running[unit], unstarted = (end, number), unstarted - (unit != HOST)
        if not running:
            return order, now
        now, _ = running[HOST] if HOST in running else min(running.values())
        freed = []
        for unit in [unit for unit, (end, _) in running.items() if end <= now]:
            for reader in readers[running.pop(unit)[1]]:
                missing[reader] -= 1
                freed += [reader] * (not missing[reader])


def balance(
    problem: Problem, choice: Mapping[int, int], unit: Callable[[int, int], str]
) -> dict[int, int]:
    """A choice whose schedule is no longer. `unit` says where a class's node runs."""

    def length(choice: Mapping[int, int]) -> float:
        places = {eclass: place for place, eclass in enumerate(choice)}
        jobs = []
        for eclass, index in choice.items():
            cost, children = problem.classes[eclass][index]
            jobs.append(Job(unit(eclass, index), cost, tuple(map(places.__getitem__, children))))
        return schedule(jobs)[1]

    best = problem.reached(choice)
    shortest, trials, improving = length(best), _MOST_JOBS_SCHEDULED // (len(best) + 1), True
    while improving:
        improving = False
        # The largest first, as in packing bins.
        for eclass in sorted(best, key=lambda each: -problem.classes[each][best[each]].cost):
            for move in _moves(problem, best, eclass, unit) if eclass in best else ():
                if (trials := trials - 1) < 0:
                    return best
                try:
                    tried = problem.reached(best | move)
                except ExtractionError:  # it reads its own result
                    continue
                if (found := length(tried)) < shortest * (1 - 1e-9):
                    best, shortest, improving = tried, found, True
    return best


def _moves(
    problem: Problem, choice: Mapping[int, int], eclass: int, unit: Callable[[int, int], str]
) -> Iterator[dict[int, int]]:
    """For each other set of units, the cheapest way for them to make the class."""

    def made(eclass: int, index: int, path: tuple[int, ...]) -> tuple[float, dict[int, int]]:
        total, children = problem.classes[eclass][index]
        added, path = {eclass: index}, (*path, eclass)
        for child in children:
            if child in path or (child not in choice and len(path) > _DEEPEST_DETOUR):
                return math.inf, {}
            if child not in choice:
                ways = (made(child, each, path) for each in range(len(problem.classes[child])))
                cost, more = min(ways, key=lambda way: way[0], default=(math.inf, {}))
                total, added = total + cost, more | added
        return total, added

    cheapest: dict[frozenset[str], dict[int, int]] = {}
    ways = [made(eclass, index, ()) for index in range(len(problem.classes[eclass]))]
    for cost, added in sorted(ways, key=lambda way: way[0]):
        if cost < math.inf:
            cheapest.setdefault(frozenset(unit(*each) for each in added.items()) - {HOST}, added)
    cheapest.pop(frozenset([unit(eclass, choice[eclass])]) - {HOST}, None)
    return iter(cheapest.values())
