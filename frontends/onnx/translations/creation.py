"""ONNX operators that make tensors from shapes and numbers."""

import math
from typing import Any

import numpy as np

from eggfuse.egraph import ops
from eggfuse.egraph.operators.declare import axis_of, require
from eggfuse.egraph.operators.sources import iota
from eggfuse.egraph.ops.shapes import coordinate
from eggfuse.egraph.term import Term
from eggfuse.frontends.onnx.known import sizes_term
from eggfuse.frontends.onnx.table import OnnxCall, moves, translates
from eggfuse.runtime import dims
from eggfuse.runtime.types import DType


@moves("Shape")
def _shape(call: OnnxCall, x: Term, *, start: int = 0, end: int | None = None) -> Term:
    return sizes_term(np.array(x.shape[start:end], object))


@moves("Size")
def _size(call: OnnxCall, x: Term) -> Term:
    return ops.full((), x.type.elements)


@moves("ConstantOfShape")
def _constant_of_shape(call: OnnxCall, shape: Term, *, value: Term | None = None) -> Term:
    extents = call.numbers(shape)
    require(all(call.known.at_most(0, n) for n in extents), "an extent is negative")
    return ops.full(extents, call.number(value, 0), dtype=call.result.held)


@translates("EyeLike")
def _eye_like(call: OnnxCall, x: Term, *, k: int, dtype: int = 0) -> Term:
    return (coordinate(x.shape, 0) + k).eq(coordinate(x.shape, 1))


@translates("Range")
def _range(call: OnnxCall, start: Term, limit: Term, delta: Term, *, stash_type: int = 1) -> Term:
    step = call.number(delta)
    if start.dtype.is_float:
        first = call.number(start)
        count = max(math.ceil((call.number(limit) - first) / step), 0)
        values: Term = iota(length=count).to(DType.float64) * step + first
        return values
    span = (call.number(limit) - (first := call.number(start))) * (1 if step > 0 else -1)
    places = iota(length=dims.ceildiv(span, abs(step)) if call.known.at_most(1, span) else 0)
    places = places if step == 1 else places * step
    return places if first == 0 else places + first


@moves("OneHot")
def _one_hot(call: OnnxCall, indices: Term, depth: Term, values: Term, *, axis: int) -> Term:
    count: Any = call.number(ops.to(depth, DType.int64))
    axis, places = axis_of(axis, indices.ndim + 1), indices.to(DType.int64)
    places = ops.where(places < 0, places + count, places).unsqueeze(axis)
    classes = iota(length=count).reshape((count, *[1] * (indices.ndim - axis)))
    return ops.where(places.eq(classes), values[1], values[0])
