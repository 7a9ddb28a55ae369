"""ATen's interpolation, one axis at a time. At fixed sizes, places and weights are constants."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from eggfuse.egraph import ops
from eggfuse.egraph.aten.table import Call, translates
from eggfuse.egraph.operators.sources import iota
from eggfuse.egraph.ops.promotion import arithmetic_dtype, promoted
from eggfuse.egraph.term import Term
from eggfuse.runtime import dims
from eggfuse.runtime.dims import Dim
from eggfuse.runtime.types import DType


class _Axis(NamedTuple):
    """Places are computed in PyTorch's precision and order, since they are then rounded down."""

    axis: int  # from the end
    old: Dim
    new: Dim
    factor: float | None
    corners: bool
    dtype: DType

    def scale(self) -> Term:
        if self.corners:
            spans = (ops.to(dims.maximum(self.new - 1, 1), self.dtype), self.old - 1)
            return ops.to(spans[1] * dims.minimum(self.new - 1, 1), self.dtype) / spans[0]
        if self.factor:
            return ops.to(1 / self.factor, self.dtype)
        return ops.to(self.old, self.dtype) / ops.to(self.new, self.dtype)

    def counted(self) -> Term:
        return iota(length=self.new).to(self.dtype)

    def sources(self) -> Term:
        if self.corners:
            return self.counted() * self.scale()
        return (self.counted() + 0.5) * self.scale() - 0.5

    def pick(self, x: Term, places: Term) -> Term:
        """Places outside the image are clamped to its edge."""
        return x.index_select(self.axis, places.to(DType.int64))

    def blend(self, x: Term, first: Term, weights: list[Term]) -> Term:
        shape = (self.new, *[1] * (-1 - self.axis))
        parts = [self.pick(x, first + tap) * w.reshape(shape) for tap, w in enumerate(weights)]
        return functools.reduce(ops.add, parts)


def _nearest(shift: float, x: Term, along: _Axis) -> Term:
    times = dims.example(along.new) // dims.example(along.old)
    if times * along.old == along.new and along.factor in (None, times):
        return x.repeat_interleave(times, along.axis)
    return along.pick(x, ((along.counted() + shift) * along.scale()).floor())


def _linear(x: Term, along: _Axis) -> Term:
    if along.old == along.new:
        return x
    unchanged = ops.full((), along.old).eq(along.new)
    sources = along.counted().where(unchanged, along.sources().maximum(0))
    first = sources.floor().minimum(along.old - 1)
    part = (sources - first).clamp(0, 1)
    return along.blend(x, first, [1 - part, part])


def _cubic_weight(distance: Term, a: float) -> Term:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a
    return near.where(distance < 1, far.masked_fill(distance >= 2, 0))


def _cubic(x: Term, along: _Axis) -> Term:
    sources = along.sources()
    whole = sources.floor().minimum(along.old - 1)
    part = (sources - whole).clamp(0, 1)
    weights = [_cubic_weight((part - tap).abs(), -0.75) for tap in (-1, 0, 1, 2)]
    return along.blend(x, whole - 1, weights)


def _antialiased(reach: int, weight: Callable[[Term], Term], x: Term, along: _Axis) -> Term:
    """When shrinking, the filter is widened to cover all the elements that one replaces."""
    old, new, scale = float(along.old), float(along.new), along.scale()
    if old == new:
        return x
    widest = max(old / new, (old - 1) / max(new - 1, 1), 1 / (along.factor or 1), 1)
    widening = scale.maximum(1)
    centres = ((along.counted() + 0.5) * scale).unsqueeze(-1)
    first = (centres - widening * reach + 0.5).floor().maximum(0)
    end = (centres + widening * reach + 0.5).floor().minimum(old)
    places = first + iota(length=2 * math.ceil(widest * reach) + 1)
    weights = weight(((places - centres + 0.5) / widening).abs()).masked_fill(places >= end, 0)
    total = weights.sum(-1, True)
    weights = weights / total.masked_fill(total.eq(0), 1)
    picked = places.minimum(end - 1).to(DType.int64).embedding(x.movedim(along.axis, 0))
    terms = picked * weights.reshape((*weights.shape, *[1] * (x.ndim - 1)))
    return terms.sum(1).movedim(0, along.axis)


def _resize(
    resample: Callable[[Term, _Axis], Term], blends: bool, call: Call, x: Term, _: Any, *rest: Any
) -> Term:
    corners = blends and rest[0]
    scales: Any = rest[1:] if blends else rest
    if len(scales) == 1 and not isinstance(scales[0], float):  # as a list, or none at all
        scales = scales[0] or [None] * (x.ndim - 2)
    if blends and not x.dtype.is_float:
        raise NotImplementedError("PyTorch blends integers in fixed point")
    dtype = arithmetic_dtype(x.dtype) if blends else DType.float32

    def compute(x: Term) -> Term:
        for axis in range(-1, 1 - x.ndim, -1):
            extents = x.shape[axis], call.result.shape[axis]
            x = resample(x, _Axis(axis, *extents, scales[axis], corners, dtype))
        return x

    return promoted(compute, x) if blends else compute(x)


for _names, _resample, _blends in (
    ([f"upsample_nearest{rank}d" for rank in (1, 2, 3)], functools.partial(_nearest, 0), False),
    ([f"_upsample_nearest_exact{n}d" for n in (1, 2, 3)], functools.partial(_nearest, 0.5), False),
    (["upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"], _linear, True),
    (["upsample_bicubic2d"], _cubic, True),
    (
        ["_upsample_bilinear2d_aa"],
        functools.partial(_antialiased, 1, lambda distance: (1 - distance).relu()),
        True,
    ),
    (
        ["_upsample_bicubic2d_aa"],
        functools.partial(_antialiased, 2, lambda distance: _cubic_weight(distance, -0.5)),
        True,
    ),
):
    translates(*_names)(functools.partial(_resize, _resample, _blends))
