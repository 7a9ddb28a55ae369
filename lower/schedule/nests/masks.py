"""Tests whether a mask discards a whole tile, by interval arithmetic over the tile's indices.

An index has bounds in closed form. A weight has a table of them, one for each tile, which is made
when weights are prepared. Any other tensor is scanned.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from eggfuse.egraph import interpreter, ops
from eggfuse.egraph.formula import Apply, Formula, Literal, Node, Position, Read, Reduce, extent
from eggfuse.egraph.operators import elementwise as op
from eggfuse.egraph.operators import indexing, reductions, sources
from eggfuse.egraph.term import Operator, Term
from eggfuse.lower.schedule.nests import bounds
from eggfuse.lower.schedule.nests.stages import placeholder
from eggfuse.runtime import dims
from eggfuse.runtime.dims import Symbol
from eggfuse.runtime.types import DType, Kind

_LEFT = 0.5  # of the tiles, it is assumed, since no price may depend on a weight's values
_EXACT = 2.0**53  # integers are bounded in float64, which holds all below this
_FILLS = (0.0, -math.inf, math.inf)


class Test(NamedTuple):
    discarded: Term  # one bool
    tables: dict[Term, Term]  # the recipe of each table that it reads
    left: float


class _Range(NamedTuple):
    """For bools, whether all are true and whether any may be."""

    low: Term
    high: Term


def test_of(partials: Sequence[Formula], name: str, counters: Iterable[Symbol]) -> Test | None:
    """It holds if each of these reductions is of nothing but its neutral element."""
    prover = _Prover(name, frozenset(counters))
    proofs = [prover.is_neutral(formula) for formula in partials]
    if None in proofs:
        return None
    return Test(_all([*dict.fromkeys(proofs), *prover.assumed]), prover.tables, prover.left)


def _scalar(value: object, dtype: DType) -> Term:
    return sources.full(value=value, dtype=dtype, shape=())


def _all(tests: Iterable[Term | None]) -> Term:
    return functools.reduce(op.bitwise_and, filter(None, tests))


def _both(a: Term | None, b: Term | None) -> Term | None:
    return a and b and a & b


def _either(*tests: Term | None) -> Term | None:
    return functools.reduce(op.bitwise_or, known) if (known := [x for x in tests if x]) else None


@functools.cache
def _gives(operator: Operator, dtype: DType, operands: tuple[float, ...]) -> float:
    (value,) = interpreter.evaluate([operator(*(_scalar(x, dtype) for x in operands))], {})
    return float(value)


class _Prover:
    def __init__(self, name: str, counters: frozenset[Symbol]) -> None:
        self._name, self._counters = name, counters
        self.tables: dict[Term, Term] = {}
        self.assumed: dict[Term, None] = {}  # that no arithmetic has left the range of its type
        self.left = 1.0

    def is_neutral(self, formula: Formula) -> Term | None:
        root = formula.root
        while isinstance(root, Apply) and root.op is op.watch:
            (root,) = root.operands
        if not isinstance(root, Reduce) or not root.dtype.is_float:
            return None
        self._formula, self._variables = formula, bounds.variables_of(formula)
        self._chunk = set(root.variables)
        self._range = functools.cache(self._range_of)
        self._equals = functools.cache(self._test_for)
        self._heavy: set[Node] = set()
        for node in formula.nodes:
            if isinstance(node, Reduce) or not self._heavy.isdisjoint(formula.children(node)):
                self._heavy.add(node)
        return self._equals(root.operands[0], reductions.neutral(root.kind, root.dtype))

    def _test_for(self, node: Node, value: float) -> Term | None:
        """A condition under which the node has that value all over the tile."""
        if isinstance(node, Literal):
            return _scalar(True, DType.bool) if node.value == value else None
        if not isinstance(node, Apply) or not node.dtype.is_float:
            return None
        operands, equals = node.operands, self._equals
        if node.op is op.where:
            chosen, otherwise = (equals(each, value) for each in operands[1:])
            mask = self._mask(operands[0]) if chosen or otherwise else None
            sides = (_both(mask.low, chosen), _both(~mask.high, otherwise)) if mask else ()
            return _either(*sides, _both(chosen, otherwise))
        if node.op in (op.cast, op.watch):
            return equals(operands[0], value)
        tests = []
        for place, operand in enumerate(operands):
            others = operands[:place] + operands[place + 1 :]
            if all(isinstance(each, Literal) for each in others):
                fixed = [getattr(each, "value", None) for each in operands]
                for fill in _FILLS:
                    given = tuple(fill if x is None else x for x in fixed)
                    if _gives(node.op, node.dtype, given) == value:
                        tests.append(equals(operand, fill))
            elif _absorbs(node.op, place, value):
                tests += [equals(operand, value), self._filled(operand, value, others[0])]
        return _either(*tests)

    def _filled(self, mask: Node, value: float, masked: Node) -> Term | None:
        """For a factor of zeros or a bias of minus infinity. A zero among the data is no mask."""
        if masked not in self._heavy or not set(mask.free) <= set(masked.free):
            return None
        reads = [x for x in self._formula.below(mask) if isinstance(x, Read) and x.dtype.is_float]
        if value == 0 and not all(x.parameter.is_constant for x in reads):
            return None
        found = self._mask(mask)
        return found and found.low.eq(value) & found.high.eq(value)

    def _mask(self, node: Node) -> _Range | None:
        if node in self._heavy or self._chunk.isdisjoint(node.free):
            return None
        reads = [x for x in self._formula.below(node) if isinstance(x, Read)]
        # One that is as large as the scores and comes with the call may be mere padding.
        is_given = any(not x.parameter.is_constant and len(x.free) > 1 for x in reads)
        found = self._range(node)
        if found and not self._chunk.issuperset(node.free) and not is_given:
            self.left = _LEFT
        return found

    def _range_of(self, node: Node) -> _Range | None:
        found = None
        if isinstance(node, Literal):
            found = _Range(*[_scalar(node.value, node.dtype)] * 2)
        elif isinstance(node, Position) and (run := self._run(node)):
            found = _Range(
                *(_scalar(x, node.dtype) for x in (run.start, run.start + run.length - 1))
            )
        elif isinstance(node, Read) and not node.guards:
            found = self._extremes(node)
        elif isinstance(node, Apply):
            return self._applied(node)
        if found is None or node.dtype.kind is not Kind.INTEGER:
            return found
        return self._fitting(_Range(*(x.to(DType.float64) for x in found)), DType.int64)

    def _run(self, node: Position) -> bounds.Run | None:
        is_looked_up = not dims.symbols(node.index).isdisjoint(self._formula.lookups)
        return None if is_looked_up else bounds.covered(node.index, self._variables)

    def _extremes(self, read: Read) -> _Range | None:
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
            return _Range(*extremes(bounds.part_of(x, box), range(x.ndim)))
        start = [dims.substitute(at, dict.fromkeys(symbols, 0)) for at in read.index]
        tiles = indexing.affine(x, shape=shape, start=start, steps=steps)
        here, ends = tuple(bounds.Run(dims.of(each), 1) for each in counters), []
        for recipe in extremes(tiles, range(len(counters), len(shape))):
            table = placeholder(f"{self._name}.table{len(self.tables)}", recipe)
            table = next((x for x, known in self.tables.items() if known is recipe), table)
            self.tables[table] = recipe
            ends.append(bounds.part_of(table, here).reshape(()))
        return _Range(*ends)

    def _fitting(self, found: _Range, dtype: DType) -> _Range:
        if dtype.is_float:
            least, most = -math.inf, math.inf
        else:
            limits = np.iinfo(dtype.numpy)
            least, most = max(limits.min - 1.0, -_EXACT), min(limits.max + 1.0, _EXACT)
        self.assumed[(found.low > least) & (found.high < most)] = None
        return found

    def _applied(self, node: Apply) -> _Range | None:
        unknown = _Range(_scalar(False, DType.bool), _scalar(True, DType.bool))
        known = [self._range(each) for each in node.operands]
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
                return a if source is DType.bool else _Range(*_unequal(a, _Range(*[a.low * 0] * 2)))
            if node.dtype.is_float:
                wide = DType.float32 if node.dtype.is_half else node.dtype
                return _Range(*(x.to(node.dtype).to(wide) for x in a))
            wide_range = _Range(*(x.to(DType.float64) for x in a))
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


def _absorbs(operator: Operator, place: int, value: float) -> bool:
    """Whether this operand decides the result, whatever finite value the other has."""
    both, first = (op.mul, op.div) if value == 0 else (op.add, op.sub)
    return value in (0, -math.inf) and (operator is both or (operator is first and place == 0))


def _chosen(condition: _Range, a: _Range, b: _Range) -> _Range:
    is_bool = a.low.dtype is DType.bool
    picks = (op.bitwise_and, op.bitwise_or) if is_bool else (op.minimum, op.maximum)
    return _Range(
        *(
            ops.where(condition.low, x, ops.where(condition.high, pick(x, y), y))
            for x, y, pick in zip(a, b, picks, strict=True)
        )
    )


def _not(a: _Range) -> _Range:
    return _Range(~a.high, ~a.low)


def _logical(operator: Operator, a: _Range, b: _Range | None = None) -> _Range | None:
    if b is None:
        return _not(a) if operator is op.bitwise_not else None
    if operator in (op.bitwise_and, op.bitwise_or):
        return _Range(operator(a.low, b.low), operator(a.high, b.high))
    differ = _Range((a.low & ~b.high) | (b.low & ~a.high), (a.high & ~b.low) | (b.high & ~a.low))
    return {op.ne: differ, op.bitwise_xor: differ, op.eq: _not(differ)}.get(operator)


def _unequal(a: _Range, b: _Range) -> _Range:
    return _Range((a.high < b.low) | (b.high < a.low), ~((a.high <= b.low) & (b.high <= a.low)))


def _compared(operator: Operator, a: _Range, b: _Range) -> _Range:
    """An end that is NaN fails each comparison, and so proves nothing."""
    if operator in (op.eq, op.ne):
        return _unequal(a, b) if operator is op.ne else _not(_unequal(a, b))
    opposite = op.le if operator is op.lt else op.lt
    return _Range(operator(a.high, b.low), ~opposite(b.high, a.low))


def _arithmetic(
    operator: Operator, is_divisor: bool, a: _Range, b: _Range | None = None
) -> _Range | None:
    if b is None:
        if operator in (op.floor, op.ceil, op.trunc):
            return _Range(*map(operator, a))
        if operator is op.abs_:
            return _Range(a.low.maximum(-a.high).maximum(0), a.high.maximum(-a.low))
        return _Range(-a.high, -a.low) if operator is op.neg else None
    if operator in (op.add, op.minimum, op.maximum):
        return _Range(*map(operator, a, b))
    if operator is op.sub:
        return _Range(a.low - b.high, a.high - b.low)
    if operator is op.mul:
        corners = [x * y for x in a for y in b]
        return _Range(*(functools.reduce(pick, corners) for pick in (op.minimum, op.maximum)))
    if operator in (op.div, op.quotient) and is_divisor:
        return _Range(*(x / b.low if operator is op.div else (x / b.low).trunc() for x in a))
    return None
