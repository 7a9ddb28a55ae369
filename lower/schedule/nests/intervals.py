"""Bounds a formula's nodes over a whole tile, as terms that a kernel evaluates once for the tile.

An index has bounds in closed form. A weight has a table of them, one for each tile, which is made
when weights are prepared. Any other tensor is scanned.
"""

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from eggfuse.egraph import ops
from eggfuse.egraph.formula import Apply, Formula, Literal, Node, Position, Read, Reduce, extent
from eggfuse.egraph.operators import elementwise as op
from eggfuse.egraph.operators import indexing, reductions, sources
from eggfuse.egraph.term import Operator, Term
from eggfuse.lower.schedule.nests import bounds
from eggfuse.lower.schedule.nests.stages import placeholder
from eggfuse.runtime import dims
from eggfuse.runtime.dims import Symbol
from eggfuse.runtime.types import DType, Kind

_EXACT = 2.0**53  # integers are bounded in float64, which holds all below this


class Interval(NamedTuple):
    """For bools, whether all are true and whether any may be."""

    low: Term
    high: Term


def scalar(value: object, dtype: DType) -> Term:
    return sources.full(value=value, dtype=dtype, shape=())


class Intervals:
    """`tables` gains the recipe of each table that the bounds read."""

    def __init__(
        self, formula: Formula, counters: frozenset[Symbol], tables: dict[Term, Term]
    ) -> None:
        self.formula, self._counters, self._tables = formula, counters, tables
        self._variables = bounds.variables_of(formula)
        self.of = functools.cache(self._of)
        self.assumed: dict[Term, None] = {}  # that no arithmetic has left the range of its type

    def _of(self, node: Node) -> Interval | None:
        found = None
        if isinstance(node, Literal):
            found = Interval(*[scalar(node.value, node.dtype)] * 2)
        elif isinstance(node, Position) and (run := self._run(node)):
            found = Interval(
                *(scalar(x, node.dtype) for x in (run.start, run.start + run.length - 1))
            )
        elif isinstance(node, Read) and not node.guards:
            found = self._extremes(node)
        elif isinstance(node, Apply):
            return self._applied(node)
        elif isinstance(node, Reduce) and node.kind == "sum" and node.dtype.is_float:
            term = self.of(node.operands[0])
            count = scalar(
                2 * dims.product(map(extent, node.variables)), node.dtype
            )  # and rounding
            found = term and Interval(term.low.minimum(0) * count, term.high.maximum(0) * count)
        if found is None or node.dtype.kind is not Kind.INTEGER:
            return found
        return self._fitting(Interval(*(x.to(DType.float64) for x in found)), DType.int64)

    def _run(self, node: Position) -> bounds.Run | None:
        is_looked_up = not dims.symbols(node.index).isdisjoint(self.formula.lookups)
        return None if is_looked_up else bounds.covered(node.index, self._variables)

    def _extremes(self, read: Read) -> Interval | None:
        x, symbols = read.parameter, frozenset().union(*map(dims.symbols, read.index))
        box = bounds.box_read(read, self._variables)
        if not all(run.inside for run in box):
            return None
        kinds = ("all", "any") if x.dtype is DType.bool else ("min", "max")

        def extremes(x: Term, axes: Iterable[int]) -> list[Term]:
            x = x.float() if x.dtype.is_half else x
            return [reductions.reduce(x, kind=kind, axes=tuple(axes), keep=False) for kind in kinds]

        counters, own = sorted(symbols & self._counters), sorted(symbols & self._variables)
        steps = [[dims.coefficient(at, each) for at in read.index] for each in (*counters, *own)]
        is_regular = all(isinstance(step, int) for each in steps for step in each)
        shape = tuple(map(extent, (*counters, *own)))
        is_static = symbols == {*counters, *own} and all(isinstance(n, int) for n in shape)
        if not (x.is_constant and is_regular and is_static):
            return Interval(*extremes(bounds.part_of(x, box), range(x.ndim)))
        start = [dims.substitute(at, dict.fromkeys(symbols, 0)) for at in read.index]
        tiles = indexing.affine(x, shape=shape, start=start, steps=steps)
        here, ends = tuple(bounds.Run(dims.of(each), 1) for each in counters), []
        for recipe in extremes(tiles, range(len(counters), len(shape))):
            table = placeholder(f"table{len(self._tables)}", recipe)
            table = next((x for x, known in self._tables.items() if known is recipe), table)
            self._tables[table] = recipe
            ends.append(bounds.part_of(table, here).reshape(()))
        return Interval(*ends)

    def _fitting(self, found: Interval, dtype: DType) -> Interval:
        if dtype.is_float:
            least, most = -math.inf, math.inf
        else:
            limits = np.iinfo(dtype.numpy)
            least, most = max(limits.min - 1.0, -_EXACT), min(limits.max + 1.0, _EXACT)
        self.assumed[(found.low > least) & (found.high < most)] = None
        return found

    def _applied(self, node: Apply) -> Interval | None:
        unknown = Interval(scalar(False, DType.bool), scalar(True, DType.bool))
        known = [self.of(each) for each in node.operands]
        ranges = [
            x or (unknown if each.dtype is DType.bool else None)
            for x, each in zip(known, node.operands, strict=True)
        ]
        if None in ranges or not any(known):
            return None
        a, *rest = (x for x in ranges if x)
        source, operator = node.operands[-1].dtype, node.op
        if operator is op.cast:
            if node.dtype is DType.bool:
                return (
                    a
                    if source is DType.bool
                    else Interval(*_unequal(a, Interval(*[a.low * 0] * 2)))
                )
            if node.dtype.is_float:
                wide = DType.float32 if node.dtype.is_half else node.dtype
                return Interval(*(x.to(node.dtype).to(wide) for x in a))
            wide_range = Interval(*(x.to(DType.float64) for x in a))
            return None if source.is_float else self._fitting(wide_range, node.dtype)
        if operator is op.where:
            return _chosen(a, *rest)
        if source is DType.bool:
            return _logical(operator, a, *rest)
        if node.dtype is DType.bool:
            return _compared(operator, a, *rest)
        is_divisor = isinstance(node.operands[-1], Literal) and node.operands[-1].value > 0
        found = _arithmetic(operator, is_divisor, a, *rest)
        if (
            found and operator is op.quotient
        ):  # a quotient of large integers is not exact as a float
            self._fitting(a, DType.int32)
        return found and self._fitting(found, node.dtype)


def _chosen(condition: Interval, a: Interval, b: Interval) -> Interval:
    is_bool = a.low.dtype is DType.bool
    picks = (op.bitwise_and, op.bitwise_or) if is_bool else (op.minimum, op.maximum)
    return Interval(
        *(
            ops.where(condition.low, x, ops.where(condition.high, pick(x, y), y))
            for x, y, pick in zip(a, b, picks, strict=True)
        )
    )


def _not(a: Interval) -> Interval:
    return Interval(~a.high, ~a.low)


def _logical(operator: Operator, a: Interval, b: Interval | None = None) -> Interval | None:
    if b is None:
        return _not(a) if operator is op.bitwise_not else None
    if operator in (op.bitwise_and, op.bitwise_or):
        return Interval(operator(a.low, b.low), operator(a.high, b.high))
    differ = Interval((a.low & ~b.high) | (b.low & ~a.high), (a.high & ~b.low) | (b.high & ~a.low))
    return {op.ne: differ, op.bitwise_xor: differ, op.eq: _not(differ)}.get(operator)


def _unequal(a: Interval, b: Interval) -> Interval:
    return Interval((a.high < b.low) | (b.high < a.low), ~((a.high <= b.low) & (b.high <= a.low)))


def _compared(operator: Operator, a: Interval, b: Interval) -> Interval:
    """An end that is NaN fails each comparison, and so proves nothing."""
    if operator in (op.eq, op.ne):
        return _unequal(a, b) if operator is op.ne else _not(_unequal(a, b))
    opposite = op.le if operator is op.lt else op.lt
    return Interval(operator(a.high, b.low), ~opposite(b.high, a.low))


def _arithmetic(
    operator: Operator, is_divisor: bool, a: Interval, b: Interval | None = None
) -> Interval | None:
    if b is None:
        if operator in (op.floor, op.ceil, op.trunc):
            return Interval(*map(operator, a))
        if operator is op.abs_:
            return Interval(a.low.maximum(-a.high).maximum(0), a.high.maximum(-a.low))
        return Interval(-a.high, -a.low) if operator is op.neg else None
    if operator in (op.add, op.minimum, op.maximum):
        return Interval(*map(operator, a, b))
    if operator is op.sub:
        return Interval(a.low - b.high, a.high - b.low)
    if operator is op.mul:
        corners = [x * y for x in a for y in b]
        return Interval(*(functools.reduce(pick, corners) for pick in (op.minimum, op.maximum)))
    if operator in (op.div, op.quotient) and is_divisor:
        return Interval(*(x / b.low if operator is op.div else (x / b.low).trunc() for x in a))
    return None
