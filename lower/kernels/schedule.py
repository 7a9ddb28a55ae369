"""What a kernel generator is given, and what it returns."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from eggfuse.egraph.term import Term
from eggfuse.extract.plan import Kernel
from eggfuse.lower.kernels import elements
from eggfuse.lower.kernels.formula import Formula
from eggfuse.lower.kernels.signature import Signature
from eggfuse.lower.machine import Machine
from eggfuse.runtime.dims import Dim


@dataclass(frozen=True)
class Setting:
    """The machine, and how the whole program loads it."""

    machine: Machine
    threads: int
    weight_bytes: int
    _formulas: dict[Term, Formula] = field(default_factory=dict)

    def formula(self, kernel: Kernel) -> Formula:
        if kernel.body not in self._formulas:
            self._formulas[kernel.body] = elements.formula(kernel.body)
        return self._formulas[kernel.body]

    def bandwidth(self, resident: float) -> float:
        """Bytes a cycle to one core, when `resident` bytes are in use between two reads."""
        machine = self.machine
        if resident <= machine.l2_bytes / 2:
            return machine.rates.l2
        return machine.rates.l3 if resident <= machine.l3_bytes / 2 else machine.rates.memory

    def traffic(self, activation_bytes: float, weight_bytes: float) -> float:
        """Cycles for one core to move this much. A weight was last read a whole call ago."""
        activations = activation_bytes / self.bandwidth(activation_bytes / self.threads)
        return activations + weight_bytes / self.bandwidth(self.weight_bytes)

    def elapsed(self, cycles: float, tasks: int) -> float:
        """The cycles from start to finish, when work of `cycles` is cut into equal tasks."""
        rates = self.machine.rates
        if tasks <= 1:
            return rates.launch + cycles
        return rates.barrier + math.ceil(tasks / self.threads) * (cycles / tasks + rates.task)


def overlapped(arithmetic: float, traffic: float) -> float:
    """A roofline, but the lesser of the two never hides completely."""
    return max(arithmetic, traffic) + min(arithmetic, traffic) / 4


class Schedule(NamedTuple):
    cycles: float
    method: str
    tasks: Dim
    emit: Callable[[Signature], None]  # writes the body of one task
    decisive: bool = False  # no later generator could do better, so none need be asked


Generator = Callable[[Kernel, Setting], Schedule | None]
