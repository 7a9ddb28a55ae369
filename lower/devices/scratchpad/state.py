"""The simulator's function while it is being written: its state, its checks and its counters."""

import contextlib
import enum
from collections.abc import Iterator

from eggfuse.lower.devices.accelerator.symbolic import Cells, Number, Symbolic, count_to, lift
from eggfuse.lower.devices.scratchpad.cluster import Cluster
from eggfuse.lower.ir.builder import Builder
from eggfuse.lower.ir.code import INDEX, MAIN, Type
from eggfuse.runtime.memory import aligned
from eggfuse.runtime.types import DType

SIMULATE = "eggfuse_simulate_cluster"  # (code, length, windows, count, scratch, counters) -> fault
_WORDS = Type(DType.int64, 1, MAIN)
_CLEARED_AT_ONCE = 8


class Window(enum.IntEnum):
    """A record for each on-chip memory, of which only the size counts, and then each buffer."""

    ADDRESS = 0
    BYTES = 1
    STAMPS = 2  # negative if it is read-only; the simulator puts its stamps' place here


class Counter(enum.IntEnum):
    """What a run leaves. The instructions that each unit issued follow."""

    CYCLES = 0
    BYTES_READ = 1
    BYTES_WRITTEN = 2
    MAIN_BUSY = 3
    SHARED_BUSY = 4
    TRANSFER_STALLS = 5
    BARRIER_STALLS = 6
    CORE = 7  # this and the next two say where a fault was found
    PLACE = 8
    CULPRIT = 9


def counter_count(cluster: Cluster) -> int:
    return len(Counter) + len(cluster.isa.units)


class State:
    """All arrays lie in scratch memory. Those that are `cleared` lie first, and start as zeros."""

    CLEARED_BYTES = 1 << 18

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.builder = b = Builder(SIMULATE)
        self.code, self.length = Cells(b, b.parameter(_WORDS)), Symbolic(b, b.parameter(INDEX))
        self.windows = Cells(b, b.parameter(_WORDS))
        self.window_count = Symbolic(b, b.parameter(INDEX))
        self._scratch = Symbolic(b, b.parameter(INDEX))
        self.results = Cells(b, b.parameter(_WORDS))
        self.complaints: list[str] = []
        self._cleared, self.bytes = 0, self.CLEARED_BYTES
        self.clear(self._scratch, self.CLEARED_BYTES)
        self.counters = self.cleared(counter_count(cluster))

    def at(self, address: Symbolic, dtype: DType) -> Cells:
        b = self.builder
        return Cells(b, b.pure("bitcast", Type(dtype, 1, MAIN), address.value))

    def reserve(self, size: int) -> Symbolic:
        """The address of `size` bytes. The last to be reserved may run on past them."""
        start, self.bytes = self.bytes, self.bytes + aligned(size)
        return self._scratch + start

    def cleared(self, count: int) -> Cells:
        start, self._cleared = self._cleared, self._cleared + 8 * count
        assert self._cleared <= self.CLEARED_BYTES
        return self.at(self._scratch + start, DType.int64)

    def clear(self, address: Symbolic, size: Number) -> None:
        """Rounds `size` up to a cache line."""
        words = self.at(address, DType.int64)
        for line in self.range((size + 8 * _CLEARED_AT_ONCE - 1) // (8 * _CLEARED_AT_ONCE)):
            words.set(line * _CLEARED_AT_ONCE, 0, _CLEARED_AT_ONCE)

    def number(self, number: Number) -> Symbolic:
        return lift(self.builder, number)

    def range(self, count: Number) -> Iterator[Symbolic]:
        return count_to(self.builder, count)

    @contextlib.contextmanager
    def when(self, condition: Symbolic) -> Iterator[None]:
        for _ in self.builder.only_if(condition.to(DType.bool).value):
            yield

    def require(self, condition: Symbolic, complaint: str, culprit: Number = 0) -> None:
        """Ends the run unless `condition` holds. `{}` in the complaint shows `culprit`."""
        with self.when(~condition):
            if complaint not in self.complaints:
                self.complaints.append(complaint)
            self.results.set(Counter.CULPRIT, culprit)
            for counter in (Counter.CORE, Counter.PLACE):
                self.results.set(counter, self.counters.get(counter))
            self.builder.effect("return", self.number(self.complaints.index(complaint) + 1).value)
