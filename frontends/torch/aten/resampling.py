"""ATen's interpolation, one axis at a time. At fixed sizes, places and weights are constants."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from eggfuse.egraph import interpreter, ops
from eggfuse.egraph.operators.sources import iota
from eggfuse.egraph.ops.promotion import arithmetic_dtype, promoted
from eggfuse.egraph.ops.sampling import cubic_weight, filtered
from eggfuse.egraph.term import Term
from eggfuse.frontends.torch.aten.table import AtenCall, translates
from eggfuse.runtime import dims
from eggfuse.runtime.dims import Dim, Shape
from eggfuse.runtime.errors import UnsupportedError
from eggfuse.runtime.types import DType

# PyTorch has a second kernel for small results, and for many channels that lie together.
_SMALL_HEIGHT_AND_WIDTH = 128
_FEW_CHANNELS = 3


def less_a_half(scale: Term, count: Term) -> Term:
    """`scale * count - 0.5`, rounded once, as by the multiply-add in PyTorch's kernels.

    In float64 that holds if either factor would fit in float32, as sizes and their halves do.
    """
    if scale.dtype is DType.float32:
        return (scale.to(DType.float64) * count.to(DType.float64) - 0.5).to(DType.float32)
    (a, b), (c, d) = _halves(scale), _halves(count)
    return (a * c - 0.5) + (a * d + b * count)


def _halves(x: Term) -> tuple[Term, Term]:
    """Its leading bits, and the rest."""
    leading = x.to(DType.float32).to(x.dtype)
    fits = leading.abs() < math.inf
    return leading.where(fits, x), (x - leading).where(fits, 0)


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
        return less_a_half(self.scale(), self.counted() + 0.5)

    def is_times(self, times: int) -> Term:
        return ops.full((), self.new).eq(times * self.old)

    def pick(self, x: Term, places: Term) -> Term:
        """Places outside the image are clamped to its edge."""
        return x.index_select(self.axis, places.to(DType.int64))

    def blend(self, x: Term, places: list[Term], weights: list[Term]) -> Term:
        shape = (self.new, *[1] * (-1 - self.axis))
        parts = [self.pick(x, at) * w.reshape(shape) for at, w in zip(places, weights, strict=True)]
        return functools.reduce(ops.add, parts)


def _linear(x: Term, along: _Axis) -> Term:
    if along.old == along.new:
        return x
    unchanged = along.is_times(1)
    sources = along.counted().where(unchanged, along.sources().maximum(0))
    first = _floor(sources).minimum(along.old - 1)
    part = (sources - first).clamp(0, 1)
    return along.blend(x, [first, first.where(unchanged, first + 1)], [1 - part, part])


def _floor(places: Term) -> Term:
    """PyTorch rounds a float64 place to float32 first."""
    return places.to(DType.float32).floor().to(places.dtype)


def _cubic(x: Term, along: _Axis) -> Term:
    sources = along.sources()
    whole, taps = _floor(sources).minimum(along.old - 1), (-1, 0, 1, 2)
    part = (sources - whole).clamp(0, 1)
    weights = [cubic_weight((part - tap).abs(), -0.75) for tap in taps]
    return along.blend(x, [whole + tap for tap in taps], weights)


def _antialiased(reach: int, weight: Callable[[Term], Term], x: Term, along: _Axis) -> Term:
    """When shrinking, the filter is widened to cover all the elements that one replaces."""
    old, new, scale = float(along.old), float(along.new), along.scale()
    if old == new:
        return x
    if along.axis == -2 and not dims.at_most(2, x.shape[-1]):
        raise NotImplementedError("PyTorch weights the rows of a single column in a way of its own")
    widest = max(old / new, (old - 1) / max(new - 1, 1), 1 / (along.factor or 1), 1)
    widening = scale.maximum(1)
    centres = ((along.counted() + 0.5) * scale).unsqueeze(-1)
    first = (centres - widening * reach + 0.5).floor().maximum(0)
    end = (centres + widening * reach + 0.5).floor().minimum(old)
    places = first + iota(length=2 * math.ceil(widest * reach) + 1)
    weights = weight(((places - centres + 0.5) / widening).abs()).masked_fill(places >= end, 0)
    total = weights.sum(-1, True)
    weights = weights / total.masked_fill(total.eq(0), 1)
    return filtered(x, along.axis, places, weights, places < end)


def _axes(call: AtenCall, x: Term, scales: Any, corners: bool, dtype: DType) -> list[_Axis]:
    """Innermost first."""
    if len(scales) == 1 and not isinstance(scales[0], float):  # as a list, or none at all
        scales = scales[0] or [None] * (x.ndim - 2)
    return [
        _Axis(axis, x.shape[axis], call.result.shape[axis], scales[axis], corners, dtype)
        for axis in range(-1, 1 - x.ndim, -1)
    ]


def _blending(
    resample: Callable[[Term, _Axis], Term],
    call: AtenCall,
    x: Term,
    _: Any,
    corners: bool,
    *scales: Any,
) -> Term:
    if not x.dtype.is_float:
        raise NotImplementedError("PyTorch blends integers in fixed point")
    axes = _axes(call, x, scales, corners, arithmetic_dtype(x.dtype))
    return promoted(lambda x: functools.reduce(resample, axes, x), x)


def _nearest(exact: bool, call: AtenCall, x: Term, _: Any, *scales: Any) -> Term:
    is_second = _takes_second_kernel(call, x)
    dtype = DType.float64 if x.dtype is DType.float64 else DType.float32
    for along in _axes(call, x, scales, False, dtype):
        first, second = _nearest_places(exact, along)
        places = second.where(is_second, first)
        times = dims.example(along.new) // dims.example(along.old)
        is_whole = times * along.old == along.new and along.factor in (None, times)
        if is_whole and (times.bit_count() == 1 or _repeats(places, times)):
            x = x.repeat_interleave(times, along.axis)
        else:
            x = along.pick(x, places)
    return x


def _nearest_places(exact: bool, along: _Axis) -> tuple[Term, Term]:
    """As each of PyTorch's two kernels has them."""
    narrow = along._replace(dtype=DType.float32)
    counted = narrow.counted()
    if exact:
        first, second = along.sources().maximum(0) + 0.5, (counted + 0.5) * narrow.scale()
    else:
        first, second = along.counted() * along.scale(), counted * narrow.scale()
        second = counted.where(along.is_times(1), (counted / 2).where(along.is_times(2), second))
    return first.to(DType.float32).floor(), second.floor()


def _takes_second_kernel(call: AtenCall, x: Term) -> Term:
    """The two pick different pixels, even by more than rounding, so the choice is followed."""
    is_second = ops.to(False, DType.bool)
    with contextlib.suppress(UnsupportedError):  # the strides are not known
        if x.ndim > 3 and _is_channels_last(x.shape, call.memory().strides):
            is_second = ops.full((), x.shape[1]) > _FEW_CHANNELS
    if x.ndim == 4:
        span = ops.full((), dims.total(call.result.shape[2:]))
        is_second = is_second | (span <= _SMALL_HEIGHT_AND_WIDTH)
    return is_second


def _is_channels_last(shape: Shape, strides: Shape) -> bool:
    span = 1
    for axis in (1, *range(len(shape) - 1, 1, -1), 0):
        extent = dims.example(shape[axis])
        if extent > 1 and dims.example(strides[axis]) != span:
            return False
        span *= extent
    return True


def _repeats(places: Term, times: int) -> bool:
    """Whether each pixel is taken `times` times. Rounding can spoil that: 41 * (1 / 41) < 1."""
    if not places.is_constant:
        return False
    (found,) = interpreter.evaluate([places], {})
    return np.array_equal(found, np.arange(len(found)) // times)


for _rank in (1, 2, 3):
    translates(f"upsample_nearest{_rank}d")(functools.partial(_nearest, False))
    translates(f"_upsample_nearest_exact{_rank}d")(functools.partial(_nearest, True))

for _names, _resample in (
    (["upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"], _linear),
    (["upsample_bicubic2d"], _cubic),
    (
        ["_upsample_bilinear2d_aa"],
        functools.partial(_antialiased, 1, lambda distance: (1 - distance).relu()),
    ),
    (
        ["_upsample_bicubic2d_aa"],
        functools.partial(_antialiased, 2, lambda distance: cubic_weight(distance, -0.5)),
    ),
):
    translates(*_names)(functools.partial(_blending, _resample))
