"""What ran on a cluster and what on its host, with the counters that its simulator leaves."""

import ctypes
import dataclasses
from collections.abc import Callable
from typing import Any

from eggfuse.lower.activity import Activity, Launched
from eggfuse.lower.devices.scratchpad import listing
from eggfuse.lower.devices.scratchpad.hosted import HostedCluster
from eggfuse.lower.devices.scratchpad.kernel import DeviceKernel
from eggfuse.lower.devices.scratchpad.simulator import Run
from eggfuse.lower.devices.scratchpad.state import Counter, counter_count
from eggfuse.runtime.errors import UnsupportedError
from eggfuse.runtime.executable import Executable
from eggfuse.runtime.saved.records import Counters

COUNTERS = "eggfuse_cluster_counters"  # () -> the address of a row of counters for each kernel


class ClusterActivity(Activity):
    """`kernels` are the distinct programs, which repeated layers share."""

    def __init__(self, target: HostedCluster) -> None:
        super().__init__(target)
        self._cluster = target.cluster
        self.kernels: list[DeviceKernel] = []
        self.launches: list[int] = []  # each layer's place among the kernels
        self._executable: Executable | None = None

    @property
    def layers(self) -> list[Launched]:
        if self._executable is None or not self.kernels:
            return self._layers
        start = ctypes.CFUNCTYPE(ctypes.c_int64)(self._executable.address(COUNTERS))()
        rows = (ctypes.c_int64 * counter_count(self._cluster) * len(self.kernels)).from_address(
            start
        )
        runs = [Run.of(self._cluster, list(row)) for row in rows]
        names = ("cycles", "busy", "stalls", "bytes_read", "bytes_written")
        return [
            dataclasses.replace(layer, **{name: getattr(runs[number], name) for name in names})
            if runs[number].cycles
            else layer
            for layer, number in zip(self._layers, self.launches, strict=True)
        ]

    @layers.setter
    def layers(self, layers: list[Launched]) -> None:
        self._layers = layers

    @property
    def counters(self) -> Counters | None:
        row = counter_count(self._cluster)
        words = tuple(number * row + Counter.CYCLES for number in self.launches)
        return Counters(COUNTERS, words) if words else None

    def watch(self, executable: Executable) -> None:
        self._executable = executable

    def traces(self, call: Callable[[], object]) -> list[dict[str, Any]]:
        raise UnsupportedError(
            f"{self.target.name} runs programs, not streams of commands, and so has no traces."
            " See report.device.assembly() and report.device.kernels."
        )

    def assembly(self) -> str:
        """The order of the launches, and then each kernel's listing."""
        lines = [
            f"# launch {self.kernels[number].name}: {layer.title}"
            for layer, number in zip(self._layers, self.launches, strict=True)
        ]
        for each in self.kernels:
            lines += ["", f"# {each.name}: {each.kernel}", f"# {each.method}"]
            buffers = enumerate((f"the result: {each.kernel.body.type}", *each.reads), 1)
            lines += [f"# window {number}: {buffer}" for number, buffer in buffers]
            lines.append(listing.disassemble(self._cluster, each.words))
        return "\n".join(lines)
