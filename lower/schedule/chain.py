"""The chain kernel: a task takes one band through several stages, which pass it on in cache.

Each stage is an ordinary kernel over a slice, so the other generators write it.
"""

import dataclasses
import math
from collections.abc import Sequence

from eggfuse.egraph.operators import winograd
from eggfuse.extract.plan import Kernel
from eggfuse.lower.machine import Technique
from eggfuse.lower.schedule import contraction, loops, outline, stages
from eggfuse.lower.schedule.schedule import Schedule, Setting, best_of, overlapped
from eggfuse.lower.schedule.signature import Signature
from eggfuse.lower.schedule.stages import Band, Stage
from eggfuse.runtime import dims

_MOST_STAGES = 4
_BANDS_TRIED = 2


def _never(signature: Signature) -> None:
    raise AssertionError("A kernel with no finite price was chosen")


# The other generators would compute an inner stage again for every step of the outer one.
_HOPELESS = Schedule(math.inf, "", 0, _never, tuple, decisive=True)


def propose(kernel: Kernel, setting: Setting) -> Schedule | None:
    chain = stages.split(kernel)
    if chain is not None and len(chain) == 1:
        return None
    if chain is None or len(chain) > _MOST_STAGES or not setting.machine.uses(Technique.TILING):
        return _HOPELESS
    if not all(
        x.type.is_static and x.type.elements != 0
        for x in (*kernel.parameters, *(s.body for s in chain))
    ):
        return _HOPELESS
    passed = [dims.example(stage.body.type.bytes) for stage in chain[1:]]
    weights = sum(dims.example(x.type.bytes) for x in kernel.parameters if x.is_constant)
    cache = setting.machine.l2_bytes
    # Every band reads all the weights, to spare what would have left the cache.
    if not chain[0].body.shape or min(passed) < max(cache * setting.threads, weights):
        return _HOPELESS
    if kernel.body.op is winograd.to_tiles:
        return _HOPELESS  # it belongs with the product that reads it, which is much the larger link
    extent = dims.example(chain[0].body.shape[chain[0].axis])
    counts = [
        count for count in range(max(setting.threads, 2), extent // 2 + 1) if extent % count == 0
    ]
    # Bands that divide among the threads, and whose stages fill about half of the cache.
    counts.sort(
        key=lambda n: (
            abs(math.log(sum(sorted(passed)[-2:]) / n / (cache / 2)))
            + 8 * (-n % setting.threads) / n
        )
    )
    found = (_banded(kernel, chain, count, weights, setting) for count in counts[:_BANDS_TRIED])
    return next((each for each in found if each is not _HOPELESS), _HOPELESS)


def _banded(
    kernel: Kernel, chain: list[Stage], count: int, weights: int, setting: Setting
) -> Schedule:
    band = dims.symbol("band", 0, count - 1)
    length = dims.example(kernel.body.shape[chain[0].axis]) // count
    parts = stages.bands(kernel, chain, band, length, setting)
    if parts is None:
        return _HOPELESS
    sizes = sorted(dims.example(part.kernel.body.type.bytes) for part in parts[:-1])
    in_cache = sum(sizes[-2:]) <= setting.machine.l2_bytes
    alone = dataclasses.replace(setting, threads=1, weight_bytes=weights, in_cache=in_cache)
    schedules = [
        best_of((contraction.propose, loops.propose), part.kernel, alone) for part in parts
    ]
    if not all(schedules):
        return _HOPELESS
    plans = [schedule for schedule in schedules if schedule]
    read = sum(dims.example(x.type.bytes) for x in kernel.parameters if not x.is_constant)
    traffic = setting.traffic(read, weights, dims.example(kernel.body.type.bytes))
    cycles = setting.elapsed(overlapped(count * sum(plan.cycles for plan in plans), traffic), count)

    def emit(signature: Signature) -> None:
        (symbol,) = band.symbols
        signature.builder.bind(symbol, signature.builder.index(signature.task))
        _write(signature, parts, plans)

    def nest() -> list[str]:
        inside = [plan.method for plan in plans]
        return outline.lines(outline.parallel(count, f"bands of {length}"), *inside)

    method = f"{count} bands through: " + "; ".join(plan.method for plan in plans)
    return Schedule(cycles, method, count, emit, nest, decisive=True)


def _write(signature: Signature, parts: Sequence[Band], schedules: Sequence[Schedule]) -> None:
    b, result = signature.builder, signature.result
    signature.streams = False
    for part in reversed(parts):
        for symbol, value in part.clamps:
            b.bind(symbol, b.index(value))
    for part, schedule, reader in zip(parts, schedules, [*parts[1:], None], strict=True):
        body, offset = part.kernel.body, part.start * part.stage.stride
        if reader and reader.stage.source:
            signature.result = signature.scratch(body.dtype, body.type.elements)
            # The reader addresses the whole tensor, of which only this run exists.
            signature.internal[reader.stage.source] = b.offset(signature.result, -offset)
        else:
            signature.result = b.offset(result, offset)
        for task in b.range(schedule.tasks):
            signature.task = task
            schedule.emit(signature)
