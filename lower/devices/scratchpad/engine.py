"""The simulated DMA engines: what a transfer moves, and when it ends.

A transfer queues at its core's engine and at the port of each shared memory that it uses. Each of
those serves transfers in the order of their starts, so the cores share the ports' bandwidth.
"""

import enum

from eggfuse.lower.devices.accelerator.symbolic import Cells, Number, Symbolic
from eggfuse.lower.devices.scratchpad.cluster import CHANNELS, TRANSFER_RANK, WORD, Port
from eggfuse.lower.devices.scratchpad.races import Memories
from eggfuse.lower.devices.scratchpad.state import Counter, State
from eggfuse.runtime.types import DType

_FRACTION = 1 << 10  # ports count in these parts of a cycle


class Mode(enum.IntEnum):
    COPY = 1
    WIDEN = 2  # each byte of the source becomes a word
    FILL = 3  # the source is a value
    GATHER = 4  # the source's outermost stride is the address of a list of offsets
    SCATTER = 5  # and here the target's is


class Request(enum.IntEnum):
    MODE = 0  # zero if the core is not about to start a transfer
    SOURCE = 1
    TARGET = 2
    CHANNEL = 3
    RANK = 4
    SHAPE = 5  # for each dimension, innermost first: a count, and the two strides in bytes


_REQUEST_WORDS = Request.SHAPE + 3 * TRANSFER_RANK


class Engines:
    def __init__(self, state: State, memories: Memories) -> None:
        self._state, self._memories, cores = state, memories, state.cluster.cores
        self._requests = state.cleared(cores * _REQUEST_WORDS)
        self._ends = state.cleared(cores * CHANNELS)  # zero if the channel is idle
        self._free = state.cleared(2 + cores)  # the main port, the shared port, each engine
        self._bursts, self._last_burst = state.cleared(3), state.cleared(2)

    def describe(self, core: Symbolic, dimension: Symbolic, *shape: Symbolic) -> None:
        inside = (dimension >= 0) & (dimension < TRANSFER_RANK)
        self._state.require(inside, "a transfer has no dimension {}", dimension)
        for at, value in enumerate(shape):
            self._requests.set(core * _REQUEST_WORDS + Request.SHAPE + 3 * dimension + at, value)

    def request(self, core: Symbolic, *fields: Number) -> None:
        for at, value in enumerate(fields):
            self._requests.set(core * _REQUEST_WORDS + at, value)

    def wait(self, core: Symbolic, channel: Symbolic) -> Symbolic:
        """When the channel's transfers end."""
        self._require_channel(channel)
        end = self._ends.get(core * CHANNELS + channel)
        with self._state.when(end > 0):
            self._ends.set(core * CHANNELS + channel, 0)
            self._memories.release(core, channel)
        return end

    def require_idle(self, core: Symbolic) -> None:
        for channel in self._state.range(CHANNELS):
            idle = self._ends.get(core * CHANNELS + channel) == 0
            self._state.require(idle, "race: it ends before channel {} was awaited", channel)

    def serve(self, core: Symbolic, now: Symbolic) -> None:
        """Makes the transfer that the core has asked for, if there is one."""
        state, first = self._state, core * _REQUEST_WORDS
        with state.when(self._requests.get(first) != 0):
            fields = [self._requests.get(first + at) for at in range(_REQUEST_WORDS)]
            self._requests.set(first, 0)
            rank = fields[Request.RANK]
            self._require_channel(fields[Request.CHANNEL])
            state.require((rank >= 1) & (rank <= TRANSFER_RANK), "a transfer has no rank {}", rank)
            listed = fields[Request.MODE] >= Mode.GATHER
            state.require(~listed | (rank > 1), "a gather or scatter needs two dimensions")
            counts = [(rank > at).choose(n, 1) for at, n in enumerate(fields[Request.SHAPE :: 3])]
            least = counts[0]
            for count in counts[1:]:
                least = least.clamp(high=count)
            with state.when(least > 0):
                self._transfer(core, now, fields, counts)

    def _require_channel(self, channel: Symbolic) -> None:
        self._state.require(
            (channel >= 0) & (channel < CHANNELS), "there is no channel {}", channel
        )

    def _transfer(
        self, core: Symbolic, now: Symbolic, fields: list[Symbolic], counts: list[Symbolic]
    ) -> None:
        state, memories, cluster = self._state, self._memories, self._state.cluster
        mode, value, address, channel, rank = fields[: Request.SHAPE]
        strides = [fields[Request.SHAPE + side :: 3] for side in (1, 2)]
        fills, widens = mode == Mode.FILL, mode == Mode.WIDEN
        source = memories.locate(core, fills.choose(address, value))
        target = memories.locate(core, address)
        state.require(
            fills | ~source.is_private | ~target.is_private,
            "a transfer cannot join a core's own memories",
        )
        elements: tuple[Number, Number] = widens.choose(1, WORD), WORD
        self._bursts.set(0, 0, 3)
        self._last_burst.set(0, -1, 2)
        count = counts[0]

        def run(offsets: list[Symbolic]) -> None:
            dense = [strides[side][0] == elements[side] for side in range(2)]
            for side, place in enumerate((source, target)):
                with state.when(~fills if side == 0 else count > 0):
                    span = offsets[side], count, strides[side][0]
                    memories.touch(core, channel, place, span, elements[side], writes=side == 1)
                    with state.when(place.is_main):
                        self._count_bursts(0, side, *span, cluster.main_port)
                        state.counters.add(Counter.BYTES_READ + side, count * elements[side])
                    with state.when(place.is_shared):
                        self._count_bursts(1, side, *span, cluster.shared_port)
            beats = (count * WORD + cluster.engine.burst - 1) // cluster.engine.burst
            self._bursts.add(2, ((dense[0] | fills) & dense[1]).choose(beats, count))

            def cell(side: int, at: Symbolic, dtype: DType) -> Cells:
                data = (source, target)[side].data
                return state.at(data + offsets[side] + at * strides[side][0], dtype)

            for chosen, dtype in (
                (fills, None),
                (widens, DType.uint8),
                (~fills & ~widens, DType.int32),
            ):
                with state.when(chosen):
                    for at in state.range(count):
                        word = value if dtype is None else cell(0, at, dtype).get(0)
                        cell(1, at, DType.int32).set(0, word)

        def walk(dimension: int, offsets: list[Symbolic]) -> None:
            if not dimension:
                run(offsets)
                return
            for at in state.range(counts[dimension]):
                moved = []
                for side, listing in enumerate((Mode.GATHER, Mode.SCATTER)):
                    step = state.cleared(1)
                    step.set(0, at * strides[side][dimension])
                    with state.when((mode == listing) & (rank == dimension + 1)):
                        entry = strides[side][dimension] + at * WORD
                        own = memories.private(core, 0, entry, 1, writes=False)
                        step.set(0, state.at(own, DType.int32).get(0))
                    moved.append(offsets[side] + step.get(0))
                walk(dimension - 1, moved)

        walk(TRANSFER_RANK - 1, [source.offset, target.offset])
        self._time(core, channel, now)

    def _count_bursts(
        self,
        which: int,
        side: int,
        offset: Symbolic,
        count: Symbolic,
        stride: Symbolic,
        port: Port,
    ) -> None:
        """A run that starts in the burst where the last one ended does not pay for it again."""
        first, last = offset // port.burst, (offset + (count - 1) * stride) // port.burst
        spanned = (last - first).clamp(low=first - last) + 1
        shared = (first == self._last_burst.get(side)).to(DType.int64)
        self._bursts.add(which, spanned.clamp(high=count) - shared)
        self._last_burst.set(side, last)

    def _time(self, core: Symbolic, channel: Symbolic, now: Symbolic) -> None:
        state, cluster = self._state, self._state.cluster
        for which, port in enumerate((cluster.main_port, cluster.shared_port, cluster.engine)):
            bursts, queue = self._bursts.get(which), core + 2 if which == 2 else which
            with state.when(bursts > 0):
                busy = bursts * round(port.burst * _FRACTION / port.bytes_a_cycle)
                free = self._free.get(queue).clamp(low=now * _FRACTION) + busy
                self._free.set(queue, free)
                end = (free + _FRACTION - 1) // _FRACTION + port.latency
                self._ends.raise_to(core * CHANNELS + channel, end)
                if which < 2:
                    state.counters.add(Counter.MAIN_BUSY + which, busy)

    def finish(self) -> None:
        for counter in (Counter.MAIN_BUSY, Counter.SHARED_BUSY):
            self._state.counters.set(counter, self._state.counters.get(counter) // _FRACTION)
