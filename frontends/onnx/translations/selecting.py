"""ONNX operators whose results have as many elements as their data says."""

from typing import Any

import numpy as np

from eggfuse.egraph import ops, suppression
from eggfuse.egraph.operators import indexing, ordering
from eggfuse.egraph.operators.declare import require
from eggfuse.egraph.operators.sources import iota
from eggfuse.egraph.ops import selecting
from eggfuse.egraph.term import Term
from eggfuse.frontends.onnx.table import OnnxCall, moves, translates
from eggfuse.frontends.onnx.translations.lookup import gather
from eggfuse.runtime import dims
from eggfuse.runtime.types import DType

_WIDEST_ROWS = 64


def _true_places(call: OnnxCall, x: Term) -> Term:
    if x.is_constant and x.type.is_static:
        return call.known.constant(np.flatnonzero(call.known.needed(x.to(DType.bool))))
    return selecting.true_places(x, call.counted)


@moves("NonZero")
def _non_zero(call: OnnxCall, x: Term) -> Term:
    shape = x.shape or (1,)
    found = selecting.coordinates(_true_places(call, x), shape)
    call.known.ranges |= {each: (0, n - 1) for each, n in zip(found, shape, strict=True)}
    return ops.stack(found)


@moves("Compress")
def _compress(call: OnnxCall, x: Term, condition: Term, *, axis: Any = None) -> Term:
    x = x.reshape(x.type.elements) if axis is None else x
    return gather(call, x, _true_places(call, condition), axis=axis or 0)


@moves("Unique")
def _unique(call: OnnxCall, x: Term, *, sorted: int, axis: int | None = None) -> list[Term]:
    moved = x.reshape(x.type.elements) if axis is None else x.movedim(axis, 0)
    if moved.shape[0] == 0:
        return [moved if axis is None else x, *[ops.full((0,), 0)] * 3]
    if not 0 < (width := int(dims.product(moved.shape[1:]))) <= _WIDEST_ROWS:
        raise NotImplementedError(f"its rows are empty, or have over {_WIDEST_ROWS} elements")
    rows = moved.reshape((moved.shape[0], width))
    firsts, inverse, counts = selecting.distinct(rows, call.counted)
    if not sorted:  # in the order in which they first occur
        order = ordering.argsort(firsts, descending=False, count=firsts.shape[0])
        ranks = ordering.scatter(order, order, iota(length=order.shape[0]), kind="set", axis=0)
        firsts, counts = (indexing.gather(each, order) for each in (firsts, counts))
        inverse = indexing.gather(ranks, inverse)
    return [indexing.gather(moved, firsts).movedim(0, axis or 0), firsts, inverse, counts]


@translates("NonMaxSuppression")
def _non_max_suppression(
    call: OnnxCall,
    boxes: Term,
    scores: Term,
    most: Term | None = None,
    overlap: Term | None = None,
    least_score: Term | None = None,
    *,
    center_point_box: int,
) -> Term:
    batch, classes, count = scores.shape
    if most is None or 0 in scores.shape:
        return ops.full((0, 3), 0)
    boxes = call.known.respelled(call.known.respelled(boxes, 0, batch), 1, count)
    require(boxes.shape == (batch, count, 4), "the boxes do not fit the scores")
    overlap = ops.to(0, scores.dtype) if overlap is None else overlap.reshape(())
    call.raises(ValueError, "iou_threshold is not from 0 to 1", (overlap < 0) | (overlap > 1))
    first, second = boxes[..., :2], boxes[..., 2:]
    if center_point_box:
        corners = ops.cat([first - second / 2, first + second / 2], -1)
    else:
        corners = ops.cat([first.minimum(second), first.maximum(second)], -1)
    sets = scores.reshape((batch * classes, count))
    order = ordering.argsort(sets, descending=True, count=count)
    images = (iota(length=batch * classes) // classes).unsqueeze(-1)
    ranked = indexing.gather(corners, images, order).movedim(-1, 0)
    passing = ops.full(sets.shape, True) if least_score is None else sets > least_score.reshape(())
    candidates = passing.gather(1, order)
    (kept,), effects = suppression.kept_boxes(ranked, candidates, overlap, most.reshape(()))
    call.effects.extend(effects)
    image, kind, rank = selecting.coordinates(_true_places(call, kept), scores.shape)
    return ops.stack([image, kind, indexing.gather(order, image * classes + kind, rank)], 1)
