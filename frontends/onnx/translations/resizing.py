"""ONNX's Resize, one axis at a time. At fixed sizes, places and weights are constants."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from eggfuse.egraph import ops
from eggfuse.egraph.operators.declare import axes_of, require
from eggfuse.egraph.operators.sources import iota
from eggfuse.egraph.ops.sampling import cubic_weight, filtered
from eggfuse.egraph.term import Term
from eggfuse.frontends.onnx.symbolic import exact_ratio
from eggfuse.frontends.onnx.table import OnnxCall, choice, translates
from eggfuse.runtime import dims
from eggfuse.runtime.capacity import measured_in
from eggfuse.runtime.dims import Dim
from eggfuse.runtime.types import DType

_MOST_TAPS_SPELLED = 4
_TIE = 1e-6  # ONNX Runtime takes a place this near the middle of two pixels to be there

_ROUNDINGS: dict[str, Callable[[Term], Term]] = {
    "round_prefer_floor": lambda x: (x - (0.5 + _TIE)).ceil(),
    "round_prefer_ceil": lambda x: (x + (0.5 + _TIE)).floor(),
    "floor": ops.floor,
    "ceil": ops.ceil,
}
# Under these, enlarging by a whole factor repeats each element.
_REPEATING = {
    ("asymmetric", "floor"),
    *(
        (c, f"round_prefer_{r}")
        for c in ("half_pixel", "pytorch_half_pixel")
        for r in ("floor", "ceil")
    ),
}


class _Axis(NamedTuple):
    axis: int
    old: Dim
    new: Dim
    factor: float | None  # if it was given, and is not just `new / old`

    def sources(self, mode: str, start: Any, end: Any, dtype: DType) -> Term:
        """Where in the input each element of the result lies.

        Places are then rounded to pixels, so they are computed in ONNX Runtime's order.
        """
        old, new = ops.to(self.old, dtype), ops.to(self.new, dtype)
        scale = new / old if self.factor is None else ops.to(self.factor, dtype)
        places = iota(length=self.new).to(dtype)
        middles, spaces = (places + 0.5) / scale, (new - 1).maximum(1)
        cropped = start * (old - 1) + places * (end - start) * (old - 1) / spaces
        offset = old / 2 * (1 - new / (scale * old))
        wide = (places.to(DType.float64) + 0.5) / scale.to(DType.float64)
        modes = {
            "half_pixel": middles - 0.5,
            "half_pixel_symmetric": (offset.to(DType.float64) + wide - 0.5).to(dtype),
            "pytorch_half_pixel": (middles - 0.5).where(new > 1, 0),
            "align_corners": places * (old - 1) / spaces,
            "asymmetric": places / scale,
            "tf_half_pixel_for_nn": middles.where(scale.ne(1), places),
            "tf_crop_and_resize": cropped.where(new > 1, (start + end) / 2 * (old - 1)),
        }
        result: Term = choice("coordinate transformation", mode, modes)
        return result

    def may_stay(self) -> bool:
        """Whether the extent is unchanged at some size."""
        if isinstance(self.old, int) and isinstance(self.new, int):
            return self.old == self.new
        return self.factor is None or 1 <= self.factor < 2

    def along(self, values: Term, x: Term) -> Term:
        return values.reshape((*values.shape, *[1] * (x.ndim - 1 - self.axis)))


def _axes(
    call: OnnxCall, x: Term, named: Sequence[int], scales: list[float], sizes: Any, policy: str
) -> list[_Axis]:
    olds: list[Any] = [x.shape[axis] for axis in named]
    require(bool(scales) != bool(sizes), "needs either scales or sizes")
    if scales:
        require(min(scales) > 0, "a scale is not positive")
        sizes = [_scaled(call, old, scale) for old, scale in zip(olds, scales, strict=True)]
    elif pick := choice("policy", policy, {"stretch": None, "not_larger": min, "not_smaller": max}):
        scales = [pick(new / old for old, new in zip(olds, sizes, strict=True))] * len(olds)
        sizes = [int(scales[0] * old + 0.5) for old in olds]
    factors: list[Any] = scales or [None] * len(olds)
    return list(map(_Axis._make, zip(named, olds, sizes, factors, strict=True)))


def _scaled(call: OnnxCall, extent: Dim, scale: float) -> Dim:
    if isinstance(extent, int):
        return int(np.float32(extent) * np.float32(scale))
    try:
        above, below = exact_ratio(scale)
    except dims.Undecided:
        if not measured_in(extent):
            raise
        rounded = (ops.to(extent, DType.float32) * scale).to(DType.int64)
        return call.known.measure(rounded, None, int(dims.example(extent) * scale))
    return extent * above // below


def _blended(
    x: Term,
    along: _Axis,
    sources: Term,
    radius: int,
    weight: Callable[[Term], Term],
    **options: int,
) -> Term:
    """When shrinking with antialiasing, the filter widens to cover all that an element replaces."""
    shrink = min(along.factor or along.new / along.old, 1) if options["antialias"] else 1
    # Elsewhere a tap of weight zero is multiplied, as in ONNX Runtime, which is the cheaper.
    drops_zeros = any(options.values())
    if radius == 1 and not drops_zeros:  # both taps are then the last pixel
        sources = sources.where(sources < along.old - 1, ops.to(along.old, sources.dtype) - 0.5)
    reach = math.ceil(radius / shrink)
    places = sources.floor().unsqueeze(-1) + (iota(length=2 * reach) + 1 - reach)
    distances = places - sources.unsqueeze(-1)
    if options["antialias"]:  # in ONNX Runtime's order, which decides whether an end tap counts
        centres = sources.unsqueeze(-1) + 0.5
        widening = 1 / ops.to(shrink, sources.dtype)
        first, end = ((centres + side * widening + 0.5).floor() for side in (-radius, radius))
        distances = (places - centres + 0.5) * (1 / widening)
        distances = distances.where((places >= first) & (places < end), radius)
    weights = weight(distances.abs())
    if options["exclude_outside"]:
        weights = weights.masked_fill((places < 0) | (places >= along.old), 0)
    if options["exclude_outside"] or options["antialias"]:
        total = weights.sum(-1, True)
        weights = weights / total.masked_fill(total.eq(0), 1)
    places, weights = places.to(DType.int64), weights.to(x.dtype)  # lookups clamp to the edge
    counted = weights.ne(0)
    if 2 * reach > _MOST_TAPS_SPELLED:
        return filtered(x, along.axis, places, weights, counted)
    parts = []
    for tap in range(2 * reach):
        picked = x.index_select(along.axis, places[:, tap])
        picked = picked.where(along.along(counted[:, tap], x), 0) if drops_zeros else picked
        parts.append(picked * along.along(weights[:, tap], x))
    return functools.reduce(ops.add, parts)


@translates("Resize", "Upsample")
def _resize(
    call: OnnxCall,
    x: Term,
    *operands: Term | None,
    mode: str,
    antialias: int = 0,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: str = "asymmetric",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: str = "stretch",
    nearest_mode: str = "floor",
    scales: Any = None,
) -> Term:
    # Before opset 11 the only operand was the scales, and before 9 they were an attribute.
    is_old = call.version < 11
    roi, given, sizes = [*[None] * is_old, *operands, None, None, None][:3]
    scales = scales if given is None else given
    named, placing = axes_of(axes or range(x.ndim), x.ndim), coordinate_transformation_mode
    sizes = call.sizes(sizes) if sizes and not call.known.can_know(sizes) else call.numbers(sizes)
    plan = _axes(call, x, named, call.numbers(scales, []), sizes, keep_aspect_ratio_policy)
    crops = placing == "tf_crop_and_resize"
    dtype = DType.float64 if x.dtype is DType.float64 and mode != "nearest" else DType.float32
    region = roi.to(dtype) if crops and roi is not None and roi.shape != (0,) else None
    filters = {
        "nearest": None,
        "linear": (1, lambda distance: (1 - distance).relu()),
        "cubic": (2, lambda distance: cubic_weight(distance, cubic_coeff_a)),
    }
    blend, is_whole = choice("mode", mode, filters), not x.dtype.is_float
    x, outside = x.to(DType.float64) if blend and is_whole else x, None
    # ONNX Runtime only copies if no extent changes, whatever the scales.
    changes = [ops.full((), along.new).ne(along.old) for along in plan]
    moves = functools.reduce(ops.logical_or, changes)
    may_copy = all(along.may_stay() for along in plan)
    for place, along in reversed(list(enumerate(plan))):
        times = dims.example(along.new) // max(dims.example(along.old), 1)
        is_multiple = along.new == times * along.old and along.factor in (None, times)
        repeats = times == 1 or (not blend and (placing, nearest_mode) in _REPEATING)
        if is_multiple and repeats and region is None:
            x = x.repeat_interleave(times, along.axis)
            continue
        start, end = (0, 1) if region is None else (region[place], region[place + len(plan)])
        # With antialiasing it copies each axis whose extent stays, as PyTorch does.
        is_moved = (changes[place] if blend and antialias else moves) | crops
        same = iota(length=along.new).to(dtype)
        sources = along.sources(placing, start, end, dtype).where(is_moved, same)
        if crops:
            beyond = along.along((sources < 0) | (sources > along.old - 1), x)
            outside = beyond if outside is None else outside | beyond
        if blend:
            options: dict[str, Any] = {"antialias": antialias, "exclude_outside": exclude_outside}
            x = _blended(x, along, sources, *blend, copies=crops or may_copy, **options)
        else:
            rounding = "ceil" if is_old and (along.factor or 1) < 1 else nearest_mode
            rounded = choice("rounding", rounding, _ROUNDINGS)(sources.to(DType.float64))
            x = x.index_select(along.axis, rounded.to(DType.int64))
    x = x if outside is None else x.masked_fill(outside, extrapolation_value)
    return x.round().clamp(*call.result.bounds) if blend and is_whole else x
