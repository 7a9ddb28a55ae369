"""What ran on the device and what on its host, and the simulated cycles of the last call."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from eggfuse.lower.accelerator.launch import Launch, Recording
from eggfuse.runtime.types import Array

if TYPE_CHECKING:
    from eggfuse.lower.accelerator.target import Accelerator


class Placed(NamedTuple):
    """A kernel that stayed on the host. Its cycles are the host model's estimate."""

    module: str
    operators: tuple[str, ...]
    reason: str
    cycles: int
    multiply_adds: int


@dataclass(frozen=True)
class Launched:
    """One launch of the device. The last five fields are simulated, and empty before a call."""

    module: str
    work: str
    tiling: str
    multiply_adds: int
    predicted_cycles: int
    cycles: int = 0
    busy: Mapping[str, int] = field(default_factory=dict)
    stalls: Mapping[str, int] = field(default_factory=dict)
    bytes_read: int = 0
    bytes_written: int = 0


class Activity:
    def __init__(self, target: Accelerator) -> None:
        self.target = target
        self.layers: list[Launched] = []
        self.on_host: list[Placed] = []
        self._listeners: dict[int, list[tuple[str, Recording]]] = {}

    def enrol(self, module: str, launch: Launch) -> Callable[..., Array]:
        place, layer, tiling = len(self.layers), launch.layer, launch.tiling
        self.layers.append(
            Launched(module, str(layer), str(tiling), layer.multiply_adds, round(tiling.cycles))
        )

        def simulate(*operands: Array) -> Array:
            result, recording = launch(*operands)
            names = ("cycles", "busy", "stalls", "bytes_read", "bytes_written")
            measured = {name: getattr(recording.run, name) for name in names}
            self.layers[place] = dataclasses.replace(self.layers[place], **measured)
            if (heard := self._listeners.get(threading.get_ident())) is not None:
                heard.append((f"launch{place:03}", recording))
            return result

        return simulate

    def traces(self, call: Callable[[], object]) -> list[dict[str, Any]]:
        """The launches that `call` makes."""
        heard = self._listeners[threading.get_ident()] = []
        try:
            call()
        finally:
            del self._listeners[threading.get_ident()]
        return [recording.trace(self.target, name) for name, recording in heard]

    @property
    def offloaded(self) -> float:
        """The share of the multiply-adds that the device does."""
        device = sum(each.multiply_adds for each in self.layers)
        return device / (device + sum(each.multiply_adds for each in self.on_host) or 1)

    @property
    def cycles(self) -> int:
        """The device's simulated cycles in the last call."""
        return sum(each.cycles for each in self.layers)

    @property
    def host_cycles(self) -> int:
        """An estimate for the described host, with the cost of starting each launch."""
        starts = round(len(self.layers) * self.target.host.launch)
        return starts + sum(each.cycles for each in self.on_host)

    @property
    def utilisation(self) -> float:
        """The share of the array's peak that the last call's launches reached."""
        tile = self.target.operations.product
        peak = self.cycles * tile.depth * tile.width
        return sum(each.multiply_adds for each in self.layers) / peak if peak else 0.0

    def __str__(self) -> str:
        simulated = f"{self.cycles:,} simulated cycles, {self.utilisation:.0%} of peak"
        lines = [
            f"On {self.target.name}: {self.offloaded:.1%} of the multiply-adds;"
            f" {simulated if self.cycles else 'not yet simulated'}"
        ]
        for each in self.layers:
            lines.append(f"  {each.work}{_inside(each.module)}; {each.tiling}")
            detail = f"    predicted {each.predicted_cycles:,}"
            if each.cycles:
                stalls = ", ".join(f"{unit} {cycles:,}" for unit, cycles in each.stalls.items())
                detail += f", simulated {each.cycles:,}; stalls: {stalls};"
                detail += f" {each.bytes_read:,} bytes in, {each.bytes_written:,} out"
            lines.append(detail)
        lines += ["", f"On its host: an estimated {self.host_cycles:,} cycles"]
        for module, operators, reason, cycles, _ in self.on_host:
            work = " + ".join(dict.fromkeys(operators)) or "copy"
            lines.append(f"  {cycles:12,}  {work}{_inside(module)}: {reason}")
        return "\n".join(lines)


def _inside(module: str) -> str:
    return f" in {module}" if module else ""
