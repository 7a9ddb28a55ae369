"""Rounds a layer's weights, with the finest scales that the target can undo."""

from typing import NamedTuple

import numpy as np

from eggfuse.egraph.quantise.forms import LARGEST, Scheme
from eggfuse.runtime.types import Array

_MOST_SHIFT = 22  # so that an int8 result, scaled up, leaves room in an int32 for the bias
_LARGEST_BIAS = 2.0**30


class Rounded(NamedTuple):
    weight: Array  # int8, with the output channels first
    step: Array  # what one unit of each channel's sum is worth
    ratio: Array | None  # from that to one unit of the output, for each group of channels


def round_weight(weight: Array, bias: Array, output: Array | None, scheme: Scheme) -> Rounded:
    """`weight` has the input's scales in it; `output` is the result's, unless that stays wide."""
    rows = weight.reshape(len(weight), -1)
    step = np.maximum(np.abs(rows).max(1) / LARGEST, np.abs(bias) / _LARGEST_BIAS)
    ratio = None
    if output is None:
        step = np.where(step > 0, step, 1).astype(np.float32)
    else:
        starts = np.arange(0, len(rows), scheme.channels_per_scale)
        ratio = np.maximum.reduceat(step / output, starts).clip(2.0**-_MOST_SHIFT)
        if scheme.shifts:
            ratio = np.exp2(np.ceil(np.log2(ratio))).clip(max=1)
        ratio = ratio.astype(np.float32)
        step = np.repeat(ratio, scheme.channels_per_scale)[: len(rows)] * output
    rounded = np.rint(rows / step[:, None].astype(np.float32)).clip(-LARGEST, LARGEST)
    return Rounded(rounded.astype(np.int8).reshape(weight.shape), step.astype(np.float64), ratio)


def round_bias(units: Array) -> Array:
    return np.asarray(np.rint(units).clip(-_LARGEST_BIAS, _LARGEST_BIAS), np.int32)
