"""Schedules each block's operations into packets, those with the longest way to go first.

A packet's instructions take effect in order, and the hardware waits for operands. So a schedule
need only respect the order of dependent operations to be right; latencies only make it fast.
"""

import heapq
from collections.abc import Hashable, Iterator, Sequence

from eggfuse.lower.devices.accelerator.isa import Unit
from eggfuse.lower.devices.scratchpad.code import Block, Op
from eggfuse.lower.devices.scratchpad.listing import Issued, Line, is_branch

_Edges = list[list[tuple[int, int]]]  # for each operation: those that follow, and by how long


def pack(blocks: Sequence[Block], scheduled: bool) -> Iterator[Line]:
    for block in blocks:
        yield block.label
        for packet in _schedule(block.ops) if scheduled else ([op] for op in block.ops):
            yield [
                Issued(op.operation, [each.number for each in op.registers], op.immediate)
                for op in packet
            ]


def _dependences(ops: Sequence[Op]) -> _Edges:
    edges: _Edges = [[] for _ in ops]
    writer: dict[Hashable, int] = {}
    readers: dict[Hashable, list[int]] = {}
    accesses: dict[Hashable, list[tuple[int, bool, Hashable, int | str]]] = {}

    def write(key: Hashable, place: int) -> None:
        for earlier in (*readers.pop(key, ()), writer.get(key, place)):
            if earlier != place:
                edges[earlier].append((place, 0))
        writer[key] = place

    def read(key: Hashable, place: int) -> None:
        if key in writer:
            edges[writer[key]].append((place, ops[writer[key]].operation.latency))
        readers.setdefault(key, []).append(place)

    for place, op in enumerate(ops):
        for each in op.sources:
            read((each.file, each.number), place)
        if op.region is not None:
            read("transfers", place)
            # Through one base, accesses are whole vectors or words apart unless they coincide.
            base = op.sources[-1], writer.get((op.sources[-1].file, op.sources[-1].number))
            stores, earlier = op.result is None, accesses.setdefault(op.region, [])
            for other, stored, through, offset in earlier:
                if (stores or stored) and (through != base or offset == op.immediate):
                    edges[other].append((place, 0))
            earlier.append((place, stores, base, op.immediate))
        elif op.result is None and not is_branch(op.operation):
            write("transfers", place)
        if op.result:
            write((op.result.file, op.result.number), place)
    if ops and (is_branch(ops[-1].operation) or ops[-1].operation.meaning == "halt"):
        for following in edges[:-1]:
            following.append((len(ops) - 1, 0))
    return edges


def _schedule(ops: Sequence[Op]) -> Iterator[list[Op]]:
    edges = _dependences(ops)
    heights, needs, earliest = [0] * len(ops), [0] * len(ops), [0] * len(ops)
    for place in reversed(range(len(ops))):
        for later, delay in edges[place]:
            heights[place] = max(heights[place], heights[later] + delay)
            needs[later] += 1
    waiting = [(0, place) for place, count in enumerate(needs) if not count]
    ready: dict[Unit, list[tuple[int, int]]] = {op.operation.unit: [] for op in ops}
    cycle = 0
    while waiting or any(ready.values()):
        slots, packet = {unit: unit.in_flight for unit in ready}, []
        issued = True
        while issued:
            issued = False
            while waiting and waiting[0][0] <= cycle:
                place = heapq.heappop(waiting)[1]
                heapq.heappush(ready[ops[place].operation.unit], (-heights[place], place))
            for unit, queue in ready.items():
                if queue and slots[unit]:
                    place, issued = heapq.heappop(queue)[1], True
                    packet.append(place)
                    slots[unit] -= 1
                    for later, delay in edges[place]:
                        earliest[later] = max(earliest[later], cycle + delay)
                        needs[later] -= 1
                        if not needs[later]:
                            heapq.heappush(waiting, (earliest[later], later))
        if packet:
            yield [ops[place] for place in sorted(packet)]
        cycle += 1
