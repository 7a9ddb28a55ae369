"""Nests that run a few stages a band at a time, so that what passes between them stays in cache."""

import math
from collections.abc import Iterator

from eggfuse.egraph.operators import reductions, winograd
from eggfuse.lower.schedule.nests.candidates import Candidates, tiled
from eggfuse.lower.schedule.nests.stages import Stage
from eggfuse.lower.schedule.nests.tiling import Nest
from eggfuse.runtime import dims

_MOST_BANDED = 6  # stages, where tiling could only save some trips to memory
_BANDS_TRIED = 3  # as some lengths cut through a stage's own tiles


def bands(on: Candidates) -> Iterator[Nest]:
    """Along the outermost axes of the result, with stages that fill about half of the cache."""
    if not _leaves_the_cache(on):
        return
    ((root, layout),), threads = on.results, on.setting.threads
    axes = [(root.shape[a], [a]) for a in layout.axes(root.ndim) if root.shape[a] != 1]
    outer, main, unit = on.outermost(axes[:-1] or axes, on.live, on.cache)
    if main is None:
        return
    extent, ideal = dims.example(main[0]), on.cache / 2 / unit
    tasks = math.prod(dims.example(each.tiles.extent) for each in outer)

    def misfit(length: int) -> float:
        count = tasks * math.ceil(extent / length)
        idle = 8 * (-count % threads) / count
        return abs(math.log(length / ideal)) + idle + (extent % length > 0)

    lengths = {max(min(round(ideal), extent // 2), 1)}
    lengths.update(n for n in range(1, min(extent // 2, int(8 * ideal)) + 1) if extent % n == 0)
    for length in sorted(sorted(lengths), key=misfit)[:_BANDS_TRIED]:
        yield on.nest([*outer, tiled(main, length, len(outer))], unit * length)


def _leaves_the_cache(on: Candidates) -> bool:
    """Every tile reads all the weights, to spare what would have gone out to memory."""
    kernel, links = on.kernel, [x for x in on.inner if not _is_statistic(x)]
    if kernel.more or not links or len(on.inner) >= _MOST_BANDED:
        return False
    if kernel.body.op is winograd.to_tiles:
        return False  # it belongs with the product that reads it, which is much the larger link
    weights = sum(dims.example(x.type.bytes) for x in kernel.parameters if x.is_constant)
    least = min(dims.example(stage.value.type.bytes) for stage in links)
    is_static = all(x.type.is_static for x in (*kernel.parameters, on.anchor))
    return is_static and least >= max(on.cache * on.setting.threads, weights)


def _is_statistic(stage: Stage) -> bool:
    return bool(stage.heavy and stage.heavy.op is reductions.reduce)
