"""Offers the kernels around a large tensor as one, in which that tensor is never stored whole.

Such a group is too deep and too branched for the listing of candidates to reach, and no part of it
pays before the whole does. So it is found in a plan: a tensor that is much larger than its
neighbours, whatever reads or makes it, and all that lies between those.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from eggfuse.egraph.alternatives import Alternatives, ENode
from eggfuse.egraph.operators import ordering, sources
from eggfuse.egraph.term import Role, Term, in_order
from eggfuse.extract.candidates import Candidate, Place
from eggfuse.extract.holding import BULGE, LARGE_CACHES, at_large, holding
from eggfuse.extract.plan import Kernel, parameter
from eggfuse.runtime import dims

_MOST_KERNELS = 24
_MOST_OPERATORS = 160

Chosen = dict[Place, Candidate]


class Streamer:
    def __init__(
        self,
        alternatives: Alternatives,
        roots: Sequence[Place],
        price: Callable[[Kernel], float],
        cache_bytes: int,
    ) -> None:
        self._alternatives, self._classes, self._roots = alternatives, alternatives.classes, roots
        self._price, self._cache_bytes = price, cache_bytes

    def holding(self, place: Place, candidate: Candidate) -> float:
        return 0 if place in self._roots else holding(candidate.kernel, self._cache_bytes)

    def held(self, chosen: Chosen) -> list[Candidate]:
        """The kernels whose results cost something to hold."""
        return [each for place, each in chosen.items() if self.holding(place, each)]

    def cost(self, chosen: Chosen) -> float:
        """Of time and memory together."""
        own = ((place, each) for place, each in chosen.items() if place not in each.more)
        return sum(each.cost + self.holding(place, each) for place, each in own)

    def streamed(self, chosen: Chosen) -> Chosen:
        """The same plan, with each such group merged if that costs less."""
        least = LARGE_CACHES * self._cache_bytes
        seeds = [
            place
            for place, each in chosen.items()
            if dims.example(each.kernel.body.type.bytes) > least or self.holding(place, each)
        ]
        if not seeds:
            return chosen
        self._chosen, tried = dict(chosen), set[Place]()
        self._index()
        for seed in sorted(seeds, key=lambda place: -self._size(place)):
            if seed in tried:
                continue
            region, large = self._region(seed)
            tried |= large
            if region and (merged := self._merged(region)):
                tried.update(region)
                self._replace(region, *merged)
        return self._chosen

    def _size(self, place: Place) -> int:
        return at_large(self._classes[place[0]].term.type.bytes)

    def _operands(self, place: Place) -> Iterable[Place]:
        return self._chosen[place].operands if place in self._chosen else ()

    def _index(self) -> None:
        order = in_order(self._roots, self._operands)
        self._positions = {place: position for position, place in enumerate(order)}
        self._readers: dict[Place, set[Place]] = defaultdict(set)
        for place in order:
            for operand in self._operands(place):
                self._readers[operand].add(place)

    def _region(self, seed: Place) -> tuple[list[Place], set[Place]]:
        """Its kernels in order, or none if they cannot be one; and its large tensors."""
        least, region, large = self._size(seed) / (BULGE // 2), [seed], set()
        for place in region:
            for each in (place, *self._operands(place)):
                if each in self._chosen and each not in large and self._size(each) > least:
                    large.add(each)
                    region += sorted({each, *self._readers[each]}.difference(region))
            if len(region) > _MOST_KERNELS:
                return [], large
        first = min(map(self._positions.__getitem__, region))
        members = set(region)
        for place in in_order(
            region, lambda x: self._operands(x) if self._positions[x] > first else ()
        ):
            if not members.isdisjoint(self._operands(place)):
                members.add(place)
        fits = len(members) <= _MOST_KERNELS and large.isdisjoint(self._roots)
        if not fits or not all(_has_tiles(self._chosen[place]) for place in members):
            return [], large
        return sorted(members, key=self._positions.__getitem__), large

    def _merged(self, region: Sequence[Place]) -> tuple[Place, Candidate] | None:
        parts = [self._chosen[place] for place in region]
        results = [x for x in region if x in self._roots or self._readers[x].difference(region)]
        loaded = {x[0]: x for part in reversed(parts) for x in part.operands if x not in region}
        nodes = {number: x for part in reversed(parts) for number, x in part.members.items()}
        # Where a class is both stored and computed again, the kernel that stored it has the say.
        nodes |= {
            x[0]: part.members[x[0]] for x, part in zip(region, parts, strict=True) if part.members
        }
        nodes = {number: node for number, node in nodes.items() if number not in loaded}
        for number in loaded:
            nodes |= self._counting(number)
        order = in_order((x[0] for x in results), lambda x: nodes[x].children if x in nodes else ())
        operands = [loaded[number] for number in order if number not in nodes]
        terms: dict[int, Term] = {}
        for place, (number, _) in enumerate(operands):
            eclass = self._classes[number]
            terms[number] = parameter(place, eclass.term.type, eclass.constant is not None)
        parameters = tuple(terms.values())
        members = {number: nodes[number] for number in order if number in nodes}
        for number, node in members.items():
            if len(members) > _MOST_OPERATORS or not terms.keys() >= {*node.children}:
                return None  # the second, if two kernels had chosen forms that need each other
            terms[number] = node.term.with_operands(map(terms.__getitem__, node.children))
        *more, main = results
        kernel = Kernel(
            terms[main[0]],
            parameters,
            tuple(layout for _, layout in operands),
            main[1],
            tuple((terms[number], layout) for number, layout in more),
            frozenset(self._alternatives.allows),
        )
        checking = sum(self._alternatives.surcharges.get(x.term, 0) for x in members.values())
        seconds = self._price(kernel) + checking
        merged = Candidate(kernel, tuple(operands), seconds, members, tuple(more), tuple(parts))
        is_cheaper = self.cost({main: merged}) < self.cost(dict(zip(region, parts, strict=True)))
        return (main, merged) if is_cheaper else None

    def _counting(self, number: int) -> Mapping[int, ENode]:
        """The nodes of a constant that only counts, so that a lookup by it can be tiled."""
        nodes = {}
        while (node := self._classes[number].nodes[0]).term.op.role is Role.VIEW and node.children:
            nodes[number], (number,) = node, node.children
        return {**nodes, number: node} if node.term.op is sources.iota else {}

    def _replace(self, region: Sequence[Place], main: Place, merged: Candidate) -> None:
        for place in region:
            for operand in self._chosen.pop(place).operands:
                self._readers[operand].discard(place)
        self._chosen.update(dict.fromkeys((*merged.more, main), merged))
        for operand in merged.operands:
            self._readers[operand].add(main)
        if merged.more:  # an earlier result now waits for the last one's operands
            self._index()


def _has_tiles(candidate: Candidate) -> bool:
    op = candidate.kernel.body.op
    return op.role < Role.CONTROL and op is not ordering.scatter and not candidate.merged
