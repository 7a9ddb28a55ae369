"""A Target made from a description: an instruction set, tile operations and a host."""

import abc
import base64
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from eggfuse.egraph.graph import Graph
from eggfuse.egraph.operators import sources
from eggfuse.egraph.quantise import Scheme
from eggfuse.egraph.term import Term
from eggfuse.lower.accelerator import assembly, selection, tiling
from eggfuse.lower.accelerator.backend import AcceleratorBackend
from eggfuse.lower.accelerator.errors import ProgramError
from eggfuse.lower.accelerator.host import Host
from eggfuse.lower.accelerator.isa import InstructionSet
from eggfuse.lower.accelerator.launch import Launch, Offload
from eggfuse.lower.accelerator.layer import Layer
from eggfuse.lower.accelerator.lowering import Order
from eggfuse.lower.accelerator.operations import Operations
from eggfuse.lower.accelerator.simulator import Run, Simulator
from eggfuse.lower.machine import Machine
from eggfuse.lower.target import Backend, Target
from eggfuse.rules.rule import Rule


class Accelerator(Target):
    """A machine that is compiled for, assembled for and simulated from its description alone.

    `int8` asks for float models to be quantised. `rules` are added to those derived from the tile
    operations. `exporters` maps a file suffix to a function from a name and a program to text.
    """

    def __init__(
        self,
        name: str,
        isa: InstructionSet,
        operations: Operations,
        *,
        host: Host | None = None,
        int8: Scheme | None = None,
        rules: Iterable[Rule] = (),
        exporters: Mapping[str, Callable[[str, Sequence[Any]], str]] | None = None,
    ) -> None:
        self.name, self.isa, self.operations = name, isa, operations
        self.host, self.int8 = host or Host(), int8
        self._cpu, machine = self._native()
        self.simulator = Simulator(isa, machine)
        self.rules = (*selection.rules(operations, self.launch), *rules)
        self._exporters = dict(exporters or {})
        self._offloads: dict[object, Offload | None] = {}

    @abc.abstractmethod
    def _native(self) -> tuple[Target, Machine]:
        """The real CPU, which runs the simulator and stands in for the host."""

    def backend(self, graph: Graph, threads: int) -> Backend:
        return AcceleratorBackend(self, self._cpu.backend(graph, threads))

    def launch(
        self,
        layer: Layer,
        operands: Sequence[Term],
        shape: tuple[int, ...],
        orders: tuple[Order, ...],
    ) -> Term | None:
        """The term for a launch, unless the layer does not fit on the chip."""
        operands, lying = list(operands), list(orders)
        for place, order in enumerate(orders[1:]):
            if order and operands[place].is_constant:  # which is always stored row-major
                operands[place], lying[place + 1] = operands[place].permute(order), ()
        key = (layer, shape, tuple(lying))
        if key not in self._offloads:
            chosen = tiling.choose(layer, self.operations)
            self._offloads[key] = chosen and Offload.of(Launch(self, layer, chosen, shape), key[2])
        call = self._offloads[key]
        if call is None:
            return None
        return sources.opaque(*operands, call=call, dtype=layer.dtype, shape=shape)

    def simulate(self, program: Iterable[Any], memory: bytes) -> Run:
        """Runs a trace's `program` on a copy of `memory`. Raises if the hardware would go wrong."""
        if not isinstance(memory, bytes | bytearray | memoryview):
            raise ProgramError(f"memory must be bytes, not {type(memory).__name__}")
        return self.simulator.run(assembly.from_trace(self.isa, program), bytes(memory))

    def assemble(self, listing: str) -> list[Any]:
        """The program that a listing spells."""
        return assembly.to_trace(self.isa, assembly.assemble(self.isa, listing))

    def disassemble(self, program: Iterable[Any]) -> str:
        """A line for each command: its name, and the fields that are not zero."""
        return assembly.disassemble(self.isa, assembly.from_trace(self.isa, program))

    def binary(self, program: Iterable[Any]) -> bytes:
        """The commands as little-endian 64-bit words."""
        return assembly.from_trace(self.isa, program).tobytes()

    def export(self, trace: Mapping[str, Any], folder: str | os.PathLike[str]) -> list[Path]:
        """Writes a trace's listing, binary stream, memory before and after, and any source code."""
        name, program = trace["name"], trace["program"]
        files = {
            "txt": f"{self.disassemble(program)}\n".encode(),
            "bin": self.binary(program),
            "before.bin": base64.b64decode(trace["memory_before"]),
            "after.bin": base64.b64decode(trace["memory_after"]),
            **{suffix: write(name, program).encode() for suffix, write in self._exporters.items()},
        }
        Path(folder).mkdir(parents=True, exist_ok=True)
        paths = [Path(folder, f"{name}.{suffix}") for suffix in files]
        for path, contents in zip(paths, files.values(), strict=True):
            path.write_bytes(contents)
        return paths
