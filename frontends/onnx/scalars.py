"""Takes a short vector apart, so that a shape with one computed extent keeps its known ones."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from eggfuse.egraph import ops
from eggfuse.egraph.operators import elementwise, indexing, ordering, reductions, sources
from eggfuse.egraph.term import Role, Term, flat
from eggfuse.runtime import dims
from eggfuse.runtime.types import DType

MOST_FOLDED = 64  # elements: room for the paddings of any tensor

_DEEPEST = 24
_VIEWS = (indexing.broadcast, indexing.concat, indexing.permute, indexing.reshape, indexing.slice_)


def is_small(term: Term) -> bool:
    return term.type.is_static and dims.example(term.type.elements) <= MOST_FOLDED


def scalars(term: Term, folded: Callable[[Term], Term]) -> list[Term]:
    """Its elements in row-major order. One that was only moved is the term that it began as."""
    made: dict[Term, list[Term]] = {}

    def apart(x: Term, depth: int) -> list[Term]:
        if x not in made:
            made[x] = list(map(folded, elements(x, depth)))
        return made[x]

    def elements(x: Term, depth: int) -> list[Term]:
        is_open = depth and all(map(is_small, x.operands)) and not _names_sizes(x)
        shape: Any = x.shape
        if is_open and (x.op in _VIEWS or (x.op.role is Role.ELEMENTWISE and not x.dtype.is_float)):
            pool, places = list[Term](), []
            for each in x.operands:
                own, extents = apart(each, depth - 1), list(map(int, each.shape))
                places.append(np.arange(len(pool), len(pool) + len(own)).reshape(extents))
                pool += own
            if x.op in _VIEWS and x.op.meaning:
                return [pool[at] for at in np.ravel(x.op.meaning(*places, **x.attrs))]
            rows = zip(*(np.broadcast_to(each, shape).flat for each in places), strict=True)
            return [_applied(x, [pool[at] for at in row]) for row in rows]
        return [x[at] if at else x for at in np.ndindex(shape)]

    return apart(term, _DEEPEST)


def _names_sizes(term: Term) -> bool:
    return any(isinstance(each, dims.Expr) for each in flat(term.attrs.values()))


def _applied(like: Term, operands: list[Term]) -> Term:
    first = operands[0]
    if like.op is elementwise.where and first.op is sources.full:
        return operands[1 if first.attrs["value"] else 2]
    last = operands[-1]
    is_number = last.op is sources.full and not _names_sizes(last)
    if like.op is elementwise.eq and is_number and least(first) > least(last):
        return ops.full((), False)
    return like.with_operands(operands)


def least(x: Term, depth: int = _DEEPEST) -> float:
    """A bound below its elements, unless one is NaN or overflows."""
    if x.op is sources.full:
        value = x.attrs["value"]
        return dims.interval(value)[0] if isinstance(value, dims.Expr) else float(value)
    if x.dtype in (DType.bool, DType.uint8) or x.op in (sources.iota, elementwise.abs_):
        return 0

    def below(place: int = 0) -> float:
        return least(x.operands[place], depth // 2 if len(x.operands) > 1 else depth - 1)

    if not depth:
        return -math.inf
    if x.op is elementwise.maximum:
        return max(least(each, depth // 2) for each in x.operands)
    if x.op in (elementwise.add, elementwise.mul) and min(pair := (below(0), below(1))) >= 0:
        return sum(pair) if x.op is elementwise.add else math.prod(pair)
    if x.op in (reductions.reduce, ordering.scan) and x.attrs["kind"] in ("max", "sum"):
        may_be_empty = not dims.at_most(1, x.operands[0].type.elements)
        return -math.inf if (low := below()) < 0 else 0 if may_be_empty else low
    if x.op.role is Role.VIEW or x.op in (indexing.gather, elementwise.cast):
        return float(np.floor(least(x.operands[0], depth - 1)))
    return -math.inf
