"""Pairs each token that a program awaits with the command that sends it, and finds deadlocks."""

from collections import deque

import numpy as np

from eggfuse.lower.devices.accelerator.errors import ProgramError
from eggfuse.lower.devices.accelerator.isa import WORD_BITS, InstructionSet, Unit
from eggfuse.runtime.types import Array


def senders(isa: InstructionSet, words: Array, kinds: Array) -> list[Array]:
    """For each channel and command, one more than the place of the command that it awaits, or 0."""

    def marked(unit: Unit, name: str) -> Array:
        word, bit = divmod(isa.token_bit(unit, name), WORD_BITS)
        on_unit = np.array([each.unit is unit for each in isa.instructions])[kinds]
        return np.flatnonzero(on_unit & (words[:, word] >> np.uint64(bit) & np.uint64(1) == 1))

    found = []
    for source, push, target, pop in isa.channels:
        pushes, pops = marked(source, push), marked(target, pop)
        if len(pops) > len(pushes):
            raise ProgramError(
                f"Deadlock: command {pops[len(pushes)]} waits for a token from unit {source.name},"
                " which never sends it"
            )
        if len(pushes) > len(pops):
            raise ProgramError(
                f"Command {pushes[len(pops)]} sends a token that unit {target.name} never takes,"
                " so the next program would find it"
            )
        found.append(np.zeros(len(words), np.int64))
        found[-1][pops] = pushes + 1
    return found


def running_order(isa: InstructionSet, kinds: Array, awaited: list[Array]) -> Array:
    """The program's own order, except where a command awaits a token from a later one."""
    places = np.arange(len(kinds))
    if all((each <= places).all() for each in awaited):
        return places
    queues: dict[Unit | None, deque[int]] = {unit: deque() for unit in (None, *isa.units)}
    order: list[int] = []
    done = {-1}
    for place, kind in enumerate(kinds.tolist()):
        unit = isa.instructions[kind].unit
        if unit and len(queues[unit]) == unit.queue:
            break
        queues[unit].append(place)
        while runnable := [
            queue
            for queue in queues.values()
            if queue and all(each[queue[0]] - 1 in done for each in awaited)
        ]:
            order.append(min(runnable, key=lambda queue: queue[0]).popleft())
            done.add(order[-1])
    if stuck := sorted(queue[0] for queue in queues.values() if queue):
        raise ProgramError(
            f"Deadlock: command {stuck[0]} waits for a token from a command that cannot run first"
        )
    return np.array(order)
