"""Gives a kernel a schedule for each of several typical sizes, and a test that chooses among them.

Each is made for a twin of the kernel, whose sizes have other examples. So every
generator tunes them as it would any kernel. All read the weights as the first one packs them.
"""

import itertools
import math
from collections.abc import Mapping

from eggfuse.extract.plan import Kernel
from eggfuse.lower.renaming import with_sizes
from eggfuse.lower.schedule import best_schedule, contraction
from eggfuse.lower.schedule.schedule import Schedule, Setting, best_of, versioned
from eggfuse.lower.schedule.signature import Signature
from eggfuse.runtime import dims
from eggfuse.runtime.dims import Dim, Symbol
from eggfuse.runtime.errors import IllTyped

_LEAST_CYCLES = 10_000  # a version that is so quick will do for smaller sizes too


def with_versions(kernel: Kernel, schedule: Schedule, setting: Setting) -> Schedule:
    """Each serves the calls whose results are nearest its own in size, as a ratio.

    One that says which sizes it suits serves those instead.
    """
    elements, found = kernel.body.type.elements, list[tuple[int, Schedule]]()
    twins = [_twins(kernel, each) for each in setting.typical_sizes]
    counts = {dims.example(dims.substitute(elements, each)): each for each in reversed(twins)}
    for count in sorted(counts) if any(twins) and not schedule.then else ():
        made = _for_twins(kernel, counts[count], setting)
        if made and all((made.method, made.tasks) != (x.method, x.tasks) for _, x in found):
            rivals = [x for x in found if dims.symbols(made.suits) and x[1].suits == made.suits]
            found = [*(each for each in found if each not in rivals), (count, made)]
    while len(found) > 1 and found[1][1].cycles < _LEAST_CYCLES:
        del found[0]
    schedule = found[0][1] if found else schedule
    for (below, _), (count, made) in itertools.pairwise(found):
        is_nearer = elements - math.isqrt(below * count) - 1
        schedule = versioned(made.suits if dims.symbols(made.suits) else is_nearer, made, schedule)
    return schedule


def _twins(kernel: Kernel, examples: Mapping[str, int]) -> dict[Symbol, Dim]:
    named = (each for each in kernel.sizes if each.name in examples)
    return {x: dims.symbol(x.name, int(x.low), x.last, examples[x.name]) for x in named}


def _for_twins(kernel: Kernel, twins: Mapping[Symbol, Dim], setting: Setting) -> Schedule | None:
    """Spelled in the kernel's own sizes."""
    try:
        twin = with_sizes(kernel, twins)
    except IllTyped:  # it rests on an assumption that these sizes break, so no call of it has them
        return None
    own = best_schedule(twin, setting)
    if own and own.is_pass and any(x.is_constant and x.ndim > 1 for x in kernel.parameters):
        own = best_of([contraction.propose], twin, setting) or own  # which can share its packing
    if not own or own.then or own.cycles == math.inf:
        return None
    back = {twin: dims.of(size) for size, each in twins.items() for twin in dims.symbols(each)}

    def emit(signature: Signature) -> None:
        for twin, size in back.items():
            signature.builder.bind(twin, signature.builder.index(size))
        signature.twins = back
        own.emit(signature)
        signature.twins = None
        signature.scratch_bytes = dims.substitute(signature.scratch_bytes, back)

    tasks, suits = (dims.substitute(each, back) for each in (own.tasks, own.suits))
    return own._replace(emit=emit, tasks=tasks, suits=suits)
