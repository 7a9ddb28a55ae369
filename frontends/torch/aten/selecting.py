"""ATen operators whose results have as many elements as their data says."""

import math
from typing import Any

from eggfuse.egraph import ops, suppression
from eggfuse.egraph.operators import indexing, ordering, sources
from eggfuse.egraph.operators.declare import broadcast_shapes
from eggfuse.egraph.ops import selecting
from eggfuse.egraph.term import Term
from eggfuse.frontends.torch.aten.table import UNWANTED, AtenCall, translates
from eggfuse.runtime import dims
from eggfuse.runtime.dims import Dim
from eggfuse.runtime.types import DType

_WIDEST_ROWS = 64
_MOST_SHIFTED = 1000  # boxes


@translates("nonzero", "argwhere")
def _nonzero(call: AtenCall, x: Term) -> Term:
    return selecting.nonzero(x, call.measure)


@translates("nonzero_numpy", "where.default")
def _nonzero_by_axis(call: AtenCall, x: Term) -> list[Term]:
    return selecting.coordinates(selecting.true_places(x, call.measure), x.shape or (1,))


@translates("nonzero_static")
def _nonzero_static(call: AtenCall, x: Term, *, size: Dim, fill_value: int = -1) -> Term:
    is_found = sources.iota(length=size) < x.ne(0).sum()
    return selecting.nonzero(x, lambda *_: size).where(is_found.unsqueeze(1), fill_value)


@translates("masked_select")
def _masked_select(call: AtenCall, x: Term, mask: Term) -> Term:
    shape = broadcast_shapes(x.shape, mask.shape)
    places = selecting.true_places(mask.expand(shape), call.measure)
    return indexing.gather(x.expand(shape).reshape(dims.product(shape)), places)


@translates("repeat_interleave.Tensor")
def _repeated_places(call: AtenCall, counts: Term, *, output_size: Dim | None = None) -> Term:
    call.raises(RuntimeError, "repeats can not be negative", counts < 0)
    if output_size is None:
        return selecting.repeated_places(counts, call.measure)
    call.raises(RuntimeError, "output_size is not the repeats' sum", counts.sum().ne(output_size))
    return selecting.repeated_places(counts, lambda *_: output_size)


@translates("repeat_interleave.self_Tensor")
def _repeat_each(call: AtenCall, x: Term, counts: Term, dim: int | None, **options: Any) -> Term:
    x, dim = (x.reshape(x.type.elements), 0) if dim is None else (x, dim)
    return x.index_select(dim, _repeated_places(call, counts.expand((x.shape[dim],)), **options))


def _unique(
    call: AtenCall, x: Term, dim: int | None, is_consecutive: bool, inverse: bool, counts: bool
) -> list[Term]:
    moved = x.reshape(x.type.elements) if dim is None else x.movedim(dim, 0)
    rows = moved.reshape((moved.shape[0], dims.product(moved.shape[1:])))
    if 0 in rows.shape or not isinstance(rows.shape[1], int) or rows.shape[1] > _WIDEST_ROWS:
        raise NotImplementedError("its rows are empty, or too long to sort by each column")
    found = (selecting.runs if is_consecutive else selecting.distinct)(rows, call.measure)
    values = indexing.gather(moved, found.firsts)
    return [
        values if dim is None else values.movedim(0, dim),
        (found.inverse.reshape(x.shape) if dim is None else found.inverse) if inverse else UNWANTED,
        found.counts if counts else UNWANTED,
    ]


@translates("_unique2")
def _unique_elements(call: AtenCall, x: Term, _: bool, *wanted: bool) -> list[Term]:
    return _unique(call, x, None, False, *wanted)


@translates("unique_dim")
def _unique_rows(call: AtenCall, x: Term, dim: int, _: bool, *wanted: bool) -> list[Term]:
    return _unique(call, x, dim, False, *wanted)


@translates("unique_consecutive")
def _unique_consecutive(
    call: AtenCall, x: Term, inverse: bool, counts: bool, dim: int | None
) -> list[Term]:
    return _unique(call, x, dim, True, inverse, counts)


@translates("bincount")
def _bincount(call: AtenCall, x: Term, weights: Term | None, least: Dim) -> Term:
    x = x.to(DType.int64)
    call.raises(RuntimeError, "bincount only supports non-negative integral inputs", x < 0)
    length = call.measure(ops.cat([x + 1, ops.full((1,), least)]).amax(), None)
    if weights is None:
        weights = ops.full(x.shape, 1)
    elif weights.dtype is not DType.float32:
        weights = weights.to(DType.float64)
    zeros = ops.full((length,), 0, dtype=weights.dtype)
    return ordering.scatter(zeros, x, weights, kind="sum", axis=0)


@translates("histc")
def _histc(call: AtenCall, x: Term, bins: int, low: float, high: float) -> Term:
    if not x.dtype.is_float or x.dtype.is_half or not -math.inf < low < high < math.inf:
        raise NotImplementedError("its range is the data's own, or its type is narrow")
    x, (first, last) = x.reshape(x.type.elements), (ops.to(each, x.dtype) for each in (low, high))
    inside = (x >= first) & (x <= last)
    places = ((x - first) * bins / (last - first)).where(inside, -1).to(DType.int64)
    ones, zeros = ops.full(x.shape, 1), ops.full((bins,), 0)
    return ordering.scatter(zeros, places.minimum(bins - 1), ones, kind="sum", axis=0).to(x.dtype)


@translates("torchvision:nms")
def _nms(
    call: AtenCall, boxes: Term, scores: Term, threshold: float, classes: Term | None = None
) -> Term:
    order = ordering.argsort(scores, descending=True, count=scores.shape[0])
    ranked = indexing.gather(boxes, order).T.unsqueeze(1)
    every, limit = ops.full(ranked.shape[1:], True), ops.to(threshold, DType.float64)
    classes = None if classes is None else indexing.gather(classes, order).unsqueeze(0)
    (kept,), effects = suppression.kept_boxes(ranked, every, limit, classes=classes)
    call.checks += effects
    return indexing.gather(order, selecting.true_places(kept, call.measure))


@translates("eggfuse:batched_nms")
def _batched_nms(call: AtenCall, boxes: Term, scores: Term, idxs: Term, threshold: float) -> Term:
    """torchvision shifts a few boxes apart by class, which rounds them, and takes many by class."""
    if boxes.shape[0] == 0:
        return ops.full((0,), 0)
    is_few = ops.to(boxes.shape[0], DType.int64) <= _MOST_SHIFTED
    shifted = boxes + (idxs.to(boxes.dtype) * (boxes.amax() + 1)).unsqueeze(1)
    return _nms(call, shifted.where(is_few, boxes), scores, threshold, idxs.masked_fill(is_few, 0))
