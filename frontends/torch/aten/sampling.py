"""ATen's `grid_sample`. Its kernels for images and volumes round, and treat NaN, differently."""

import functools
import math

from eggfuse.egraph import ops
from eggfuse.egraph.ops import sampling
from eggfuse.egraph.ops.promotion import promoted
from eggfuse.egraph.term import Term
from eggfuse.frontends.torch.aten.resampling import less_a_half
from eggfuse.frontends.torch.aten.table import same_as
from eggfuse.runtime.dims import Dim

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


def _grid_sample(x: Term, grid: Term, mode: int, padding: int, corners: bool) -> Term:
    is_image = x.ndim == 4

    def unnormalised(share: Term, extent: Dim) -> Term:
        if corners:
            return (share + 1) / 2 * (extent - 1)
        if is_image:
            return less_a_half(ops.to(extent, share.dtype) / 2, share + 1)
        return ((share + 1) * extent - 1) / 2

    def padded(place: Term, extent: Dim) -> Term:
        if padding == _ZEROS:
            return place
        if padding == _REFLECTION:
            place = sampling.reflected(place, extent, corners)
        place = place.clamp(0, extent - 1)
        return place.masked_fill(place.isnan(), 0 if is_image else extent - 1)

    def compute(x: Term, grid: Term) -> Term:
        places, taps = [], []
        for axis, extent in enumerate(x.shape[2:]):
            place = unnormalised(grid[..., -1 - axis], extent)
            if mode == _CUBIC:
                taps.append([(padded(at, extent), w) for at, w in sampling.cubic_taps(place)])
            else:
                place = padded(place, extent)
                taps.append(
                    (sampling.linear_taps if mode == _LINEAR else sampling.nearest_taps)(place)
                )
            places.append(place)
        result = sampling.sampled(x, grid, taps)
        if not is_image or mode == _NEAREST or (mode == _LINEAR and padding != _ZEROS):
            return result
        # There the padding's zeros are weighted too, and such a place has NaN for its weights.
        is_finite = functools.reduce(ops.logical_and, [at.abs() < math.inf for at in places])
        return result.where(is_finite.unsqueeze(1), math.nan)

    if x.dtype is not grid.dtype or 0 in x.shape[2:] or (mode == _CUBIC and not is_image):
        raise NotImplementedError("these arguments have no translation")
    return promoted(compute, x, grid)


same_as(_grid_sample, "grid_sampler", "grid_sampler_2d", "grid_sampler_3d")
