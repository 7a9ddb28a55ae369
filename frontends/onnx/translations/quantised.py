"""ONNX's quantised operators, as plain arithmetic. Rules find the integer kernels in it."""

from collections.abc import Sequence
from typing import Any

from onnx import TensorProto

from eggfuse.egraph import ops
from eggfuse.egraph.operators import indexing, reductions, sources
from eggfuse.egraph.operators.declare import axis_of
from eggfuse.egraph.ops.promotion import arithmetic_dtype
from eggfuse.egraph.term import Term
from eggfuse.frontends.onnx.elements import Element, element, narrowed
from eggfuse.frontends.onnx.table import OnnxCall, moves
from eggfuse.frontends.onnx.translations.products import matmul
from eggfuse.frontends.onnx.translations.windows import conv, geometry, per_channel
from eggfuse.runtime.types import DType


def spread(values: Term, dtype: DType, x: Term, axis: int, block: int = 0) -> Term:
    """Scales or zero points, ready to broadcast against `x`. Equal ones are one number."""
    if values.op is sources.full:
        return ops.to(values.attrs["value"], dtype)
    values = values.to(dtype)
    if values.type.elements == 1:
        return values.reshape(())
    if block:
        return values.repeat_interleave(block, axis).narrow(axis, 0, x.shape[axis])
    if values.ndim > 1:
        return values
    return values.reshape((-1, *[1] * (x.ndim - 1 - axis_of(axis, x.ndim))))


def _is_absent(zero: Term | None) -> bool:
    return zero is None or (zero.op is sources.full and zero.attrs["value"] == 0)


def centred(q: Term, zero: Any, dtype: DType, axis: int, block: int = 0) -> Term:
    x = ops.to(q, dtype)
    return x if _is_absent(zero) else x - spread(zero, dtype, q, axis, block)


def saturated(steps: Term, zero: Term | None, to: Element) -> Term:
    whole = steps.round() if zero is None else steps.round() + zero
    return ops.to(ops.clamp(whole, *to.bounds), to.held)


def in_blocks(q: Term, scales: Term, zeros: Term | None, axis: int, fits_int8: bool) -> Term:
    """Dequantises whole blocks along an axis. Products read differences that fit int8 as that."""
    axis = axis_of(axis, q.ndim)
    blocks = q.reshape((*q.shape[:axis], scales.shape[axis], -1, *q.shape[axis + 1 :]))
    dtype = DType.int8 if fits_int8 else DType.float32
    if zeros is not None:
        blocks = blocks.to(dtype) - zeros.to(dtype).unsqueeze(axis + 1)
    wide = blocks.to(dtype).to(DType.float32)
    return (wide * scales.to(DType.float32).unsqueeze(axis + 1)).reshape(q.shape)


@moves("DequantizeLinear")
def dequantize(
    call: OnnxCall,
    q: Term,
    scale: Term,
    zero: Term | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Term:
    if block_size and q.shape[axis] == scale.shape[axis] * block_size:
        fits_int8 = call.element(0).is_widened and q.dtype.size == 1
        return narrowed(in_blocks(q, scale, zero, axis, fits_int8), call.result)
    x = centred(q, zero, DType.float32, axis, block_size)
    return narrowed(x * spread(scale, DType.float32, q, axis, block_size), call.result)


@moves("QuantizeLinear")
def quantize(
    call: OnnxCall,
    x: Term,
    scale: Term,
    zero: Any = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Term:
    division = element(precision).held if precision else scale.dtype
    division = division if division.is_float else DType.float64
    wide = arithmetic_dtype(division)
    steps = (x.to(division) / spread(scale, division, x, axis, block_size)).to(wide)
    zero = None if _is_absent(zero) else spread(zero, wide, x, axis, block_size)
    if call.result.held.is_float:
        return narrowed(steps if zero is None else steps + zero, call.result, bool(saturate))
    return saturated(steps, zero, call.result)


@moves("DynamicQuantizeLinear")
def dynamic_quantize(call: OnnxCall, x: Term) -> list[Term]:
    low, high = x.amin().minimum(0), x.amax().maximum(0)
    step = (high - low) / 255
    scale = indexing.fence(step.masked_fill(step.eq(0), 1))  # one value, for all that read it
    zero = indexing.fence((0 - low / scale).clamp(0, 255).round())
    return [saturated(x / scale, zero, element(TensorProto.UINT8)), scale, zero.to(DType.uint8)]


def _as_signed(w: Term, zero: Term | None, axis: int) -> tuple[Term, Term | None]:
    """`w - zero` as a difference whose first part is int8, which dot-product instructions take."""
    if not w.is_constant:
        return centred(w, zero, DType.int32, axis), None
    shift = 0 if w.dtype.is_signed else 128
    signed = ((w.to(DType.int32) - shift).to(DType.int8) if shift else w).to(DType.int32)
    if zero is None or zero.op is sources.full:
        rest = (zero.attrs["value"] if zero else 0) - shift
        return signed, ops.to(rest, DType.int32) if rest else None
    return signed, spread(zero, DType.int32, w, axis) - shift


@moves("MatMulInteger")
def matmul_integer(
    call: OnnxCall, a: Term, b: Term, a_zero: Any = None, b_zero: Any = None
) -> Term:
    """A zero point that each call computes stays out of the product, as does the weights' own."""
    if a.dtype.is_float or b.dtype.is_float:
        raise NotImplementedError(f"the types {call.element(0)} and {call.element(3)} are floats")
    left = centred(a, a_zero, DType.int32, -2)
    if min(a.ndim, b.ndim) < 2:
        return matmul(call, left, centred(b, b_zero, DType.int32, -1))
    right, rest = _as_signed(b, b_zero, -1)
    if a_zero is None or a_zero.is_constant:
        sums = matmul(call, left, right)
    else:
        shift = spread(a_zero, DType.int32, a, -2) * right.sum(-2, True, dtype=DType.int32)
        sums = matmul(call, a.to(DType.int32), right) - shift
    return sums - left.sum(-1, True, dtype=DType.int32) * rest if rest else sums


@moves("ConvInteger")
def conv_integer(
    call: OnnxCall,
    x: Term,
    w: Term,
    x_zero: Any = None,
    w_zero: Any = None,
    *,
    group: int,
    kernel_shape: Sequence[int] = (),
    **options: Any,
) -> Term:
    """Its zero points stay out of the product in the same way."""
    image, shape = centred(x, x_zero, DType.int32, 1), geometry(x.shape[2:], w.shape[2:], **options)
    filters, rest = (
        _as_signed(w, w_zero, 0) if group == 1 else (centred(w, w_zero, DType.int32, 0), None)
    )
    if x_zero is None or x_zero.is_constant or x_zero.type.elements != 1:
        sums = conv(call, image, filters, group=group, **options)
    else:
        zero, border = x_zero.reshape(()), shape["padding"]
        if any(pair != (0, 0) for pair in border):
            inside = indexing.pad(ops.full(x.shape[2:], True), padding=border)
            x = ops.where(inside, indexing.pad(x, padding=border), zero)
        steps = {"strides": shape["stride"], "dilations": shape["dilation"]}
        sums = conv(call, x.to(DType.int32), filters, group=group, **steps)
        image, shape = centred(x, zero, DType.int32, 1), geometry(x.shape[2:], w.shape[2:], **steps)
        totals = filters.flatten(1).sum(1, dtype=DType.int32)
        sums = sums - per_channel(totals, sums) * zero.to(DType.int32)
    if rest is None:
        return sums
    pixels = image.sum(1, True, dtype=DType.int32)
    windows = reductions.pool(pixels, kind="sum", size=w.shape[2:], **shape)
    return sums - windows * (per_channel(rest, sums) if rest.shape else rest)


def requantised(call: OnnxCall, sums: Term, scale: Term, y_scale: Term, y_zero: Term) -> Term:
    step, zero = (spread(each, DType.float32, sums, -2) for each in (y_scale, y_zero))
    steps = sums.to(DType.float32) * (scale / step)
    return saturated(steps, None if _is_absent(y_zero) else zero, call.result)


@moves("QLinearMatMul")
def _qlinear_matmul(call: OnnxCall, *operands: Term) -> Term:
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = operands
    if call.result.held.is_float:
        raise NotImplementedError(f"a result of {call.result} has no translation")
    scale = spread(a_scale, DType.float32, a, -2) * spread(b_scale, DType.float32, b, -1)
    return requantised(call, matmul_integer(call, a, b, a_zero, b_zero), scale, y_scale, y_zero)


@moves("QLinearConv")
def qlinear_conv(call: OnnxCall, *operands: Term, **options: Any) -> Term:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, *bias = operands
    sums = conv_integer(call, x, w, x_zero, w_zero, **options)
    sums = sums + per_channel(bias[0], sums) if bias else sums
    scales = (spread(each, DType.float32, sums, 1) for each in (x_scale, w_scale))
    return requantised(call, sums, ops.mul(*scales), y_scale, y_zero)
