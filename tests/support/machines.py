"""Every CPU shape that this host can run code for."""

import dataclasses

from eggfuse import targets
from eggfuse.targets.cpu import Cpu, host


def reshaped(**fields):
    return Cpu(machine=dataclasses.replace(host.machine(), **fields))


def _cpus():
    found = {name: targets.get("cpu", isa=name) for name in host.instruction_sets()}
    # LLVM splits or widens vectors that the host lacks, so other CPUs' tilings run here too.
    for name, vector_bytes in {"avx512": 64, "neon": 16}.items():
        if name not in found:
            found[f"{name}-shaped"] = reshaped(vector_bytes=vector_bytes, registers=32)
    return found


CPUS = _cpus()
