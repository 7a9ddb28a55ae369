"""Guesses which tensors a good plan computes, and who reads each, before any kernel is priced.

Whether to compute a tensor inside its reader depends on whether others need it too, and that
depends on the algebraic form: the model's own form is a poor guide once a slice has moved. So a
first extraction counts arithmetic and elements. It only steers which kernels get priced.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from eggfuse.egraph.alternatives import EClass, ENode
from eggfuse.egraph.term import Role, Term
from eggfuse.egraph.work import MULTIPLY_ADDS_AN_ELEMENT, multiply_adds
from eggfuse.extract.solver.problem import Node, Problem
from eggfuse.extract.solver.search import solve_greedily
from eggfuse.runtime import dims

CALLER = -1
_MOST_READERS = 8


def work(term: Term) -> float:
    """A measure of one operator's cost that knows no machine."""
    if term.op.role in (Role.VIEW, Role.SOURCE):
        return 1
    moved = sum(dims.example(each.type.elements) for each in (term, *term.operands))
    return 1 + moved + multiply_adds(term) / MULTIPLY_ADDS_AN_ELEMENT


class Sharing:
    """`nodes` lists the classes operands first."""

    def __init__(
        self, classes: Mapping[int, EClass], nodes: Mapping[int, list[ENode]], roots: Sequence[int]
    ) -> None:
        places = {number: place for place, number in enumerate(nodes)}
        options = [
            [Node(0, ())]
            if classes[number].constant is not None
            else [Node(work(n.term), tuple(places[c] for c in n.children)) for n in nodes[number]]
            for number in nodes
        ]
        choice = solve_greedily(Problem(options, [places[root] for root in roots]))
        self.expected = {number for number in nodes if places[number] in choice}
        extra: list[float] = []  # what it would add to the guessed plan
        self._likely: dict[int, ENode] = {}
        for number, place in places.items():
            costs = [cost + sum(extra[c] for c in children) for cost, children in options[place]]
            index = choice.get(place, costs.index(min(costs)))
            self._likely[number] = nodes[number][index]
            extra.append(0 if place in choice else costs[index])
        self.readers: dict[int, set[int]] = defaultdict(set, {root: {CALLER} for root in roots})
        for number in reversed(places):
            for child in self._likely[number].children:
                if number in self.expected or child not in self.expected:
                    self.readers[child] |= (
                        self.readers[number] if self.is_view(number) else {number}
                    )

    def is_view(self, number: int) -> bool:
        return self._likely[number].term.op.role is Role.VIEW

    def is_shared(self, number: int) -> bool:
        """Whether it will be stored anyway, unless one kernel holds all of its readers."""
        several = len(self.readers[number]) > 1 and not self.is_view(number)
        return several and number in self.expected

    def is_unlikely_and_shared(self, number: int) -> bool:
        return len(self.readers[number]) > 1 and number not in self.expected

    def is_stored(self, number: int) -> bool:
        """Whether it is shared among readers that no epilogue can hold together."""
        readers = self.readers[number]
        return self.is_shared(number) and (
            CALLER in readers
            or any(self._likely[each].term.op.role >= Role.CONTRACTION for each in readers)
        )

    def is_popular(self, number: int) -> bool:
        """Whether so many read it that none should compute it for itself."""
        return len(self.readers[number]) > _MOST_READERS
