"""An axis that is cut into tiles, and the versions of the code that those need."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from eggfuse.lower.schedule.nests.bounds import Run
from eggfuse.runtime import dims
from eggfuse.runtime.dims import Dim, Symbol


class Piece(NamedTuple):
    """The tiles of an axis that have one length: the whole ones, or the last."""

    run: Run
    guard: Dim  # at least 0 for just these tiles
    values: Mapping[Symbol, Dim]  # of the symbols in the run, from the axis's counter
    repeats: int  # at the example's sizes


@dataclass(frozen=True)
class Tiles:
    """An axis of `extent`, cut into tiles of `length`."""

    name: str
    extent: Dim
    length: int

    @property
    def count(self) -> Dim:
        return dims.ceildiv(self.extent, self.length)

    @property
    def counter(self) -> Dim:
        return dims.symbol(f"{self.name}.tile", 0, self.count - 1)

    @functools.cached_property
    def pieces(self) -> list[Piece]:
        name, size, length, counter = self.name, self.extent, self.length, self.counter
        whole, rest = size // length, size % length
        repeats, spare = divmod(dims.example(size), length)
        if rest == 0:
            return [Piece(Run(counter * length, length), 0, {}, repeats)]
        if whole == 0:
            return [Piece(Run(0, size), 0, {}, 1)]
        if isinstance(size, int):
            number = dims.symbol(f"{name}.whole", 0, whole - 1)
            runs, values = (
                (Run(number * length, length), Run(size - rest, rest)),
                [(number, counter)],
            )
        else:
            # Symbols with these bounds let every index be seen to stay in range.
            start = dims.symbol(f"{name}.start", 0, size - length)
            short = dims.symbol(
                f"{name}.rest", 1, dims.minimum(size, length - 1), spare or length // 2
            )
            runs = Run(start, length), Run(size - short, short)
            values = [(start, counter * length), (short, rest)]
        named = [dict.fromkeys(symbol.symbols, value) for symbol, value in values]
        return [
            Piece(runs[0], whole - 1 - counter, named[0], repeats),
            Piece(runs[1], counter - whole, named[1] if named[1:] else {}, int(spare > 0)),
        ]

    @property
    def counters(self) -> frozenset[Symbol]:
        """Those that number the tiles, if there is a known count of them."""
        return dims.symbols(self.pieces[0].run.start if isinstance(self.extent, int) else 0)

    def largest(self, size: Dim) -> Dim:
        """The most that a size which grows with the last tile's can be."""
        short = dims.symbols(self.pieces[-1].run.length)
        return dims.substitute(size, dict.fromkeys(short, self.length))


@dataclass(frozen=True)
class Runs:
    """Some neighbouring `granules`, at most `most` of them. Only the call knows which."""

    granules: Tiles
    most: int

    @functools.cached_property
    def _symbols(self) -> tuple[Dim, Dim, int]:
        """Its start and length, and their unit. Whole granules leave no loop a remainder."""
        extent, length = self.granules.extent, self.granules.length
        unit = length if extent % length == 0 else 1
        longest = self.most * length // unit
        last = dims.minimum(extent // unit, longest)
        count = dims.symbol("run.length", 1, last, int(dims.interval(last)[1]))
        return dims.symbol("run.start", 0, extent // unit - count), count, unit

    @property
    def run(self) -> Run:
        start, count, unit = self._symbols
        return Run(start * unit, count * unit)

    def values(self, first: Dim, stop: Dim) -> dict[Symbol, Dim]:
        """Of the run's symbols, for these granules."""
        (*symbols, unit), length = self._symbols, self.granules.length
        start, end = first * (length // unit), stop * (length // unit)
        ends = start, dims.minimum(end, self.granules.extent // unit) - start
        return {x: n for each, n in zip(symbols, ends, strict=True) for x in dims.symbols(each)}

    def largest(self, size: Dim) -> Dim:
        _, count, unit = self._symbols
        longest = self.most * self.granules.length // unit
        return dims.substitute(size, dict.fromkeys(dims.symbols(count), longest))
