"""Chooses a kernel's arrangement, its tiles and its use of the cores, by predicted cycles."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from eggfuse.egraph.formula import Formula
from eggfuse.extract.plan import Kernel
from eggfuse.lower.devices.scratchpad import allocation, staging, traffic
from eggfuse.lower.devices.scratchpad.cluster import (
    ON_CHIP,
    SCALAR,
    SHARED,
    WORD,
    Cluster,
)
from eggfuse.lower.devices.scratchpad.cost import Estimator
from eggfuse.lower.devices.scratchpad.staging import Arrangement, Stream
from eggfuse.lower.devices.scratchpad.tiling import RegisterTile, Sizes, TiledAxis, Tiling, ceil
from eggfuse.lower.devices.scratchpad.transfers import LONGEST_LIST
from eggfuse.lower.machine import Technique
from eggfuse.lower.schedule.addresses import Nest
from eggfuse.runtime import dims
from eggfuse.runtime.abi import CACHE_LINE
from eggfuse.runtime.types import Array

_ROWS, _VECTORS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 11, 12, 16), (1, 2, 3, 4, 6, 8)
_MOST_CUTS = 18  # of one axis
_DEPTH_UNIT = 32  # a chunk of a multiple of this leaves an unrolled loop no remainder
_TYPICAL_DEPTH = 128
_TIE = 0.004


class Chosen(NamedTuple):
    cycles: float
    traffic: float  # bytes to and from main memory
    tiling: Tiling
    estimator: Estimator


def best(
    cluster: Cluster, formula: Formula, kernel: Kernel, without: frozenset[Technique]
) -> Chosen | None:
    """None if no tile fits in a core's memories."""
    lanes, found = 1 if Technique.VECTORS in without else cluster.lanes, None
    for arrangement in staging.arrangements(formula, kernel, lanes):
        limit = found.cycles if found else math.inf
        found = _Search(cluster, arrangement, without).best(limit) or found
    return found


@functools.lru_cache(maxsize=1 << 10)
def _cuts(shape: tuple[int, ...], unit: int, longest: int, factors: tuple[int, ...]) -> Array:
    """The extents of a tile, a row for each of the largest few that cut the axis evenly."""
    size, found = math.prod(shape), {}
    for factor, power in itertools.product(factors, range(size.bit_length() + 1)):
        target, extents = ceil(size, factor << power), [1] * len(shape)
        for at in reversed(range(len(shape))):
            inner = math.prod(extents)
            even = ceil(shape[at], ceil(shape[at], max(target // inner, 1)))
            step = unit * 4 if even > 8 * unit > 8 else unit  # to suit the wider register tiles
            extents[at] = min(ceil(even, step) * step if inner == 1 else even, shape[at])
            if extents[at] < shape[at]:
                break
        found[tuple(extents)] = math.prod(extents)
    fitting = sorted((each for each in found if found[each] <= longest), key=found.__getitem__)
    return np.array(fitting[-_MOST_CUTS:] or [(1,) * len(shape)], np.int64)


class _Search:
    """Prices all the tile sizes of one arrangement at once, as arrays."""

    def __init__(
        self, cluster: Cluster, arrangement: Arrangement, without: frozenset[Technique]
    ) -> None:
        self._cluster, self._arrangement, self._without = cluster, arrangement, without
        self._estimator = Estimator(cluster, arrangement, without)
        self._room = {}  # words
        for space, size in zip(ON_CHIP, cluster.capacities, strict=True):
            spills = allocation.SPILL_SLOTS * allocation.spill_bytes(cluster, space)
            spare = CACHE_LINE * len(arrangement.streams) + spills * (space != SHARED)
            self._room[space] = max((size - spare) // WORD - LONGEST_LIST * (space == SCALAR), 0)
        cut = filter(None, (*arrangement.result.axes, arrangement.depth))
        self._options = {axis: self._options_for(axis) for axis in cut}

    def best(self, limit: float) -> Chosen | None:
        """The tiling of fewest cycles, if they are fewer than `limit`."""
        counts = [len(each) for each in self._options.values()]
        picks = np.indices(counts).reshape(len(counts), math.prod(counts))
        many = self._tiling(picks, RegisterTile(1, 1))
        picks = picks[
            :, self._fits(many, dict.fromkeys(self._arrangement.streams, 1), len(picks.T))
        ]
        if not (count := picks.shape[1]):
            return None
        many = self._tiling(picks, self._registers(picks))
        lengths = {axis: cut.length for axis, cut in many.tiled.items()}
        each, once = self._estimator.computing(lengths, many.registers)
        if np.min(each * many.steps * self._filled(many)) >= limit * many.cores:
            return None
        moves = {x: traffic.moving(self._cluster, many, x) for x in self._arrangement.streams}
        words, found = {stream: many.words(stream) for stream in moves}, None
        for tiling in self._ways(many, words):
            computing = (each + once / tiling.chunks) * self._filled(tiling)
            cycles, moved = traffic.predict(self._cluster, tiling, moves, computing)
            copies = {stream: tiling.copies(stream) for stream in words}
            fits = self._fits(tiling, copies, count, words) & self._fits_shared(tiling, words)
            # Of tilings that take as long, the one that leaves main memory freest is the best.
            cycles = cycles + _TIE * moved / self._cluster.main_port.bytes_a_cycle
            at = int(np.argmin(cycles := np.where(fits, cycles, math.inf)))
            if cycles[at] < limit:
                limit, bytes_ = float(cycles[at]), float(np.broadcast_to(moved, count)[at])
                found = Chosen(limit, bytes_, _one(tiling, at), self._estimator)
        return found

    def _options_for(self, axis: Nest) -> Array:
        arrangement, is_depth = self._arrangement, axis == self._arrangement.depth
        unit = arrangement.lanes if axis in arrangement.in_lanes else _DEPTH_UNIT if is_depth else 1
        rooms = [self._room[each.space] for each in arrangement.streams if axis in each.axes]
        factors = (1, 3, 5) if is_depth and axis not in arrangement.in_lanes else (1, 3)
        return _cuts(
            tuple(map(dims.example, axis.shape)), unit, min(rooms, default=axis.size), factors
        )

    def _tiling(self, picks: Array, registers: RegisterTile) -> Tiling:
        """`picks` says, for each axis that is cut, which option each candidate takes."""
        arrangement = self._arrangement
        tiled = {axis: TiledAxis.of(axis, axis.shape) for axis in (Nest(), *arrangement.axes)}
        for (axis, options), chosen in zip(self._options.items(), picks, strict=True):
            tiled[axis] = TiledAxis.of(axis, tuple(options[chosen].T))
        order = arrangement.result.axes
        return Tiling(arrangement, self._cluster.cores, self._without, tiled, registers, order)

    def _registers(self, picks: Array) -> RegisterTile:
        """The best for each candidate's rows and vectors."""
        arrangement = self._arrangement
        axes, depth = (arrangement.rows, arrangement.vector), arrangement.depth
        tiles = [
            (rows, vectors)
            for rows, vectors in itertools.product(_ROWS, _VECTORS)
            if rows <= axes[0].size
            and vectors <= ceil(axes[1].size, arrangement.lanes)
            and self._estimator.fits(rows, vectors)
        ]
        rows, vectors = np.array(tiles).T
        options = [self._options[a].prod(1) if a else np.ones(1, np.int64) for a in axes]
        lengths: dict[Nest, Sizes] = {axis: axis.size for axis in arrangement.axes}
        lengths |= {arrangement.batch: 1, axes[0]: options[0][:, None, None]}
        lengths |= {axes[1]: options[1][:, None], Nest(): 1}
        if depth not in arrangement.in_lanes:
            lengths[depth] = min(depth.size, _TYPICAL_DEPTH)
        cycles, _ = self._estimator.computing(lengths, RegisterTile(rows, vectors))
        # Of tiles that do as well, the smallest makes the least code.
        cycles = cycles * (1 + rows * (vectors + 1) * 1e-4)
        best = np.broadcast_to(cycles, (*map(len, options), len(tiles))).argmin(-1)
        order = list(self._options)
        chosen = best[
            tuple(picks[order.index(a)] if a else np.zeros(picks.shape[1], int) for a in axes)
        ]
        return RegisterTile(rows[chosen], vectors[chosen])

    def _ways(self, many: Tiling, words: Mapping[Stream, Sizes]) -> Iterator[Tiling]:
        """Orders of the steps' digits, and axes to split over cores that go in step."""
        arrangement, axes = self._arrangement, many.order
        reused = [axis for axis in axes if any(axis not in x.axes for x in arrangement.streams)]
        orders = [axes]
        if arrangement.rows in reused and arrangement.vector:
            orders.append((*axes[:-2], axes[-1], axes[-2]))
        for order in orders:
            yield dataclasses.replace(many, order=order)
            for split in reused if many.overlaps and self._room[SHARED] else ():
                keeping = dataclasses.replace(many, order=order, split=split, keeps=True)
                fits = self._fits_shared(keeping, words)
                yield keeping if np.all(fits) else dataclasses.replace(keeping, keeps=fits)

    def _filled(self, tiling: Tiling) -> Sizes:
        """What the short tiles at the edges save, where a core takes them in turn with others."""
        filled = 1
        for axis in (each for each in self._options if each != tiling.split):
            cut, width = tiling.tiled[axis], tiling.width(axis)
            rounds = ceil(cut.length, width)
            saved = (cut.length * cut.tiles - axis.size) // width
            filled = filled * (1 - saved / (rounds * cut.tiles) * (tiling.share > 1))
        return filled

    def _fits(
        self,
        tiling: Tiling,
        copies: Mapping[Stream, Sizes],
        count: int,
        words: Mapping[Stream, Sizes] | None = None,
    ) -> Array:
        used: dict[str, Sizes] = {}
        for stream, times in copies.items():
            size = words[stream] if words else tiling.words(stream)
            used[stream.space] = used.get(stream.space, 0) + tiling.is_loaded(stream) * times * size
        fitting = [size <= self._room[space] for space, size in used.items()]
        return functools.reduce(np.logical_and, fitting, np.ones(count, bool))

    def _fits_shared(self, tiling: Tiling, words: Mapping[Stream, Sizes]) -> Sizes:
        shared = filter(tiling.is_shared, words)
        used = sum(tiling.is_loaded(x) * tiling.shared_copies(x) * words[x] for x in shared)
        return used <= self._room[SHARED]


def _one(many: Tiling, at: int) -> Tiling:
    def pick(sizes: Sizes) -> Sizes:
        return (sizes[at] if np.ndim(sizes) else np.asarray(sizes)).item()

    tiled = {
        axis: TiledAxis.of(axis, tuple(map(pick, cut.extents))) for axis, cut in many.tiled.items()
    }
    registers = RegisterTile(*map(pick, many.registers))
    return dataclasses.replace(many, tiled=tiled, registers=registers, keeps=pick(many.keeps))
