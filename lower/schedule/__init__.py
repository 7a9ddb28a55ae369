"""Generators of native kernels. Each proposes a schedule for a kernel, with its predicted time."""

from eggfuse.lower.schedule import contraction, loops, ordering
from eggfuse.lower.schedule.nests import search
from eggfuse.lower.schedule.schedule import Generator

GENERATORS: tuple[Generator, ...] = (
    search.propose,
    contraction.propose,
    loops.propose,
    ordering.propose,
)
