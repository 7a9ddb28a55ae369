"""Pools boxes of an image to one size, for torchvision's `roi_align` and ONNX's `RoiAlign`."""

import functools
from collections.abc import Sequence

from eggfuse.egraph import ops, regions
from eggfuse.egraph.graph import Check
from eggfuse.egraph.ops import sampling
from eggfuse.egraph.regions import Body
from eggfuse.egraph.term import Term
from eggfuse.runtime.dims import Dim
from eggfuse.runtime.program import Failure
from eggfuse.runtime.types import DType

_MOST_SAMPLES = 2**31  # of one box, which torchvision and ONNX Runtime count in 32 bits


def roi_align(
    x: Term,
    boxes: Term,
    images: Term,
    size: Sequence[Dim],
    *,
    scale: float,
    samples: int,
    aligned: bool,
    largest: bool = False,
) -> Body:
    """`[box, channel, *size]`, from `boxes` of (left, top, right, bottom) in `x[images]`.

    A bin is the mean of its samples, or the `largest` of their weighted corners. It takes so many
    `samples` along each axis, or if that is not positive, about one for each pixel.
    """
    corners = boxes * ops.to(scale, boxes.dtype) - 0.5 * aligned
    starts, lengths = corners[:, :2], corners[:, 2:] - corners[:, :2]
    lengths = lengths if aligned else lengths.maximum(1)
    pixels = x.movedim(1, -1)
    # From here on, each has the vertical and then the horizontal.
    firsts = [starts[:, 1], starts[:, 0]]
    widths = [lengths[:, 1] / size[0], lengths[:, 0] / size[1]]
    combine = ops.maximum if largest else ops.add

    def sample(image: Term, shape: Sequence[Dim], *axes: Sequence[Term]) -> Term:
        """`shape` ends with the bins."""
        taps = []
        for axis, (first, width, number, count) in enumerate(zip(*axes, strict=True)):
            bins, extent = ops.coordinate(shape, axis - 2).to(x.dtype), x.shape[2 + axis]
            place = first + bins * width + (number.to(x.dtype) + 0.5) * width / count.to(x.dtype)
            is_far = (place < -1) | (place > extent)
            near = sampling.linear_taps(place.clamp(0, extent - 1))
            taps.append([(at.masked_fill(is_far, -1), weight) for at, weight in near])
        return functools.reduce(combine, sampling.weighted(pixels, [image], taps))

    if samples > 0:
        shape = (boxes.shape[0], samples, samples, *size)
        image, *spans = (each.reshape((-1, 1, 1, 1, 1)) for each in (images, *firsts, *widths))
        numbers = [ops.coordinate(shape, axis) for axis in (1, 2)]
        values = sample(image, shape, spans[:2], spans[2:], numbers, [ops.full((), samples)] * 2)
        return Body([(ops.amax if largest else ops.mean)(values, (1, 2)).movedim(-1, 1)])

    wanted = [each.ceil().where(each > 0, 0).to(DType.float64) for each in widths]
    is_vast = wanted[0] * wanted[1] * (size[0] * size[1]) >= _MOST_SAMPLES
    counts = [each.minimum(_MOST_SAMPLES).to(DType.int64) for each in wanted]
    per_box = [images, *firsts, *widths, *counts]

    def one_box(_: list[Term], at: Term) -> Body:
        """A loop of its own, so that a small box does not pay for the largest."""
        image, top, left, height, width, rows, columns = own = [regions.row(y, at) for y in per_box]
        total = rows * columns

        def one_sample(carried: list[Term]) -> Body:
            turn, so_far = carried
            numbers = [turn // columns, turn % columns]
            value = sample(image, size, [top, left], [height, width], numbers, [rows, columns])
            pooled = combine(so_far, value)
            pooled = pooled.where(turn > 0, value) if largest else pooled
            return Body([turn + 1 < total, turn + 1, pooled])

        initial = [ops.full((), 0), ops.full((*size, x.shape[1]), 0, dtype=x.dtype)]
        (_turns, pooled), effects = regions.loop(total > 0, initial, one_sample, {pixels, *own})
        pooled = pooled if largest else pooled / total.maximum(1).to(x.dtype)
        return Body([pooled.movedim(-1, 0)], effects)

    results, effects = regions.scan(boxes.shape[0], [], one_box, {pixels, *per_box})
    failure = Failure(RuntimeError, "A box is so large that it takes 2**31 samples or more")
    return Body(results, [Check(ops.any(is_vast), failure), *effects])
