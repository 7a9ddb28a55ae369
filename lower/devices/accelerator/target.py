"""A Target made from a description: an instruction set, tile operations and a host."""

import abc
import base64
import copy
import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from eggfuse.egraph.graph import Graph
from eggfuse.egraph.operators import sources
from eggfuse.egraph.quantise import Scheme
from eggfuse.egraph.term import Term
from eggfuse.extract.plan import Kernel, Plan
from eggfuse.lower.devices.accelerator import assembly, compatibility, macros, selection
from eggfuse.lower.devices.accelerator.backend import AcceleratorBackend
from eggfuse.lower.devices.accelerator.errors import ProgramError
from eggfuse.lower.devices.accelerator.host import Host
from eggfuse.lower.devices.accelerator.isa import Instruction, InstructionSet
from eggfuse.lower.devices.accelerator.launch import Launch, Offload
from eggfuse.lower.devices.accelerator.layer import Layer
from eggfuse.lower.devices.accelerator.lowering import Order
from eggfuse.lower.devices.accelerator.macros import Expansion
from eggfuse.lower.devices.accelerator.operations import Operations
from eggfuse.lower.devices.accelerator.simulator import Run, Simulator
from eggfuse.lower.devices.accelerator.tiling import Tiling, choose
from eggfuse.lower.machine import Machine
from eggfuse.lower.target import Backend, Target
from eggfuse.lower.usage import Resources, Usage
from eggfuse.rules.rule import Rule, each_rule
from eggfuse.runtime import writing
from eggfuse.runtime.errors import OptionError


class Hosted(Target):
    """A small CPU, and the devices that it hands layers to."""

    wants_fixed_sizes = True
    host: Host
    bus_bytes: int | None
    own_rules: tuple[Rule, ...]  # those that are not derived from tile operations

    @property
    @abc.abstractmethod
    def devices(self) -> Mapping[str, "Accelerator"]: ...

    @property
    def peak(self) -> float:
        """The most multiply-adds in a cycle."""
        tiles = (each.operations.product for each in self.devices.values())
        return sum(tile.peak or tile.depth * tile.width for tile in tiles)

    def launch_in(self, kernel: Kernel) -> Launch | None:
        """What the kernel launches here. A related machine's rule may have offered it."""
        call = kernel.body.attrs.get("call")
        if not isinstance(call, Offload):
            return None
        offered, device = call.launch, self.devices[call.launch.target.name]
        if offered.target is device:
            return offered
        tiling = device.tiling(offered.layer)
        assert tiling
        return Launch(device, device.own(offered.layer), tiling, offered.shape)

    def resources(self) -> Resources:
        tiles = [each.operations.product for each in self.devices.values()]
        return Resources(
            tuple((tile.operand_dtype.size, tile.depth * tile.width) for tile in tiles),
            sum(
                memory.rows * memory.row_bytes
                for tile in tiles
                for memory in {x.memory for x in (tile.left.buffer, tile.right.buffer, tile.result)}
            ),
            self.bus_bytes or 0,
        )

    def take_over(self, backend: Backend) -> Backend | None:
        if not isinstance(backend, AcceleratorBackend) or type(backend.target) is not type(self):
            return None
        is_alike = compatibility.offer_the_same(self, backend.target)
        return backend.for_target(self) if is_alike else None

    def forecast(self, plan: Plan, backend: Backend) -> Usage:
        assert isinstance(backend, AcceleratorBackend)
        return backend.forecast(plan)

    def __getstate__(self) -> dict[str, Any]:
        """A copy is the description alone, and derives the rest again if it needs it."""
        derived = ("rules", "simulator", "tilings", "_offloads", "_hardware")
        return {name: value for name, value in vars(self).items() if name not in derived}


class Accelerator(Hosted):
    """A machine that is compiled for, assembled for and simulated from its description alone.

    `int8` asks for float models to be quantised. `rules` are added to those derived from the tile
    operations. `exporters` maps a file suffix to a function from a name and a program to text.
    `macros` maps instructions that stand for others to their expansions.
    `bus_bytes` is what it can move to or from memory in a cycle.
    """

    in_system = False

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
        macros: Mapping[Instruction, Expansion] | None = None,
        bus_bytes: int | None = None,
    ) -> None:
        self.name, self.isa, self.operations = name, isa, operations
        self.host, self.int8, self.bus_bytes = host or Host(), int8, bus_bytes
        self.own_rules, self._exporters = tuple(each_rule(rules)), dict(exporters or {})
        self._macros = dict(macros or {})
        self.language = dataclasses.replace(isa, instructions=[*isa.instructions, *self._macros])
        _ = self.simulator, self.rules  # so that a faulty description is refused now

    @abc.abstractmethod
    def _native(self) -> tuple[Target, Machine]:
        """The real CPU, which runs the simulator and stands in for the host."""

    @functools.cached_property
    def _hardware(self) -> tuple[Target, Machine]:
        return self._native()

    @property
    def cpu(self) -> Target:
        return self._hardware[0]

    @functools.cached_property
    def simulator(self) -> Simulator:
        return Simulator(self.isa, self._hardware[1])

    @functools.cached_property
    def rules(self) -> tuple[Rule, ...]:  # type: ignore[override]
        return (*selection.rules(self.operations, self.launch), *self.own_rules)

    @functools.cached_property
    def tilings(self) -> dict[Layer, Tiling | None]:
        """Of every layer that it has been asked about."""
        return {}

    @functools.cached_property
    def _offloads(self) -> dict[object, Offload]:
        return {}

    @property
    def devices(self) -> Mapping[str, "Accelerator"]:
        return {self.name: self}

    def renamed(self, name: str, host: Host) -> "Accelerator":
        """A copy, for a system to hold."""
        made = copy.copy(self)
        made.name, made.host, made.in_system, made.simulator = name, host, True, self.simulator
        made.made_by = None
        return made

    def backend(self, graph: Graph, threads: int) -> Backend:
        return AcceleratorBackend(self, self.cpu.backend(graph, threads))

    def own(self, layer: Layer) -> Layer:
        """With this machine's finish of that name."""
        (finish,) = (each for each in self.operations.finishes if each.name == layer.finish.name)
        return layer if finish is layer.finish else dataclasses.replace(layer, finish=finish)

    def tiling(self, layer: Layer) -> Tiling | None:
        """None if the layer does not fit on the chip."""
        layer = self.own(layer)
        if layer not in self.tilings:
            self.tilings[layer] = choose(layer, self.operations, self.isa.issue_cycles)
        return self.tilings[layer]

    def launch(
        self,
        layer: Layer,
        operands: Sequence[Term],
        shape: tuple[int, ...],
        orders: tuple[Order, ...],
    ) -> Term | None:
        """The term for a launch, unless the layer does not fit on the chip."""
        if (tiling := self.tiling(layer)) is None:
            return None
        operands, lying = list(operands), list(orders)
        for place, order in enumerate(orders[1:]):
            if order and operands[place].is_constant:  # which is always stored row-major
                operands[place], lying[place + 1] = operands[place].permute(order), ()
        key = (layer, shape, tuple(lying))
        if key not in self._offloads:
            self._offloads[key] = Offload.of(Launch(self, layer, tiling, shape), key[2])
        return sources.opaque(*operands, call=self._offloads[key], dtype=layer.dtype, shape=shape)

    def simulate(self, program: Iterable[Any], memory: bytes) -> Run:
        """Runs a trace's `program` on a copy of `memory`. Raises if the hardware would go wrong."""
        if not isinstance(memory, bytes | bytearray | memoryview):
            raise ProgramError(f"memory must be bytes, not {type(memory).__name__}")
        words = assembly.from_trace(self.isa, program)
        return macros.simulate(self.simulator, self.language, self._macros, words, bytes(memory))

    def assemble(self, listing: str) -> list[Any]:
        """The program that a listing spells."""
        return assembly.to_trace(self.isa, assembly.assemble(self.language, listing))

    def disassemble(self, program: Iterable[Any]) -> str:
        """A line for each command: its name, and the fields that are not zero."""
        return assembly.disassemble(self.language, assembly.from_trace(self.isa, program))

    def binary(self, program: Iterable[Any]) -> bytes:
        """The commands as little-endian 64-bit words."""
        return assembly.from_trace(self.isa, program).tobytes()

    def export(self, trace: Mapping[str, Any], folder: str | os.PathLike[str]) -> list[Path]:
        """Writes a trace's listing, binary stream, memory before and after, and any source code."""
        name, program = trace["name"], trace["program"]
        if "/" in name:
            raise OptionError(f"A trace's name begins its files' names, so {name!r} will not do")
        contents = {
            "bin": self.binary(program),
            "before.bin": base64.b64decode(trace["memory_before"]),
            "after.bin": base64.b64decode(trace["memory_after"]),
            **{suffix: write(name, program).encode() for suffix, write in self._exporters.items()},
        }
        text = writing.sealed(f"{self.disassemble(program)}\n", "# {}", contents.values())
        listing = Path(folder, f"{name}.txt")
        files = {listing: text} | {Path(folder, f"{name}.{x}"): contents[x] for x in contents}

        def is_ours(path: Path) -> bool:
            return writing.vouches(listing, path) or path.read_bytes() == files[path]

        Path(folder).mkdir(parents=True, exist_ok=True)
        for path in files:
            writing.check_unnamed(path, is_ours, "export to another folder")
        for path in reversed(files):  # the listing last, since it vouches for the old ones
            writing.write(path, files[path])
        return list(files)
