"""Groups of e-nodes that could be one kernel, and the kernels that they become."""

from collections.abc import Mapping
from dataclasses import dataclass

from eggfuse.egraph.alternatives import EClass, ENode, Fused
from eggfuse.egraph.term import Term
from eggfuse.extract.plan import parameter


@dataclass(frozen=True, eq=False)
class Group:
    """`members` gives a node for each class that the kernel computes; it loads the `leaves`."""

    kind: Fused
    members: Mapping[int, ENode]
    leaves: tuple[int, ...]
    body: Term
    parameters: tuple[Term, ...]


class Grouper:
    """Builds groups. Those of one shape share a body, which is built once."""

    def __init__(self, classes: Mapping[int, EClass]) -> None:
        self._classes = classes
        self._bodies: dict[object, tuple[Term, tuple[Term, ...]]] = {}

    def group(self, root: int, kind: Fused, choices: Mapping[int, ENode]) -> Group:
        members: dict[int, ENode] = {}
        places: dict[int, int] = {}
        shape: list[object] = []

        def visit(number: int) -> int:
            if number not in places:
                node = choices.get(number)
                if node is None:
                    eclass = self._classes[number]
                    shape.append((eclass.term.type, eclass.constant is not None))
                else:
                    shape.append((node.term.op, node.term.label, *map(visit, node.children)))
                    members[number] = node
                places[number] = len(places)
            return places[number]

        visit(root)
        leaves = tuple(number for number in places if number not in members)
        key = tuple(shape)
        if key not in self._bodies:
            self._bodies[key] = self._build(root, members, leaves)
        return Group(kind, members, leaves, *self._bodies[key])

    def _build(
        self, root: int, members: Mapping[int, ENode], leaves: tuple[int, ...]
    ) -> tuple[Term, tuple[Term, ...]]:
        terms = {}
        for place, number in enumerate(leaves):
            eclass = self._classes[number]
            terms[number] = parameter(place, eclass.term.type, eclass.constant is not None)
        parameters = tuple(terms.values())
        for number, node in members.items():
            terms[number] = node.term.with_operands(terms[child] for child in node.children)
        return terms[root], parameters
