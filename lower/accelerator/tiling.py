"""Chooses the blocks in which a layer passes through the chip, and predicts its time."""

from typing import Any, NamedTuple

import numpy as np

from eggfuse.lower.accelerator.layer import Layer
from eggfuse.lower.accelerator.operations import Operations
from eggfuse.runtime.types import Array

_STEP_CYCLES = 30  # for the units to hand one step's buffers over
_TRAFFIC_WEIGHT = 0.05  # no transfer hides completely


class Tiling(NamedTuple):
    """The most results, and blocks of columns and of depth, in one step."""

    lines: int
    rows: int
    columns: int
    depth: int
    weights_stay: bool  # the loop over columns is outside the loop over positions
    cycles: float
    traffic: int  # bytes to and from main memory

    def __str__(self) -> str:
        outer = "columns" if self.weights_stay else "positions"
        return (
            f"{self.lines}x{self.rows} positions by {self.columns} blocks, {self.depth} deep;"
            f" {outer} outermost"
        )


def ceil_div(a: Any, b: Any) -> Any:
    return -(-a // b)


def _sizes(extent: int, most: int, granule: int = 1) -> Array:
    """Sizes that cut `extent` evenly, fewer of them as they grow."""
    wanted = np.unique(np.geomspace(1, min(extent, most), 20).round().astype(np.int64))
    even = ceil_div(extent, ceil_div(extent, wanted))
    whole = (wanted // granule * granule).clip(1)
    return np.union1d(even, whole) if granule > 1 and extent > 4 * granule else np.unique(even)


def choose(layer: Layer, operations: Operations) -> Tiling | None:
    """The tiling with the fewest predicted cycles, or None if not even the smallest fits."""
    product, finish = operations.product, layer.finish
    left, right, result = product.left.buffer, product.right.buffer, product.result
    columns = ceil_div(layer.width, product.width)
    depth = 1 if layer.is_sum else ceil_div(layer.depth, product.depth)
    extents = (*layer.results, columns, depth)
    granules = (1, product.depth, 1, 1)
    most = (result.half, result.half, result.half, left.half)
    grid = np.meshgrid(*map(_sizes, extents, most, granules), [False, True], indexing="ij")
    sizes = np.stack([each.ravel() for each in grid])

    def positions(sizes: Array) -> tuple[list[Array], list[Array]]:
        sums = list(sizes[:2])
        if layer.pool:
            sums = [np.minimum(x.reach(n), x.size) for x, n in zip(layer.pool, sums, strict=True)]
        return sums, [axis.held(count) for axis, count in zip(layer.axes, sums, strict=True)]

    sums, held = positions(sizes)
    spare = operations.spare_rows(finish) + sizes[0] * sizes[1] * finish.copies
    fits = (sums[0] * sums[1] + spare) * sizes[2] <= result.half
    if layer.pool:
        fits &= np.maximum(*sums) <= finish.longest
    if not layer.is_sum:
        fits &= held[0] * held[1] * sizes[3] <= left.half
        if product.grid:
            fits &= (layer.taps * sizes[3] <= product.grid[0]) & (sizes[2] <= product.grid[1])
        else:
            fits &= layer.taps * sizes[2] * sizes[3] * product.tile_rows <= right.half
    elif not operations.add:
        fits &= 2 * sizes[1] * sizes[2] <= left.half
    if not fits.any():
        return None
    sizes = sizes[:, fits]
    cycles = _cycles(layer, operations, extents, sizes, *positions(sizes))
    *best, weights_stay = map(int, sizes[:, cycles.argmin()])
    return Tiling(best[0], best[1], best[2], best[3], bool(weights_stay), float(cycles.min()), 0)


def _cycles(
    layer: Layer,
    operations: Operations,
    extents: tuple[int, ...],
    sizes: Array,
    sums: list[Array],
    held: list[Array],
) -> Array:
    product, finish = operations.product, layer.finish
    lines, rows, columns, depth, weights_stay = sizes
    down, across, wide, deep = (ceil_div(n, size) for n, size in zip(extents, sizes, strict=False))
    places, repeats = down * across * layer.images, layer.groups
    steps = places * wide * deep

    def shaped(lines: Array, rows: Array, joins: Any) -> tuple[Array, Array]:
        return np.where(joins, 1, lines), np.where(joins, lines * rows, rows)

    stored = shaped(lines, rows, across == 1) if not layer.pool else (sums[0], sums[1])
    drain = finish.cycles(*stored, columns)
    if layer.has_bias and operations.bias:
        bias = operations.bias.cycles(1, sums[0] * sums[1], columns)
        overlapped = np.maximum(drain, bias) * (1 + 1 / columns)
        drain = overlapped if finish.concurrent and operations.bias.concurrent else drain + bias
    if layer.is_sum and not operations.add:
        work, loading = (
            product.cycles(1, rows, 2 * columns),
            2 * product.left.cycles(1, rows, columns),
        )
        each = np.maximum(work, drain) if finish.concurrent else work + drain
        return np.asarray(steps * (np.maximum(each, loading) + _STEP_CYCLES) + loading)
    if layer.is_sum and operations.add:
        work = 2 * operations.add.cycles(1, rows, columns)
        return np.asarray(
            steps * (np.maximum(work, drain) + _STEP_CYCLES) + np.minimum(work, drain)
        )

    is_flat = layer.axes[0].step == 1 and layer.axes[1].taps == 1
    work = product.cycles(*shaped(sums[0], sums[1], is_flat), layer.taps * depth * columns)
    each = np.maximum(work, drain / deep) if finish.concurrent else work + drain / deep
    is_dense = (across == 1) & layer.axes[1].is_trivial & (layer.axes[0].gap == 1)
    left = product.left.cycles(*shaped(held[0], held[1], is_dense), depth)
    right = product.right.cycles(1, layer.taps * depth * product.tile_rows, columns)

    def loads(own: Array, is_outer: Array) -> Any:
        """An operand stays on the chip while it needs no more than the buffer's two halves."""
        return np.where((own * deep <= 2) | (is_outer & (deep <= 2)), own * deep, steps)

    lefts = loads(places, weights_stay == 0)
    rights = loads(wide, weights_stay == 1)
    rights = np.minimum(rights * layer.images, steps) if layer.own_weights else rights
    both, either = np.minimum(lefts, rights), np.maximum(lefts, rights)
    total = both * np.maximum(each, left + right) + (steps - either) * each
    total = total + (either - both) * np.maximum(each, np.where(lefts > rights, left, right))
    total = total + steps * _STEP_CYCLES + (lefts * left + rights * right) * _TRAFFIC_WEIGHT
    return np.asarray(repeats * total + left + right + drain * finish.concurrent)
