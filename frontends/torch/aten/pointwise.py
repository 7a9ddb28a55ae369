"""Elementwise ATen operators."""

import functools
import math
from collections.abc import Callable
from typing import Any

from eggfuse.egraph import ops
from eggfuse.egraph.operators import elementwise
from eggfuse.egraph.ops.promotion import promoted
from eggfuse.egraph.term import Term
from eggfuse.frontends.torch.aten.table import AtenCall, InTraining, as_in_ops, same_as, translates
from eggfuse.runtime.types import DType

as_in_ops("""
    abs add atan2 bitwise_and bitwise_not bitwise_or bitwise_xor ceil clamp cos elu eq erf exp
    expm1 floor ge gelu gt hardsigmoid hardswish hardtanh isinf isnan le leaky_relu log log10 log1p
    log2 logical_and logical_not logical_or logical_xor lt masked_fill maximum minimum mish mul ne
    neg pow reciprocal relu relu6 round rsqrt sigmoid sign silu sin softplus sqrt square
    sub tanh true_divide trunc where.self where.Scalar where.ScalarOther where.ScalarSelf
    acos acosh asin asinh atan atanh bitwise_left_shift bitwise_right_shift copysign cosh erfc
    exp2 hypot lgamma sinh tan
""")
same_as(ops.bitwise_and, "__and__", "__iand__")
same_as(ops.bitwise_or, "__or__", "__ior__")
same_as(ops.bitwise_xor, "__xor__", "__ixor__")
same_as(ops.bitwise_left_shift, "__lshift__")
same_as(ops.bitwise_right_shift, "__rshift__")
same_as(lambda x: ops.copysign(1, x) < 0, "signbit")
same_as(lambda a, b: b.where(a.isnan(), a.where(b.isnan(), a.maximum(b))), "fmax")
same_as(lambda a, b: b.where(a.isnan(), a.where(b.isnan(), a.minimum(b))), "fmin")
same_as(lambda x: promoted(lambda x: x.minimum(0) - (-x.abs()).exp().log1p(), x), "log_sigmoid")
same_as(elementwise.nextafter, "nextafter")
same_as(ops.maximum, "clamp_min", "max.other")
same_as(ops.minimum, "clamp_max", "min.other")
same_as(ops.clamp, "clip")
same_as(lambda a, b, alpha=1: ops.sub(b, a, alpha=alpha), "rsub")


@translates("angle")
def _angle(call: AtenCall, x: Term) -> Term:
    x = x.to(call.result.dtype)
    return x.where(x.isnan(), ops.zeros_like(x).masked_fill(x < 0, math.pi))


@translates("add.Scalar")
def _add_scalar(call: AtenCall, a: Term, b: Any, alpha: Any) -> Term:
    return ops.add(a, b, alpha=alpha)


@translates("sub.Scalar")
def _sub_scalar(call: AtenCall, a: Term, b: Any, alpha: Any) -> Term:
    return ops.sub(a, b, alpha=alpha)


def _dividing(divide: Callable[..., Term], call: AtenCall, a: Any, b: Any, **options: Any) -> Term:
    if not call.result.dtype.is_float and call.result.elements != 0:
        call.raises(RuntimeError, "ZeroDivisionError", ops.to(b, call.result.dtype).eq(0))
    return divide(a, b, **options)


for _name in ("div", "floor_divide", "fmod", "remainder"):
    translates(_name)(functools.partial(_dividing, getattr(ops, _name)))


@translates("to", "_to_copy", "type_as", "prims:convert_element_type")
def _convert(call: AtenCall, x: Term, *_: Any, **__: Any) -> Term:
    return ops.to(x, call.result.dtype)


@translates("copy", "fill")
def _overwrite(call: AtenCall, x: Term, source: Any, *_: Any) -> Term:
    return ops.to(source, x.dtype).expand(x.shape)


@translates("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
def _dropout(call: AtenCall, x: Term, rate: float, train: bool) -> Term:
    if train and rate > 0:
        raise InTraining("Dropout")
    return x


@translates("native_dropout")
def _masked_dropout(call: AtenCall, x: Term, rate: float, train: bool | None) -> tuple[Term, Term]:
    return _dropout(call, x, rate, train is not False), ops.full(x.shape, True, dtype=DType.bool)


@translates("rrelu")
def _rrelu(call: AtenCall, x: Term, lower: float, upper: float, train: bool, own: Any) -> Term:
    if train and call.random and own is None:
        return x.where(x > 0, x * call.random.uniform(x.shape, x.dtype, lower, upper))
    if train:
        raise InTraining("RReLU")
    return ops.leaky_relu(x, (lower + upper) / 2)
