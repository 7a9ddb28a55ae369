"""The simulator's memories, with the records that find races in them.

Each word of a core's own memories has a bit for every channel that is reading or writing it. Each
word that cores share has the stamps of its last write and read. A stamp names a core, a channel,
and how often that channel had been awaited. An access comes after it if the core has awaited the
channel since and, for any other core, has then met it at a barrier.
"""

from typing import NamedTuple

from eggfuse.lower.devices.accelerator.symbolic import Cells, Number, Symbolic
from eggfuse.lower.devices.scratchpad.cluster import (
    CHANNELS,
    ON_CHIP,
    ON_CHIP_BITS,
    WINDOW_BITS,
    WORD,
)
from eggfuse.lower.devices.scratchpad.state import State, Window
from eggfuse.runtime.memory import aligned
from eggfuse.runtime.types import DType

DIRECT = CHANNELS  # stands for a core's own loads and stores, which need no wait
_CHANNEL_BITS, _SOURCE_BITS = 5, 11
_MANY = 63  # stands for several cores that read a word between two barriers
_MOST_WAITS = 1 << 31 - _SOURCE_BITS
_WRITING = (1 << CHANNELS) - 1
_SHARED = len(ON_CHIP) - 1
STAMP_BYTES = 8  # for each word


class Place(NamedTuple):
    """Where an address of the device lies."""

    window: Symbolic
    offset: Symbolic
    size: Symbolic
    data: Symbolic  # the simulator's own address of the window
    records: Symbolic  # and of its bits or its stamps; negative if it is read-only

    @property
    def is_private(self) -> Symbolic:
        return self.window < _SHARED

    @property
    def is_shared(self) -> Symbolic:
        return self.window == _SHARED

    @property
    def is_main(self) -> Symbolic:
        return self.window > _SHARED


class Memories:
    def __init__(self, state: State) -> None:
        self._state, cluster = state, state.cluster
        self._private = aligned(cluster.scalar_bytes), aligned(cluster.vector_bytes)
        self._data = state.reserve(cluster.cores * sum(self._private))
        self._bits = state.reserve(cluster.cores * sum(self._private))
        self._shared = state.reserve(cluster.shared_bytes)
        self._waits, self._published = (state.cleared(1 << _SOURCE_BITS) for _ in range(2))
        # For each channel and private memory: the end of what it has marked, and the start negated.
        self._marked = state.cleared(cluster.cores * CHANNELS * 2 * 2)
        self._barriers = state.cleared(1)

    def reset(self, stamps: Symbolic) -> None:
        state, end = self._state, self._state.cleared(1)
        for core in state.range(state.cluster.cores):
            for memory in range(_SHARED):
                state.clear(self._bits + self._start(core, memory), self._size(memory))
        for each in state.range(state.window_count - _SHARED):
            field = (each + _SHARED) * len(Window) + Window.STAMPS
            with state.when(state.windows.get(field) >= 0):
                state.windows.set(field, stamps + end.get(0))
                end.add(0, (self._size(each + _SHARED) + WORD - 1) // WORD * STAMP_BYTES)
        state.clear(stamps, end.get(0))
        for source in state.range(1 << _SOURCE_BITS):
            self._waits.set(source, 1)
        self.meet()

    def private(
        self, core: Symbolic, memory: int, address: Symbolic, words: int, writes: bool
    ) -> Symbolic:
        """Checks a load or a store, and gives the simulator's own address for it."""
        state, offset = self._state, address - (memory << ON_CHIP_BITS)
        inside = (offset >= 0) & (offset <= self._size(memory) - words * WORD)
        complaint = f"{{:#x}} is not the address of a word of the {ON_CHIP[memory]} memory"
        state.require(inside & (offset & WORD - 1 == 0), complaint, address)
        start = self._start(core, memory)
        bits = state.at(self._bits + start + offset, DType.int32).get(0, words)
        self._require_idle(_union(bits), writes, address)
        return self._data + start + offset

    def locate(self, core: Symbolic, address: Symbolic) -> Place:
        state, buffer = self._state, address >> WINDOW_BITS
        on_chip = buffer == 0
        window = on_chip.choose(address >> ON_CHIP_BITS, buffer + _SHARED)
        exists = (address >= 0) & (window < on_chip.choose(len(ON_CHIP), state.window_count))
        state.require(exists, "there is no memory at {:#x}", address)
        offset = address & on_chip.choose((1 << ON_CHIP_BITS) - 1, (1 << WINDOW_BITS) - 1)
        data, size, stamps = (state.windows.get(window * len(Window) + each) for each in Window)
        start, private = self._start(core, window), window < _SHARED
        data = private.choose(self._data + start, on_chip.choose(self._shared, data))
        return Place(window, offset, size, data, private.choose(self._bits + start, stamps))

    def touch(
        self,
        core: Symbolic,
        channel: Number,
        place: Place,
        run: tuple[Symbolic, Number, Number],
        element: Number,
        writes: bool,
    ) -> None:
        """Checks and records a use of `run`: an offset, a count of elements, and their stride."""
        state, (offset, count, stride) = self._state, run
        last = offset + (count - 1) * stride
        low, high = offset.clamp(high=last), offset.clamp(low=last) + element
        state.require(
            (low >= 0) & (high <= place.size), "it runs off the end of a memory or buffer"
        )
        state.require((offset | stride) & element - 1 == 0, "an address or stride is not aligned")
        if writes:
            state.require(place.records >= 0, "it writes to a buffer that is read-only")
        records = state.at(place.records, DType.int32)
        if isinstance(channel, Symbolic):
            with state.when(place.is_private):
                self._mark(records, channel, place, run, writes)
                marked = ((core * CHANNELS + channel) * 2 + place.window) * 2
                self._marked.raise_to(marked, high)
                self._marked.raise_to(marked + 1, place.size - low)
        with state.when(~place.is_private & (place.records >= 0)):
            source = core << _CHANNEL_BITS | channel
            waits = self._barriers.get(0) if isinstance(channel, int) else self._waits.get(source)
            for at in state.range(count):
                word = (offset + at * stride >> 2) * 2
                self._stamp(records, word, core, waits << _SOURCE_BITS | source, writes)

    def release(self, core: Symbolic, channel: Symbolic) -> None:
        """The core has awaited the channel."""
        state, source = self._state, core << _CHANNEL_BITS | channel
        self._waits.add(source, 1)
        state.require(self._waits.get(source) < _MOST_WAITS, "the run is too long to be checked")
        kept = ~((1 | 1 << CHANNELS) << channel)
        for memory in state.range(_SHARED):
            marked = ((core * CHANNELS + channel) * 2 + memory) * 2
            low, high = self._size(memory) - self._marked.get(marked + 1), self._marked.get(marked)
            bits = state.at(self._bits + self._start(core, memory) + (low & -32), DType.int32)
            for at in state.range(high - (low & -32) + 31 >> 5):
                bits.set(at * 8, bits.get(at * 8, 8) & kept, 8)
            self._marked.set(marked, 0, 2)

    def meet(self) -> None:
        """Every core has come to a barrier."""
        state = self._state
        self._barriers.add(0, 1)
        barriers = self._barriers.get(0)
        state.require(barriers < _MOST_WAITS, "the run is too long to be checked")
        self._published.set(_MANY << _CHANNEL_BITS, barriers)
        for core in state.range(state.cluster.cores):
            first = core << _CHANNEL_BITS
            self._published.set(first, self._waits.get(first, CHANNELS), CHANNELS)
            self._published.set(first + DIRECT, barriers)
            self._waits.set(first + DIRECT, _MOST_WAITS)

    def _size(self, window: Number) -> Symbolic:
        return self._state.windows.get(window * len(Window) + Window.BYTES)

    def _start(self, core: Symbolic, memory: Number) -> Symbolic:
        return core * sum(self._private) + memory * self._private[0]

    def _require_idle(self, bits: Symbolic, writes: bool, address: Symbolic) -> None:
        verb = (
            "overwrites {:#x}, which is in use by" if writes else "reads {:#x}, which is due from"
        )
        complaint = f"race: it {verb} a transfer that has not been awaited"
        self._state.require((bits if writes else bits & _WRITING) == 0, complaint, address)

    def _mark(
        self,
        bits: Cells,
        channel: Symbolic | int,
        place: Place,
        run: tuple[Symbolic, Number, Number],
        writes: bool,
    ) -> None:
        (offset, count, stride), bit = run, (1 if writes else 1 << CHANNELS) << channel
        for at in self._state.range(count):
            byte = offset + at * stride
            found = bits.get(byte >> 2)
            self._require_idle(found, writes, (place.window << ON_CHIP_BITS) + byte)
            bits.set(byte >> 2, found | bit)

    def _stamp(
        self, stamps: Cells, word: Symbolic, core: Symbolic, stamp: Symbolic, writes: bool
    ) -> None:
        state = self._state

        def judge(other: Symbolic) -> tuple[Symbolic, Symbolic]:
            """Whether the access is this core's own, and whether it is known to be over."""
            source = other & (1 << _SOURCE_BITS) - 1
            own = source >> _CHANNEL_BITS == core
            known = own.choose(self._waits.get(source), self._published.get(source))
            return own, other >> _SOURCE_BITS < known

        def require_over(other: Symbolic, doing: str) -> None:
            own, over = judge(other)
            with state.when(~over):
                opening = f"race: it {'overwrites' if writes else 'reads'} shared data that"
                state.require(~own, f"{opening} a transfer is {doing}, which has not been awaited")
                state.require(over, f"{opening} another core may be {doing}: a barrier is missing")

        written, read = (stamps.get(word + at).to(DType.int64) for at in range(2))
        require_over(written, "writing")
        if writes:
            require_over(read, "reading")
            stamps.set(word, stamp)
        else:
            own, over = judge(read)
            many = self._barriers.get(0) << _SOURCE_BITS | _MANY << _CHANNEL_BITS
            stamps.set(word + 1, (own | over).choose(stamp, many))


def _union(bits: Symbolic) -> Symbolic:
    while bits.lanes > 1:
        half = bits.lanes // 2
        bits = bits.pick(range(half)) | bits.pick(range(half, 2 * half))
    return bits
