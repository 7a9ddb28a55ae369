"""Software pipelining: a loop's first loads are made at the end of the round before."""

import dataclasses
import itertools

from eggfuse.lower.devices.scratchpad.code import Block


def rotate(blocks: list[Block]) -> None:
    """After allocation, so that it takes no registers: those that a round starts by loading are
    free when the one before it ends. The last round then reads one step too far.
    """
    for before, loop in itertools.pairwise(blocks):
        # The branch stays last, and must still find its operands.
        used = {(each.file, each.number) for op in loop.ops[-1:] for each in op.sources}
        early = []
        for op in loop.ops:
            numbers = [(each.file, each.number) for each in op.registers]
            if op.may_go_early and used.isdisjoint(numbers):
                early.append(op)
            used.update(numbers[:1] if op.region is not None and op.result else numbers)
        if early:
            before.ops += map(dataclasses.replace, early)
            loop.ops[:-1] = [*(op for op in loop.ops[:-1] if op not in early), *early]
