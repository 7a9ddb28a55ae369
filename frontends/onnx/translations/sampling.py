"""ONNX operators that read an image at places given by data."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from eggfuse.egraph import ops
from eggfuse.egraph.ops import sampling
from eggfuse.egraph.ops.roi_align import roi_align
from eggfuse.egraph.ops.shapes import coordinate
from eggfuse.egraph.term import Term
from eggfuse.frontends.onnx.table import OnnxCall, choice, translates
from eggfuse.frontends.onnx.translations.windows import geometry, per_channel
from eggfuse.runtime import dims
from eggfuse.runtime.dims import Dim
from eggfuse.runtime.types import DType


@translates("GridSample")
def _grid_sample(
    call: OnnxCall, x: Term, grid: Term, *, align_corners: int, mode: str, padding_mode: str
) -> Term:
    filters = {
        "nearest": sampling.nearest_taps,
        "linear": sampling.linear_taps,
        "cubic": sampling.cubic_taps,
    }
    paddings: dict[str, Callable[[Term, Dim], Term]] = {
        "zeros": lambda place, _: place,
        "border": lambda place, extent: place.clamp(0, extent - 1),
        "reflection": functools.partial(sampling.reflected, corners=align_corners),
    }
    taps_at = choice("mode", mode.removeprefix("bi"), filters)
    padded, taps = choice("padding", padding_mode, paddings), []
    grid = call.known.respelled(grid, 0, x.shape[0])
    for axis, extent in enumerate(x.shape[2:]):
        share = grid[..., -1 - axis] + 1
        place = share / 2 * (extent - 1) if align_corners else (share * extent - 1) / 2
        # The standard is silent on a place that is not finite. This is ONNX Runtime's choice.
        place = place.where(place.abs() < math.inf, 0 if align_corners else -0.5)
        taps.append([(padded(at, extent), weight) for at, weight in taps_at(place)])
    return sampling.sampled(x if x.dtype.is_float else x.to(DType.float64), grid, taps)


@translates("RoiAlign")
def _roi_align(
    call: OnnxCall,
    x: Term,
    boxes: Term,
    images: Term,
    *,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str = "output_half_pixel",
) -> Term:
    (result,), effects = roi_align(
        x,
        boxes,
        call.known.respelled(call.index(images, x.shape[0]), 0, boxes.shape[0]),
        (output_height, output_width),
        scale=spatial_scale,
        samples=sampling_ratio,
        aligned=coordinate_transformation_mode == "half_pixel",
        largest=choice("mode", mode, {"avg": False, "max": True}),
    )
    call.effects.extend(effects)
    return result


@translates("DeformConv")
def _deform_conv(
    call: OnnxCall,
    x: Term,
    w: Term,
    offset: Term,
    bias: Term | None = None,
    mask: Term | None = None,
    *,
    group: int,
    offset_group: int,
    kernel_shape: Sequence[int] = (),
    **options: Any,
) -> Term:
    (batch, channels, *image), size, positions = x.shape, w.shape[2:], offset.shape[2:]
    stride, dilation, padding = geometry(x.shape[2:], size, **options).values()
    rank, shape = len(image), (batch, offset_group, *size, *positions)
    shifts = offset.reshape((batch, offset_group, *size, rank, *positions)).movedim(2 + rank, 0)
    taps = []
    for axis in range(rank):
        tap, position = coordinate(shape, 2 + axis), coordinate(shape, 2 + rank + axis)
        usual = tap * dilation[axis] + position * stride[axis] - padding[axis][0]
        taps.append(sampling.linear_taps(shifts[axis] + usual))
    grouped = x.reshape((batch, offset_group, channels // offset_group, *image)).movedim(2, -1)
    leading = [coordinate(shape, 0), coordinate(shape, 1)]
    samples = functools.reduce(ops.add, sampling.weighted(grouped, leading, taps))
    samples = samples if mask is None else samples * mask.reshape((*shape, 1))
    columns = samples.movedim(-1, 2).reshape((batch, group, -1, dims.product(positions)))
    y = w.reshape((group, w.shape[0] // group, -1)) @ columns
    y = y.reshape((batch, w.shape[0], *positions))
    return y if bias is None else y + per_channel(bias, y)


@translates("AffineGrid")
def _affine_grid(call: OnnxCall, theta: Term, size: Term, *, align_corners: int) -> Term:
    image = call.numbers(size)[2:]
    columns = [ops.full(image, 1, dtype=DType.float64)]
    for axis, extent in enumerate(image):
        places = coordinate(image, axis).to(DType.float64) * 2
        span = dims.maximum(extent - 1, 1) if align_corners else extent
        columns.insert(0, ((places + 1 - extent) / span).expand(image))
    base = ops.stack(columns, -1).reshape((-1, len(columns)))
    return (base @ theta.to(DType.float64).mT).reshape((theta.shape[0], *image, len(image)))
