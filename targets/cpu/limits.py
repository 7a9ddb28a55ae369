"""Measures the host's limits: float32 multiply-adds in registers, and reading from memory."""

import ctypes
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from eggfuse.lower.ir import llvm
from eggfuse.lower.ir.builder import Builder, lane
from eggfuse.lower.ir.code import INDEX, MAIN, Function, Type
from eggfuse.lower.machine import Machine
from eggfuse.runtime import cores, memory
from eggfuse.runtime.native import Library
from eggfuse.runtime.types import DType

_PROBE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)
_CHAINS = 12  # independent sums, enough to hide the latency of one
_ROUNDS = 5_000_000
_STREAMS = 4
_MOST_BYTES = 512 << 20
_TRIES = 5


class Limits(NamedTuple):
    flops: float  # a second, over all the threads
    bytes: float

    def seconds(self, flops: float, bytes: float) -> float:
        """The roofline: the least time in which this work could be done from memory."""
        return max(flops / self.flops, bytes / self.bytes)


def measure(machine: Machine, threads: int) -> Limits:
    lanes = machine.lanes()
    library = Library(llvm.object_code([_multiplying(lanes), _reading(lanes)], machine))
    multiply, read = (_PROBE(library.address(name)) for name in ("multiply", "read"))
    stride = _STREAMS * 2 * machine.vector_bytes
    steps = min(8 * machine.l3_bytes, _MOST_BYTES) // threads // stride
    blocks = [memory.allocate(steps * stride) for _ in range(threads)]
    for block in blocks:
        block[:] = 0  # untouched pages are all one page
    addresses = list(map(memory.address, blocks))

    with cores.unpinned(), ThreadPoolExecutor(threads) as pool:

        def seconds(probe: Callable[[int, int], int], count: int) -> float:
            times = []
            for _ in range(_TRIES):
                start = time.perf_counter()
                list(pool.map(probe, addresses, [count] * threads))
                times.append(time.perf_counter() - start)
            return sorted(times)[_TRIES // 2]

        flops = threads * _ROUNDS * _CHAINS * lanes * 2 / seconds(multiply, _ROUNDS)
        return Limits(flops, threads * steps * stride / seconds(read, steps))


def _multiplying(lanes: int) -> Function:
    b = Builder("multiply")
    data, count = b.parameter(Type(DType.float32, 1, MAIN)), b.name(b.parameter(INDEX), 0, None)
    places = [chain * lanes + lane(lanes) for chain in range(_CHAINS)]
    x, sums = b.load(data, lane(lanes)), [b.variable(b.load(data, at)) for at in places]
    for _ in b.range(count):
        for total in sums:
            total.set(b.op("fmuladd", total.get(), x, x))
    for at, total in zip(places, sums, strict=True):
        b.store(data, at, total.get())
    return b.function()


def _reading(lanes: int) -> Function:
    b = Builder("read")
    data, count = b.parameter(Type(DType.float32, 1, MAIN)), b.name(b.parameter(INDEX), 0, None)
    width = 2 * lanes
    sums = [b.variable(b.constant(0, DType.float32, width)) for _ in range(_STREAMS)]
    for step in b.range(count):
        for stream, total in enumerate(sums):
            vector = b.load(data, (stream * count + step) * width + lane(width))
            total.set(b.op("add", total.get(), vector))
    for stream, total in enumerate(sums):
        b.store(data, stream * width + lane(width), total.get())
    return b.function()
