"""How large a fused kernel may be, so that pricing and emitting one takes bounded work.

Counting operators is not enough. A kernel holds all that is below a concatenation once for each
piece, and all that is below a window once for each tap. A reshape that merges axes repeats
its index once for each of them, so a chain of such reshapes has an index of exponential size.
"""

import functools
import itertools
import operator
from collections.abc import Mapping

from eggfuse.egraph.alternatives import ENode
from eggfuse.egraph.operators import indexing, reductions
from eggfuse.egraph.term import Role
from eggfuse.runtime.dims import Shape

_MOST_OPERATORS = 64
_MOST_BRANCHES = 128  # past so many, a loop is no longer cut at each, and tests them all
_MOST_BRANCHES_REREAD = 9  # as many as an image has once its edges are reflected
_MOST_SYMBOLIC_BRANCHES = 16  # where a piece starts is a sum of all the sizes before it
_DEEPEST_BRANCH = 6
_MOST_INDEX_COPIES = 512


def is_modest(members: Mapping[int, ENode]) -> bool:
    """`members` lists a group's nodes, operands first."""
    if len(members) > _MOST_OPERATORS:
        return False
    branches: dict[int, int] = {}
    depths: dict[int, int] = {}
    copies: dict[int, int] = {}
    for number, (term, children, *_) in members.items():
        below = [branches.get(child, 1) for child in children]
        joins = term.op is indexing.concat
        branches[number] = sum(below) if joins else max(below, default=1)
        depths[number] = joins + max((depths.get(child, 0) for child in children), default=0)
        rereads = term.op.role >= Role.REDUCTION and term.op is not reductions.reduce
        most = _MOST_BRANCHES_REREAD if rereads or term.op is indexing.window else _MOST_BRANCHES
        if joins and not isinstance(term.shape[term.attrs["axis"]], int):
            most = _MOST_SYMBOLIC_BRANCHES
        if branches[number] > most or depths[number] > _DEEPEST_BRANCH:
            return False
        copies[number] = max((copies.get(child, 1) for child in children), default=1)
        if term.op is indexing.reshape:
            copies[number] *= _index_copies(term.operands[0].shape, term.shape)
            if copies[number] > _MOST_INDEX_COPIES:
                return False
    return True


@functools.lru_cache(maxsize=1 << 12)
def _index_copies(source: Shape, result: Shape) -> int:
    """One, and another for each boundary between axes that the reshape removes."""
    before, after = (
        set(itertools.accumulate(x, operator.mul, initial=1)) for x in (source, result)
    )
    return 1 + len(before - after)
