"""Transposed convolution, as a few dense convolutions whose results are interleaved.

With stride `s`, the outputs at `q * s + phase` meet only some of the taps. Phases that have as
many taps, over the same inputs, become further output channels of one ordinary convolution. So
nothing is multiplied by an inserted zero.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from eggfuse.egraph import ops
from eggfuse.egraph.operators import contractions, indexing
from eggfuse.egraph.operators.declare import with_extent
from eggfuse.egraph.term import Term
from eggfuse.runtime import dims
from eggfuse.runtime.dims import Dim, Shape


class _Phases(NamedTuple):
    """Neighbouring phases along one axis. The first meets tap `first`, the next `first + 1`."""

    number: int
    first: int
    taps: int
    lag: int  # how far before `q` the input that meets that tap lies


class _Axis(NamedTuple):
    runs: list[_Phases]
    tap_step: int
    input_step: int
    first: int  # the first `q` that is not cropped
    length: Dim


def _axis(size: int, stride: int, dilation: int, padding: int, extent: Dim) -> _Axis:
    runs: list[_Phases] = []
    for phase in range(stride):
        taps = [tap for tap in range(size) if tap * dilation % stride == phase]
        first = taps[0] if taps else 0
        own = _Phases(1, first, len(taps), first * dilation // stride)
        last = runs[-1] if runs else None
        if last and last[2:] == own[2:] and (not taps or first == last.first + last.number):
            runs[-1] = last._replace(number=last.number + 1)
        else:
            runs.append(own)
    common, first = math.gcd(stride, dilation), padding // stride
    length = dims.ceildiv(padding + extent, stride) - first
    return _Axis(runs, stride // common, dilation // common, first, length)


def conv_transpose(
    x: Term,
    w: Term,
    extents: Shape,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Term:
    """`w` is `[channel, output / groups, *tap]`, and `extents` are those of the result's image."""
    sizes: Any = w.shape[2:]
    axes = list(map(_axis, sizes, stride, dilation, padding, extents))

    def joined(chosen: tuple[_Phases, ...]) -> Term:
        if len(chosen) == len(axes):
            return _dense(x, w, axes, chosen, groups)
        runs = axes[len(chosen)].runs
        return ops.cat([joined((*chosen, run)) for run in runs], 3 + 2 * len(chosen))

    lengths = [axis.length * step for axis, step in zip(axes, stride, strict=True)]
    y = joined(()).reshape((x.shape[0], w.shape[1] * groups, *lengths))
    for place, extent in enumerate(extents):
        y = y.narrow(2 + place, padding[place] % stride[place], extent)
    return y


def _dense(x: Term, w: Term, axes: list[_Axis], runs: tuple[_Phases, ...], groups: int) -> Term:
    """`[batch, output, q, phase, q, phase, ...]`, for one run of phases on each axis."""
    rank, inputs, outputs = len(axes), w.shape[0] // groups, w.shape[1]
    phases, taps = [run.number for run in runs], [run.taps for run in runs]
    pairs = list(zip(axes, runs, strict=True))
    image = [n for axis, run in pairs for n in (axis.length, run.number)]
    shape = (x.shape[0], groups * outputs, *image)
    if 0 in taps:
        return ops.full(shape, 0, dtype=x.dtype)

    def along(axis: int, step: Dim = 1) -> Shape:
        return with_extent((0,) * w.ndim, axis, step)

    filters = indexing.affine(
        w,
        shape=(groups, *phases, outputs, inputs, *taps),
        start=(0, 0, *(run.first + (run.taps - 1) * axis.tap_step for axis, run in pairs)),
        steps=[
            along(0, inputs),
            *(along(2 + place) for place in range(rank)),
            along(1),
            along(0),
            *(along(2 + place, -axis.tap_step) for place, axis in enumerate(axes)),
        ],
    )
    before = [run.lag + (run.taps - 1) * axis.input_step - axis.first for axis, run in pairs]
    after = [
        axis.first + axis.length - run.lag - extent
        for (axis, run), extent in zip(pairs, x.shape[2:], strict=True)
    ]
    y = contractions.conv(
        x,
        filters.reshape((groups * math.prod(phases) * outputs, inputs, *taps)),
        stride=(1,) * rank,
        dilation=[axis.input_step for axis in axes],
        padding=[(max(a, 0), dims.maximum(b, 0)) for a, b in zip(before, after, strict=True)],
        groups=groups,
    )
    for place, axis in enumerate(axes):
        y = y.narrow(2 + place, max(-before[place], 0), axis.length)
    y = y.reshape((x.shape[0], groups, *phases, outputs, *y.shape[2:]))
    order = [n for place in range(rank) for n in (3 + rank + place, 2 + place)]
    return y.permute((0, 1, 2 + rank, *order)).reshape(shape)
