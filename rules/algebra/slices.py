"""What a slice of an operator's result needs of its operands."""

import math
from typing import NamedTuple

from eggfuse.egraph.operators import contractions, indexing, reductions, sources
from eggfuse.egraph.term import Term
from eggfuse.rules.algebra.axes import along, resized
from eggfuse.runtime import dims
from eggfuse.runtime.dims import Dim, Shape

_MOST_SLICES_TOGETHER = 4


class AxisSlice(NamedTuple):
    """A slice, waiting for a tensor."""

    axis: int
    start: Dim
    length: Dim
    step: int = 1

    def __call__(self, x: Term) -> Term:
        if (self.start, self.length, self.step) == (0, x.shape[self.axis], 1):
            return x
        return indexing.slice_(x, **self._asdict())


def without_causality(term: Term) -> Term:
    """Causal attention with its mask spelled out, so that each query stands by itself."""
    if term.op is not contractions.attention or not term.attrs["causal"]:
        return term
    if term.attrs["fill"] != -math.inf:
        return term
    queries, keys = (sources.iota(length=x.shape[-2]) for x in term.operands[:2])
    mask = keys <= queries.unsqueeze(-1)
    return contractions.attention(*term.operands, mask, **{**term.attrs, "causal": False})


def sunk(x: Term) -> Term | None:
    """Slices of an operator's result, as the operator on slices of its operands."""
    cuts: list[AxisSlice] = []
    while x.op is indexing.slice_ and len(cuts) < _MOST_SLICES_TOGETHER:
        cuts.append(AxisSlice(**x.attrs))
        (x,) = x.operands
    for cut in reversed(cuts):
        moved = None if x.op is indexing.slice_ else cut_early(x, cut)
        if moved is None:
            return None
        x = moved
    return x


def cut_early(term: Term, cut: AxisSlice) -> Term | None:
    """`cut(term)`, computing nothing that the cut leaves out."""
    if cut.axis == term.ndim - 2:
        term = without_causality(term)
    cuts = operand_cuts(term, cut)
    if cuts is None:
        return None
    operands = [x if each is None else each(x) for x, each in zip(term.operands, cuts, strict=True)]
    if term.op is indexing.concat and cut.axis == term.attrs["axis"]:
        return _joined(operands, cut.axis)
    window = _window(term, cut)
    if window is None:
        return resized(term, operands, {cut.axis: cut.length})
    place = cut.axis - term.ndim
    stride, padding = list(term.attrs["stride"]), list(term.attrs["padding"])
    _, stride[place], padding[place] = window
    return term.op(*operands, **{**term.attrs, "stride": stride, "padding": padding})


def operand_cuts(term: Term, cut: AxisSlice) -> list[AxisSlice | None] | None:
    """For each operand, the part needed, or None for all of it. None if the cut cannot pass."""
    if window := _window(term, cut):
        return [window[0], *[None] * (len(term.operands) - 1)]
    if (axes := along(term, cut.axis)) is not None:
        return [None if axis is None else cut._replace(axis=axis) for axis in axes]
    if term.op is indexing.reshape:
        found = _regrouped(cut, term.shape, term.operands[0].shape)
        return found and [found]
    if term.op is indexing.concat:
        return _among_pieces(term, cut)
    return None


def _joined(pieces: list[Term], axis: int) -> Term:
    kept = [piece for piece in pieces if piece.shape[axis] != 0] or pieces[:1]
    return indexing.concat(*kept, axis=axis) if len(kept) > 1 else kept[0]


def _regrouped(cut: AxisSlice, shape: Shape, source: Shape) -> AxisSlice | None:
    """The same elements before a reshape: they are a run that recurs in the flattened tensor."""
    inner, extent = dims.product(shape[cut.axis + 1 :]), shape[cut.axis]
    if 0 in shape or cut.length == 0:
        return None
    if cut.step == 1:
        period, size = extent * inner, cut.length * inner
    elif cut.length * cut.step == extent:
        period, size = cut.step * inner, inner
    else:
        return None
    offset = cut.start * inner
    for axis, own in enumerate(source):
        unit = dims.product(source[axis + 1 :])
        if any(each % unit != 0 for each in (offset, size, period)):
            continue
        step = period // unit
        if step == own:
            return AxisSlice(axis, offset // unit, size // unit)
        if size == unit and isinstance(step, int) and own % step == 0:
            return AxisSlice(axis, offset // unit, own // step, step)
    return None


def _among_pieces(term: Term, cut: AxisSlice) -> list[AxisSlice | None] | None:
    if cut.step != 1:
        return None
    cuts: list[AxisSlice | None] = []
    first = cut.start
    for piece in term.operands:
        start, end = (
            dims.minimum(dims.maximum(bound, 0), piece.shape[cut.axis])
            for bound in (first, first + cut.length)
        )
        cuts.append(AxisSlice(cut.axis, start, end - start))
        first -= piece.shape[cut.axis]
    return cuts


def _window(term: Term, cut: AxisSlice) -> tuple[AxisSlice, int, tuple[int, int]] | None:
    """For a cut across the image of a convolution or pool: the image's cut, stride and padding."""
    if term.op not in (contractions.conv, reductions.pool):
        return None
    place, attributes = cut.axis - term.ndim, term.attrs
    if -place > len(attributes["stride"]):
        return None
    taps = (attributes["size"] if term.op is reductions.pool else term.operands[1].shape)[place]
    stride, (before, after) = attributes["stride"][place], attributes["padding"][place]
    if (taps, before, after) == (1, 0, 0):
        return AxisSlice(cut.axis, cut.start * stride, cut.length, cut.step * stride), 1, (0, 0)
    extent = term.operands[0].shape[cut.axis]
    first = cut.start * stride - before
    last = first + (cut.length - 1) * cut.step * stride + (taps - 1) * attributes["dilation"][place]
    if not (isinstance(first, int) and isinstance(last, int) and isinstance(extent, int)):
        return None
    low, high = max(first, 0), min(last, extent - 1)
    if cut.step < 0 or cut.length == 0 or high < low:
        return None
    return AxisSlice(cut.axis, low, high - low + 1), stride * cut.step, (low - first, last - high)
