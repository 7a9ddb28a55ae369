"""Orders an e-graph's classes operands first, dropping the nodes that would close a cycle."""

from collections.abc import Iterable, Mapping

from eggfuse.egraph.alternatives import EClass, ENode
from eggfuse.egraph.term import in_order


def usable_nodes(classes: Mapping[int, EClass], roots: Iterable[int]) -> dict[int, list[ENode]]:
    """Classes on a common cycle go by age, which always keeps each one's oldest node."""

    def children(number: int) -> list[int]:
        return [child for node in classes[number].nodes for child in node.children]

    finished = in_order(roots, children)
    parents: dict[int, list[int]] = {number: [] for number in finished}
    for number in finished:
        for child in children(number):
            parents[child].append(number)
    # Kosaraju's second pass, which meets the strongly connected components readers first.
    component: dict[int, int] = {}
    for rank, start in enumerate(reversed(finished)):
        if start not in component:
            for member in in_order(
                [start], lambda n: [p for p in parents[n] if p not in component]
            ):
                component[member] = rank
    usable: dict[int, list[ENode]] = {}
    for number in sorted(finished, key=lambda number: (-component[number], number)):
        nodes = classes[number].nodes
        usable[number] = [node for node in nodes if all(child in usable for child in node.children)]
    return usable
