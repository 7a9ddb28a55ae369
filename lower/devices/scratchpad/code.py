"""Machine code before it is packed: blocks of operations on registers, and their tidying."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field

from eggfuse.lower.devices.scratchpad.cluster import File, Operation


@dataclass(eq=False, slots=True)
class Register:
    file: File
    number: int = -1  # until it is allocated
    spillable: bool = True


ZERO = Register(File.SCALAR, 0, spillable=False)  # registers start as zero, and this one stays so


@dataclass(eq=False, slots=True)
class Op:
    operation: Operation
    result: Register | None
    sources: list[Register]
    immediate: int | str = 0
    region: Hashable = None  # the memory that it loads or stores; regions do not overlap
    may_go_early: bool = False  # a load that can safely be made a round of its loop too soon

    @property
    def registers(self) -> list[Register]:
        return [self.result, *self.sources] if self.result else self.sources


@dataclass(eq=False)
class Block:
    """Entered only at its top. Only its last operation may branch."""

    label: str
    depth: int  # in loops
    ops: list[Op] = field(default_factory=list)


def tidy(blocks: list[Block]) -> None:
    """Removes the moves to and from variables, and whatever is not used."""
    writes = Counter(op.result for block in blocks for op in block.ops)
    for block in blocks:
        _read_originals(block, writes)
    _remove_dead(blocks)
    mentions = Counter(each for block in blocks for op in block.ops for each in op.registers)
    for block in blocks:
        _write_in_place(block, mentions)


def _is_move(op: Op) -> bool:
    return op.operation.meaning == "move"


def _read_originals(block: Block, writes: Counter[Register | None]) -> None:
    """A variable is still read as itself, so that its values can all take one register."""
    originals: dict[Register, Register] = {}
    copies: dict[Register, list[Register]] = {}
    for op in block.ops:
        op.sources = [originals.get(each, each) for each in op.sources]
        if op.result:
            for stale in (op.result, *copies.pop(op.result, ())):
                originals.pop(stale, None)
            if _is_move(op) and writes[op.result] == 1:
                originals[op.result] = op.sources[0]
                copies.setdefault(op.sources[0], []).append(op.result)


def _remove_dead(blocks: list[Block]) -> None:
    uses = Counter(each for block in blocks for op in block.ops for each in op.sources)
    removed = True
    while removed:
        removed = False
        for block in reversed(blocks):
            kept = []
            for op in reversed(block.ops):
                if op.result and not uses[op.result]:
                    uses.subtract(op.sources)
                    removed = True
                else:
                    kept.append(op)
            block.ops = kept[::-1]


def _write_in_place(block: Block, mentions: Counter[Register]) -> None:
    """A value that is moved into a variable is made there, if the old one is no longer needed."""
    made: dict[Register, int] = {}
    last: dict[Register, int] = {}
    places: dict[Register, list[int]] = {}
    for place, op in enumerate(block.ops):
        for each in op.registers:
            places.setdefault(each, []).append(place)
    dropped = set()
    for place, op in enumerate(block.ops):
        if _is_move(op) and op.result and (value := op.sources[0]) in made:
            own = places[value]
            local = len(own) == mentions[value] and own[-1] == place and own[0] == made[value]
            if local and last.get(op.result, -1) <= made[value]:
                for user in (block.ops[at] for at in own):
                    user.sources = [op.result if each is value else each for each in user.sources]
                block.ops[made[value]].result = op.result
                dropped.add(op)
        last.update(dict.fromkeys(op.registers, place))
        if op.result:
            made[op.result] = place
    block.ops = [op for op in block.ops if op not in dropped]
