"""Lays out a phase's buffers in scratch memory. One that is no longer read gives up its room."""

from collections import defaultdict
from collections.abc import Container

from eggfuse.egraph.term import Term
from eggfuse.lower.schedule.nests.tiling import Nest, Phase
from eggfuse.runtime import dims
from eggfuse.runtime.abi import CACHE_LINE
from eggfuse.runtime.dims import Dim


def room(nest: Nest, phase: Phase, tensor: Term) -> Dim:
    """In bytes, for any tile."""
    size = nest.largest(dims.product(phase.buffers[tensor].pitches)) * tensor.dtype.size
    return dims.ceildiv(size, CACHE_LINE) * CACHE_LINE


def offsets(nest: Nest, phase: Phase, placed: Container[Term]) -> tuple[dict[Term, Dim], Dim]:
    """Where each of its own buffers starts, and the bytes that they take together."""
    last = {x: at for at, part in enumerate(phase.parts) for x in part.kernel.parameters}
    starts: dict[Term, Dim] = {}
    free: dict[Dim, list[Dim]] = defaultdict(list)
    end: Dim = 0
    for at, (tensor, kernel, _, overwritable) in enumerate(phase.parts):
        done = [x for x in kernel.parameters if x in starts and last[x] == at]
        if tensor not in placed and tensor not in phase.results:
            size = room(nest, phase, tensor)
            if taken := next((x for x in overwritable if x in done), None):
                starts[tensor] = starts[taken]
                done.remove(taken)
            elif free[size]:
                starts[tensor] = free[size].pop()
            else:
                starts[tensor], end = end, end + size
        for each in done:
            free[room(nest, phase, each)].append(starts[each])
    return starts, end


def lasting(nest: Nest, before: Phase) -> tuple[dict[Term, Dim], Dim]:
    """The same for a phase whose buffers later ones read: accumulators, or packed factors."""
    starts: dict[Term, Dim] = {}
    end: Dim = 0
    for part in before.parts:
        starts[part.tensor], end = end, end + room(nest, before, part.tensor)
    return starts, end
