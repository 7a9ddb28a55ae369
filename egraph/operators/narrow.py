"""Contractions whose operands stay in narrow types, and are widened only as they are multiplied.

Each equals casts around a plain contraction. But the cast of a weight is a weight, made ahead of
the call and read at full width, whereas these read what they are given.

`short` is a promise about int8 weights, that so many of their products with bytes fit 16 bits. If
it is 2, the sets are elements 0 and 1 along the depth, 2 and 3, and so on. If it is 4, they are
0, 1, 4 and 5, then 2, 3, 6 and 7, of every eight. The weights of one sign in a set add up to at
most `SHORT_LIMIT` in size.
"""

from typing import Any

import numpy as np

from eggfuse.egraph.operators import contractions, elementwise
from eggfuse.egraph.operators.declare import Typed, operator, require
from eggfuse.egraph.operators.elementwise import cast
from eggfuse.egraph.operators.reductions import reduce
from eggfuse.egraph.operators.sources import full
from eggfuse.egraph.term import Operator, Role, Term
from eggfuse.runtime import dims
from eggfuse.runtime.types import Array, DType, Kind, TensorType

SHORT_LIMIT = 128
NIBBLE_MASK, NIBBLE_ZERO = 15, 8  # a 4-bit weight is the low half of a byte, less this zero point

# The most inputs in a group that is rounded to each type, for its integer sum to be short.
MOST_ROUNDED = {DType.int8: 32, DType.int16: 256}
_SCALES = (DType.int8, DType.float16, DType.bfloat16, DType.float32)
_LEAST_STEP = float(np.finfo(np.float32).tiny)


def _widened(x: Term, dtype: DType) -> Term:
    return x if x.dtype is dtype else cast(x, dtype=dtype)


def _declare(plain: Operator) -> Operator:
    def meaning(a: Array, b: Array, dtype: DType, short: int, **geometry: Any) -> Array:
        assert plain.meaning
        # NumPy multiplies floats far faster than integers, and float64 holds these sums exactly.
        through = np.float32 if dtype.is_float else np.float64
        sums = plain.meaning(a.astype(through), b.astype(through), **geometry)
        return np.asarray(sums if dtype.is_float else sums.astype(np.int64).astype(dtype.numpy))

    def definition(a: Term, b: Term, dtype: DType, short: int, **geometry: Any) -> Term:
        assert plain.definition
        return plain.definition(a, b, lambda x: _widened(x, dtype), **geometry)

    def infer(
        a: TensorType, b: TensorType, *, dtype: DType, short: int = 0, **geometry: Any
    ) -> Typed:
        require(dtype in (DType.float32, DType.int32), "adds up in float32 or int32")
        for each in (a.dtype, b.dtype):
            is_small = each.size < 4 and Kind.BOOL < each.kind <= dtype.kind
            require(is_small or each is dtype is DType.float32, f"cannot widen {each} to {dtype}")
        require(not short or (short in (2, 4) and b.dtype is DType.int8), "has no such sets")
        result, attributes = plain.infer(
            a._replace(dtype=dtype), b._replace(dtype=dtype), **geometry
        )
        return result, {"dtype": dtype, "short": short, **attributes}

    infer.__name__ = f"narrow_{plain.name}"
    return operator(Role.CONTRACTION, 2, meaning=meaning, definition=definition)(infer)


narrow_matmul = _declare(contractions.matmul)
narrow_conv = _declare(contractions.conv)

OF = {contractions.matmul: narrow_matmul, contractions.conv: narrow_conv}
CONVOLUTIONS = (contractions.conv, narrow_conv)


def depth_axis(product: Term) -> int:
    """The axis of the second operand that meets the first one's channels."""
    return 1 if product.op in CONVOLUTIONS else product.operands[1].ndim - 2


def _grouped(x: Term, w: Term, scales: Term, bits: int, inputs: DType) -> Term:
    def literal(value: float, like: Term) -> Term:
        return full(value=value, dtype=like.dtype, shape=())

    groups, columns = scales.shape
    size = w.shape[0] // groups
    w, x = w.reshape((groups, size, columns)), x.reshape((*x.shape[:-1], groups, size, 1))
    if bits == 4:
        w = elementwise.bitwise_and(w, literal(NIBBLE_MASK, w))
        w = elementwise.sub(w, literal(NIBBLE_ZERO, w))
    if inputs is not x.dtype:
        peak = reduce(abs(x), kind="max", axes=(-2,), keep=True)
        step = elementwise.maximum(peak * _unit(inputs), literal(_LEAST_STEP, x))
        whole = elementwise.round_(x * elementwise.div(literal(1, x), step))
        x = _widened(cast(whole, dtype=inputs), x.dtype) * step
    weights = _widened(w, x.dtype) * _widened(scales.unsqueeze(1), x.dtype)
    return reduce(x * weights, kind="sum", axes=(-3, -2), keep=False)


def _unit(dtype: DType) -> float:
    return float(np.float32(1 / np.iinfo(dtype.numpy).max))


def _grouped_meaning(x: Array, w: Array, scales: Array, bits: int, inputs: DType) -> Array:
    size = len(w) // len(scales)
    if bits == 4:
        w = (w & NIBBLE_MASK) - NIBBLE_ZERO
    if inputs is not DType.float32:
        groups = x.reshape(-1, size)
        step = np.maximum(np.abs(groups).max(1, keepdims=True) * _unit(inputs), _LEAST_STEP)
        x = (np.rint(groups * (1 / step)) * step).reshape(x.shape)
    return np.asarray(x @ (w * scales.astype(x.dtype).repeat(size, 0)))


@operator(Role.CONTRACTION, 3, meaning=_grouped_meaning, definition=_grouped)
def grouped_matmul(
    x: TensorType,
    w: TensorType,
    scales: TensorType,
    *,
    bits: int = 8,
    inputs: DType = DType.float32,
) -> Typed:
    """`x @ w`, where each run of rows of the int8 matrix `w` is multiplied by a row of `scales`.

    Only so many `bits` of each weight count, and a kernel stores no others. If `inputs` is an
    integer type, each run of `x` is first rounded to that, with a scale of its own.
    """
    require(x.dtype is DType.float32 and w.dtype is DType.int8, "takes float32 and int8")
    require(scales.dtype in _SCALES, f"takes no {scales.dtype} scales")
    require(len(w.shape) == len(scales.shape) == 2, "the weights and scales must be matrices")
    (groups, columns), depth = scales.shape, w.shape[0]
    whole = groups != 0 and depth != 0 and depth % groups == 0
    require(whole and columns == w.shape[1], "the scales do not fit the weights")
    require(bits in (4, 8), "takes weights of 4 or 8 bits")
    is_short = inputs is x.dtype or dims.at_most(depth // groups, MOST_ROUNDED.get(inputs, 0))
    require(is_short, f"cannot round such groups to {inputs}")
    result, _ = contractions.matmul.infer(x, w._replace(dtype=x.dtype))
    return result, {"bits": bits, "inputs": inputs}
