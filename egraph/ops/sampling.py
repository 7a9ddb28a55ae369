"""Reads an image between its pixels, for PyTorch's resampling operators and ONNX's alike.

A tap that does not count is left out of a sum, and never just weighted by zero: the pixel that
stands in for it may be infinite.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence

from eggfuse.egraph import ops
from eggfuse.egraph.operators import indexing
from eggfuse.egraph.term import Term
from eggfuse.runtime import dims
from eggfuse.runtime.dims import Dim
from eggfuse.runtime.types import DType

Taps = list[tuple[Term, Term]]  # along one axis: whole places, as floats, and their weights


def cubic_weight(distance: Term, a: float) -> Term:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a
    return near.where(distance < 1, far.masked_fill(distance >= 2, 0))


def nearest_taps(place: Term) -> Taps:
    return [(place.round(), ops.to(1, place.dtype))]


def linear_taps(place: Term) -> Taps:
    whole = place.floor()
    return [(whole, 1 - (place - whole)), (whole + 1, place - whole)]


def cubic_taps(place: Term) -> Taps:
    whole = place.floor()
    return [(whole + n, cubic_weight((place - whole - n).abs(), -0.75)) for n in range(-1, 3)]


def reflected(place: Term, extent: Dim, corners: int) -> Term:
    """About the centres of the outermost pixels if `corners`, and otherwise about their edges."""
    low, span = (0, extent - 1) if corners else (-0.5, extent)
    distance, period = (place - low).abs(), dims.maximum(2 * span, 1)
    turned = distance - (distance / period).trunc() * period
    return (turned.minimum(2 * span - turned) + low).clamp(0, extent - 1)


def weighted(x: Term, leading: Sequence[Term], taps: Sequence[Taps]) -> Iterator[Term]:
    """Each corner's part of a sample of `x[*leading, *image, channel]`. Outside it are zeros."""
    for corner in itertools.product(*taps):
        places, weights = zip(*corner, strict=True)
        extents = zip(places, x.shape[len(leading) :], strict=False)
        inside = functools.reduce(ops.logical_and, [(at >= 0) & (at < n) for at, n in extents])
        picked = indexing.gather(x, *leading, *(at.to(DType.int64) for at in places))
        part = picked * functools.reduce(ops.mul, weights).unsqueeze(-1)
        yield part.where(inside.unsqueeze(-1), 0)


def sampled(x: Term, grid: Term, taps: Sequence[Taps]) -> Term:
    """`x[batch, channel, *image]` at each place of `grid[batch, *place, axis]`."""
    parts = weighted(x.movedim(1, -1), [ops.coordinate(grid.shape[:-1], 0)], taps)
    return functools.reduce(ops.add, parts).movedim(-1, 1)


def filtered(x: Term, axis: int, places: Term, weights: Term, counted: Term) -> Term:
    """A weighted sum along one axis. The last three are `[position, tap]`."""
    picked = places.to(DType.int64).embedding(x.movedim(axis, 0))
    shape = (*places.shape, *[1] * (x.ndim - 1))
    terms = picked.where(counted.reshape(shape), 0) * weights.reshape(shape)
    return terms.sum(1).movedim(0, axis)
