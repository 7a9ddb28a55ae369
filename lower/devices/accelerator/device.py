"""One described device: the tilings that fit on it, and the reading and running of its programs."""

import abc
import base64
import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from eggfuse.lower.devices.accelerator import assembly, macros
from eggfuse.lower.devices.accelerator.errors import ProgramError
from eggfuse.lower.devices.accelerator.isa import Instruction, InstructionSet
from eggfuse.lower.devices.accelerator.layer import Layer
from eggfuse.lower.devices.accelerator.macros import Expansion
from eggfuse.lower.devices.accelerator.operations import Operations
from eggfuse.lower.devices.accelerator.simulator import Run, Simulator
from eggfuse.lower.devices.accelerator.tiling import Tiling, choose
from eggfuse.rules.rule import Rule
from eggfuse.runtime import writing
from eggfuse.runtime.errors import OptionError


class Device(abc.ABC):
    in_system = False
    own_rules: tuple[Rule, ...]

    def __init__(
        self,
        name: str,
        isa: InstructionSet,
        operations: Operations,
        exporters: Mapping[str, Callable[[str, Sequence[Any]], str]],
        macros: Mapping[Instruction, Expansion],
    ) -> None:
        self.name, self.isa, self.operations = name, isa, operations
        self._exporters, self._macros = dict(exporters), dict(macros)
        self.language = dataclasses.replace(isa, instructions=[*isa.instructions, *self._macros])

    @functools.cached_property
    @abc.abstractmethod
    def simulator(self) -> Simulator: ...

    @functools.cached_property
    def tilings(self) -> dict[Layer, Tiling | None]:
        """Of every layer that it has been asked about."""
        return {}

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
