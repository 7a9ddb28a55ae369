"""The CPUs that can be compiled for by name, from any host.

Caches and rates are those of a typical core at each level, from its makers' descriptions. None has
been fitted to measurements.
"""

import dataclasses
from collections.abc import Iterable

from eggfuse.lower.machine import Machine, Rates
from eggfuse.runtime import features
from eggfuse.runtime.errors import OptionError, unknown

_KIB, _MIB = 1 << 10, 1 << 20
_V2 = ("sse4.2", "popcnt")
_V3 = (*_V2, "avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe")
_V4 = (*_V3, "avx512bw", "avx512cd", "avx512dq", "avx512vl")


def spelled(architecture: str, names: Iterable[str]) -> str:
    return ",".join(f"+{name}" for name in features.with_implied(architecture, names))


def _machine(
    architecture: str,
    tuned_for: str,
    names: Iterable[str],
    vectors: tuple[int, int],
    caches: tuple[int, int, int],
    rates: Rates,
) -> Machine:
    triple = f"{architecture}-unknown-linux-gnu"
    return Machine(triple, tuned_for, spelled(architecture, names), *vectors, *caches, rates)


LEVELS = {
    # With no fused multiply-add, two registers are kept for products on their way.
    "x86-64-v2": _machine(
        "x86_64",
        "x86-64-v2",
        _V2,
        (16, 14),
        (32 * _KIB, 256 * _KIB, 6 * _MIB),
        Rates(hertz=2.5e9, multiply_adds=1, loads=1.5, latency=3, l2=16, l3=8, memory=3),
    ),
    "x86-64-v3": _machine(
        "x86_64", "x86-64-v3", _V3, (32, 16), (32 * _KIB, 512 * _KIB, 16 * _MIB), Rates()
    ),
    "x86-64-v4": _machine(
        "x86_64",
        "x86-64-v4",
        _V4,
        (64, 32),
        (32 * _KIB, _MIB, 24 * _MIB),
        Rates(hertz=2.7e9, l2=32, l3=8),
    ),
    "aarch64": _machine(
        "aarch64",
        "cortex-a76",
        ["neon"],
        (16, 32),
        (64 * _KIB, 512 * _KIB, 2 * _MIB),
        Rates(hertz=2.4e9, l2=20, l3=10, memory=4),
    ),
    # Registers of 128 bits go in pairs, which halves the instructions that an in-order core issues.
    "riscv64": _machine(
        "riscv64",
        "generic",
        "mafdcv",
        (32, 16),
        (32 * _KIB, 128 * _KIB, 512 * _KIB),
        Rates(hertz=1.6e9, multiply_adds=0.5, loads=0.5, l2=8, l3=8, memory=2, handover=2),
    ),
}
# Features that come with other vector registers: their bytes, and how many there are.
_REGISTERS = {"avx": (32, 16), "avx512bw": (64, 32), "zvl256b": (32, 32), "zvl512b": (64, 32)}


def machine(level: str, extras: Iterable[str] = ()) -> Machine:
    base = LEVELS[level]
    architecture = base.needs.architecture
    if isinstance(extras, str) or not isinstance(extras, Iterable):
        raise OptionError(f"features must be a list of names, not {extras!r}")
    names = [*base.needs.features, *extras]
    for name in names:
        if name not in features.KNOWN[architecture]:
            raise unknown(f"{architecture} feature", name, features.KNOWN[architecture])
    found = dataclasses.replace(base, features=spelled(architecture, names))
    shapes = [shape for name, shape in _REGISTERS.items() if found.has(name)]
    vector_bytes, registers = max([(base.vector_bytes, base.registers), *shapes])
    return dataclasses.replace(found, vector_bytes=vector_bytes, registers=registers)
