"""Choose for a whole graph by dynamic programming from its roots down.

At any point in a topological order, all that matters about the choices above is the frontier: the
set of classes below that they need. Deep, narrow graphs have few good frontiers, so this finds
changes that only pay when many classes make them together, however far those stretch.
"""

from collections.abc import Sequence
from typing import TypeAlias

from eggfuse.extract.solver.presolve import Core

# Pruning keeps this many frontiers for their cost, and at most three times as many in all.
BEAM = 16
# With more classes in doubt than this, the search commits to its best frontier and starts afresh.
# Longer bit sets would make the time quadratic in a graph's width.
WIDTH = 512

Trail: TypeAlias = "tuple[int, int, Trail] | None"
"""The last class decided, its option, and the decisions before it."""

Frontiers: TypeAlias = dict[int, tuple[int, Trail]]
"""For each frontier, as a bit set, the least estimate that reaches it and how."""


class _Bits(dict[int, int]):
    """A bit for each class in doubt, given on first use. Reusing them keeps bit sets short."""

    def __init__(self) -> None:
        self._spare: list[int] = []

    def __missing__(self, eclass: int) -> int:
        self[eclass] = bit = self._spare.pop() if self._spare else 1 << len(self)
        return bit

    def release(self, eclass: int) -> None:
        if eclass in self:
            self._spare.append(self.pop(eclass))


def sweep(core: Core, order: Sequence[int], guesses: Sequence[int]) -> dict[int, int]:
    """A solution whose options read only classes earlier in `order`. Each class must have one.

    Frontiers are ranked by their cost so far plus `guesses` for their classes. The guesses matter
    only to pruning: where the beam holds every frontier, the solution is the best for this order.
    """
    certain = set(core.roots)
    decided = [False] * len(core.options)
    bits = _Bits()
    frontiers: Frontiers = {0: (0, None)}
    for eclass in reversed(order):
        decided[eclass] = True
        bit = bits.get(eclass, 0)
        needing = list(frontiers) if eclass in certain else [f for f in frontiers if f & bit]
        moves = []
        for index, (cost, children) in enumerate(core.options[eclass] if needing else ()):
            reads = 0
            for child in children:
                if decided[child]:
                    break
                if child not in certain:
                    reads |= bits[child]
                    cost += guesses[child]
            else:
                moves.append((index, cost - guesses[eclass], reads, children))
        for frontier, (estimate, trail) in [(f & ~bit, frontiers.pop(f)) for f in needing]:
            for index, cost, reads, children in moves:
                total = estimate + cost
                if frontier & reads:
                    for child in children:
                        if frontier & bits.get(child, 0):
                            total -= guesses[child]
                rival = frontiers.get(frontier | reads)
                if rival is None or total < rival[0]:
                    frontiers[frontier | reads] = total, (eclass, index, trail)
        bits.release(eclass)
        if len(bits) > WIDTH:
            best = min(frontiers, key=lambda frontier: frontiers[frontier][0])
            certain.update(member for member, bit in bits.items() if best & bit)
            frontiers, bits = {0: frontiers[best]}, _Bits()
        elif len(frontiers) > 4 * BEAM:
            frontiers = _prune(frontiers)

    solution = {}
    _, trail = frontiers[0]
    while trail:
        eclass, index, trail = trail
        solution[eclass] = index
    return solution


def _prune(frontiers: Frontiers) -> Frontiers:
    """Keep the cheapest frontiers, and the cheapest with and without each class.

    A change that invests early, such as in a merged matmul, looks dear until its last reader has
    switched. By cost alone it would be crowded out by combinations of trifles.
    """
    kept: Frontiers = {}
    in_some, in_all = 0, -1
    for frontier in sorted(frontiers, key=lambda frontier: frontiers[frontier][0]):
        if len(kept) < BEAM or frontier & ~in_some or in_all & ~frontier:
            kept[frontier] = frontiers[frontier]
            in_some |= frontier
            in_all &= frontier
            if len(kept) == 3 * BEAM:
                break
    return kept
