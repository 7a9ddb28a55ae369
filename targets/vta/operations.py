"""VTA's tile operations. They use only what its hardware has: no MUL, and no ACC_8BIT."""

import dataclasses
import functools
import itertools
from typing import Any

import numpy as np

from eggfuse.egraph import ops
from eggfuse.targets.hardware import (
    Bias,
    Buffer,
    Commands,
    DType,
    Finish,
    Instruction,
    Load,
    Operations,
    Product,
    Products,
    Region,
    Sums,
    saturate,
    shift,
)
from eggfuse.targets.vta.instructions import ADD, LONGEST_SHIFT, MAX, MIN, SHR, Vta

_OUT = 4
_LONGEST_STRIDE = (1 << 16) - 1
_MICRO_OP_BYTES = 4


def _move(instruction: Instruction, region: Region, skip: int = 0, **fields: int) -> list[Commands]:
    size = region.lanes * region.itemsize
    stride = region.joined().pitch // size
    address, row, rows, _ = region.tiles(None if stride <= _LONGEST_STRIDE else 1)
    fields |= {"x_size": region.blocks, "x_stride": stride if stride <= _LONGEST_STRIDE else 0}
    if stride == region.blocks:  # one long burst
        fields, rows = {**fields, "x_size": rows[0] * stride}, np.ones_like(rows)
    return [instruction(sram_base=row, dram_base=(address + skip) // size, y_size=rows, **fields)]


def _micro_ops(v: Vta, table: Any, target: Any, source: Any = 0, weight: Any = 0) -> Commands:
    source, weight = source << v.micro_op["src"].low, weight << v.micro_op["wgt"].low
    words = (target | source | weight).astype(np.uint32)
    return v.load_uop(dram_base=table(words) // _MICRO_OP_BYTES, y_size=1, x_size=len(words))


def _loops(outer: tuple[int, int, int], inner: tuple[int, int, int]) -> dict[str, int]:
    """Each is a count, then the steps of the target and the source."""
    return {
        name: value if place == 0 or loop[0] > 1 else 0
        for side, loop in (("out", outer), ("in", inner))
        for place, (name, value) in enumerate(
            zip((f"iter_{side}", f"dst_factor_{side}", f"src_factor_{side}"), loop, strict=True)
        )
    }


def _multiply(v: Vta, p: Products) -> list[Commands]:
    loops = _loops((p.lines, p.result_line, p.left_line), (p.rows, p.result_step, p.left_step))
    commands = [_micro_ops(v, p.table, p.result, p.left, p.right)]
    if p.first.any():
        commands.append(v.gemm(reset=1, uop_end=p.first.sum(), **loops))
    # Consecutive steps must write different elements, so one block takes a GEMM for each tile.
    if p.result_step == 1:
        each = np.arange(len(p.result))
        return [*commands, v.gemm(uop_bgn=each, uop_end=each + 1, **loops)]
    return [*commands, v.gemm(uop_end=len(p.result), **loops)]


class _Rows:
    """ALU steps over `positions` x `blocks` elements, whose vector operand is in the spare rows."""

    def __init__(self, v: Vta, sums: Sums, first: int, positions: int) -> None:
        self._v, self._spare, self._blocks = v, sums.spare, sums.region.blocks
        each = np.arange(self._blocks)
        self._loops = {"uop_end": self._blocks, **_loops((1, 0, 0), (positions, self._blocks, 0))}
        self.commands = [_micro_ops(v, sums.table, first + each, sums.spare + each)]

    def reset(self) -> None:
        self.commands.append(self._v.gemm(reset=1, **self._loops))

    def immediate(self, opcode: int, value: int) -> None:
        self.commands.append(self._v.alu(alu_opcode=opcode, use_imm=1, imm=value, **self._loops))

    def vector(self, opcode: int, address: int) -> None:
        v, base = self._v, address // self._v.acc.row_bytes
        load = v.load_acc(sram_base=self._spare, dram_base=base, y_size=1, x_size=self._blocks)
        self.commands += [load, v.alu(alu_opcode=opcode, **self._loops)]


def _add_bias(v: Vta, sums: Sums) -> list[Commands]:
    rows = _Rows(v, sums, sums.region.row, sums.positions)
    rows.vector(ADD, sums.bias)
    return rows.commands


def _pool(v: Vta, sums: Sums, first: int) -> list[Commands]:
    """Raises zeros to each window's maximum, which is the ReLU too."""
    region, window, blocks = sums.region, sums.window, sums.region.blocks
    assert window
    zeros = _Rows(v, sums, first, region.lines * region.rows)
    zeros.reset()
    commands, each = zeros.commands, np.arange(blocks)
    for tap in itertools.product(*map(range, window.size)):
        loops, target, source = [], first, region.row
        steps = (region.rows * blocks, region.line_step), (blocks, blocks)
        for axis, count in enumerate((region.lines, region.rows)):
            places = np.arange(count) * window.stride[axis] + tap[axis] - window.before[axis]
            (inside,) = np.nonzero((places >= 0) & (places < window.sums[axis]))
            if len(inside):
                target += inside[0] * steps[axis][0]
                source += places[inside[0]] * steps[axis][1]
                loops.append((len(inside), steps[axis][0], window.stride[axis] * steps[axis][1]))
        if len(loops) == 2:
            commands.append(_micro_ops(v, sums.table, target + each, source + each))
            commands.append(v.alu(alu_opcode=MAX, uop_end=blocks, **_loops(*loops)))
    return commands


def _store_narrow(v: Vta, sums: Sums, least: int) -> list[Commands]:
    region, commands = sums.region, []
    if sums.window:
        first, line = sums.spare + region.blocks, region.rows * region.blocks
        commands, region = (
            _pool(v, sums, first),
            dataclasses.replace(region, row=first, line_step=line),
        )
    rows = _Rows(v, sums, region.row, region.lines * region.rows)
    if sums.parameters:
        bits = sums.parameters["bits"] & 31
        for done in range(0, bits.max() or 1, LONGEST_SHIFT):  # shifts that round down add up
            rows.vector(SHR, sums.table((bits - done).clip(0, LONGEST_SHIFT)))
    if not sums.window:
        rows.immediate(MAX, least)
    rows.immediate(MIN, 127)
    return [*commands, *rows.commands, *_move(v.store, region, memory_type=_OUT)]


def _store_planes(v: Vta, sums: Sums) -> list[Commands]:
    rows = _Rows(v, sums, sums.region.row, sums.positions)
    for plane in range(DType.int32.size):
        if plane:
            rows.immediate(SHR, 8)
        rows.commands += _move(v.store, sums.region, plane * sums.plane_pitch, memory_type=_OUT)
    return rows.commands


def operations(v: Vta) -> Operations:
    latency = v.p.memory_latency

    def load(instruction: Instruction, memory: Any) -> Load:
        beats = -(-memory.row_bytes // v.p.bus_bytes)
        return Load(
            Buffer(memory, interleaved=True),
            functools.partial(_move, instruction),
            lambda lines, rows, blocks: lines * (latency + rows * (blocks * beats + 2)),
        )

    def alu(cycles: int, loads: int) -> Any:
        return lambda lines, rows, blocks: (cycles * lines * rows + 8) * blocks + loads * latency

    def finish(name: str, meaning: Any, least: int, cycles: Any, **fields: Any) -> Finish:
        emit = functools.partial(_store_narrow, v, least=least)
        return Finish(name, meaning, emit, cycles=cycles, spare_rows=1, concurrent=False, **fields)

    shifted: dict[str, Any] = {"parameters": {"bits": DType.int32}}
    return Operations(
        Product(
            left=load(v.load_inp, v.inp),
            right=load(v.load_wgt, v.wgt),
            result=Buffer(v.acc, interleaved=True),
            emit=functools.partial(_multiply, v),
            cycles=lambda lines, rows, tiles: tiles * (lines * rows + 0.5) + latency,
            transposed=True,
        ),
        finishes=[
            Finish(
                "int32",
                lambda sums: sums,
                functools.partial(_store_planes, v),
                cycles=alu(14, 5),
                planes=True,
                concurrent=False,
            ),
            Finish(
                "low_byte",
                lambda sums: ops.to(sums, DType.int8),
                lambda sums: _move(v.store, sums.region, memory_type=_OUT),
            ),
            finish("saturate", lambda sums: saturate(sums), -128, alu(4, 1)),
            finish("saturate_relu", lambda sums: ops.relu(saturate(sums)), 0, alu(4, 1)),
            finish("shift", lambda sums, bits: shift(sums, bits), -128, alu(6, 2), **shifted),
            finish(
                "shift_relu",
                lambda sums, bits: ops.relu(shift(sums, bits)),
                0,
                alu(6, 2),
                **shifted,
            ),
            finish(
                "shift_relu_pool",
                lambda sums, bits, pool: pool(ops.relu(shift(sums, bits))),
                0,
                alu(5, 10),
                **shifted,
                copies=True,
            ),
        ],
        bias=Bias(functools.partial(_add_bias, v), cycles=alu(2, 2), spare_rows=1),
        closing=[v.finish()],
    )
