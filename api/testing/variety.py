"""Tells programs apart by coarse facts, so that a check spends its trials on unusual ones."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from eggfuse.egraph.operators import sources
from eggfuse.egraph.term import Term, subterms

Facts = frozenset[Hashable]

_LARGE = 2000  # elements at which a trial takes twice as long as the smallest


def facts_of(program: Sequence[Term], made: Sequence[Term]) -> Facts:
    """`made` are the rule's right sides, whose operators show which way its code went."""
    terms, seen = subterms(program), Counter[str]()
    found: set[Hashable] = {tuple(x.op.name for x in subterms(made) if x.operands)}
    by_name = defaultdict(set)
    for term in terms:
        name = "leaf" if term.op in (sources.input_, sources.weight) else term.op.name
        seen[name] += 1
        place = name, seen[name]
        found |= {(place, term.op.name), (place, term.ndim), (place, _coarse(term.shape))}
        found.add((place, tuple(x.shape == term.shape for x in term.operands)))
        for key, value in term.attrs.items():
            if key not in ("name", "shape", "call"):
                found.add((place, key, _coarse(value)))
                by_name[key].add(value)
    return frozenset(found | {(key, len(values)) for key, values in by_name.items()})


def _coarse(value: Any) -> Any:
    if isinstance(value, tuple):
        return frozenset(map(_coarse, value))
    return max(min(value, 2), -1) if type(value) is int else value


def most_varied_first(facts: Sequence[Facts], elements: Sequence[int]) -> Iterator[int]:
    """Each place in turn, by how little its facts have been tried for what it costs."""
    tried = Counter[Hashable]()
    holders = Counter(fact for each in facts for fact in each)

    def worth(at: int) -> float:
        # Whole numbers, so that the order of a set cannot change the sum.
        new = sum(10**6 // (holders[x] ** 0.5 * (1 + tried[x]) ** 2) for x in facts[at])
        return float(new / (1 + elements[at] / _LARGE))

    heap = sorted((-worth(at), at) for at in range(len(facts)))
    while heap:
        _, at = heapq.heappop(heap)
        if heap and -(now := worth(at)) > heap[0][0]:  # it has fallen since it was worked out
            heapq.heappush(heap, (-now, at))
        else:
            tried.update(facts[at])
            yield at
