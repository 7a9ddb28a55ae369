"""Writes the loop IR that computes a formula's nodes at given indices."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence

from eggfuse.egraph.formula import Apply, Choice, Literal, Mix, Node, Position, Read, Reduce
from eggfuse.egraph.operators import elementwise, reductions
from eggfuse.lower.ir import primitives
from eggfuse.lower.ir.builder import Variable
from eggfuse.lower.ir.code import Value
from eggfuse.lower.micro import mixing, vectors
from eggfuse.lower.micro.summation import REDUCTION_BLOCK, Summation
from eggfuse.lower.schedule.addresses import Nest, place
from eggfuse.lower.schedule.cost import Estimator
from eggfuse.lower.schedule.signature import Signature
from eggfuse.runtime import dims
from eggfuse.runtime.dims import Dim, Symbol
from eggfuse.runtime.types import DType

Point = Mapping[Symbol, Dim]
_Loops = Sequence[tuple[Nest, vectors.Run]]

ACCUMULATORS = 4  # vectors, to hide the latency of adding
_UNROLLED_STEPS = 12


class Evaluator:
    """Each node is computed once for each point, in the outermost loop that fixes its indices."""

    def __init__(self, signature: Signature, estimator: Estimator) -> None:
        self.signature, self.estimator = signature, estimator
        self.builder, self.addresses = signature.builder, estimator.addresses
        self.during: dict[Reduce, Callable[[Point], None]] = {}  # more to do at each step
        self._values: dict[object, Value] = {}

    def assume(self, node: Node, point: Point, value: Value) -> None:
        """Supplies a node that the caller has computed by other means."""
        self._values[node, *map(point.__getitem__, node.free)] = value

    def value(self, node: Node, point: Point) -> Value:
        key = (node, *map(point.__getitem__, node.free))
        value = self._values.get(key)
        if value is None or not self.builder.sees(value):
            value = self._values[key] = self._compute(node, point)
        return value

    def reduce_together(self, node: Reduce, points: Sequence[Point]) -> None:
        """Computes a reduction at several points in one loop, so that they share its loads."""
        distinct = {tuple(map(point.__getitem__, node.free)): point for point in points}
        with self.builder.outside(self.builder.depth_of(*itertools.chain(*distinct))):
            values = self._reduce(node, list(distinct.values()))
        for point, value in zip(distinct.values(), values, strict=True):
            self.assume(node, point, value)

    def store(self, value: Value, point: Point) -> None:
        store = self.builder.stream if self.signature.streams else self.builder.store
        store(self.signature.result, place(self.addresses.result, point), value)

    def index(self, index: Dim, point: Point) -> Dim:
        b, lookups = self.builder, self.addresses.formula.lookups
        for symbol in sorted(dims.symbols(index).intersection(lookups)) if lookups else ():
            point = {**point, symbol: b.name(self.value(lookups[symbol], point), 0, symbol.last)}
        return place(index, point)

    def condition(self, guards: Sequence[Dim], point: Point) -> Value:
        b = self.builder
        tests = [b.holds(self.index(guard, point)) for guard in guards]
        unknown = sorted(
            (test for test in tests if test.literal is None), key=lambda test: test.depth
        )
        if not unknown or any(test.literal is False for test in tests):
            return b.constant(all(test.literal is not False for test in tests), DType.bool)
        return functools.reduce(functools.partial(b.op, "and"), unknown)

    def _compute(self, node: Node, point: Point) -> Value:
        b = self.builder
        if isinstance(node, Literal):
            return b.constant(node.value, node.dtype)
        if isinstance(node, Position):
            return b.index(self.index(node.index, point))
        if isinstance(node, Apply):
            operands = [self.value(operand, point) for operand in node.operands]
            if node.op is elementwise.cast:
                return primitives.cast(b, operands[0], node.dtype, self.estimator.machine)
            return primitives.primitive(node.op, operands[-1].dtype).emit(b, *operands)
        if isinstance(node, Mix):
            return self._mix(node, point)
        if isinstance(node, Choice):
            condition = self.condition(node.guards, point)
            if condition.literal is not None:
                return self.value(node.operands[not condition.literal], point)
            return b.select(condition, *[self.value(operand, point) for operand in node.operands])
        with b.outside(b.depth_of(*map(point.__getitem__, node.free))):
            if isinstance(node, Read):
                return self._read(node, point)
            assert isinstance(node, Reduce)
            return self._reduce(node, [point])[0]

    def _mix(self, node: Mix, point: Point) -> Value:
        b, row = self.builder, self.index(node.row, point)
        parts = [self.value(operand, point) for operand in node.operands]
        if isinstance(row, int) and 0 <= row < len(node.matrix):
            return mixing.combination(b, node.matrix[row], parts)
        result = mixing.combination(b, node.matrix[0], parts)
        for at, weights in enumerate(node.matrix[1:], 1):
            result = b.select(b.holds(row - at), mixing.combination(b, weights, parts), result)
        return result

    def _read(self, read: Read, point: Point) -> Value:
        inside = self.condition(read.guards, point)
        if inside.literal is False:
            return self.builder.constant(0, read.dtype)
        recipe, address = self.addresses.of(read)
        buffer, index = self.signature.operand(recipe), self.index(address, point)
        return self.builder.load(buffer, index, None if inside.literal else inside, fixed=True)

    def _reduce(self, node: Reduce, points: Sequence[Point]) -> list[Value]:
        b = self.builder
        lanes = b.lanes_of(*map(points[0].__getitem__, node.free))
        nests, across = self.estimator.reduction(node, lanes > 1)
        loops = [(nest, vectors.Run(0, nest.extent, 1)) for nest in nests]
        if not across:
            return self._accumulate(node, lanes, loops, points)
        native, combine = self.estimator.machine.lanes(node.dtype), self._combine(node)
        wide = native * self.estimator.machine.side_by_side(max(ACCUMULATORS // len(points), 1))
        parts = [
            self._accumulate(node, run.lanes, [*loops[:-1], (nests[-1], run)], points)
            for run in vectors.runs(nests[-1].extent, (wide, native))
        ]
        return [
            functools.reduce(combine, [vectors.fold(b, part, combine) for part in own])
            for own in zip(*parts, strict=True)
        ]

    def _combine(self, node: Reduce) -> Callable[[Value, Value], Value]:
        emit = primitives.primitive(reductions.COMBINE[node.kind], node.dtype).emit
        return functools.partial(emit, self.builder)

    def _accumulate(
        self, node: Reduce, lanes: int, loops: _Loops, points: Sequence[Point]
    ) -> list[Value]:
        b, body, combine = self.builder, node.operands[0], self._combine(node)
        is_sum = node.kind == "sum" and node.dtype.is_float

        def step(total: Variable, point: Point) -> None:
            if node in self.during:
                self.during[node](point)
            if is_sum and isinstance(body, Apply) and body.op is elementwise.mul:
                factors = [self.value(factor, point) for factor in body.operands]
                total.set(b.op("fmuladd", *factors, total.get()))
            else:
                total.set(combine(total.get(), self.value(body, point)))

        def add_up(loops: _Loops, reached: Point) -> None:
            if not loops:
                for total, point in zip(totals, points, strict=True):
                    step(total, {**point, **reached})
                return
            (nest, run), inner = loops[0], loops[1:]
            steps = dims.example(dims.product(each.trips for _, each in loops))
            unrolled = steps <= self.estimator.machine.side_by_side(
                _UNROLLED_STEPS if run.lanes == 1 else 2
            )
            if inner:
                for counter in b.range(run.trips, unrolled):
                    add_up(inner, {**reached, **nest.at(run.at(counter))})
            elif unrolled and isinstance(run.trips, int):
                for _ in summation.range(1, run.trips):
                    # Neighbouring windows overlap. By diagonals, each load is used up at once.
                    for at, counter in sorted(
                        itertools.product(range(len(points)), range(run.trips)), key=sum
                    ):
                        step(totals[at], {**points[at], **reached, **nest.at(run.at(counter))})
            else:
                for counter in summation.range(run.trips):
                    add_up(inner, {**reached, **nest.at(run.at(counter))})

        added = dims.product(run.trips for _, run in loops) if is_sum else 0
        summation = Summation(b, node.dtype, added, REDUCTION_BLOCK)
        neutral = reductions.neutral(node.kind, node.dtype)
        totals = summation.accumulators([lanes] * len(points), neutral)
        add_up(loops, {})
        return summation.results()
