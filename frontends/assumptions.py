"""What a graph with symbolic sizes takes for granted. A call for which it is false must not run."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from eggfuse.egraph.operators import indexing, ordering
from eggfuse.egraph.term import Term
from eggfuse.runtime import dims
from eggfuse.runtime.dims import Dim, Symbol


class Assumption(NamedTuple):
    text: str
    holds: Callable[[Mapping[Symbol, int]], bool]
    margin: Callable[[], Dim]  # makes a size that is negative just where it does not hold


def at_most(small: Dim, large: Dim) -> list[Assumption]:
    if dims.at_most(small, large):
        return []
    gap = large - small
    text = f"{small} <= {large}"
    return [Assumption(text, lambda sizes: dims.evaluate(gap, sizes) >= 0, lambda: gap)]


def equal(a: Dim, b: Dim) -> list[Assumption]:
    return at_most(a, b) + at_most(b, a)


def of_terms(terms: Iterable[Term]) -> list[Assumption]:
    """Type rules allow whatever is possible of a symbolic size, but kernels need it to be so."""
    pairs: dict[tuple[Dim, Dim], None] = {}
    for term in terms:
        pairs.update(dict.fromkeys(_ordered_pairs(term)))
    return [each for small, large in pairs for each in at_most(small, large)]


def _ordered_pairs(term: Term) -> Iterator[tuple[Dim, Dim]]:
    symbolic = [extent for extent in term.shape if not isinstance(extent, int)]
    yield from ((1, extent) for extent in symbolic)
    if term.op is indexing.reshape:
        before, after = term.operands[0].type.elements, term.type.elements
        yield from ((before, after), (after, before))
    elif term.op is indexing.slice_ and term.attrs["length"] != 0:
        axis, start, length, step = (term.attrs[n] for n in ("axis", "start", "length", "step"))
        for end in (start, start + (length - 1) * step):
            yield from ((0, end), (end + 1, term.operands[0].shape[axis]))
    elif term.op is indexing.pad:
        yield from ((0, amount) for pair in term.attrs["padding"] for amount in pair)
    elif term.op is ordering.argsort:
        yield term.shape[-1], term.operands[0].shape[-1]
