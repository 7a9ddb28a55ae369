"""A kernel's tiles in the registers, in a core's own memories and in the shared memory.

A core takes steps. Each step has a digit for each axis of the result, in some order, and then one
for the chunk of the principal reduction. A stream is loaded again when a digit that it depends on
changes.

The search puts arrays where a Tiling has sizes, and so asks the same questions of many at once.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from eggfuse.lower.devices.scratchpad.staging import Arrangement, Stream
from eggfuse.lower.machine import Technique
from eggfuse.lower.schedule import outline
from eggfuse.lower.schedule.addresses import Nest
from eggfuse.runtime.dims import Symbol

Sizes: TypeAlias = Any  # a number or a truth, or an array of them

_LEAST_STRIP = 2048  # words


def ceil(count: Sizes, size: Sizes) -> Sizes:
    return -(-count // size)


def where(condition: Sizes, chosen: Sizes, otherwise: Sizes) -> Sizes:
    """Python's own numbers stay so."""
    if isinstance(condition, np.ndarray):
        return np.where(condition, chosen, otherwise)
    return chosen if condition else otherwise


class TiledAxis(NamedTuple):
    """An axis in tiles: along its variables some ones, one that is cut, and then whole ones."""

    extents: tuple[Sizes, ...]
    grid: tuple[Sizes, ...]
    length: Sizes
    tiles: Sizes

    @staticmethod
    def of(axis: Nest, extents: tuple[Sizes, ...]) -> TiledAxis:
        grid = tuple(map(ceil, axis.shape, extents))
        return TiledAxis(extents, grid, math.prod(extents), math.prod(grid))


class RegisterTile(NamedTuple):
    rows: Sizes
    vectors: Sizes


@dataclass(frozen=True, eq=False)
class Tiling:
    arrangement: Arrangement
    cores: int
    without: frozenset[Technique]
    tiled: Mapping[Nest, TiledAxis]  # of every axis, and of the empty one
    registers: RegisterTile
    order: tuple[Nest, ...]
    # The cores take equal runs of the steps, or else go in step, each with its own tile of
    # `split`. They then fetch what they all read into the shared memory, a part each.
    split: Nest | None = None
    keeps: Sizes = False  # whether the shared memory keeps the tiles that later steps read again

    @property
    def overlaps(self) -> bool:
        return Technique.OVERLAP not in self.without

    # Steps

    @functools.cached_property
    def radices(self) -> dict[Nest, Sizes]:
        """Outermost first."""
        every = [axis for axis in (*self.order, self.arrangement.depth) if axis]
        return {a: ceil(self.tiled[a].tiles, self.cores if a == self.split else 1) for a in every}

    @property
    def chunks(self) -> Sizes:
        return self.tiled[self.arrangement.depth].tiles

    @functools.cached_property
    def steps(self) -> Sizes:
        return math.prod(self.radices.values())

    @functools.cached_property
    def share(self) -> Sizes:
        """The most steps that a core takes."""
        if self.split:
            return self.steps
        return ceil(self.steps // self.chunks, self.cores) * self.chunks

    @functools.cached_property
    def _reuse(self) -> dict[Stream, tuple[Sizes, Sizes, Sizes]]:
        found = {}
        for stream in self.arrangement.streams:
            period = tiles = kept = visits = 1
            for axis, radix in reversed(self.radices.items()):
                if axis in stream.axes:
                    tiles = tiles * radix
                else:
                    period = period * where(tiles == 1, radix, 1)
                    visits = visits * where(tiles == 1, 1, radix)
                    kept = where(radix > 1, tiles, kept)
            found[stream] = period, kept, visits
        return found

    def period(self, stream: Stream) -> Sizes:
        """The steps for which one of its tiles lasts."""
        return self._reuse[stream][0]

    def visits(self, stream: Stream) -> Sizes:
        """How often the steps come back to each of its tiles."""
        return self._reuse[stream][2]

    @property
    def strips(self) -> Sizes:
        """The parts in which the result's tile is stored, each as soon as its rows are done."""
        arrangement, tiled = self.arrangement, self.tiled
        if len(arrangement.rows) != 1 or not self.overlaps:
            return 1
        is_large = self.registers.rows * tiled[arrangement.vector].length >= _LEAST_STRIP
        strips = ceil(tiled[arrangement.rows].length, self.registers.rows)
        return where(is_large & (tiled[arrangement.batch].length == 1), strips, 1)

    # Buffers

    def is_loaded(self, stream: Stream) -> Sizes:
        """False if it can use the buffer of the stream that it equals."""
        if stream not in self.arrangement.equals:
            return True
        return sum(self.tiled[axis].tiles > 1 for axis in self.arrangement.equals[stream][1]) > 0

    def is_shared(self, stream: Stream) -> bool:
        return bool(self.split) and self.split not in stream.axes

    def copies(self, stream: Stream) -> Sizes:
        period = self.period(stream)
        return 1 + (self.overlaps & (period % self.share != 0) & (period != self.steps))

    def shared_copies(self, stream: Stream) -> Sizes:
        kept, copies = self._reuse[stream][1], self.copies(stream)
        return where(self.keeps & (kept > copies), kept, copies)

    def width(self, axis: Nest) -> Sizes:
        """The elements of `axis` that are read at once."""
        arrangement = self.arrangement
        if axis == arrangement.vector:
            return self.registers.vectors * arrangement.lanes
        if axis in arrangement.in_lanes:
            return arrangement.lanes
        return self.registers.rows if axis == arrangement.rows else 1

    def pitches(self, stream: Stream) -> dict[Nest, Sizes]:
        """The words between neighbours along each axis.

        An operand is dense. The result is padded, since whole register tiles are stored in it.
        """
        pitches, words = {}, 1
        for axis in reversed(stream.axes):
            pitches[axis] = words
            words = words * (self.tiled[axis].length if stream.recipe else self._reach(axis))
        return pitches

    def words(self, stream: Stream) -> Sizes:
        """Of one copy, with all that is read past the tile's end by any stream that uses it."""
        equals = [each for each, (first, _) in self.arrangement.equals.items() if first is stream]
        words = 1 + sum((self._reach(a) - 1) * n for a, n in self.pitches(stream).items())
        for other in equals:
            words = where(
                self.is_loaded(other) | (self.words(other) < words), words, self.words(other)
            )
        return words

    def _reach(self, axis: Nest) -> Sizes:
        ahead = axis in self.arrangement.reductions.values()  # a loop loads its next step early
        return ceil(self.tiled[axis].length, self.width(axis)) * self.width(axis) + ahead

    def outline(self) -> list[str]:
        arrangement, depth = self.arrangement, self.arrangement.depth

        def tiles(axis: Nest) -> str:
            return outline.span(axis, self.tiled[axis].length, "tiles")

        def inner(axis: Nest) -> str:
            unit = "vectors" if axis in arrangement.in_lanes else "bundles"
            return outline.inner(axis, self.width(axis), unit)

        def reads(is_shared: bool) -> str:
            streams = arrangement.operands.items()
            chosen = [read for read, stream in streams if self.is_shared(stream) == is_shared]
            way = " through the shared memory" * is_shared
            return f"load tiles of {outline.operands(chosen)}{way}" * bool(chosen)

        loop, cores = (
            ("parallel for", f" ({self.cores} cores):") if self.cores > 1 else ("for", ":")
        )
        spans = [tiles(axis) for axis in self.order if axis]
        steps = [f"{loop} {', '.join(spans)}{cores}"] * bool(spans)
        if self.split:
            steps = [
                f"{loop} {tiles(x)}{cores}" if x == self.split else f"for {tiles(x)}:"
                for x in filter(None, self.order)
            ]
        waiting = [*arrangement.reductions][::-1]
        reductions = functools.partial(
            outline.hoisted, waiting, lambda node: [inner(arrangement.reductions[node]), node.kind]
        )
        body, known = reductions(set()), set[Symbol]()
        for axis in arrangement.result.axes:
            known.update(axis)
            body += [inner(axis), *reductions(known)]
        return outline.lines(
            *steps,
            [
                f"for {tiles(depth)}:" * (self.chunks > 1),
                *map(reads, (False, True)),
                *body,
                "compute, in the core's own memory",
            ],
            "store the tile",
        )

    def __str__(self) -> str:
        arrangement = self.arrangement
        lengths = [str(self.tiled[axis].length) for axis in arrangement.result.axes]
        parts = [f"tiles of {' x '.join(lengths) or 1}"]
        if self.chunks > 1:
            parts[0] += f", {self.tiled[arrangement.depth].length} deep"
        if arrangement.vector in arrangement.in_lanes:
            parts.append(f"vectors along {arrangement.vector.size}")
        if any(axis in arrangement.in_lanes for axis in arrangement.reductions.values()):
            parts.append("reductions across lanes")
        parts.append(f"{self.registers.rows} x {self.registers.vectors} in registers")
        if shared := list(filter(self.is_shared, arrangement.streams)):
            parts.append(f"{max(map(self.shared_copies, shared))} in shared memory")
        return "; ".join(parts)
