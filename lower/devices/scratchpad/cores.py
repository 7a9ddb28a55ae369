"""Writes a cluster's simulator in loop IR: cores that decode, run and time their instructions.

A core runs on alone until it starts a transfer or meets a barrier. The core whose clock is
earliest goes next, so transfers reach the shared ports in the order of their times.
"""

import enum

from eggfuse.lower.devices.accelerator.isa import WORD_BITS, Field
from eggfuse.lower.devices.accelerator.symbolic import Number, Symbolic
from eggfuse.lower.devices.scratchpad.cluster import ON_CHIP, WORD, Cluster, File, Operation
from eggfuse.lower.devices.scratchpad.engine import Engines, Mode
from eggfuse.lower.devices.scratchpad.races import DIRECT, Memories
from eggfuse.lower.devices.scratchpad.state import Counter, State, counter_count
from eggfuse.lower.ir.code import Type
from eggfuse.runtime.types import DType

_NEVER = 1 << 62
_MOST_CYCLES = 1 << 40
_SLOT_BITS = 8  # each unit counts its issues in a packet up to the top bit of one byte


class _Status(enum.IntEnum):
    RUNNING = 0
    AT_BARRIER = 1
    HALTED = 2


class _Register:
    def __init__(self, state: State, initial: Number) -> None:
        self._state = state
        self._variable = state.builder.variable(state.number(initial).value)

    def get(self) -> Symbolic:
        return Symbolic(self._state.builder, self._variable.get())

    def set(self, value: Number) -> None:
        self._variable.set(self._state.number(value).value)


class Simulation:
    def __init__(self, cluster: Cluster) -> None:
        self.state = state = State(cluster)
        self.memories = Memories(state)
        self.engines = Engines(state, self.memories)
        cores, registers = cluster.cores, cluster.registers
        self.clocks, self.places, self.slots, self.status = (state.cleared(cores) for _ in range(4))
        self.scalars = state.cleared(cores * registers)
        self.ready = state.cleared(cores * registers * len(File))
        vector_bytes = cores * registers * cluster.lanes * WORD
        vectors = state.reserve(vector_bytes)
        state.clear(vectors, vector_bytes)
        self.vectors = state.at(vectors, DType.int32)
        self.memories.reset(state.reserve(0))
        with state.builder.repeat():
            self._turn()
        self.engines.finish()
        for counter in range(counter_count(cluster)):
            state.results.set(counter, state.counters.get(counter))

    def _turn(self) -> None:
        state, cores = self.state, self.state.cluster.cores
        earliest, chosen, latest, halted = (_Register(state, n) for n in (_NEVER, 0, 0, 0))
        for core in state.range(cores):
            clock, status = self.clocks.get(core), self.status.get(core)
            latest.set(latest.get().clamp(low=clock))
            halted.set(halted.get() + (status == _Status.HALTED).to(DType.int64))
            with state.when((status == _Status.RUNNING) & (clock < earliest.get())):
                earliest.set(clock)
                chosen.set(core)
        state.counters.set(Counter.CYCLES, latest.get())
        state.builder.break_if((halted.get() == cores).value)
        with state.when(earliest.get() == _NEVER):
            state.require(halted.get() == 0, "some cores wait at a barrier that others never reach")
            self.memories.meet()
            for core in state.range(cores):
                state.counters.add(Counter.BARRIER_STALLS, latest.get() - self.clocks.get(core))
                self.clocks.set(core, latest.get() + state.cluster.barrier_cycles)
                self.status.set(core, _Status.RUNNING)
        with state.when(earliest.get() != _NEVER):
            core = chosen.get()
            state.counters.set(Counter.CORE, core)
            state.counters.set(Counter.PLACE, self.places.get(core) - 1)
            self.engines.serve(core, earliest.get())
            Core(self, core).run()


class Core:
    """What an operation's effect is given, to act on the machine with."""

    def __init__(self, simulation: Simulation, number: Symbolic) -> None:
        self.number, self.lanes = number, simulation.state.cluster.lanes
        self._simulation, self._state = simulation, simulation.state
        self._memories, self._engines = simulation.memories, simulation.engines
        self._saved = simulation.clocks, simulation.places, simulation.slots
        self._clock, self._place, self._slots = (
            _Register(self._state, each.get(number)) for each in self._saved
        )
        self._yields = _Register(self._state, 0)

    def lane_numbers(self) -> Symbolic:
        b = self._state.builder
        return Symbolic(b, b.constant(tuple(range(self.lanes)), DType.int32, self.lanes))

    def load(self, space: str, address: Symbolic, dtype: DType, lanes: int = 1) -> Symbolic:
        """From one of the core's own memories."""
        words = lanes * dtype.size // WORD
        own = self._memories.private(self.number, ON_CHIP.index(space), address, words, False)
        return self._state.at(own, dtype).get(0, lanes)

    def store(self, space: str, address: Symbolic, value: Symbolic) -> None:
        words = value.lanes * value.dtype.size // WORD
        own = self._memories.private(self.number, ON_CHIP.index(space), address, words, True)
        self._state.at(own, value.dtype).set(0, value, value.lanes)

    def load_far(self, address: Symbolic, dtype: DType) -> Symbolic:
        """One element of a memory that the cores share, without a transfer."""
        return self._state.at(self._far(address, dtype, writes=False), dtype).get(0)

    def store_far(self, address: Symbolic, value: Symbolic) -> None:
        self._state.at(self._far(address, value.dtype, writes=True), value.dtype).set(0, value)

    def branch(self, condition: Symbolic, place: Symbolic) -> None:
        with self._state.when(condition):
            self._place.set(place)
            self._clock.set(self._clock.get() + self._state.cluster.branch_cycles)
            self._state.require(self._clock.get() < _MOST_CYCLES, "the program does not end")

    def describe(self, dimension: Symbolic, count: Symbolic, *strides: Symbolic) -> None:
        """Sets one dimension of the transfers that follow."""
        self._engines.describe(self.number, dimension, count, *strides)

    def transfer(
        self, mode: Mode, source: Symbolic, target: Symbolic, channel: Symbolic, rank: Symbolic
    ) -> None:
        self._engines.request(self.number, mode, source, target, channel, rank)
        self._yields.set(1)

    def wait(self, channel: Symbolic) -> None:
        now = self._clock.get()
        end = self._engines.wait(self.number, channel).clamp(low=now)
        self._state.counters.add(Counter.TRANSFER_STALLS, end - now)
        self._clock.set(end)

    def barrier(self) -> None:
        self._simulation.status.set(self.number, _Status.AT_BARRIER)
        self._yields.set(1)

    def halt(self) -> None:
        self._engines.require_idle(self.number)
        self._simulation.status.set(self.number, _Status.HALTED)
        self._yields.set(1)

    def run(self) -> None:
        state, cluster, b = self._state, self._state.cluster, self._state.builder
        top, units = 1 << _SLOT_BITS - 1, list(enumerate(cluster.isa.units))
        empty = sum(top - 1 - unit.in_flight << _SLOT_BITS * at for at, unit in units)
        overflows = sum(top << _SLOT_BITS * at for at, _ in units)
        with b.repeat():
            place = self._place.get()
            state.require((place >= 0) & (place < state.length), "it runs off the program's end")
            state.counters.set(Counter.PLACE, place)
            self._place.set(place + 1)
            word = state.code.get(place)
            joins = _field(word, cluster.encoding.parallel)
            self._clock.set(self._clock.get() + 1 - joins)
            self._slots.set(joins.choose(self._slots.get(), empty))
            opcode = _field(word, cluster.encoding.opcode)
            with b.repeat():  # LLVM makes one jump of these tests
                for number, operation in enumerate(cluster.operations):
                    for _ in b.only_if(b.ordered("eq", Type(DType.bool), *opcode.alike(number))):
                        self._issue(operation, state.code.get(place))
                        b.effect("break")
                state.require(opcode < 0, "opcode {} is no instruction of this machine", opcode)
                b.effect("break")
            state.require(self._slots.get() & overflows == 0, "its packet has no slot left for it")
            b.break_if((self._yields.get() != 0).value)
        for saved, register in zip(
            self._saved, (self._clock, self._place, self._slots), strict=True
        ):
            saved.set(self.number, register.get())

    def _issue(self, operation: Operation, word: Symbolic) -> None:
        """An instruction waits for its sources, and the rest of its packet waits with it."""
        simulation, cluster = self._simulation, self._state.cluster
        fields = zip(operation.registers, cluster.encoding.registers, strict=False)
        numbered = [
            (file, self.number * cluster.registers + _field(word, at)) for file, at in fields
        ]
        values, now = [], self._clock.get()
        for file, number in numbered[bool(operation.result) :]:
            is_vector = file is File.VECTOR
            now = now.clamp(low=simulation.ready.get(number * 2 + is_vector))
            values.append(
                simulation.vectors.get(number * self.lanes, self.lanes)
                if is_vector
                else simulation.scalars.get(number)
            )
        self._clock.set(now)
        unit = cluster.isa.units.index(operation.unit)
        self._slots.set(self._slots.get() + (1 << _SLOT_BITS * unit))
        self._state.counters.add(len(Counter) + unit, 1)
        if operation.immediate:
            values.append(_field(word, cluster.encoding.immediate))
        result = operation.effect(self, *values)
        if operation.result:
            file, number = numbered[0]
            bits = result.view(DType.int32) if result.dtype.is_float else result
            if file is File.VECTOR:
                simulation.vectors.set(number * self.lanes, bits, self.lanes)
            else:
                simulation.scalars.set(number, bits)
            simulation.ready.set(number * 2 + (file is File.VECTOR), now + operation.latency)

    def _far(self, address: Symbolic, dtype: DType, writes: bool) -> Symbolic:
        place = self._memories.locate(self.number, address)
        self._state.require(~place.is_private, "{:#x} is in the core's own memory", address)
        self._memories.touch(self.number, DIRECT, place, (place.offset, 1, 0), dtype.size, writes)
        self._state.counters.add(Counter.BYTES_READ + writes, place.is_main.choose(dtype.size, 0))
        return place.data + place.offset


def _field(word: Symbolic, field: Field) -> Symbolic:
    if field.signed:
        return word << WORD_BITS - 1 - field.high >> WORD_BITS - field.width
    return word >> field.low & (1 << field.width) - 1
