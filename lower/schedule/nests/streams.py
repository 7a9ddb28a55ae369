"""Nests around a tensor that is too large to hold: tiles of the results, and chunks of a sum."""

import math
from collections.abc import Iterator, Sequence

from eggfuse.egraph.alternatives import Scheduling
from eggfuse.extract.holding import at_large
from eggfuse.lower.schedule.nests.candidates import (
    CHUNKS,
    MASKED_CHUNK,
    MASKED_TILE,
    SMALL_CHUNK,
    SMALL_TILE,
    Axis,
    Candidates,
    Members,
    tiled,
)
from eggfuse.lower.schedule.nests.tiling import Chunked, Nest, Parallel
from eggfuse.runtime import dims
from eggfuse.runtime.dims import Dim

_TALL = (32, 64)  # tiles, where fewer rows would fit the cache but would starve a product
_LEAST_CHUNK = 32


def streams(on: Candidates) -> Iterator[Nest]:
    axes, members_of, chunkable, _ = on.linked
    if not on.skipping:
        for parallel, live in _tilings(on, axes, on.size, on.cache / 2, _TALL):
            for layouts in on.layouts(parallel, members_of) if parallel else ():
                yield on.nest(parallel, live, None, layouts)
    for extent, members in chunkable:
        for parallel, live, chunked in _chunkings(on, axes, extent, members):
            # A run's length varies, so vectors do better along the tile.
            for layouts in [*on.layouts(parallel, members_of)][-bool(chunked.runs) :]:
                yield on.nest(parallel, live, chunked, layouts)


def _tilings(
    on: Candidates, axes: Sequence[Axis], size: float, room: float, tall: Sequence[int] = ()
) -> Iterator[tuple[list[Parallel], float]]:
    """Each with the bytes of one tile of the largest stage."""
    outer, main, unit = on.outermost(axes, size, room)
    if main is None:
        yield outer, unit
        return
    tasks = math.prod(dims.example(each.tiles.extent) for each in outer)
    fitting = _power_of_two(room / unit)
    wanted = math.ceil(2 * on.setting.threads / tasks) if on.setting.threads > 1 else 1
    shared = _power_of_two(max(dims.example(main[0]) / wanted, min(fitting, _TALL[0])))
    lengths = [min(fitting, shared)]
    if main is axes[-1] and tall and lengths[0] < tall[-1]:
        lengths = [n for n in (lengths[0], *tall) if n >= max(lengths[0], tall[0] // 2)]
    for length in dict.fromkeys(min(n, at_large(main[0])) for n in lengths):
        is_tiled = length < at_large(main[0])
        yield [*outer, *[tiled(main, length, len(outer))] * is_tiled], unit * length


def _chunkings(
    on: Candidates, axes: Sequence[Axis], extent: Dim, members: Members
) -> Iterator[tuple[list[Parallel], float, Chunked]]:
    size, tried = at_large(extent), set()
    itemsize = on.anchor.dtype.size
    options = [(length, on.cache / 4, False) for length in CHUNKS]
    options.append((SMALL_CHUNK, SMALL_CHUNK * SMALL_TILE * itemsize, False))
    options *= not on.skipping
    if Scheduling.SKIP in on.kernel.allows:
        options.append((MASKED_CHUNK, MASKED_CHUNK * MASKED_TILE * itemsize, True))
    for length, room, in_runs in options:
        ((parallel, live),) = _tilings(on, axes, on.size / size * length, room)
        unit = live / length
        length = max(_power_of_two(room / unit), _LEAST_CHUNK)
        key = length, in_runs, tuple(each.tiles for each in parallel)
        if (length >= size and not in_runs) or key in tried:
            continue
        tried.add(key)
        for chunked in on.chunked(parallel, extent, members, length, in_runs):
            yield parallel, unit * length, chunked


def _power_of_two(most: float) -> int:
    return 1 << max(math.floor(math.log2(most)), 0)
