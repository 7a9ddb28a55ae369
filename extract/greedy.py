"""Bottom-up choices, each made from one number for a class so that depth costs nothing extra."""

import heapq
from collections.abc import Callable, Iterable, Sequence

from eggfuse.extract.presolve import Core

Combine = Callable[[Iterable[float]], float]


def critical_path(core: Core) -> list[int]:
    """Minimise the dearest path to each class, which never counts a shared value twice."""
    return _bottom_up(core, max, [1.0] * len(core.options))


def area_flow(core: Core, fan_outs: Sequence[float]) -> list[int]:
    """Minimise each class's cost when a child's is split among its expected readers.

    A class with infinite fan-out is free to read.
    """
    return _bottom_up(core, sum, fan_outs)


def _bottom_up(core: Core, combine: Combine, fan_outs: Sequence[float]) -> list[int]:
    choice = [0] * len(core.options)
    shares = [0.0] * len(core.options)
    share = shares.__getitem__

    def total(eclass: int, index: int) -> float:
        cost, children = core.options[eclass][index]
        # The cap keeps sums finite where a tree's cost doubles at every layer.
        return min(cost + combine(map(share, children)), 1e300) if children else cost

    def settle_cycles(group: range) -> None:
        """Settle the cheapest class whose children are settled, so no cycle can form (Knuth)."""
        readers: dict[int, list[tuple[int, int]]] = {eclass: [] for eclass in group}
        missing: dict[tuple[int, int], int] = {}
        ready: list[tuple[float, int, int]] = []
        for eclass in group:
            for index, (_, children) in enumerate(core.options[eclass]):
                inside = [child for child in children if child in group]
                missing[eclass, index] = len(inside)
                for child in inside:
                    readers[child].append((eclass, index))
                if not inside:
                    heapq.heappush(ready, (total(eclass, index), eclass, index))
        while ready:
            value, eclass, index = heapq.heappop(ready)
            if eclass in readers:
                choice[eclass], shares[eclass] = index, value / fan_outs[eclass]
                for reader in readers.pop(eclass):
                    missing[reader] -= 1
                    if not missing[reader] and reader[0] in readers:
                        heapq.heappush(ready, (total(*reader), *reader))

    for eclass, (options, group) in enumerate(zip(core.options, core.groups, strict=True)):
        if len(group) == 1:
            totals = [
                cost + combine(map(share, reads)) if reads else cost for cost, reads in options
            ]
            value = min(totals)
            choice[eclass] = totals.index(value)
            shares[eclass] = min(value, 1e300) / fan_outs[eclass]
        elif eclass == group.start:
            settle_cycles(group)
    return choice
