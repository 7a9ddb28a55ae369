"""Elementwise ATen operators."""

import functools
from collections.abc import Callable
from typing import Any

from eggfuse.egraph import ops
from eggfuse.egraph.aten.table import Call, as_in_ops, same_as, translates
from eggfuse.egraph.term import Term
from eggfuse.runtime.errors import CaptureError

as_in_ops("""
    abs add atan2 bitwise_and bitwise_not bitwise_or bitwise_xor ceil clamp cos elu eq erf exp
    expm1 floor ge gelu gt hardsigmoid hardswish hardtanh isinf isnan le leaky_relu log log10 log1p
    log2 logical_and logical_not logical_or logical_xor lt masked_fill maximum minimum mish mul ne
    neg pow reciprocal relu relu6 round.default rsqrt sigmoid sign silu sin softplus sqrt square
    sub tanh true_divide trunc where.self where.Scalar where.ScalarOther where.ScalarSelf
""")
same_as(ops.bitwise_and, "__and__", "__iand__")
same_as(ops.bitwise_or, "__or__", "__ior__")
same_as(ops.bitwise_xor, "__xor__", "__ixor__")
same_as(ops.maximum, "clamp_min", "max.other")
same_as(ops.minimum, "clamp_max", "min.other")
same_as(ops.clamp, "clip")
same_as(lambda a, b, alpha=1: ops.sub(b, a, alpha=alpha), "rsub")


@translates("add.Scalar")
def _add_scalar(call: Call, a: Term, b: Any, alpha: Any) -> Term:
    return ops.add(a, b, alpha=alpha)


@translates("sub.Scalar")
def _sub_scalar(call: Call, a: Term, b: Any, alpha: Any) -> Term:
    return ops.sub(a, b, alpha=alpha)


def _dividing(divide: Callable[..., Term], call: Call, a: Any, b: Any, **options: Any) -> Term:
    if not call.result.dtype.is_float and call.result.elements != 0:
        call.raises(RuntimeError, "ZeroDivisionError", ops.to(b, call.result.dtype).eq(0))
    return divide(a, b, **options)


for _name in ("div", "floor_divide", "fmod", "remainder"):
    translates(_name)(functools.partial(_dividing, getattr(ops, _name)))


@translates("to", "_to_copy", "type_as")
def _convert(call: Call, x: Term, *_: Any, **__: Any) -> Term:
    return ops.to(x, call.result.dtype)


@translates("copy", "fill")
def _overwrite(call: Call, x: Term, source: Any, *_: Any) -> Term:
    return ops.to(source, x.dtype).expand(x.shape)


@translates("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
def _dropout(call: Call, x: Term, rate: float, train: bool) -> Term:
    if train and rate > 0:
        raise CaptureError("Dropout is in training mode. Call model.eval() first.")
    return x
