"""ATen's reductions, softmax and norms."""

import functools
import math
from collections.abc import Callable
from typing import Any

from eggfuse.egraph import ops
from eggfuse.egraph.ops.promotion import arithmetic_dtype
from eggfuse.egraph.term import Term
from eggfuse.frontends.torch.aten.table import AtenCall, as_in_ops, same_as, translates

as_in_ops("""
    all amax amin any argmax argmin log_softmax.int mean prod rms_norm softmax.int std.correction
    sum var.correction
""")
same_as(ops.amax, "max.default")
same_as(ops.amin, "min.default")
same_as(lambda x, dim, _: ops.softmax(x, dim), "_softmax")
same_as(lambda x, dim, _: ops.log_softmax(x, dim), "_log_softmax")
same_as(lambda *arguments: ops.layer_norm(*arguments[:-1]), "layer_norm")
same_as(lambda *arguments: ops.group_norm(*arguments[:-1]), "group_norm")
same_as(lambda *where: (ops.amax(*where), ops.argmax(*where)), "max.dim")
same_as(lambda *where: (ops.amin(*where), ops.argmin(*where)), "min.dim")


def _spread(measure: Callable[..., Term], x: Term, dim: Any, unbiased: bool, keepdim: bool) -> Term:
    return measure(x, dim, correction=int(unbiased), keepdim=keepdim)


same_as(functools.partial(_spread, ops.var), "var.dim")
same_as(functools.partial(_spread, ops.std), "std.dim")


def _with_mean(measure: Callable[..., Term], x: Term, dim: Any, **options: Any) -> list[Term]:
    return [measure(x, dim, **options), x.mean(dim, options.get("keepdim", False))]


same_as(functools.partial(_with_mean, ops.var), "var_mean.correction")
same_as(functools.partial(_with_mean, ops.std), "std_mean.correction")


@translates("aminmax")
def _aminmax(call: AtenCall, x: Term, *, dim: Any = None, keepdim: bool = False) -> list[Term]:
    return [x.amin(dim, keepdim), x.amax(dim, keepdim)]


@translates("native_layer_norm")
def _layer_norm(
    call: AtenCall, x: Term, shape: Any, weight: Any, bias: Any, eps: float
) -> list[Term]:
    axes, wide = range(-len(shape), 0), x.to(arithmetic_dtype(x.dtype))
    moments = wide.mean(axes, True), (wide.var(axes, correction=0, keepdim=True) + eps).rsqrt()
    saved = [each.to(call.results[1].dtype) for each in moments]
    return [x.layer_norm(shape, weight, bias, eps), *saved]


@translates("_cdist_forward")
def _cdist(call: AtenCall, a: Term, b: Term, p: float, _: Any) -> Term:
    gaps = (a.unsqueeze(-2) - b.unsqueeze(-3)).abs()
    if p == 0 or 0 in gaps.shape:
        return gaps.ceil().minimum(1).sum(-1)
    return gaps.amax(-1) if math.isinf(p) else (gaps**p).sum(-1) ** (1 / p)


@translates("batch_norm")
def _batch_norm(
    call: AtenCall,
    x: Term,
    weight: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    training: bool,
    *rest: Any,
) -> Term:
    if training:
        axes = [0, *range(2, x.ndim)]
        mean, variance = x.mean(axes), x.var(axes, correction=0)
    _, eps, _ = rest
    return ops.batch_norm(x, mean, variance, weight, bias, eps=eps)


@translates("instance_norm")
def _instance_norm(
    call: AtenCall,
    x: Term,
    weight: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    fresh: bool,
    *rest: Any,
) -> Term:
    _, eps, _ = rest
    if not fresh:
        return ops.batch_norm(x, mean, variance, weight, bias, eps=eps)
    return x.group_norm(x.shape[1], weight, bias, eps)


@translates("_native_batch_norm_legit_no_training")
def _frozen_batch_norm(
    call: AtenCall,
    x: Term,
    weight: Any,
    bias: Any,
    mean: Term,
    variance: Term,
    _: float,
    eps: float,
) -> list[Term]:
    unused = [ops.full(each.shape, 0, dtype=each.dtype) for each in call.results[1:]]
    return [ops.batch_norm(x, mean, variance, weight, bias, eps=eps), *unused]
