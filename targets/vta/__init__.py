"""Apache VTA: load, compute and store modules that only tokens keep in order."""

from typing import Any

from eggfuse.targets.hardware import Accelerator, Host, Scheme
from eggfuse.targets.vta import instructions
from eggfuse.targets.vta.operations import operations

__all__ = ["describe"]

_HERTZ = 100e6


def describe(*, host: Host | None = None, **parameters: Any) -> Accelerator:
    machine = instructions.Vta(instructions.Parameters(**parameters))
    return Accelerator(
        "vta",
        machine.isa,
        operations(machine),
        host=host or Host(hertz=_HERTZ),
        int8=Scheme(shifts=True, quick_shift=instructions.LONGEST_SHIFT),
        bus_bytes=machine.p.bus_bytes,
    )
