"""The extraction problem: choose one node for each needed class, with no cycle, at least cost."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from eggfuse.runtime.errors import Error


class ExtractionError(Error, ValueError):
    """An extraction problem is malformed or has no solution, or a choice does not solve it."""


class Unsolvable(ExtractionError):
    """No choice makes the class `root`."""

    def __init__(self, root: int | str) -> None:
        super().__init__(root)
        self.root = root

    def __str__(self) -> str:
        return (
            f"Root class {self.root!r} cannot be made: each of its nodes has infinite cost, "
            "or leads to a cycle or to a class with no node."
        )


class Node(NamedTuple):
    """One way to make a class from its `children`. A node of infinite cost is never chosen."""

    cost: float
    children: tuple[int, ...]


@dataclass(frozen=True)
class Problem:
    """Classes of alternative nodes, each named by its index, and the classes that are wanted.

    A choice maps a class to the index of one of its nodes.
    """

    classes: Sequence[Sequence[Node]]
    roots: Sequence[int]

    def validate(self) -> None:
        """Raise unless every root and child is a class and every cost is zero or more."""
        known = range(len(self.classes))
        for root in self.roots:
            if root not in known:
                raise ExtractionError(f"Root {root} is not one of the {len(known)} classes.")
        for eclass, nodes in enumerate(self.classes):
            for index, (cost, children) in enumerate(nodes):
                if not cost >= 0:
                    raise ExtractionError(
                        f"Node {index} of class {eclass} costs {cost}; a cost must be zero or more."
                    )
                for child in children:
                    if child not in known:
                        raise ExtractionError(
                            f"Node {index} of class {eclass} reads {child}, "
                            f"which is not one of the {len(known)} classes."
                        )

    def reached(self, choice: Mapping[int, int]) -> dict[int, int]:
        """The part of `choice` that the roots need, children first. Raises on a gap or a cycle."""
        done: dict[int, int] = {}
        entered: set[int] = set()
        path: list[tuple[int, Iterator[int]]] = [(-1, iter(self.roots))]
        while path:
            for child in path[-1][1]:
                if child in done:
                    continue
                if child in entered:
                    raise ExtractionError(f"The choice has a cycle through class {child}.")
                if choice.get(child, -1) not in range(len(self.classes[child])):
                    raise ExtractionError(f"The choice needs class {child} but has no node of it.")
                entered.add(child)
                path.append((child, iter(self.classes[child][choice[child]].children)))
                break
            else:
                eclass, _ = path.pop()
                if path:
                    done[eclass] = choice[eclass]
        return done

    def cost(self, choice: Mapping[int, int]) -> float:
        """The sum of the chosen nodes that the roots need, each paid once."""
        needed = self.reached(choice)
        return math.fsum(self.classes[eclass][index].cost for eclass, index in needed.items())


def components(successors: Sequence[Iterable[int]], roots: Iterable[int]) -> list[list[int]]:
    """The strongly connected components that `roots` reach, children first (Tarjan)."""
    finished = len(successors) + 1
    low = [0] * len(successors)
    found: list[list[int]] = []
    unplaced: list[int] = []
    path: list[tuple[int, int, Iterator[int]]] = [(-1, 0, iter(roots))]
    while True:
        vertex, position, rest = path[-1]
        for child in rest:
            if not low[child]:
                unplaced.append(child)
                low[child] = len(unplaced)
                path.append((child, len(unplaced), iter(successors[child])))
                break
            if position and low[child] < low[vertex]:
                low[vertex] = low[child]
        else:
            path.pop()
            if not path:
                return found
            if low[vertex] == position:
                found.append(unplaced[position - 1 :])
                del unplaced[position - 1 :]
                for member in found[-1]:
                    low[member] = finished
            else:
                parent = path[-1][0]
                low[parent] = min(low[parent], low[vertex])
