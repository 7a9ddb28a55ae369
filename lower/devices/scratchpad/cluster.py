"""The description of a cluster: its cores, its memories, and the operations that a core issues."""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

from eggfuse.lower.devices.accelerator.errors import demand, demand_positive
from eggfuse.lower.devices.accelerator.isa import Field, Instruction, InstructionSet, Unit

WORD = 4  # bytes: what a lane holds, and what a transfer moves
TRANSFER_RANK = 4
CHANNELS = 16

# The address map. Each buffer of a launch gets a window of its own, after the on-chip memories.
SCALAR, VECTOR, SHARED = ON_CHIP = "scalar", "vector", "shared"
ON_CHIP_BITS, WINDOW_BITS = 28, 32
_MOST_CORES = 62


def base_of(space: str) -> int:
    return ON_CHIP.index(space) << ON_CHIP_BITS


def window(buffer: int) -> int:
    return buffer + 1 << WINDOW_BITS


class File(enum.Enum):
    """A register file, by the letter that a listing gives it."""

    SCALAR = "s"
    VECTOR = "v"


@dataclass(frozen=True, eq=False)
class Operation:
    """`effect(core, *sources, immediate)` gives the result, which can be used `latency` later.

    The compiler knows it by its `meaning`. A packet may hold `unit.in_flight` of a unit's.
    """

    name: str
    meaning: str
    unit: Unit
    latency: int
    result: File | None
    sources: tuple[File, ...]
    effect: Callable[..., Any]
    immediate: bool = False

    @property
    def is_vector(self) -> bool:
        return File.VECTOR in (self.result, *self.sources)

    @property
    def registers(self) -> tuple[File, ...]:
        return (self.result, *self.sources) if self.result else self.sources


class Encoding(NamedTuple):
    opcode: Field
    parallel: Field  # set if it is in the same packet as the instruction before
    registers: tuple[Field, ...]  # the result's, if there is one, and then the sources'
    immediate: Field


class Port(NamedTuple):
    """What transfers queue for. A run of bytes takes up every `burst` that it touches."""

    bytes_a_cycle: float
    burst: int
    latency: int


@dataclass(frozen=True, eq=False)
class Cluster:
    operations: Sequence[Operation]
    encoding: Encoding
    _: KW_ONLY
    hertz: float
    cores: int
    lanes: int
    scalar_bytes: int  # this and the next are each core's own
    vector_bytes: int
    shared_bytes: int
    main_port: Port  # this and the next serve all the cores
    shared_port: Port
    engine: Port
    branch_cycles: int  # lost to a branch that is taken
    barrier_cycles: int

    def __post_init__(self) -> None:
        demand_positive("Cluster", cores=self.cores, lanes=self.lanes)
        demand(self.cores <= _MOST_CORES, f"A cluster has at most {_MOST_CORES} cores")
        demand(self.lanes in (4, 8, 16, 32, 64, 128), "lanes must be a power of two from 4 to 128")
        for space, size in zip(ON_CHIP, self.capacities, strict=True):
            demand(0 <= size <= 1 << ON_CHIP_BITS, f"The {space} memory cannot hold {size} bytes")
        for port in (self.main_port, self.shared_port, self.engine):
            demand(
                0 < port.bytes_a_cycle < math.inf and port.latency >= 0,
                f"{port} needs a positive bandwidth, and a latency that is not negative",
            )
        demand(len(self.isa.units) <= 8, "A core has at most 8 kinds of unit")

    @property
    def capacities(self) -> tuple[int, int, int]:
        return self.scalar_bytes, self.vector_bytes, self.shared_bytes

    @property
    def scratch_bytes(self) -> int:
        """Each core's share of the shared memory, in whole bursts."""
        return self.shared_bytes // self.cores // self.shared_port.burst * self.shared_port.burst

    @property
    def registers(self) -> int:
        """In each file."""
        return 1 << self.encoding.registers[0].width

    @property
    def peak(self) -> int:
        """Multiply-adds a cycle, on all the cores."""
        return self.cores * self.lanes * self.operation("float fmuladd", True).unit.in_flight

    @functools.cached_property
    def isa(self) -> InstructionSet:
        """The operations' encodings, in their order."""
        encoding, instructions = self.encoding, []
        for number, each in enumerate(self.operations):
            fields = {"opcode": encoding.opcode._replace(fixed=number)}
            fields["parallel"] = encoding.parallel
            fields |= {f"r{at}": encoding.registers[at] for at in range(len(each.registers))}
            fields |= {"immediate": encoding.immediate} if each.immediate else {}
            instructions.append(Instruction(each.name, each.unit, fields))
        return InstructionSet(instructions)

    @functools.cached_property
    def _by_meaning(self) -> dict[tuple[str, bool], Operation]:
        return {(each.meaning, each.is_vector): each for each in self.operations}

    def has(self, meaning: str, vector: bool) -> bool:
        return (meaning, vector) in self._by_meaning

    def operation(self, meaning: str, vector: bool = False) -> Operation:
        demand(self.has(meaning, vector), f"No operation means {'vector ' * vector}{meaning}")
        return self._by_meaning[meaning, vector]
