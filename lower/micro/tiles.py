"""A contraction's register tile, and how it is fed."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from eggfuse.lower.ir.builder import Builder, lane
from eggfuse.lower.ir.code import Value
from eggfuse.lower.machine import Machine, Technique
from eggfuse.lower.micro import vectors
from eggfuse.runtime import dims
from eggfuse.runtime.dims import Dim

MOST_ROWS = 12
_MOST_ROWS_OF_ONE = 8  # such a tile is bound by its loads, and a taller one only spills
_MOST_VECTORS = 8
_LOAD_SLOTS = 0.4


class StepCost(NamedTuple):
    """What one step of a sum takes, where that differs from float32's."""

    slots: float = 1  # for each vector of sums, in multiply-adds
    widening: float = 0  # for each vector of columns
    registers: int = 0
    width: float = 1  # of a vector of columns in memory, in vectors
    words: int = 1  # steps whose columns are in registers together


PLAIN = StepCost()


class Tile(NamedTuple):
    rows: int
    vectors: int

    def step_cycles(self, machine: Machine, depth: int = 0, step: StepCost = PLAIN) -> float:
        """In a sum of `depth` steps. A limit that is nearly reached costs something too."""
        rates = machine.rates
        slots = (self.rows * step.slots + step.widening) * self.vectors
        if step.registers:  # with several instructions for each product, loads must wait to issue
            slots += _LOAD_SLOTS * (self.rows + self.vectors)
        limits = (
            slots / rates.multiply_adds,
            (self.rows + self.vectors) / rates.loads,
            rates.latency,
        )
        step_bytes = self.vectors * machine.vector_bytes * step.width
        from_l2 = step_bytes / rates.l2 if depth * step_bytes > machine.l1_bytes / 2 else 0
        return float(sum(limit**8 for limit in (*limits, from_l2)) ** (1 / 8))


@functools.lru_cache(maxsize=1 << 12)
def tiles_for(
    machine: Machine,
    rows: int,
    vectors: int,
    most_rows: int = MOST_ROWS,
    depth: int = 0,
    step: StepCost = PLAIN,
) -> list[tuple[float, Tile]]:
    """Tiles that fit the registers, best first, each with its cycles for a step over the whole."""
    found = []
    if not machine.uses(Technique.REGISTER_BLOCKING):
        return [(rows * vectors * Tile(1, 1).step_cycles(machine), Tile(1, 1))]
    for width in range(1, min(vectors, _MOST_VECTORS) + 1):
        # A lone row keeps no vectors, unless each is unpacked into several.
        fitting = (
            rows_that_fit(machine, width, step.registers + width * (step.words - 1))
            if rows > 1 or (step.words > 1 and step.widening)
            else 1
        )
        tallest = min(rows, most_rows, fitting if width > 1 else min(fitting, _MOST_ROWS_OF_ONE))
        for height in range(max(tallest - 2, 1), tallest + 1):
            cycles = sum(
                down * across * Tile(tall, wide).step_cycles(machine, depth, step)
                for down, tall in _cover(rows, height)
                for across, wide in _cover(vectors, width)
            )
            found.append((cycles, Tile(height, width)))
    return sorted(found)


def rows_that_fit(machine: Machine, vectors: int, spare: int = 0) -> int:
    """The vectors need registers too, and so do the scalars, which Arm loads several ahead."""
    return (machine.registers - vectors - spare - (1 if machine.is_x86 else 4)) // vectors


def _cover(extent: int, size: int) -> list[tuple[int, int]]:
    return [(extent // size, size)] + [(1, extent % size)] * (extent % size > 0)


def widths(columns: int, lanes: int) -> list[int]:
    return [min(lanes, columns - start) for start in range(0, columns, lanes)]


def pack_panel(
    b: Builder,
    panel: Value,
    pitch: int,
    steps: Dim,
    columns: Dim,
    element: Callable[[Dim, Dim], Value],
    lanes: int,
    transposing: bool,
) -> None:
    """Sets `panel[step * pitch + column]` to `element(step, column)`.

    If `transposing`, elements are read in vectors along the steps, and transposed in registers.
    """
    for run in vectors.runs(columns, [lanes]) if transposing else ():
        for counter in b.range(run.trips):
            first = run.start + counter * run.lanes
            for along in vectors.runs(steps, [lanes]):
                for block in b.range(along.trips):
                    top = along.start + block * along.lanes
                    if along.lanes < lanes:
                        for step in b.range(along.lanes):
                            b.store(
                                panel,
                                (top + step) * pitch + run.at(counter),
                                element(top + step, run.at(counter)),
                            )
                        continue
                    square = [
                        b.splat(element(top + lane(lanes), first + min(at, run.lanes - 1)), lanes)
                        for at in range(lanes)
                    ]
                    for step, transposed in enumerate(vectors.transpose(b, square)):
                        b.store(
                            panel,
                            (top + step) * pitch + run.at(counter),
                            b.shuffle(transposed, transposed, range(run.lanes)),
                        )
    for step in () if transposing else b.range(steps):
        for column in vectors.sweep(b, columns, [lanes], unrolled=True):
            b.store(panel, step * pitch + column, element(step, column))


def transposing_cycles(elements: float, lanes: int) -> float:
    return elements / lanes * (math.log2(lanes) + 1) * 0.75


def cut(b: Builder, extent: Dim, size: int, first: Dim, count: Dim) -> Iterator[tuple[Dim, Dim]]:
    """Loops over `count` pieces of `size` from piece `first`. Yields each piece and its length."""
    whole, rest = extent // size, extent % size
    if whole != 0:
        with b.loop(first, dims.minimum(first + count, whole), whole - 1) as piece:
            yield piece, size
    if rest != 0:
        for _ in b.only_if(b.holds(dims.minimum(first + count - 1 - whole, rest - 1))):
            yield whole, 1 if size == 2 else rest
