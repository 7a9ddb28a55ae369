"""ATen's reductions, softmax and norms."""

import functools
from collections.abc import Callable
from typing import Any

from eggfuse.egraph import ops
from eggfuse.egraph.aten.table import Call, as_in_ops, same_as, translates
from eggfuse.egraph.term import Term
from eggfuse.runtime.errors import CaptureError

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


def _refuse_training(running_mean: Term | None, layer: str) -> None:
    if running_mean is not None:
        raise CaptureError(f"{layer} is in training mode. Call model.eval() first.")


@translates("batch_norm")
def _batch_norm(
    call: Call,
    x: Term,
    weight: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    training: bool,
    *rest: Any,
) -> Term:
    if training:
        _refuse_training(mean, "Batch norm")
        axes = [0, *range(2, x.ndim)]
        mean, variance = x.mean(axes), x.var(axes, correction=0)
    _, eps, _ = rest
    return ops.batch_norm(x, mean, variance, weight, bias, eps)


@translates("instance_norm")
def _instance_norm(
    call: Call, x: Term, weight: Any, bias: Any, mean: Any, variance: Any, fresh: bool, *rest: Any
) -> Term:
    _, eps, _ = rest
    if not fresh:
        return ops.batch_norm(x, mean, variance, weight, bias, eps)
    _refuse_training(mean, "Instance norm")
    return x.group_norm(x.shape[1], weight, bias, eps)


@translates("_native_batch_norm_legit_no_training")
def _frozen_batch_norm(
    call: Call, x: Term, weight: Any, bias: Any, mean: Term, variance: Term, _: float, eps: float
) -> list[Term]:
    unused = [ops.full(each.shape, 0, dtype=each.dtype) for each in call.results[1:]]
    return [ops.batch_norm(x, mean, variance, weight, bias, eps), *unused]
