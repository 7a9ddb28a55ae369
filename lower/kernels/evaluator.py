"""Writes the loop IR that computes a formula's nodes at given indices."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

from eggfuse.egraph.operators import elementwise, reductions
from eggfuse.lower import primitives
from eggfuse.lower.builder import Variable
from eggfuse.lower.ir import Value
from eggfuse.lower.kernels import vectors
from eggfuse.lower.kernels.addresses import Nest, place
from eggfuse.lower.kernels.effort import Effort
from eggfuse.lower.kernels.formula import Apply, Choice, Literal, Node, Position, Read, Reduce
from eggfuse.lower.kernels.signature import Signature
from eggfuse.runtime import dims
from eggfuse.runtime.dims import Dim, Symbol
from eggfuse.runtime.types import DType

Point = Mapping[Symbol, Dim]

ACCUMULATORS = 4  # vectors, to hide the latency of adding
_UNROLLED_STEPS = 27
_STEPS_A_PARTIAL_SUM = 512  # longer sums go in two levels, to keep their error small


class Evaluator:
    """Each node is computed once for each point, in the outermost loop that fixes its indices."""

    def __init__(self, signature: Signature, effort: Effort) -> None:
        self.signature, self.effort = signature, effort
        self.builder, self.addresses = signature.builder, effort.addresses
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

    def store(self, value: Value, point: Point) -> None:
        self.builder.store(self.signature.result, place(self.addresses.result, point), value)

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
                return primitives.cast(b, operands[0], node.dtype, self.effort.machine)
            return primitives.primitive(node.op, operands[-1].dtype).emit(b, *operands)
        if isinstance(node, Choice):
            condition = self.condition(node.guards, point)
            if condition.literal is not None:
                return self.value(node.operands[not condition.literal], point)
            return b.select(condition, *[self.value(operand, point) for operand in node.operands])
        with b.outside(b.depth_of(*map(point.__getitem__, node.free))):
            if isinstance(node, Read):
                return self._read(node, point)
            assert isinstance(node, Reduce)
            return self._reduce(node, point)

    def _read(self, read: Read, point: Point) -> Value:
        inside = self.condition(read.guards, point)
        if inside.literal is False:
            return self.builder.constant(0, read.dtype)
        recipe, address = self.addresses.of(read)
        buffer, index = self.signature.operand(recipe), self.index(address, point)
        return self.builder.load(buffer, index, None if inside.literal else inside, fixed=True)

    def _reduce(self, node: Reduce, point: Point) -> Value:
        b = self.builder
        lanes = b.lanes_of(*map(point.__getitem__, node.free))
        nests, across = self.effort.reduction(node, lanes > 1)
        combine = functools.partial(
            primitives.primitive(reductions.COMBINE[node.kind], node.dtype).emit, b
        )
        if not across:
            return self._accumulate(
                node,
                lanes,
                [(nest, vectors.Run(0, nest.extent, 1)) for nest in nests],
                point,
                combine,
            )
        native = self.effort.machine.lanes(node.dtype)
        outer = [(nest, vectors.Run(0, nest.extent, 1)) for nest in nests[:-1]]
        parts = [
            vectors.fold(
                b,
                self._accumulate(node, run.lanes, [*outer, (nests[-1], run)], point, combine),
                combine,
            )
            for run in vectors.runs(nests[-1].extent, (native * ACCUMULATORS, native))
        ]
        return functools.reduce(combine, parts)

    def _accumulate(
        self,
        node: Reduce,
        lanes: int,
        loops: Sequence[tuple[Nest, vectors.Run]],
        point: Point,
        combine: Callable[[Value, Value], Value],
    ) -> Value:
        b, body = self.builder, node.operands[0]
        neutral = b.constant(reductions.neutral(node.kind, node.dtype), node.dtype, lanes)
        is_sum = node.kind == "sum" and node.dtype.is_float

        def add_up(
            total: Variable, loops: Sequence[tuple[Nest, vectors.Run]], point: Point
        ) -> None:
            if not loops:
                if is_sum and isinstance(body, Apply) and body.op is elementwise.mul:
                    factors = [self.value(factor, point) for factor in body.operands]
                    total.set(b.op("fmuladd", *factors, total.get()))
                else:
                    total.set(combine(total.get(), self.value(body, point)))
                return
            (nest, run), inner = loops[0], loops[1:]
            below = dims.example(dims.product(each.count for _, each in inner))
            steps = below * dims.example(run.count)
            if is_sum and steps > 2 * _STEPS_A_PARTIAL_SUM:
                for counters in self._blocks(run.count, max(_STEPS_A_PARTIAL_SUM // below, 1)):
                    partial = b.variable(neutral)
                    for counter in counters:
                        add_up(partial, inner, {**point, **nest.at(run.at(counter))})
                    total.set(combine(total.get(), partial.get()))
                return
            for counter in b.range(
                run.count, unrolled=steps <= (_UNROLLED_STEPS if run.lanes == 1 else 2)
            ):
                add_up(total, inner, {**point, **nest.at(run.at(counter))})

        total = b.variable(neutral)
        add_up(total, loops, point)
        return total.get()

    def _blocks(self, count: Dim, size: int) -> Iterator[Iterator[Dim]]:
        def counters(block: Dim) -> Iterator[Dim]:
            with self.builder.loop(
                block * size, dims.minimum(block * size + size, count), count - 1
            ) as counter:
                yield counter

        return map(counters, self.builder.range(dims.ceildiv(count, size)))
