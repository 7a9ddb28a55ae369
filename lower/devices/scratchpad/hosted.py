"""A cluster beside its host: assembles and simulates its programs."""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

from eggfuse.lower.devices.accelerator.errors import ProgramError
from eggfuse.lower.devices.accelerator.host import Host
from eggfuse.lower.devices.scratchpad import listing
from eggfuse.lower.devices.scratchpad.cluster import Cluster
from eggfuse.lower.devices.scratchpad.simulator import Run, Simulator
from eggfuse.lower.machine import Machine, Technique
from eggfuse.runtime.errors import unknown
from eggfuse.runtime.types import Array


class HostedCluster:
    """`machine` is the real CPU, which runs the simulator and stands in for the host."""

    def __init__(
        self, name: str, cluster: Cluster, host: Host, machine: Machine, without: Iterable[str] = ()
    ) -> None:
        self.name, self.cluster, self.host, self._machine = name, cluster, host, machine
        self.hertz, self.peak = cluster.hertz, cluster.peak
        known = {each.name.lower(): each for each in Technique}
        names = [without] if isinstance(without, str) else list(without)
        for each in names:
            if each not in known:
                raise unknown("technique", each, known)
        self.without = frozenset(known[each] for each in names)

    @functools.cached_property
    def simulator(self) -> Simulator:
        return Simulator(self.cluster, self._machine)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "simulator"}

    def assemble(self, text: str) -> Array:
        """The encoded instructions that a listing spells, as 64-bit words."""
        return listing.assemble(self.cluster, text)[:, 0]

    def disassemble(self, program: Array) -> str:
        return listing.disassemble(self.cluster, _words(program))

    def simulate(self, program: Array | str, *buffers: Array) -> Run:
        """Runs words or a listing on every core, on copies of `buffers`. Raises on a race."""
        words = _words(self.assemble(program) if isinstance(program, str) else program)
        return self.simulator.run(words, buffers)


def _words(program: Array) -> Array:
    words = np.asarray(program)
    if words.dtype != np.uint64:
        raise ProgramError(f"A program is an array of uint64, not of {words.dtype}")
    return words.reshape(-1, 1)
