"""Generators of native kernels. Each proposes a schedule for a kernel, with its predicted time."""

from eggfuse.lower.schedule import attention, chain, contraction, decoding, loops, ordering
from eggfuse.lower.schedule.schedule import Generator

GENERATORS: tuple[Generator, ...] = (
    attention.propose,
    decoding.propose,
    chain.propose,
    contraction.propose,
    loops.propose,
    ordering.propose,
)
