"""The two cores: how each holds its weights and multiplies. The rest of a core is its shell."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from eggfuse.lower.devices.accelerator.errors import demand, demand_positive
from eggfuse.targets.diana.shell import Shell, ceil_div
from eggfuse.targets.hardware import Accelerator, Commands, DType, Field, Memory, Products

_DIGITAL = 16  # positions, by output channels
_BANK = 64  # the analog array is built of square banks, with this many lines each way
_DIGITAL_SUMS, _ANALOG_SUMS = 512, 256  # rows


@dataclass(frozen=True)
class Parameters:
    array_rows: int = 1152
    array_columns: int = 512
    weight_kib: int = 64  # the digital core's
    input_kib: int = 64  # each core's; this and those below are assumptions
    fire_cycles: int = 18  # for the analog array to multiply one vector
    reload_cycles: int = 16  # to write 64 of its cells
    bus_bytes: int = 32
    memory_latency: int = 10

    def __post_init__(self) -> None:
        demand_positive("diana", **vars(self))
        demand(
            self.array_rows % _BANK == self.array_columns % _BANK == 0,
            f"diana: array_rows and array_columns must be multiples of {_BANK}",
        )


def _shell(p: Parameters, number: int, weights: Memory, sums: int, writing: int) -> Shell:
    rows = p.input_kib * 1024 // weights.lanes
    inputs = Memory("inputs", DType.int8, rows, weights.lanes, interlocked=True)
    held = Memory("sums", DType.int32, sums, weights.lanes, interlocked=True)
    return Shell(number, inputs, weights, held, p.bus_bytes, p.memory_latency, writing)


_OPERANDS = {"first": Field(48, 48), "left": Field(83, 64), "step": Field(103, 84)}
_OPERANDS |= {"right": Field(123, 104), "depth": Field(55, 49)}


def digital(p: Parameters) -> Accelerator:
    """Each cycle, one input channel of 16 positions meets 16 output channels."""
    rows = p.weight_kib * 1024 // _DIGITAL
    weights = Memory("weights", DType.int8, rows, _DIGITAL, interlocked=True)
    shell = _shell(p, 0, weights, _DIGITAL_SUMS, writing=1)

    def effect(m: Any, f: Any) -> None:
        m.require(f.rows <= _DIGITAL, "the array has {} columns", _DIGITAL)
        for r in m.range(f.rows):
            total = shell.product(m, f.left + r * f.step, f.right, f.depth)
            shell.accumulate(m, f.row + r, total, f.first)
        m.takes(_DIGITAL)

    multiply = shell.declare("multiply", shell.array, effect, **_OPERANDS)

    def emit(products: Products) -> list[Commands]:
        s = products.steps(_DIGITAL)
        operands = {"left": s.left, "step": products.left_step, "right": s.right}
        return [multiply(row=s.result, rows=s.rows, first=s.first, depth=s.depth, **operands)]

    def cycles(lines: Any, rows: Any, tiles: Any) -> Any:
        return tiles * lines * ceil_div(rows, _DIGITAL) * _DIGITAL

    return shell.core("digital", emit, cycles)


def analog(p: Parameters) -> Accelerator:
    """The array is its own weight memory, and all its banks fire at once."""
    deep, wide = p.array_rows // _BANK, p.array_columns // _BANK
    cells = Memory("cells", DType.int8, deep * wide * _BANK, _BANK, interlocked=True)
    shell = _shell(p, 1, cells, _ANALOG_SUMS * wide // 2, writing=p.reload_cycles)

    def effect(m: Any, f: Any) -> None:
        """A table in memory routes each bank: its row of inputs, cells and sums, and its lanes."""
        m.require(f.banks <= deep * wide, "the array has {} banks", deep * wide)
        for bank in m.range(f.banks):
            route = m.load(f.routes + bank * 16, DType.int32, 4)
            left, right, result, lanes = (route.pick([at]).to(DType.int64) for at in range(4))
            for r in m.range(f.rows):
                total = shell.product(m, f.left + left + r * f.step, right, lanes & 255)
                shell.accumulate(m, f.row + result + r, total, lanes >> 8)
        m.takes(f.rows * p.fire_cycles)

    fields = {"banks": Field(63, 48), "left": Field(79, 64), "step": Field(95, 80)}
    fire = shell.declare("fire", shell.array, effect, **fields, routes=Field(127, 96))

    def emit(x: Products) -> list[Commands]:
        routes = np.stack([x.left, x.right, x.result, x.depth | x.first << 8], 1)
        joins = x.left_line == x.rows * x.left_step
        line, rows = np.arange(1 if joins else x.lines), x.rows * (x.lines if joins else 1)
        places = {"row": line * x.result_line, "left": line * x.left_line, "step": x.left_step}
        return [fire(**places, rows=rows, banks=len(routes), routes=x.table(routes.astype("<i4")))]

    return shell.core(
        "analog",
        emit,
        lambda lines, rows, _: lines * rows * p.fire_cycles,
        grid=(deep, wide),
        peak=p.array_rows * p.array_columns / p.fire_cycles,
    )
