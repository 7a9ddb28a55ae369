"""How large a fused kernel may be, so that pricing and emitting one takes bounded work.

Counting operators is not enough. A kernel holds all that is below a concatenation once for each
piece, and all that is below a window once for each tap.
"""

from collections.abc import Mapping

from eggfuse.egraph.alternatives import ENode
from eggfuse.egraph.operators import indexing, reductions
from eggfuse.egraph.term import Role

_MOST_OPERATORS = 64
_MOST_BRANCHES = 128  # past so many, a loop is no longer cut at each, and tests them all
_MOST_BRANCHES_REREAD = 9  # as many as an image has once its edges are reflected
_DEEPEST_BRANCH = 6


def is_modest(members: Mapping[int, ENode]) -> bool:
    """`members` lists a group's nodes, operands first."""
    if len(members) > _MOST_OPERATORS:
        return False
    branches: dict[int, int] = {}
    depths: dict[int, int] = {}
    for number, (term, children, *_) in members.items():
        below = [branches.get(child, 1) for child in children]
        joins = term.op is indexing.concat
        branches[number] = sum(below) if joins else max(below, default=1)
        depths[number] = joins + max((depths.get(child, 0) for child in children), default=0)
        rereads = term.op.role >= Role.REDUCTION and term.op is not reductions.reduce
        most = _MOST_BRANCHES_REREAD if rereads or term.op is indexing.window else _MOST_BRANCHES
        if branches[number] > most or depths[number] > _DEEPEST_BRANCH:
            return False
    return True
