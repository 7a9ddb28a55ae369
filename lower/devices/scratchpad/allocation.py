"""Gives each register a number, by a linear scan that spills to the core's own memories.

The register that has been free longest is taken first, which leaves the scheduler the most room
to move operations past one another.
"""

import heapq
from collections import deque
from dataclasses import dataclass

from eggfuse.lower.devices.scratchpad.cluster import SCALAR, VECTOR, WORD, Cluster, File, base_of
from eggfuse.lower.devices.scratchpad.code import ZERO, Block, Op, Register
from eggfuse.runtime.errors import UnsupportedError

SPILL_SLOTS = 128  # for each file; tilings leave room for them
_LOOP_WEIGHT = 8


class Crowded(UnsupportedError):
    """More is live than the registers and the spill slots hold."""


@dataclass(slots=True)
class _Life:
    first: int
    last: int
    weight: float = 0


def spill_bytes(cluster: Cluster, space: str) -> int:
    """Of one slot."""
    return cluster.lanes * WORD if space == VECTOR else 8


def allocate(blocks: list[Block], cluster: Cluster, footprint: dict[str, int]) -> None:
    """Adds the room that spills take to `footprint`."""
    for file, space in (File.VECTOR, VECTOR), (File.SCALAR, SCALAR):
        slots: list[list[_Life]] = []
        every = _lives(blocks, file)
        while spilled := _scan(_lives(blocks, file), file, cluster.registers):
            size = spill_bytes(cluster, space)
            start = base_of(space) + footprint[space]
            homes = {each: start + size * _slot(slots, every[each]) for each in spilled}
            for block in blocks:
                block.ops = [new for op in block.ops for new in _through_memory(op, homes, cluster)]
        if len(slots) > SPILL_SLOTS:
            raise Crowded(f"A kernel holds more than {SPILL_SLOTS} spilled values at once")
        footprint[space] += len(slots) * spill_bytes(cluster, space)


def _lives(blocks: list[Block], file: File) -> dict[Register, _Life]:
    """A value that is made before a loop and used in it lives until the loop ends."""
    lives: dict[Register, _Life] = {}
    starts: dict[int | str, int] = {}
    place = 0
    for block in blocks:
        starts[block.label], weight = place, _LOOP_WEIGHT**block.depth
        for op in block.ops:
            for each in op.registers:
                if each.file is file and each is not ZERO:
                    life = lives.get(each) or lives.setdefault(each, _Life(place, place))
                    life.last, life.weight = place, life.weight + weight
            if isinstance(op.immediate, str) and (top := starts.get(op.immediate)) is not None:
                for life in lives.values():
                    if life.first < top <= life.last:
                        life.last = place
            place += 1
    return lives


def _scan(lives: dict[Register, _Life], file: File, count: int) -> list[Register]:
    """Numbers the registers, or else says which must live in memory."""
    free = deque(range(file is ZERO.file, count))
    active: list[tuple[int, int, Register]] = []
    spilled = []

    def worth(register: Register) -> tuple[bool, float]:
        life = lives[register]
        return not register.spillable, life.weight / (life.last - life.first + 1)

    for order, (register, life) in enumerate(lives.items()):
        while active and active[0][0] <= life.first:
            free.append(heapq.heappop(active)[2].number)
        if not free:
            victim = min((each for _, _, each in active), key=worth)
            spilled.append(victim)
            free.append(victim.number)
            active = [each for each in active if each[2] is not victim]
            heapq.heapify(active)
        register.number = free.popleft()
        heapq.heappush(active, (life.last, order, register))
    return spilled


def _slot(slots: list[list[_Life]], life: _Life) -> int:
    for number, held in enumerate(slots):
        if all(other.last < life.first or life.last < other.first for other in held):
            held.append(life)
            return number
    slots.append([life])
    return len(slots) - 1


def _through_memory(op: Op, homes: dict[Register, int], cluster: Cluster) -> list[Op]:
    def access(verb: str, file: File, home: int, result: Register | None, *x: Register) -> Op:
        vector = file is File.VECTOR
        operation = cluster.operation(f"{verb} {WORD if vector else 8}", vector)
        return Op(operation, result, [*x, ZERO], home, region=home)

    before, after = [], []
    for old in dict.fromkeys(each for each in op.sources if each in homes):
        new = Register(old.file, spillable=False)
        before.append(access("load", old.file, homes[old], new))
        op.sources = [new if each is old else each for each in op.sources]
        op.may_go_early = False
    if op.result and op.result in homes:
        home, op.result = homes[op.result], Register(op.result.file, spillable=False)
        after.append(access("store", op.result.file, home, None, op.result))
    return [*before, op, *after]
