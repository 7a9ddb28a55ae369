"""ONNX operators that make tensors from shapes and numbers."""

import math

import numpy as np

from eggfuse.egraph import ops
from eggfuse.egraph.operators import elementwise, sources
from eggfuse.egraph.operators.declare import axis_of, require
from eggfuse.egraph.operators.sources import iota
from eggfuse.egraph.ops.shapes import coordinate
from eggfuse.egraph.term import Term
from eggfuse.frontends.onnx.known import sizes_term
from eggfuse.frontends.onnx.table import OnnxCall, moves, translates
from eggfuse.runtime import dims
from eggfuse.runtime.capacity import measured_in
from eggfuse.runtime.types import DType


@moves("Shape")
def _shape(call: OnnxCall, x: Term, *, start: int = 0, end: int | None = None) -> Term:
    return sizes_term(np.array(x.shape[start:end], object))


@moves("Size")
def _size(call: OnnxCall, x: Term) -> Term:
    return ops.full((), x.type.elements)


@moves("ConstantOfShape")
def _constant_of_shape(call: OnnxCall, shape: Term, *, value: Term | None = None) -> Term:
    extents = call.sizes(shape)
    require(all(call.known.assume(0, n) for n in extents), "an extent is negative")
    return ops.full(extents, call.number(value, 0), dtype=call.result.held)


@translates("EyeLike")
def _eye_like(call: OnnxCall, x: Term, *, k: int, dtype: int = 0) -> Term:
    return (coordinate(x.shape, 0) + k).eq(coordinate(x.shape, 1))


@translates("Range")
def _range(call: OnnxCall, start: Term, limit: Term, delta: Term, *, stash_type: int = 1) -> Term:
    parts = [x.reshape(()) for x in (start, limit, delta)]
    if any(map(call.known.is_measured, parts)) or _is_counting(call, *parts):
        return _computed_range(call, *parts)
    step = call.number(delta)
    if start.dtype.is_float:
        first = call.number(start)
        count = max(math.ceil((call.number(limit) - first) / step), 0)
        values: Term = iota(length=count).to(DType.float64) * step + first
        return values
    span = (call.number(limit) - (first := call.number(start))) * (1 if step > 0 else -1)
    length = dims.ceildiv(span, abs(step))
    if measured_in(span):
        length = dims.maximum(length, 0)
    elif not call.known.at_most(1, span):
        length = 0
    places = iota(length=length)
    places = places if step == 1 else places * step
    return places if first == 0 else places + first


def _is_counting(call: OnnxCall, start: Term, limit: Term, delta: Term) -> bool:
    """Whether it has floats, up to a symbolic size."""
    return start.dtype.is_float and not (limit.is_constant or call.known.is_per_call(limit))


def _computed_range(call: OnnxCall, start: Term, limit: Term, delta: Term) -> Term:
    call.raises(ValueError, "the step of a range is zero", delta.eq(0))
    if (start, delta) == (ops.to(0, start.dtype), ops.to(1, start.dtype)):
        whole = limit.operands[0] if limit.op is elementwise.cast else limit
        is_whole = limit.dtype.is_float and whole.dtype is DType.int64
        value = limit.attrs["value"] if limit.op is sources.full else None
        if isinstance(value, dims.Expr):
            return iota(length=dims.maximum(value, 0))
        if is_whole or not limit.dtype.is_float:
            return iota(length=call.known.count(whole if is_whole else limit.to(DType.int64)))
    wide = DType.float64 if start.dtype.is_float else DType.int64
    start, limit, delta = (x.to(wide) for x in (start, limit, delta))
    count = ((limit - start) / delta).ceil() if wide.is_float else -((start - limit) // delta)
    places: Term = iota(length=call.known.count(count.to(DType.int64))).to(wide) * delta + start
    return places


@moves("OneHot")
def _one_hot(call: OnnxCall, indices: Term, depth: Term, values: Term, *, axis: int) -> Term:
    (count,) = call.sizes(ops.to(depth, DType.int64))
    axis, places = axis_of(axis, indices.ndim + 1), indices.to(DType.int64)
    places = ops.where(places < 0, places + count, places).unsqueeze(axis)
    classes = iota(length=count).reshape((count, *[1] * (indices.ndim - axis)))
    return ops.where(places.eq(classes), values[1], values[0])
