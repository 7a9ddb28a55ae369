"""PT2E's quantize and dequantize, as arithmetic. Rules make integer kernels of the pairs."""

from typing import Any

from eggfuse.egraph import ops
from eggfuse.egraph.operators import elementwise
from eggfuse.egraph.term import Term
from eggfuse.frontends.torch.aten.table import AtenCall, translates
from eggfuse.runtime.types import DType

_FLOAT = DType.float32


def _along(values: Term, axis: int, x: Term) -> Term:
    return values.reshape((-1, *[1] * (x.ndim - 1 - axis % x.ndim)))


def _scalar(value: Any) -> Any:
    return value.reshape(()) if isinstance(value, Term) else value


def _quantised(call: AtenCall, scaled: Term, zero: Any, low: int, high: int) -> Term:
    shifted = elementwise.round_(scaled) + ops.to(zero, scaled.dtype)
    return ops.to(ops.clamp(shifted, low, high), call.result.dtype)


def _dequantised(call: AtenCall, q: Term, scale: Any, zero: Any) -> Term:
    x = ops.to(q, _FLOAT)
    if isinstance(zero, Term) or zero:
        x = x - ops.to(zero, _FLOAT)
    return ops.to(x * ops.to(scale, _FLOAT), call.result.dtype)


@translates("quantized_decomposed:quantize_per_tensor")
def _quantize(
    call: AtenCall, x: Term, scale: Any, zero: Any, low: Any, high: Any, dtype: Any
) -> Term:
    wide = ops.to(_scalar(scale), DType.float64)
    inverse = ops.to(ops.reciprocal(wide) if isinstance(scale, Term) else 1 / scale, _FLOAT)
    return _quantised(call, ops.to(x, _FLOAT) * inverse, *map(_scalar, (zero, low, high)))


@translates("quantized_decomposed:dequantize_per_tensor")
def _dequantize(
    call: AtenCall, q: Term, scale: Any, zero: Any, low: Any, high: Any, dtype: Any, **_: Any
) -> Term:
    return _dequantised(call, q, _scalar(scale), _scalar(zero))


@translates("quantized_decomposed:quantize_per_channel")
def _quantize_channels(
    call: AtenCall, x: Term, scales: Term, zeros: Term, axis: int, low: int, high: int, dtype: Any
) -> Term:
    scaled = ops.to(x, _FLOAT) * ops.reciprocal(_along(scales, axis, x))
    return _quantised(call, scaled, _along(zeros, axis, x), low, high)


@translates("quantized_decomposed:dequantize_per_channel")
def _dequantize_channels(
    call: AtenCall, q: Term, scales: Term, zeros: Term | None, axis: int, *_: Any, **__: Any
) -> Term:
    return _dequantised(call, q, _along(scales, axis, q), zeros and _along(zeros, axis, q))
