"""What both cores have around their arrays: buffers, a reader, and a vector unit that writes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from eggfuse.egraph import ops
from eggfuse.targets import hardware as hw
from eggfuse.targets.hardware import Commands, DType, Field, Memory, Region, Sums

_MOVE = {"columns": Field(54, 48), "address": Field(95, 64), "pitch": Field(127, 96)}
_STORE = {"relu": Field(55, 55), "wide": Field(56, 56), "lines": Field(63, 57)}
# Each result is the largest in a window of sums. A `scales` of 0 stands for none.
_WINDOW = {"taps": Field(55, 48), "stride": Field(63, 56), "before": Field(71, 64)}
_WINDOW |= {"width": Field(95, 72), "scales": Field(127, 96)}
_OUTPUT = hw.Registers("output", list(_WINDOW))
_LARGEST_WINDOW = 127
_QUEUE = 64


def ceil_div(a: Any, b: int) -> Any:
    return -(-a // b)


def _move(instruction: hw.Instruction, region: Region, **fields: Any) -> list[Commands]:
    address, row, rows, columns = region.tiles(blocks=1)
    pitch = region.joined().pitch
    return [
        instruction(address=address, pitch=pitch, row=row, rows=rows, columns=columns, **fields)
    ]


def _set_output(m: Any, f: Any) -> None:
    m.set(_OUTPUT, **{name: getattr(f, name) for name in _WINDOW})


class Shell:
    """`number` is in every command, and says which core it is for."""

    def __init__(
        self,
        number: int,
        inputs: Memory,
        weights: Memory,
        sums: Memory,
        bus_bytes: int,
        latency: int,
        writing: int,  # the least cycles for a row of weights
    ) -> None:
        self._number, self._bus_bytes, self._latency = number, bus_bytes, latency
        self._inputs, self._weights, self._sums, self._lanes = inputs, weights, sums, sums.lanes
        self._beats = {size: ceil_div(sums.lanes * size, bus_bytes) for size in (1, 4)}
        self._row_cycles = {inputs: self._beats[1], weights: max(self._beats[1], writing)}
        self._instructions: list[hw.Instruction] = []
        self.array = hw.Unit("array", _QUEUE)
        reader, vector = (hw.Unit(name, _QUEUE, in_flight=_QUEUE) for name in ("reader", "vector"))
        self._loads = {
            each: self.declare(f"load_{name}", reader, functools.partial(self._load, each), **_MOVE)
            for name, each in {"inputs": inputs, "weights": weights}.items()
        }
        self._load_sums = self.declare("load_sums", reader, self._add, **_MOVE, adds=Field(55, 55))
        self._add_bias = self.declare("add_bias", vector, self._bias, **_MOVE)
        self._set_output = self.declare("set_output", vector, _set_output, **_WINDOW)
        self._store = self.declare("store", vector, self._write, **_MOVE, **_STORE)

    def declare(self, name: str, unit: hw.Unit, effect: Any, **fields: Field) -> hw.Instruction:
        fields |= {
            "opcode": Field(3, 0, len(self._instructions)),
            "core": Field(7, 4, self._number),
        }
        fields |= {"row": Field(27, 8), "rows": Field(47, 28)}
        made = hw.Instruction(name, unit, fields, effect, words=2, setting=effect is _set_output)
        self._instructions.append(made)
        return made

    def product(self, m: Any, left: Any, right: Any, depth: Any) -> Any:
        """The first `depth` lanes of a row of inputs, times the weights from row `right` on."""
        m.require(depth <= self._lanes, "a row has only {} lanes", self._lanes)
        held = m.scratch(DType.int32, 2, self._lanes)
        held[0], held[1] = m.read(self._inputs, left), 0
        for k in m.range(depth):
            held[1] += m.read(self._weights, right + k).to(DType.int32) * held[0, k]
        return held[1]

    def accumulate(self, m: Any, row: Any, value: Any, first: Any) -> None:
        with m.when(first):
            m.write(self._sums, row, 0)
        m.write(self._sums, row, m.read(self._sums, row) + value)

    def _load(self, memory: Memory, m: Any, f: Any) -> None:
        for r in m.range(f.rows):
            row = m.load(f.address + r * f.pitch, DType.int8, self._lanes, f.columns)
            m.write(memory, f.row + r, row)
        m.takes(f.rows * self._row_cycles[memory], self._latency)

    def _add(self, m: Any, f: Any) -> None:
        for r in m.range(f.rows):
            row = m.load(f.address + r * f.pitch, DType.int8, self._lanes, f.columns)
            self.accumulate(m, f.row + r, row.to(DType.int32), f.adds == 0)
        m.takes(f.rows * self._beats[1], self._latency)

    def _bias(self, m: Any, f: Any) -> None:
        vector = m.load(f.address, DType.int32, self._lanes)
        for r in m.range(f.rows):
            m.write(self._sums, f.row + r, m.read(self._sums, f.row + r) + vector)
        m.takes(f.rows, self._latency)

    def _write(self, m: Any, f: Any) -> None:
        taps, stride, before, width, address = (m.get(_OUTPUT, name) for name in _WINDOW)
        scales, best = (
            m.scratch(DType.float32, 1, self._lanes),
            m.scratch(DType.int32, 1, self._lanes),
        )
        scales[0] = 1.0
        with m.when(address):
            scales[0] = m.load(address, DType.float32, self._lanes)
        for r in m.range(m.where(f.wide, f.rows, 0)):
            m.store(f.address + r * f.pitch, m.read(self._sums, f.row + r), f.columns)
        for r in m.range(m.where(f.wide, 0, f.rows)):
            best[0] = m.where(f.relu, 0, -128)
            for line in m.range(f.lines):
                for tap in m.range(taps):
                    place = r * stride + tap - before
                    with m.when((place >= 0) & (place < width)):
                        sums = m.read(self._sums, f.row + line * width + place)
                        scaled = (sums.to(DType.float32) * scales[0]).round().clamp(-128, 127)
                        best[0] = best[0].clamp(low=scaled.to(DType.int32))
            m.store(f.address + r * f.pitch, best[0].to(DType.int8), f.columns)
        beats = m.where(f.wide, self._beats[4], self._beats[1])
        m.takes(f.rows * beats.clamp(low=f.lines * taps), self._latency)

    def _finish(self, sums: Sums, **flags: int) -> list[Commands]:
        region, window = sums.region, sums.window
        scales = sums.table(sums.parameters["scale"]) if sums.parameters else 0
        if window is None:
            setting = self._set_output(taps=1, stride=1, width=self._sums.rows, scales=scales)
            return [setting, *_move(self._store, region, lines=1, **flags)]
        line = np.arange(region.lines)
        top = line * window.stride[0] - window.before[0]
        first, last = top.clip(0), (top + window.size[0]).clip(max=window.sums[0])
        across = {"taps": window.size[1], "stride": window.stride[1], "before": window.before[1]}
        return [
            self._set_output(**across, width=window.sums[1], scales=scales),
            self._store(
                address=region.address + line * region.line_pitch,
                pitch=region.pitch,
                row=region.row + first * region.line_step,
                rows=region.rows,
                columns=region.columns,
                lines=last - first,
                **flags,
            ),
        ]

    def core(
        self,
        name: str,
        multiply: Callable[[hw.Products], Sequence[Commands]],
        cycles: Callable[[Any, Any, Any], Any],
        **array: Any,
    ) -> hw.Accelerator:
        def each_row(cycles: float) -> Any:
            return lambda lines, rows, blocks: lines * rows * np.ceil(blocks) * cycles

        def load(memory: Memory) -> hw.Load:
            emit = functools.partial(_move, self._loads[memory])
            return hw.Load(hw.Buffer(memory), emit, each_row(self._row_cycles[memory]))

        def finish(name: str, meaning: Any, relu: int = 0, wide: int = 0, **more: Any) -> hw.Finish:
            emit = functools.partial(self._finish, relu=relu, wide=wide)
            more.setdefault("cycles", each_row(self._beats[4 if wide else 1]))
            return hw.Finish(name, meaning, emit, **more)

        def bias(sums: Sums) -> list[Commands]:
            return [self._add_bias(address=sums.bias, row=sums.region.row, rows=sums.positions)]

        scaled: dict[str, Any] = {"parameters": {"scale": DType.float32}}
        operations = hw.Operations(
            hw.Product(
                load(self._inputs),
                load(self._weights),
                hw.Buffer(self._sums),
                multiply,
                cycles=cycles,
                ragged=True,
                **array,
            ),
            finishes=[
                finish("int32", lambda sums: sums, wide=1),
                finish("saturate", lambda sums: hw.saturate(sums)),
                finish("saturate_relu", lambda sums: ops.relu(hw.saturate(sums)), 1),
                finish("rescale", lambda sums, scale: hw.rescale(sums, scale), **scaled),
                finish(
                    "rescale_relu",
                    lambda sums, scale: ops.relu(hw.rescale(sums, scale)),
                    1,
                    **scaled,
                ),
                finish(
                    "rescale_relu_pool",
                    lambda sums, scale, pool: pool(ops.relu(hw.rescale(sums, scale))),
                    1,
                    **scaled,
                    when=lambda pool, _: max(*pool.size, *pool.stride) <= _LARGEST_WINDOW,
                    cycles=each_row(1.5),  # windows may overlap
                ),
            ],
            bias=hw.Bias(bias, concurrent=False),
            add=hw.Add(
                lambda region, adds: _move(self._load_sums, region, adds=adds),
                each_row(self._beats[1]),
            ),
        )
        isa = hw.InstructionSet(self._instructions)
        return hw.Accelerator(name, isa, operations, int8=hw.Scheme(), bus_bytes=self._bus_bytes)
