"""Tensors that may be read as slices of one merged result.

A merged contraction pays only if all of its siblings use it, so no one reader's score can rank it.
Groups are ranked without it, and each that is listed gets a variant that reads the slices.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from eggfuse.egraph.alternatives import EClass, ENode
from eggfuse.egraph.operators import indexing
from eggfuse.egraph.term import Role
from eggfuse.extract.groups import Group, Grouper, fusions

_LONGEST_PATH = 4  # of elementwise operators, between a slice and the kernel that takes them in

Choices = dict[int, ENode]


class Parts:
    def __init__(
        self, classes: Mapping[int, EClass], nodes: Mapping[int, list[ENode]], grouper: Grouper
    ) -> None:
        self._classes, self._grouper = classes, grouper
        self.other_nodes: dict[int, list[ENode]] = {}
        # For a class, and each merged class that it can come from, the nodes in between.
        self._paths: dict[int, dict[int, Choices]] = defaultdict(dict)
        self._slices: dict[int, dict[int, ENode]] = defaultdict(dict)
        for number, (first, *later) in nodes.items():
            self.other_nodes[number] = [first]
            for node in later:
                if self._is_part(first, node):
                    self._slices[number][node.children[0]] = node
                    self._paths[number][node.children[0]] = {number: node}
                else:
                    self.other_nodes[number].append(node)
            if first.term.op.role in (Role.ELEMENTWISE, Role.VIEW):
                self._extend(number, first)

    def variants(self, number: int, groups: Iterable[Group]) -> list[Group]:
        """Each group again, reading a merged result wherever it can."""
        found = [self._grouper.group(number, {number: n}) for n in self._slices[number].values()]
        for group in groups:
            changes: dict[int, Choices] = defaultdict(dict)
            for leaf in group.leaves:
                for merged, path in self._paths[leaf].items():
                    changes[merged].update(path)
            for member in group.members:
                for merged, node in self._slices[member].items():
                    changes[merged][member] = node
            found += [self._grouper.group(number, {**group.members, **x}) for x in changes.values()]
        distinct = {(group.body, group.leaves): group for group in found}.values()
        return [group for group in distinct if fusions(self._classes, group.members) is not None]

    def _is_part(self, first: ENode, node: ENode) -> bool:
        if node.term.op is not indexing.slice_ or first.term.op.role is Role.VIEW:
            return False
        merged = self._classes[node.children[0]].nodes[0]
        return merged.rule is not None and merged.rule == node.rule

    def _extend(self, number: int, node: ENode) -> None:
        joined: dict[int, Choices] = defaultdict(lambda: {number: node})
        for child in node.children:
            for merged, path in self._paths[child].items():
                joined[merged].update(path)
        for merged, path in joined.items():
            if len(path) <= _LONGEST_PATH + 1:
                self._paths[number].setdefault(merged, path)
