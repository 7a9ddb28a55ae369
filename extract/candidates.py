"""Lists, for each tensor and layout, the few whole kernels that are worth choosing among.

The groups that fusion allows are exponentially many. As in technology mapping, each class keeps
only its best group of each kind, and its readers extend those. Every candidate gets the target's
true price, so the choice among them is a plain DAG extraction with additive costs.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from eggfuse.egraph.alternatives import (
    KIND_OF_ROLE,
    PACKED,
    ROW_MAJOR,
    Alternatives,
    ENode,
    Fused,
    Layout,
)
from eggfuse.egraph.operators import indexing, sources
from eggfuse.egraph.term import Role, in_order
from eggfuse.extract.acyclic import usable_nodes
from eggfuse.extract.groups import Group, Grouper
from eggfuse.extract.plan import CostModel, Kernel, copy_kernel

Place = tuple[int, Layout]

_LARGEST_GROUP = 64
_MOST_OPERANDS_VARIED = 4
_MOST_LAYOUT_CHOICES = 4


class Candidate(NamedTuple):
    kernel: Kernel
    operands: tuple[Place, ...]
    seconds: float
    members: Mapping[int, ENode]


class Candidates:
    def __init__(self, alternatives: Alternatives, costs: CostModel) -> None:
        self._classes = alternatives.classes
        self._costs = costs
        self._prices: dict[Kernel, float] = {}
        self._grouper = Grouper(self._classes)
        roots = [alternatives.class_of[root] for root in alternatives.graph.roots]
        self._nodes = usable_nodes(self._classes, roots)
        self._readers = self._readers_as_written(roots)
        self._groups: dict[int, list[Group]] = {}  # every group that ends in the class
        self._kept: dict[int, list[Group]] = {}  # those that its readers may extend
        self._scores: dict[Group, float] = {}
        self._own: dict[Place, float] = {}  # what storing it costs, with all that only it needs
        self._priced: dict[tuple[Group, Layout], list[Candidate]] = {}
        for number in self._nodes:
            if self.is_given((number, ROW_MAJOR)):
                self._settle_given(number)
            else:
                self._settle(number)

    def is_given(self, place: Place) -> bool:
        """Whether it is in memory before the call starts."""
        eclass = self._classes[place[0]]
        is_input = any(node.term.op is sources.input_ for node in eclass.nodes)
        return eclass.constant is not None or (is_input and place[1] == ROW_MAJOR)

    def at(self, place: Place) -> list[Candidate]:
        number, layout = place
        found = [each for group in self._groups[number] for each in self._kernels(group, layout)]
        for other in self._layouts(number):
            if other != layout:
                kernel = copy_kernel(self._classes[number].term.type, other, layout)
                found.append(Candidate(kernel, ((number, other),), self._price(kernel), {}))
        return found

    def _readers_as_written(self, roots: Sequence[int]) -> dict[int, set[int]]:
        """Who reads each class in the model itself, looking through views. -1 is the caller."""
        readers: dict[int, set[int]] = defaultdict(set, {root: {-1} for root in roots})
        for number in reversed(in_order(roots, lambda number: self._nodes[number][0].children)):
            for child in self._nodes[number][0].children:
                readers[child] |= readers[number] if self._is_view(number) else {number}
        return readers

    def _is_view(self, number: int) -> bool:
        return self._classes[number].term.op.role is Role.VIEW

    def _is_shared(self, number: int) -> bool:
        return len(self._readers[number]) > 1 and not self._is_view(number)

    def _layouts(self, number: int) -> list[Layout]:
        eclass = self._classes[number]
        if eclass.constant is not None:
            return [PACKED if PACKED in eclass.layouts else ROW_MAJOR]
        return [layout for layout in eclass.layouts if layout != PACKED]

    def _price(self, kernel: Kernel) -> float:
        if kernel not in self._prices:
            self._prices[kernel] = self._costs.price(kernel)
        return self._prices[kernel]

    def _settle_given(self, number: int) -> None:
        self._groups[number], self._kept[number] = [], []
        for layout in self._layouts(number):
            given = self.is_given((number, layout))
            self._own[number, layout] = 0 if given else self.at((number, layout))[0].seconds
        # A constant that only repeats itself is cheaper to make in the kernel than to read.
        for node in self._nodes[number]:
            if node.term.op in (sources.full, indexing.broadcast):
                inner = [self._kept[child][0] for child in node.children if self._kept[child]]
                self._kept[number] = [self._join(number, node, inner)]

    def _settle(self, number: int) -> None:
        groups: dict[object, Group] = {}
        for node in self._nodes[number]:
            for inner in self._ways_to_read(node):
                group = self._join(number, node, inner)
                if len(group.members) <= _LARGEST_GROUP or not inner:
                    groups.setdefault((group.body, group.leaves), group)
                    if node.term.op.role is Role.VIEW:
                        self._scores[group] = self._view_score(group, inner)
        layouts = self._layouts(number)
        best: dict[object, tuple[float, Group]] = {}
        own = dict.fromkeys(layouts, math.inf)
        copying = self._price(copy_kernel(self._classes[number].term.type))
        for group, layout in itertools.product(groups.values(), layouts):
            # Most views are never stored, so they are priced only if a plan asks for that.
            lazy = group.members[number].term.op.role is Role.VIEW and self._is_view(number)
            if lazy:
                score = self._scores[group]
            else:
                score = min(map(self._score, self._kernels(group, layout)), default=math.inf)
            own[layout] = min(
                own[layout], score + (copying if lazy and group.kind is Fused.VIEW else 0)
            )
            slot = (group.kind, layout) if group.kind is not Fused.VIEW else group.leaves
            if score < best.get(slot, (math.inf,))[0]:
                best[slot] = score, group
        kept: dict[Group, float] = {}
        for score, group in sorted(best.values(), key=lambda scored: scored[0]):
            kept.setdefault(group, score)
        self._scores.update(kept)
        self._kept[number] = list(kept)
        self._groups[number] = list(kept if self._is_view(number) else groups.values())
        for layout in layouts:
            self._own[number, layout] = min(own[layout], min(own.values()) + 2 * copying)

    def _join(self, number: int, node: ENode, inner: Sequence[Group]) -> Group:
        """What one operand computes, the others use too, rather than load."""
        choices = {number: node}
        for group in inner:
            choices = {**group.members, **choices}
        kind = max([KIND_OF_ROLE.get(node.term.op.role, Fused.ATTENTION), *(g.kind for g in inner)])
        return self._grouper.group(number, kind, choices)

    def _ways_to_read(self, node: ENode) -> Iterator[list[Group]]:
        """A few telling choices of which operands to compute in the kernel, and how."""
        role = node.term.op.role
        options = {
            child: [
                group
                for group in self._kept[child]
                if (group.kind, role) in self._classes[child].inlines
            ]
            for child in node.children
        }

        def plain(child: int, rank: int = 0) -> Group | None:
            views: list[Group | None] = [g for g in options[child] if g.kind is Fused.VIEW]
            if not self._is_view(child) and self._classes[child].constant is None:
                views.insert(0, None)
            return views[min(rank, len(views) - 1)] if views else None

        def deepest(child: int, limit: Fused) -> Group | None:
            fitting = [group for group in options[child] if Fused.VIEW < group.kind <= limit]
            return max(fitting, key=lambda group: group.kind, default=plain(child))

        plainly = {child: plain(child) for child in options}
        pointwise = {child: deepest(child, Fused.POINTWISE) for child in options}
        ways = [plainly, {child: plain(child, 1) for child in options}, pointwise]
        ways.append({child: deepest(child, Fused.ROWS) for child in options})
        for child, groups in options.items() if len(options) <= _MOST_OPERANDS_VARIED else ():
            for group in groups:
                ways.append({**plainly, child: group})
                if group.kind is Fused.CONTRACTION:
                    ways.append({**pointwise, child: group})
            if role > Role.MOVE and self._classes[child].constant is None:
                ways.append({**plainly, child: None})
        distinct = dict.fromkeys(tuple(filter(None, way.values())) for way in ways)
        if sum(len(group.members) for group in next(iter(distinct))) >= _LARGEST_GROUP:
            distinct[()] = None
        return map(list, distinct)

    def _kernels(self, group: Group, layout: Layout) -> list[Candidate]:
        if (group, layout) not in self._priced:
            found = []
            for layouts in self._operand_layouts(group, layout):
                kernel = Kernel(group.body, group.parameters, layouts, layout)
                if (seconds := self._price(kernel)) < math.inf:
                    operands = tuple(zip(group.leaves, layouts, strict=True))
                    found.append(Candidate(kernel, operands, seconds, group.members))
            self._priced[group, layout] = found
        return self._priced[group, layout]

    def _operand_layouts(self, group: Group, layout: Layout) -> list[tuple[Layout, ...]]:
        if group.body.op.role is Role.OPAQUE:
            return [(ROW_MAJOR,) * len(group.leaves)] if layout == ROW_MAJOR else []
        offered = [self._layouts(leaf) for leaf in group.leaves]
        if math.prod(map(len, offered)) <= _MOST_LAYOUT_CHOICES:
            return list(itertools.product(*offered))
        uniform = dict.fromkeys([layout, *itertools.chain(*offered)])
        return list(
            dict.fromkeys(
                tuple(each if each in own else own[0] for own in offered) for each in uniform
            )
        )

    def _score(self, candidate: Candidate) -> float:
        """The price, with what only this kernel needs, less the shared tensors that it makes needless."""
        members = candidate.members
        score = candidate.seconds + sum(map(self._charge, candidate.operands))
        for number in list(members)[:-1]:
            if self._is_shared(number) and all(
                reader in members for reader in self._readers[number]
            ):
                score -= min(self._own[number, layout] for layout in self._layouts(number))
        return score

    def _charge(self, place: Place) -> float:
        """A shared tensor is stored anyway, but perhaps not in this layout."""
        number = place[0]
        if not self._is_shared(number):
            return self._own[place]
        return self._own[place] - min(self._own[number, layout] for layout in self._layouts(number))

    def _view_score(self, group: Group, inner: Sequence[Group]) -> float:
        if inner and inner[0].kind is not Fused.VIEW:
            return self._scores[inner[0]]
        return sum(
            min(self._charge((leaf, each)) for each in self._layouts(leaf)) for leaf in group.leaves
        )
