"""Writes the loops that compute one tile from its operands' copies in a core's own memories."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

from eggfuse.egraph.formula import Node, Read, Reduce
from eggfuse.egraph.operators import reductions
from eggfuse.lower.devices.scratchpad.cost import Estimator, is_long
from eggfuse.lower.devices.scratchpad.direct import DeviceEvaluator
from eggfuse.lower.devices.scratchpad.staging import Stream
from eggfuse.lower.devices.scratchpad.tiling import Tiling
from eggfuse.lower.devices.scratchpad.transfers import Box
from eggfuse.lower.ir.builder import Variable, lane
from eggfuse.lower.ir.code import Type, Value
from eggfuse.lower.schedule.addresses import Nest, place
from eggfuse.lower.schedule.evaluator import Point
from eggfuse.lower.schedule.signature import Signature
from eggfuse.runtime import dims
from eggfuse.runtime.dims import Dim, Symbol
from eggfuse.runtime.types import DType

_LONGEST_PLAIN_SUM = 4096  # steps; in a longer one each chunk starts from zero, for accuracy


class Body(DeviceEvaluator):
    """A point gives the position in the tile along each axis, under the axis's first variable."""

    def __init__(
        self,
        signature: Signature,
        tiling: Tiling,
        estimator: Estimator,
        box: Box,
        buffers: Mapping[Stream, Value],
    ) -> None:
        super().__init__(signature, tiling.arrangement.addresses)
        self._tiling, self._box, self._buffers = tiling, box, buffers
        self._arrangement = arrangement = tiling.arrangement
        self._unrolling = {
            axis: int(estimator.unrolling(node, tiling.tiled[axis].length, tiling.registers))
            for node, axis in arrangement.reductions.items()
        }
        is_whole = tiling.tiled[arrangement.vector].tiles == 1
        self._recomputed = arrangement.recomputed if is_whole else None
        if recomputed := self._recomputed:
            step = arrangement.reductions[recomputed.reduction][0]
            self.during[recomputed.reduction] = lambda point: self._keep(
                self.value(recomputed.inner, point), {**point, recomputed.variable: point[step]}
            )

    def write(self, chunk: Dim, store: Callable[[Dim], None]) -> None:
        """`store` is told the first row of each strip of the result that is finished."""
        b, arrangement, chunks = self.builder, self._arrangement, self._tiling.chunks
        root, principal = arrangement.formula.root, arrangement.principal
        if chunks == 1:
            self._sweep(root, store)
            return
        assert principal
        neutral = b.constant(reductions.neutral(principal.kind, principal.dtype), principal.dtype)
        for _ in b.only_if(b.holds(-chunk)):
            for points in self._points():
                for point in points:
                    self._keep(neutral, point)
        is_last = b.holds(chunk + 1 - chunks)

        def store_if_last(row: Dim) -> None:
            for _ in b.only_if(is_last):
                store(row)

        self._sweep(principal, store_if_last if root is principal else None)
        for _ in b.only_if(is_last) if root is not principal else ():
            self._sweep(root, store, kept=principal)

    def _sweep(
        self, root: Node, store: Callable[[Dim], None] | None, kept: Node | None = None
    ) -> None:
        self.forget()
        for points in self._points(store):
            for point in points if kept else ():
                self.assume(kept or root, point, self._kept(point))
            self._reduce_first(root, points)
            for point in points:
                if recomputed := self._recomputed:
                    self.assume(recomputed.outer, point, self._kept(point))
                self._keep(self.value(root, point), point)

    def _points(self, store: Callable[[Dim], None] | None = None) -> Iterator[list[Point]]:
        """Loops over the tile, a register tile at a time."""
        arrangement, b = self._arrangement, self.builder
        # The transfers are awaited at this depth.
        self.floor = b.ordered("add", Type(DType.int64), b.index(0), b.index(0)).depth

        def inward(axes: Sequence[Nest], points: list[Point]) -> Iterator[list[Point]]:
            if not axes:
                yield points
                return
            axis, width = axes[0], self._tiling.width(axes[0])
            last = dims.ceildiv(self._tiling.tiled[axis].length, width) - 1
            trips = dims.ceildiv(self._box.positions(axis), width) if last != 0 else 1
            offsets = [lane(width)] if axis in arrangement.in_lanes else range(width)
            with b.loop(0, trips, last) as counter:
                places = [counter * width + offset for offset in offsets]
                yield from inward(axes[1:], [{**p, axis[0]: at} for p in points for at in places])
                if store and axis == arrangement.rows and self._tiling.strips > 1:
                    store(counter * width)

        yield from inward(arrangement.result.axes, [{}])
        if store and self._tiling.strips == 1:
            store(0)

    # Values

    def _places(self, node: Node, point: Point) -> tuple[Dim, ...]:
        return tuple(point[axis[0]] for axis in self._arrangement.axes_of(node))

    def index(self, index: Dim, point: Point) -> Dim:
        values: dict[Symbol, Dim] = {}
        for axis in self._arrangement.axes:
            if not dims.symbols(index).isdisjoint(axis):
                within = dims.unflatten(point[axis[0]], self._tiling.tiled[axis].extents)
                values |= {v: self._box.start(v) + at for v, at in zip(axis, within, strict=True)}
        return place(index, values)

    def _read(self, read: Read, point: Point) -> Value:
        b, arrangement = self.builder, self._arrangement
        stream = arrangement.operands[read]
        buffer, position = self._buffers[stream], self._position(stream, point)
        if arrangement.is_vector(read) or set(stream.axes) - set(arrangement.result.axes):
            word = b.load(buffer, position)
        else:
            with self.hoisted(position):
                word = b.load(buffer, position)
        return b.op("ne", b.bits(word, DType.int32), 0) if read.dtype is DType.bool else word

    def _position(self, stream: Stream, point: Point) -> Dim:
        pitches = self._tiling.pitches(stream)
        return dims.total(point[axis[0]] * pitch for axis, pitch in pitches.items())

    def _keep(self, value: Value, point: Point) -> None:
        result = self._arrangement.result
        self.builder.store(self._buffers[result], self._position(result, point), value)

    def _kept(self, point: Point) -> Value:
        result = self._arrangement.result
        return self.builder.load(self._buffers[result], self._position(result, point))

    # Reductions

    def _reduce_first(self, root: Node, points: Sequence[Point]) -> None:
        """Computes the reductions that these points fix, each for all of the points in one loop."""
        arrangement = self._arrangement
        for node in arrangement.formula.below(root):
            axes = arrangement.axes_of(node) if node in arrangement.reductions else None
            if axes is None or any(axis[0] not in points[0] for axis in axes):
                continue
            assert isinstance(node, Reduce)
            unknown = [point for point in points if not self.known(node, point)]
            if unknown:
                self.reduce_together(node, [{x[0]: at[x[0]] for x in axes} for at in unknown])

    def _reduce(self, node: Reduce, points: Sequence[Point]) -> list[Value]:
        if not node.variables:
            return [self.value(node.operands[0], point) for point in points]
        b, axis = self.builder, self._arrangement.reductions[node]
        is_across = axis in self._arrangement.in_lanes
        continues = node is self._arrangement.principal and self._tiling.chunks > 1
        in_place = continues and not is_across and axis.size <= _LONGEST_PLAIN_SUM
        if is_across:
            totals = self._across(node, points)
        else:
            neutral = self._neutral(node, b.lanes_of(*points[0].values()))
            sums = [b.variable(self._kept(point) if in_place else neutral) for point in points]
            for position in self._steps(node):
                self._advance(node, sums, points, position)
            totals = [each.get() for each in sums]
        if not continues or in_place:
            return totals
        pairs = zip(points, totals, strict=True)
        return [self.combine(node)(self._kept(point), total) for point, total in pairs]

    def _steps(self, node: Reduce) -> Iterator[Dim]:
        """Half a round may go before the loop and half after, to hide the moving of the sums."""
        b, axis = self.builder, self._arrangement.reductions[node]
        count, unrolled = self._box.positions(axis), self._unrolling[axis]
        peeled = unrolled // 2 if is_long(node) and dims.interval(count)[0] >= unrolled else 0
        rounds, rest = count // unrolled - bool(peeled), count % unrolled
        if (
            axis.size % unrolled == self._tiling.tiled[axis].length % unrolled == 0
            and len(axis) == 1
        ):
            rest = 0
        yield from range(peeled)
        for counter in b.range(rounds):
            first = peeled + counter * unrolled
            yield first
            if not isinstance(counter, int):
                b.effect("read_ahead")
            yield from (first + at for at in range(1, unrolled))
        for counter in b.range(rest, unrolled=True):
            yield peeled + rounds * unrolled + counter
        yield from (count - peeled + at for at in range(peeled))

    def _across(self, node: Reduce, points: Sequence[Point]) -> list[Value]:
        b, lanes, axis = self.builder, self._arrangement.lanes, self._arrangement.reductions[node]
        count, wide = self._box.positions(axis), self._unrolling[axis] * lanes
        whole, rest = count // wide * wide, count % wide
        tail = -(-rest // lanes) * lanes if isinstance(rest, int) else lanes
        runs = (0, count // wide, wide, False), (whole, dims.ceildiv(rest, tail or 1), tail, True)
        combine, parts = reductions.COMBINE[node.kind].name, []
        for start, trips, width, is_tail in (run for run in runs if run[1] != 0):
            sums = [b.variable(self._neutral(node, width)) for _ in points]
            for counter in b.range(trips):
                position = start + counter * width + lane(width)
                inside = b.holds(count - 1 - position) if is_tail else None
                self._advance(node, sums, points, position, inside)
            parts.append([b.pure("fold", Type(node.dtype), x.get(), detail=combine) for x in sums])
        return [functools.reduce(self.combine(node), own) for own in zip(*parts, strict=True)]

    def _advance(
        self,
        node: Reduce,
        sums: Sequence[Variable],
        points: Sequence[Point],
        position: Dim,
        inside: Value | None = None,
    ) -> None:
        points = [{**point, self._arrangement.reductions[node][0]: position} for point in points]
        self._reduce_first(node.operands[0], points)
        for total, point in zip(sums, points, strict=True):
            self.step(node, total, point, inside)

    def _neutral(self, node: Reduce, lanes: int) -> Value:
        return self.builder.constant(reductions.neutral(node.kind, node.dtype), node.dtype, lanes)

    def combine(self, node: Reduce) -> Callable[[Value, Value], Value]:
        op = reductions.COMBINE[node.kind]
        return lambda *pair: self._apply(op, node.dtype, pair)
