"""Bottom-up choices, each made from one number for a class so that depth costs nothing extra."""

import heapq
from collections.abc import Callable, Iterable, Sequence

from eggfuse.extract.solver.presolve import PROHIBITIVE, Core


def critical_path(core: Core) -> list[int]:
    """Minimise the dearest path to each class, which never counts a shared value twice."""
    return _bottom_up(core, max, [False] * len(core.options))


def area_flow(core: Core, shared: Sequence[bool]) -> list[int]:
    """Minimise the sum of the costs that flow into each class, where none leaves a `shared` one.

    Dividing a shared class's cost among its readers instead would pass on a fraction of all that
    lies below it, which in a deep graph drowns the differences between options.
    """
    return _bottom_up(core, sum, shared)


def _bottom_up(
    core: Core, combine: Callable[[Iterable[int]], int], shared: Sequence[bool]
) -> list[int]:
    choice = [0] * len(core.options)
    shares = [0] * len(core.options)
    share = shares.__getitem__

    def total(eclass: int, index: int) -> int:
        cost, children = core.options[eclass][index]
        return cost + combine(map(share, children)) if children else cost

    def settle(eclass: int, index: int, value: int) -> None:
        choice[eclass] = index
        # The cap keeps numbers short where a tree's cost doubles at every layer.
        shares[eclass] = 0 if shared[eclass] else min(value, PROHIBITIVE)

    def settle_cycles(group: range) -> None:
        """Settle the cheapest class whose children are settled, so no cycle can form (Knuth)."""
        readers: dict[int, list[tuple[int, int]]] = {eclass: [] for eclass in group}
        missing: dict[tuple[int, int], int] = {}
        ready: list[tuple[int, int, int]] = []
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
                settle(eclass, index, value)
                for reader in readers.pop(eclass):
                    missing[reader] -= 1
                    if not missing[reader] and reader[0] in readers:
                        heapq.heappush(ready, (total(*reader), *reader))

    for eclass, (options, group) in enumerate(zip(core.options, core.groups, strict=True)):
        if len(group) == 1:
            value, index = min([(total(eclass, index), index) for index in range(len(options))])
            settle(eclass, index, value)
        elif eclass == group.start:
            settle_cycles(group)
    return choice
