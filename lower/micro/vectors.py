"""Covering an extent with vectors, and moving data between their lanes."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from eggfuse.lower.ir.builder import Builder, lane
from eggfuse.lower.ir.code import Value
from eggfuse.runtime import dims
from eggfuse.runtime.dims import Dim


class Run(NamedTuple):
    """`trips` vectors of `lanes` elements, from `start`."""

    start: Dim
    trips: Dim
    lanes: int
    partial: Dim | None = None  # counts its lanes, if they may not all be in use

    @property
    def counting(self) -> Dim:
        return lane(self.lanes) if self.partial is None else self.partial

    def at(self, counter: Dim) -> Dim:
        return self.start + counter * self.lanes + self.counting


def runs(extent: Dim, widths: Sequence[int], masking: Builder | None = None) -> list[Run]:
    """Each width in turn, widest first. What is left is one short vector. If its length is unknown,
    it is scalars, or else a vector whose other lanes that builder masks.
    """
    found: list[Run] = []
    start: Dim = 0
    rest = extent
    for width in dict.fromkeys(widths):
        found.append(Run(start, rest // width, width))
        start, rest = extent // width * width, extent % width
    if isinstance(rest, int):
        found.append(Run(start, 1, rest))
    elif masking and dims.interval(rest)[1] > 2:
        lanes = found[-1].lanes
        found.append(Run(start, dims.minimum(rest, 1), lanes, masking.first_lanes(lanes, rest)))
    else:
        found.append(Run(start, rest, 1))
    return [run for run in found if run.trips != 0 and run.lanes]


def sweep(
    b: Builder, extent: Dim, widths: Sequence[int], unrolled: bool = False, masks: bool = False
) -> Iterator[Dim]:
    """Loops over `extent`, yielding vectors of positions."""
    for run in runs(extent, widths, b if masks else None):
        for counter in b.range(run.trips, unrolled):
            yield run.at(counter)


def fold(b: Builder, x: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Combines a vector's lanes, by halves."""
    spare = []
    while x.lanes > 1:
        half = x.lanes // 2
        if x.lanes % 2:
            spare.append(b.shuffle(x, x, [x.lanes - 1]))
        x = combine(b.shuffle(x, x, range(half)), b.shuffle(x, x, range(half, 2 * half)))
    for each in spare:
        x = combine(x, each)
    return x


def fold_each(b: Builder, rows: Sequence[Value], combine: Callable[[Value, Value], Value]) -> Value:
    """Of as many rows as they have lanes, which is a power of two: one result in each lane."""
    while len(rows) > 1:
        evens, odds = (range(first, 2 * rows[0].lanes, 2) for first in (0, 1))
        pairs = zip(rows[::2], rows[1::2], strict=True)
        rows = [combine(b.shuffle(*pair, evens), b.shuffle(*pair, odds)) for pair in pairs]
    return rows[0]


def transpose(b: Builder, rows: Sequence[Value]) -> list[Value]:
    """Of a square whose side is a power of two.

    Every step interleaves within 128 bits or moves whole groups of them, which is one instruction.
    """
    side, rows = len(rows), list(rows)
    group = min(16 // rows[0].dtype.size, side)

    def exchange(distance: int, unit: int, span: int) -> None:
        """Interleaves rows `distance` apart, `unit` lanes at a time, within each `span` lanes."""
        for first in (row for row in range(side) if not row & distance):
            pair = rows[first], rows[first + distance]
            for row, half in ((first, 0), (first + distance, span // 2)):
                picks = [
                    base + half + at + within + source
                    for base in range(0, side, span)
                    for at in range(0, span // 2, unit)
                    for source in (0, side)
                    for within in range(unit)
                ]
                rows[row] = b.shuffle(*pair, picks)

    distance = group // 2
    while distance:
        exchange(distance, 1, group)
        distance //= 2
    distance = group
    while distance < side:
        exchange(distance, distance, 2 * distance)
        distance *= 2
    return rows
