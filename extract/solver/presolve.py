"""Shrink an extraction problem, keeping its optimum, into the form that the searches work on."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from eggfuse.extract.solver.problem import Node, Problem, Unsolvable, components

# Comparing a node with only the cheapest few of its class keeps huge classes linear.
RIVALS = 16
# Costs become whole numbers, so sums are exact and the unit does not matter. The least is this.
RESOLUTION = 2**24
# Larger costs are cut down to this, so that they can be scaled without overflow.
LARGEST = 1e200
# Dearer than any solution.
PROHIBITIVE = 10**250

Option = tuple[int, tuple[int, ...]]
"""A node as the searches see it: a whole-number cost, and children without repeats."""


@dataclass(frozen=True)
class Core:
    """The classes that leave something to decide, numbered children first where cycles allow.

    Every class can be made, and its options are sorted by cost. A choice is a list with an option
    for every class, needed or not, and has no cycle.
    """

    options: Sequence[Sequence[Option]]
    roots: Sequence[int]
    groups: Sequence[range]
    """For each class, its strongly connected component."""

    def references(self, choice: Sequence[int]) -> list[int]:
        """How often each class is read by the roots and the chosen options that they need."""
        counts = [0] * len(self.options)
        pending = list(self.roots)
        while pending:
            eclass = pending.pop()
            counts[eclass] += 1
            if counts[eclass] == 1:
                pending += self.options[eclass][choice[eclass]][1]
        return counts


class Presolved:
    """A problem's `core`, and the translation of choices between the two."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._free, usable = _usable(problem)
        for root in problem.roots:
            if root not in self._free and not usable[root]:
                raise Unsolvable(root)
        kept = [
            self._undominated(eclass, problem.classes[eclass], indices)
            for eclass, indices in enumerate(usable)
        ]
        roots = [root for root in dict.fromkeys(problem.roots) if root not in self._free]
        reads = [[child for _, _, children in nodes for child in children] for nodes in kept]
        self._classes: list[int] = []
        groups: list[range] = []
        for members in components(reads, roots):
            groups += [range(len(groups), len(groups) + len(members))] * len(members)
            self._classes += members
        self._kept = [kept[eclass] for eclass in self._classes]
        number = {eclass: index for index, eclass in enumerate(self._classes)}.__getitem__
        unit = min((cost for nodes in self._kept for cost, _, _ in nodes if cost), default=1.0)
        options = [
            [
                (round(min(cost / unit * RESOLUTION, LARGEST)), tuple(map(number, children)))
                for cost, _, children in nodes
            ]
            for nodes in self._kept
        ]
        self.core = Core(options, [number(root) for root in roots], groups)

    def _undominated(
        self, eclass: int, nodes: Sequence[Node], usable: Iterable[int]
    ) -> list[tuple[float, int, tuple[int, ...]]]:
        """Drop each node that costs and reads at least as much as another."""
        kept = []
        rivals: list[frozenset[int]] = []
        seen = set()
        free = self._free
        for (cost, children), index in sorted([(nodes[index], index) for index in usable]):
            needs = [child for child in children if child not in free]
            reads = frozenset(needs)
            if eclass in reads or reads in seen or any(map(reads.issuperset, rivals)):
                continue
            seen.add(reads)
            if len(rivals) < RIVALS:
                rivals.append(reads)
            kept.append((cost, index, tuple(dict.fromkeys(needs))))
        return kept

    def narrow(self, choice: Mapping[int, int], default: Sequence[int]) -> list[int]:
        """A choice for the core that is no dearer than a solution, completed from `default`."""
        narrowed = list(default)
        for position, eclass in enumerate(self._classes):
            if eclass in choice:
                reads = set(self._problem.classes[eclass][choice[eclass]].children)
                narrowed[position] = next(
                    index
                    for index, (_, _, children) in enumerate(self._kept[position])
                    if reads.issuperset(children)
                )
        return narrowed

    def widen(self, choice: Sequence[int]) -> dict[int, int]:
        """The solution of the problem that a choice for the core stands for."""
        rows = zip(self._classes, self._kept, choice, strict=True)
        chosen = {eclass: nodes[index][1] for eclass, nodes, index in rows}
        return self._problem.reached(self._free | chosen)


def _usable(problem: Problem) -> tuple[dict[int, int], list[list[int]]]:
    """The classes that can be had for nothing, each with its node; and the others' usable nodes."""
    readers: list[list[int]] = [[] for _ in problem.classes]
    owners: list[tuple[int, int, float]] = []
    missing: list[int] = []
    for eclass, nodes in enumerate(problem.classes):
        for index, (cost, children) in enumerate(nodes):
            if cost < math.inf:
                for child in children:
                    readers[child].append(len(owners))
                owners.append((eclass, index, cost))
                missing.append(len(children))

    free: dict[int, int] = {}
    usable: list[list[int]] = [[] for _ in problem.classes]
    ready = [node for node, count in enumerate(missing) if not count]

    def release(eclass: int) -> None:
        for reader in readers[eclass]:
            missing[reader] -= 1
            if not missing[reader]:
                ready.append(reader)

    for node in ready:
        eclass, index, cost = owners[node]
        if not cost and eclass not in free:
            free[eclass] = index
            release(eclass)
    for node in ready:
        eclass, index, _ = owners[node]
        if eclass not in free:
            usable[eclass].append(index)
            if len(usable[eclass]) == 1:
                release(eclass)
    return free, usable
