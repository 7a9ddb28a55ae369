"""PyTorch's elementwise functions."""

import builtins
import math
from collections.abc import Callable

import numpy as np

from eggfuse.egraph.operators import elementwise as op
from eggfuse.egraph.operators import sources
from eggfuse.egraph.operators.declare import require
from eggfuse.egraph.ops.promotion import (
    Operand,
    any_pattern,
    as_patterns,
    is_kind,
    promoted,
    result_dtype,
    to,
)
from eggfuse.egraph.term import Term
from eggfuse.runtime.types import DType, Kind

Function = Callable[..., Term]


def _arithmetic(compute: Function, on_bool: Function | None = None) -> Function:
    def function(*operands: Operand) -> Term:
        return promoted(
            on_bool if on_bool and is_kind(Kind.BOOL, *operands) else compute, *operands
        )

    return function


def _real(compute: Function) -> Function:
    """A function whose result is floating-point whatever it is given."""
    return lambda *operands: promoted(compute, *operands, to_float=True)


def _rounding(compute: Function) -> Function:
    return lambda x: promoted(compute, x) if is_kind(Kind.FLOAT, x) else x


def _comparison(compute: Function) -> Function:
    def function(*operands: Operand) -> Term:
        if not any_pattern(*operands):
            operands = tuple(to(x, result_dtype(*operands)) for x in operands)
        return promoted(compute, *operands)

    return function


def _truth(x: Operand) -> Term:
    return x if isinstance(x, Term) and x.is_pattern else to(x, DType.bool)


def _logical(compute: Function) -> Function:
    return lambda *operands: compute(*map(_truth, operands))


mul = _arithmetic(op.mul, op.bitwise_and)
maximum = _arithmetic(op.maximum, op.bitwise_or)
minimum = _arithmetic(op.minimum, op.bitwise_and)
neg, abs, relu, fmod = map(_arithmetic, (op.neg, op.abs_, op.relu, op.fmod))
bitwise_and, bitwise_or = _arithmetic(op.bitwise_and), _arithmetic(op.bitwise_or)
bitwise_xor, bitwise_not = _arithmetic(op.bitwise_xor), _arithmetic(op.bitwise_not)
logical_and, logical_or = _logical(op.bitwise_and), _logical(op.bitwise_or)
logical_xor, logical_not = _logical(op.bitwise_xor), _logical(op.bitwise_not)
eq, ne, lt, le = map(_comparison, (op.eq, op.ne, op.lt, op.le))
gt, ge = _comparison(lambda a, b: op.lt(b, a)), _comparison(lambda a, b: op.le(b, a))
sqrt, rsqrt, exp, expm1 = map(_real, (op.sqrt, op.rsqrt, op.exp, op.expm1))
log, log1p, sin, cos, atan2 = map(_real, (op.log, op.log1p, op.sin, op.cos, op.atan2))
tanh, erf, sigmoid, silu = map(_real, (op.tanh, op.erf, op.sigmoid, op.silu))
floor, ceil, trunc = map(_rounding, (op.floor, op.ceil, op.trunc))
true_divide = _real(op.div)
exp2, log2, log10, erfc, lgamma = map(_real, (op.exp2, op.log2, op.log10, op.erfc, op.lgamma))
tan, asin, acos, atan = map(_real, (op.tan, op.asin, op.acos, op.atan))
sinh, cosh, asinh, acosh, atanh = map(_real, (op.sinh, op.cosh, op.asinh, op.acosh, op.atanh))
hypot, copysign = _real(op.hypot), _real(op.copysign)
hardsigmoid = _real(lambda x: relu6(x + 3) / 6)
hardswish = _real(lambda x: x * relu6(x + 3) / 6)
mish = _real(lambda x: x * x.exp().log1p().tanh())


def add(a: Operand, b: Operand, *, alpha: Operand = 1) -> Term:
    return _scaled(_arithmetic(op.add, op.bitwise_or), a, b, alpha)


def sub(a: Operand, b: Operand, *, alpha: Operand = 1) -> Term:
    return _scaled(_arithmetic(op.sub), a, b, alpha)


def _scaled(combine: Function, a: Operand, b: Operand, alpha: Operand) -> Term:
    if alpha == 1:
        return combine(a, b)
    if is_kind(Kind.BOOL, a, b):
        alpha = to(alpha, DType.bool)
    return promoted(lambda a, b: combine(a, b * alpha), a, b)


def _shifting(shift: Function) -> Function:
    """A count that is negative, or past the width, shifts every bit out."""

    def compute(x: Term, count: Term) -> Term:
        if any_pattern(x, count):
            return shift(x, count)
        last = to(8 * x.dtype.size - 1, x.dtype)
        emptied = shift(shift(x, last), to(1, x.dtype))
        if count.op is sources.full and isinstance(known := count.attrs["value"], int):
            return shift(x if 0 <= known < 8 * x.dtype.size else emptied, count)
        masks = count.operands if count.op is op.bitwise_and else ()
        if any(
            each.op is sources.full and each.attrs["value"] in range(8 * x.dtype.size)
            for each in masks
        ):
            return shift(x, count)
        return where((count >= 0) & (count <= last), shift(x, count), emptied)

    return _arithmetic(compute)


bitwise_left_shift, bitwise_right_shift = _shifting(op.shift_left), _shifting(op.shift_right)


def reciprocal(x: Operand) -> Term:
    return true_divide(1, x)


def div_scalar_by(scalar: Operand, x: Term) -> Term:
    """`scalar / x`, which PyTorch computes through the reciprocal."""
    return reciprocal(x) * scalar


def div(a: Operand, b: Operand, *, rounding_mode: str | None = None) -> Term:
    if rounding_mode is None:
        return true_divide(a, b)
    if rounding_mode == "floor":
        return floor_divide(a, b)
    return promoted(
        lambda a, b: (a / b).trunc() if is_kind(Kind.FLOAT, a) else op.quotient(a, b), a, b
    )


def _overshoots(rest: Term, divisor: Term) -> Term:
    """Whether rounding the quotient towards zero rounded it up."""
    return ne(rest, 0) & ne(rest < 0, divisor < 0)


def remainder(a: Operand, b: Operand) -> Term:
    def compute(a: Term, b: Term) -> Term:
        rest = op.fmod(a, b)
        return where(_overshoots(rest, b), rest + b, rest)

    return promoted(compute, a, b)


def floor_divide(a: Operand, b: Operand) -> Term:
    def compute(a: Term, b: Term) -> Term:
        rest, floating = op.fmod(a, b), is_kind(Kind.FLOAT, a)
        towards_zero = (a - rest) / b if floating else op.quotient(a, b)
        down = where(_overshoots(rest, b), towards_zero - 1, towards_zero)
        if not floating:
            return down
        return where(eq(b, 0), a / b, where(eq(down, 0), a / b * 0, down.round()))

    return promoted(compute, a, b)


def square(x: Term) -> Term:
    return x * x


_POWERS: dict[float, Function] = {
    0.5: sqrt,
    -0.5: rsqrt,
    1: lambda x: x,
    2: square,
    3: lambda x: x * x * x,
    -1: reciprocal,
    -2: lambda x: reciprocal(x * x),
}


def pow(base: Operand, exponent: Operand) -> Term:
    """Small exponents are spelled out, as PyTorch's own kernel spells them."""
    is_integer = is_kind(Kind.INTEGER, base, exponent)
    if is_integer and isinstance(exponent, int):
        dtype = result_dtype(base, exponent)
        require(exponent >= 0, "integers have no negative powers")
        require(exponent <= np.iinfo(dtype.numpy).max, f"{exponent} does not fit {dtype}")
    if isinstance(exponent, int | float) and exponent in _POWERS:
        power = _POWERS[exponent]
        return promoted(lambda x, _: power(x), base, exponent)
    return promoted(op.integer_pow if is_integer else op.pow_, base, exponent)


def round(x: Term, *, decimals: int = 0) -> Term:
    require(not decimals or is_kind(Kind.FLOAT, x), "only floats are rounded to decimals")
    unit = 10.0 ** builtins.abs(decimals)
    if decimals < 0:
        return _rounding(lambda x: op.round_(x / unit) * unit)(x)
    return _rounding(lambda x: op.round_(x * unit) / unit if decimals else op.round_(x))(x)


def positive(x: Term) -> Term:
    require(not is_kind(Kind.BOOL, x), "unary + is not defined on bool")
    return x


def written_over(x: Term, result: Term) -> Term:
    """What `x` holds after `x += y` or its like has given this result."""
    if result.is_pattern:
        return result
    fits = result.shape == x.shape and result.dtype.kind <= x.dtype.kind
    require(fits, f"{result.type} cannot be written over {x.type}")
    return to(result, x.dtype)


def where(condition: Term, a: Operand, b: Operand) -> Term:
    if any_pattern(condition, a, b):
        return op.where(condition, *as_patterns((a, b)))
    dtype = result_dtype(a, b)
    return op.where(_truth(condition), to(a, dtype), to(b, dtype))


def where_self(x: Term, condition: Term, other: Operand) -> Term:
    return where(condition, x, other)


def masked_fill(x: Term, mask: Term, value: Operand) -> Term:
    return where(mask, value if any_pattern(x, mask) else to(value, x.dtype), x)


def clamp(x: Term, min: Operand | None = None, max: Operand | None = None) -> Term:
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


def hardtanh(x: Term, min_val: float = -1, max_val: float = 1) -> Term:
    bounds = (min_val, max_val) if is_kind(Kind.FLOAT, x) else (int(min_val), int(max_val))
    return clamp(x, *bounds)


def relu6(x: Term) -> Term:
    return hardtanh(x, 0, 6)


def leaky_relu(x: Term, negative_slope: float = 0.01) -> Term:
    return promoted(lambda x: where(x > 0, x, x * negative_slope), x)


def elu(x: Term, alpha: float = 1.0, scale: float = 1.0, input_scale: float = 1.0) -> Term:
    return promoted(
        lambda x: where(x > 0, x * scale, (x * input_scale).expm1() * (alpha * scale)), x
    )


def softplus(x: Term, beta: float = 1.0, threshold: float = 20.0) -> Term:
    return promoted(lambda x: where(x * beta > threshold, x, (x * beta).exp().log1p() / beta), x)


def gelu(x: Term, *, approximate: str = "none") -> Term:
    return promoted(op.gelu_tanh if approximate == "tanh" else op.gelu, x)


def isnan(x: Term) -> Term:
    return ne(x, x)


def isinf(x: Term) -> Term:
    return eq(abs(x), math.inf) if is_kind(Kind.FLOAT, x) else ne(x, x)


def sign(x: Term) -> Term:
    if is_kind(Kind.BOOL, x):
        return x
    signs = where(x > 0, 1, where(x < 0, -1, 0))
    return signs if x.is_pattern else to(signs, x.dtype)
