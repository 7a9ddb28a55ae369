"""Functions whose results have as many elements as their data says.

Each takes a `measure`, which makes a size of a count.
"""

from collections.abc import Callable
from typing import NamedTuple

from eggfuse.egraph.operators import indexing, ordering, sources
from eggfuse.egraph.ops.promotion import arithmetic_dtype, to
from eggfuse.egraph.ops.shapes import full, stack
from eggfuse.egraph.term import Term
from eggfuse.runtime import dims
from eggfuse.runtime.dims import Dim, Shape
from eggfuse.runtime.types import DType

Measure = Callable[[Term, Dim | None], Dim]  # from an int64 with no axes, and any bound on it


def _flat(x: Term) -> Term:
    return x.reshape(x.type.elements)


def true_places(mask: Term, measure: Measure) -> Term:
    """Where a tensor is not zero, as places in row-major order."""
    mask = _flat(to(mask, DType.bool))
    ones, (length,) = to(mask, DType.int64), mask.shape
    places = full((measure(ones.sum(), length),), 0, dtype=DType.int64)
    if 0 in places.shape:
        return places
    ranks = (ordering.scan(ones, kind="sum", axis=0) - 1).where(mask, -1)
    return ordering.scatter(places, ranks, sources.iota(length=length), kind="set", axis=0)


def coordinates(places: Term, shape: Shape) -> list[Term]:
    """Along each axis, of places in row-major order."""
    found = []
    for extent in reversed(shape[1:]):
        quotient = places // extent
        found.append(places - quotient * extent)
        places = quotient
    return [places, *reversed(found)] if shape else []


def nonzero(x: Term, measure: Measure) -> Term:
    """A row of coordinates for each."""
    places = true_places(x, measure)
    if not x.shape:
        return full((*places.shape, 0), 0, dtype=DType.int64)
    return stack(coordinates(places, x.shape), 1)


def repeated_places(counts: Term, measure: Measure) -> Term:
    """Each place in a vector of counts, so many times over. No count may be negative."""
    counts = to(counts, DType.int64)
    marks = full((measure(counts.sum(), None),), 0, dtype=DType.int64)
    if 0 in (*marks.shape, *counts.shape):
        return marks
    ends, ones = ordering.scan(counts, kind="sum", axis=0), full(counts.shape, 1, dtype=DType.int64)
    return ordering.scan(
        ordering.scatter(marks, ends, ones, kind="sum", axis=0), kind="sum", axis=0
    )


class Runs(NamedTuple):
    """Of equal rows."""

    firsts: Term  # the place of each one's first row
    inverse: Term  # the run of each row
    counts: Term


def runs(rows: Term, measure: Measure) -> Runs:
    """In a matrix. A row with a NaN equals no other."""
    places = sources.iota(length=rows.shape[0])
    starts = rows.ne(indexing.gather(rows, places - 1)).any(1) | places.eq(0)
    firsts = true_places(starts, measure)
    inverse = ordering.scan(to(starts, DType.int64), kind="sum", axis=0) - 1
    following = sources.iota(length=firsts.shape[0]) + 1
    ends = indexing.gather(firsts, following).where(following < firsts.shape[0], rows.shape[0])
    return Runs(firsts, inverse, ends - firsts)


def distinct(rows: Term, measure: Measure) -> Runs:
    """As `runs`, wherever the equal rows lie. They come in ascending order."""
    (count, width), keys = rows.shape, to(rows, arithmetic_dtype(rows.dtype))
    order = sources.iota(length=count)
    for column in reversed(range(width)):
        key = indexing.gather(keys.select(1, column), order)
        order = indexing.gather(order, ordering.argsort(key, descending=False, count=count))
    firsts, inverse, counts = runs(indexing.gather(rows, order), measure)
    inverse = ordering.scatter(inverse, order, inverse, kind="set", axis=0)
    return Runs(indexing.gather(order, firsts), inverse, counts)


def slice_between(
    x: Term,
    axis: int,
    start: Term | Dim | None,
    end: Term | Dim | None,
    step: int,
    measure: Measure,
) -> Term:
    """Python's slicing, with a positive step and bounds that may come from data."""
    extent = x.shape[axis]

    def bound(given: Term | Dim | None, default: Dim) -> Term:
        at = to(default if given is None else given, DType.int64)
        return (at + extent).where(at < 0, at).maximum(0).minimum(extent)

    first = bound(start, 0)
    count = ((bound(end, extent) - first).maximum(0) + (min(step, 2**62) - 1)) // min(step, 2**62)
    length = measure(count, dims.ceildiv(extent, step))
    if not isinstance(start, Term) and not start and step == 1 and dims.at_most(length, extent):
        return x.narrow(axis, 0, length)
    return x.index_select(axis, sources.iota(length=length) * step + first)
