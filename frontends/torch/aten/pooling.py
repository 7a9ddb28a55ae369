"""ATen's pooling, with the places that maxima came from."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from eggfuse.egraph import ops
from eggfuse.egraph.operators import indexing, reductions
from eggfuse.egraph.operators.sources import iota
from eggfuse.egraph.ops.layers import adaptive_windows, pooling_geometry
from eggfuse.egraph.term import Term
from eggfuse.frontends.torch.aten.table import as_in_ops, same_as
from eggfuse.runtime import dims


def _maxima(x: Term, rank: int, windows: Callable[[Term, Any], Term]) -> tuple[Term, Term]:
    """As PyTorch scans a window: the first of equal maxima, but the last NaN."""
    image, taps = x.shape[-rank:], tuple(range(-rank, 0))
    size = dims.product(image)
    values = windows(x, reductions.neutral("max", x.dtype))
    places = windows(iota(length=size).reshape(image), size)
    first = places.where(values.eq(values.amax(taps, True)), size).amin(taps)
    last_nan = places.where(values.isnan(), -1).amax(taps)
    return values.amax(taps), last_nan.where(last_nan >= 0, first)


def _max_pool(rank: int, x: Term, *options: Any) -> tuple[Term, Term]:
    geometry = pooling_geometry(x, rank, *options)
    padding = geometry.pop("padding")

    def windows(x: Term, filling: Any) -> Term:
        return indexing.window(indexing.pad(x, padding=padding, value=filling), **geometry)

    _, places = _maxima(x, rank, windows)
    return getattr(ops, f"max_pool{rank}d")(x, *options), places


def _adaptive_max_pool(rank: int, x: Term, counts: Sequence[int]) -> tuple[Term, Term]:
    return _maxima(x, rank, lambda x, filling: adaptive_windows(x, counts, filling)[0])


for _rank in (1, 2, 3):
    as_in_ops(f"adaptive_avg_pool{_rank}d avg_pool{_rank}d max_pool{_rank}d")
    same_as(getattr(ops, f"adaptive_avg_pool{_rank}d"), f"_adaptive_avg_pool{_rank}d")
    same_as(functools.partial(_max_pool, _rank), f"max_pool{_rank}d_with_indices.default")
    same_as(functools.partial(_adaptive_max_pool, _rank), f"adaptive_max_pool{_rank}d")
