"""ONNX's norms."""

from collections.abc import Sequence
from typing import Any

from eggfuse.egraph import ops
from eggfuse.egraph.operators import reductions
from eggfuse.egraph.operators.declare import axis_of
from eggfuse.egraph.ops.statistics import layer_norm_over, rms_norm_over
from eggfuse.egraph.term import Term
from eggfuse.frontends.onnx.table import OnnxCall, translates


@translates("BatchNormalization")
def _batch_norm(
    call: OnnxCall,
    x: Term,
    scale: Term,
    bias: Term,
    mean: Term,
    variance: Term,
    *,
    epsilon: float,
    momentum: float,
    training_mode: int = 0,
    is_test: int = 1,
    spatial: int = 1,
) -> list[Term]:
    if call.version < 14 and any(map(call.wants, range(1, len(call.outputs)))):
        raise NotImplementedError("its statistics have no translation before opset 14")
    if is_test and not spatial:  # each feature has its own statistics
        vectors = (each.flatten() for each in (mean, variance, scale, bias))
        return [ops.batch_norm(x.flatten(1), *vectors, eps=epsilon).reshape(x.shape)]
    if not spatial:
        raise NotImplementedError("its attribute spatial has no translation in training mode")
    if is_test and not training_mode:
        return [ops.batch_norm(x, mean, variance, scale, bias, eps=epsilon)]
    axes = [0, *range(2, x.ndim)]
    fresh = x.mean(axes), x.var(axes, correction=0)
    pairs = zip((mean, variance), fresh, strict=True)
    running = [old * momentum + new * (1 - momentum) for old, new in pairs]
    return [ops.batch_norm(x, *fresh, scale, bias, eps=epsilon), *running]


@translates("LayerNormalization")
def layer_norm(
    call: OnnxCall, x: Term, scale: Term, bias: Term | None = None, *, axis: int, **options: Any
) -> list[Term]:
    axes, eps = range(axis_of(axis, x.ndim), x.ndim), options["epsilon"]
    spread = x.var(axes, correction=0, keepdim=True) + eps
    return [layer_norm_over(x, axes, scale, bias, eps), x.mean(axes, True), spread.rsqrt()]


@translates("RMSNormalization")
def _rms_norm(
    call: OnnxCall, x: Term, scale: Term, *, axis: int, epsilon: float, stash_type: int
) -> Term:
    return rms_norm_over(x, tuple(range(axis_of(axis, x.ndim), x.ndim)), scale, epsilon)


@translates("InstanceNormalization")
def _instance_norm(call: OnnxCall, x: Term, scale: Term, bias: Term, *, epsilon: float) -> Term:
    return x.group_norm(x.shape[1], scale, bias, epsilon)


@translates("GroupNormalization")
def _group_norm(
    call: OnnxCall, x: Term, *affine: Term, epsilon: float, num_groups: int, stash_type: int = 1
) -> Term:
    # Before opset 21 there was a scale and a bias for each group.
    scale, bias = (v.repeat_interleave(x.shape[1] // v.shape[0], 0) for v in affine)
    return x.group_norm(num_groups, scale, bias, epsilon)


@translates("MeanVarianceNormalization")
def _mean_variance_norm(
    call: OnnxCall, x: Term, *, axes: Sequence[int], epsilon: float = 1e-9
) -> Term:
    return (x - x.mean(axes, True)) / (x.std(axes, correction=0, keepdim=True) + epsilon)


@translates("LpNormalization")
def _lp_norm(call: OnnxCall, x: Term, *, axis: int, p: int) -> Term:
    norm = (x.abs() ** p).sum(axis, True) ** (1 / p)
    return (x / norm).masked_fill(norm.eq(0), 0)


@translates("LRN")
def _lrn(call: OnnxCall, x: Term, *, alpha: float, beta: float, bias: float, size: int) -> Term:
    window = {"size": (size,), "stride": (1,), "dilation": (1,)}
    padding = [((size - 1) // 2, size // 2)]
    sums = reductions.pool((x * x).movedim(1, -1), kind="sum", padding=padding, **window)
    return x / (sums.movedim(-1, 1) * (alpha / size) + bias) ** beta
