"""exp, log, erf and tanh on float32 vectors, within a few units in the last place.

The coefficients are minimax fits over the stated ranges, highest power first.
"""

import math
from collections.abc import Sequence

from eggfuse.lower.ir.builder import Builder
from eggfuse.lower.ir.code import Value
from eggfuse.runtime.types import DType

# ln 2 in two parts, the first so short that its multiples are exact.
_LN2_HIGH = 0.693145751953125
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits

_EXP = (0.00138121705, 0.00836873539, 0.0416684208, 0.166665205, 0.499999934, 1, 1)  # |r| < 0.35
_LOG = (0.298730749, 0.399774955, 0.666667767, 2)  # 2 atanh(s) / s in s * s, for |s| < 0.172
_ERF_LIMIT = 3.92
_ERF_ABOVE = (2.05008427e-6, 0.000284883828, 0.00376565411, 0.052748838, 0.190407297, 1.12837915)
_ERF_BELOW = (3.80917418e-5, 0.00116254503, 0.0149692905, 0.11410946, 0.502076814, 1)
_TANH_LIMIT = 9.02
_TANH_ABOVE = (1.33190687e-8, 2.05834783e-5, 0.00349403434, 0.133797177, 1)
_TANH_BELOW = (7.76201794e-7, 0.000328309251, 0.0258710723, 0.46713033, 1)


def _polynomial(b: Builder, x: Value, coefficients: Sequence[float]) -> Value:
    result = b.constant(coefficients[0], x.dtype, x.lanes)
    for coefficient in coefficients[1:]:
        result = b.op("fmuladd", result, x, coefficient)
    return result


def _clamp(b: Builder, x: Value, low: float, high: float) -> Value:
    """NaN fails both comparisons, and so passes through."""
    x = b.select(b.op("lt", x, low), low, x)
    return b.select(b.op("lt", high, x), high, x)


def _reduced(b: Builder, x: Value) -> tuple[Value, Value]:
    """`n` in the low bits of an int32, and `exp(x - n ln 2)`."""
    rounded = b.op("fmuladd", x, 1 / math.log(2), _ROUNDER)
    n = b.op("sub", rounded, _ROUNDER)
    rest = b.op("fmuladd", n, -_LN2_LOW, b.op("fmuladd", n, -_LN2_HIGH, x))
    return b.bits(rounded, DType.int32), _polynomial(b, rest, _EXP)


def _power_of_two(b: Builder, n: Value) -> Value:
    """Only the low nine bits of `n` count."""
    return b.bits(b.op("shift_left", b.op("add", n, 127), 23), DType.float32)


def exp(b: Builder, x: Value) -> Value:
    n, mantissa = _reduced(b, _clamp(b, x, -105, 89))
    # Two factors reach both infinity and the subnormals.
    half = b.op("shift_right", n, 1)
    scaled = b.op("mul", mantissa, _power_of_two(b, half))
    # An underflow to zero is common, under masks, and some CPUs take it very slowly.
    second = b.select(b.op("lt", x, -104), 0, _power_of_two(b, b.op("sub", n, half)))
    return b.op("mul", scaled, second)


def exp_of_negative(b: Builder, x: Value) -> Value:
    """For softmax: `x <= 0`, and what would be subnormal is zero."""
    n, mantissa = _reduced(b, b.select(b.op("lt", x, -88), -88, x))
    return b.op("mul", mantissa, _power_of_two(b, n))


def log(b: Builder, x: Value) -> Value:
    subnormal = b.op("lt", x, 2.0**-126)
    bits = b.bits(b.select(subnormal, b.op("mul", x, 2.0**24), x), DType.int32)
    root_half = 0x3F3504F3  # the mantissa is brought into [sqrt(1/2), sqrt(2))
    exponent = b.op("shift_right", b.op("sub", bits, root_half), 23)
    mantissa = b.bits(b.op("sub", bits, b.op("shift_left", exponent, 23)), DType.float32)
    n = b.convert(b.select(subnormal, b.op("sub", exponent, 24), exponent), DType.float32)
    s = b.op("div", b.op("sub", mantissa, 1), b.op("add", mantissa, 1))
    small = b.op("fmuladd", s, _polynomial(b, b.op("mul", s, s), _LOG), b.op("mul", n, _LN2_LOW))
    result = b.select(b.op("lt", x, math.inf), b.op("fmuladd", n, _LN2_HIGH, small), x)
    return b.select(b.op("lt", x, 0), math.nan, b.select(b.op("eq", x, 0), -math.inf, result))


def _saturating(
    b: Builder, x: Value, limit: float, above: Sequence[float], below: Sequence[float]
) -> Value:
    """An odd rational function that rises to exactly 1 at `limit`."""
    inside = _clamp(b, x, -limit, limit)
    square = b.op("mul", inside, inside)
    # Past the limit the ratio keeps growing with x, so the last clamp makes it exact.
    ratio = b.op("div", _polynomial(b, square, above), _polynomial(b, square, below))
    return _clamp(b, b.op("mul", x, ratio), -1, 1)


def erf(b: Builder, x: Value) -> Value:
    return _saturating(b, x, _ERF_LIMIT, _ERF_ABOVE, _ERF_BELOW)


def tanh(b: Builder, x: Value) -> Value:
    return _saturating(b, x, _TANH_LIMIT, _TANH_ABOVE, _TANH_BELOW)
