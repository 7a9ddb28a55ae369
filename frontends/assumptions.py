"""What a graph with symbolic sizes takes for granted. A call for which it is false must not run."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from eggfuse.egraph import measuring
from eggfuse.egraph.graph import Check
from eggfuse.egraph.operators import indexing, ordering
from eggfuse.egraph.term import Term
from eggfuse.runtime import capacity, dims
from eggfuse.runtime.dims import Dim, Symbol
from eggfuse.runtime.program import Failure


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


def of_terms(terms: Iterable[Term], measured: bool = False) -> list[Assumption]:
    """Type rules allow whatever is possible of a symbolic size, but kernels need it to be so.

    These are the conditions on sizes that are `measured`, or else the others.
    """
    pairs = dict.fromkeys(pair for term in terms for pair in _ordered_pairs(term))
    wanted = (pair for pair in pairs if bool(capacity.measured_in(pair[1] - pair[0])) == measured)
    return [each for small, large in wanted for each in at_most(small, large)]


def is_on_data(assumption: Assumption) -> bool:
    try:
        return bool(capacity.measured_in(assumption.margin()))
    except NotImplementedError:
        return False


def as_checks(assumed: Iterable[Assumption]) -> list[Check]:
    """For those on measured sizes, by which no call can be turned away beforehand."""
    return [
        check
        for each in assumed
        for check in measuring.require(
            each.margin(), Failure(RuntimeError, f"sizes from data do not meet {each.text}")
        )
    ]


def _ordered_pairs(term: Term) -> Iterator[tuple[Dim, Dim]]:
    symbolic = [extent for extent in term.shape if not isinstance(extent, int)]
    yield from ((0 if capacity.measured_in(extent) else 1, extent) for extent in symbolic)
    if term.op is indexing.reshape:
        before, after = term.operands[0].type.elements, term.type.elements
        yield from ((before, after), (after, before))
    elif term.op is indexing.slice_ and term.attrs["length"] != 0:
        axis, start, length, step = (term.attrs[n] for n in ("axis", "start", "length", "step"))
        for end in (start, start + (length - 1) * step):
            for small, large in ((0, end), (end + 1, term.operands[0].shape[axis])):
                is_excused = capacity.measured_in(length) and not dims.at_most(small, large)
                yield (0, dims.maximum(large - small, -length)) if is_excused else (small, large)
    elif term.op is indexing.pad:
        yield from ((0, amount) for pair in term.attrs["padding"] for amount in pair)
    elif term.op is ordering.argsort:
        yield term.shape[-1], term.operands[0].shape[-1]
