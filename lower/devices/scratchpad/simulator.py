"""Runs encoded programs on a cluster's simulator, from Python or from a compiled Program."""

import ctypes
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from eggfuse.lower.devices.accelerator.errors import ProgramError
from eggfuse.lower.devices.scratchpad import listing
from eggfuse.lower.devices.scratchpad.cluster import WINDOW_BITS, WORD, Cluster
from eggfuse.lower.devices.scratchpad.cores import Simulation
from eggfuse.lower.devices.scratchpad.races import STAMP_BYTES
from eggfuse.lower.devices.scratchpad.state import SIMULATE, Counter, State, Window, counter_count
from eggfuse.lower.ir import llvm
from eggfuse.lower.ir.code import INDEX, MAIN, Function, Type, Value
from eggfuse.lower.machine import Machine
from eggfuse.lower.schedule.signature import Signature
from eggfuse.runtime import memory
from eggfuse.runtime.native import Library
from eggfuse.runtime.types import Array, DType

_ENTRY = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * 6)
_POISON = 0xFF  # NaN, in whatever a program has not written


@dataclass(frozen=True)
class Run:
    """What a simulated program took. `buffers` are as it left them."""

    cycles: int
    busy: Mapping[str, int]  # cycles of each shared port; of each unit's slots, on average
    stalls: Mapping[str, int]  # cycles for which a core waited, on average
    bytes_read: int
    bytes_written: int
    buffers: tuple[Array, ...] = field(default=(), repr=False)

    @staticmethod
    def of(cluster: Cluster, counters: Sequence[int], buffers: Sequence[Array] = ()) -> "Run":
        issued = zip(cluster.isa.units, counters[len(Counter) :], strict=True)
        busy = {unit.name: count // (unit.in_flight * cluster.cores) for unit, count in issued}
        busy["main memory"] = counters[Counter.MAIN_BUSY]
        busy["shared memory"] = counters[Counter.SHARED_BUSY]
        stalls = {
            "transfers": counters[Counter.TRANSFER_STALLS] // cluster.cores,
            "barriers": counters[Counter.BARRIER_STALLS] // cluster.cores,
        }
        moved = counters[Counter.BYTES_READ], counters[Counter.BYTES_WRITTEN]
        return Run(counters[Counter.CYCLES], busy, stalls, *moved, tuple(buffers))


class Simulator:
    def __init__(self, cluster: Cluster, machine: Machine) -> None:
        self._cluster, self._machine = cluster, machine

    @functools.cached_property
    def _state(self) -> State:
        return Simulation(self._cluster).state

    @property
    def function(self) -> Function:
        return self._state.builder.function()

    @functools.cached_property
    def _library(self) -> Library:
        return Library(llvm.object_code([self.function], self._machine))

    def scratch_bytes(self, *writable: int) -> int:
        """What a run needs, given the bytes of the shared memory and buffers that it may write."""
        stamps = sum(-(-size // WORD) for size in writable) * STAMP_BYTES
        return self._state.bytes + memory.aligned(stamps)

    def run(self, words: Array, buffers: Sequence[Array]) -> Run:
        cluster, buffers = self._cluster, [np.array(each, order="C") for each in buffers]
        if any(each.dtype.hasobject or each.nbytes >> WINDOW_BITS for each in buffers):
            raise ProgramError("Each buffer must be an array of numbers, of less than 4 GiB")
        records = [(0, size, 0) for size in cluster.capacities]
        windows = np.array(records + [(memory.address(x), x.nbytes, 0) for x in buffers], np.int64)
        scratch = memory.allocate(
            self.scratch_bytes(cluster.shared_bytes, *(each.nbytes for each in buffers))
        )
        scratch[: self._state.bytes] = _POISON
        counters, words = np.zeros(counter_count(cluster), np.int64), np.ascontiguousarray(words)
        fault = _ENTRY(self._library.address(SIMULATE))(
            *(memory.address(words), len(words), memory.address(windows), len(windows)),
            *(memory.address(scratch), memory.address(counters)),
        )
        if fault:
            place = int(counters[Counter.PLACE])
            spelled = listing.spellings(cluster, words[max(place, 0) : place + 1])
            text = "".join(f" ({text})" for text, _, _ in spelled)
            complaint = self._state.complaints[fault - 1].format(int(counters[Counter.CULPRIT]))
            raise ProgramError(
                f"Core {counters[Counter.CORE]}, instruction {place}{text}: {complaint}"
            )
        return Run.of(cluster, counters.tolist(), buffers)


def write_launch(
    signature: Signature,
    words: Array,
    footprint: Sequence[int],
    buffers: Sequence[tuple[Value, int, bool]],
    scratch_bytes: int,
    counters: Value,
) -> None:
    """The body of a native kernel that simulates `words`. A buffer says if it may be written."""
    b = signature.builder
    records: list[tuple[Value | int, int, int]] = [(0, size, 0) for size in footprint]
    for pointer, size, is_written in buffers:
        records.append((b.pure("bitcast", INDEX, pointer), size, 0 if is_written else -1))
    windows = b.local(DType.int64, len(records) * len(Window))
    for place, value in enumerate(value for record in records for value in record):
        b.store(windows, place, value if isinstance(value, Value) else b.index(value))
    data = f"{b.function().name}.code", words.astype("<u8").tobytes()
    code = b.pure("data", Type(DType.int64, 1, MAIN), detail=data)
    scratch = b.pure("bitcast", INDEX, signature.scratch(DType.uint8, scratch_bytes))
    arguments = code, b.index(len(words)), windows, b.index(len(records)), scratch, counters
    fault = b.ordered("call", INDEX, *arguments, detail=SIMULATE)
    b.effect("return", b.convert(b.op("ne", fault, 0), DType.int64))  # any other status is a jump
