"""Writes a nest's loops, and has each stage's own schedule write the code inside them."""

import functools
from collections.abc import Iterator, Mapping, Sequence

from eggfuse.egraph.operators import sources
from eggfuse.egraph.term import Role, Term
from eggfuse.extract.plan import further_result
from eggfuse.lower.ir.code import MAIN, Type, Value
from eggfuse.lower.schedule.nests import memory
from eggfuse.lower.schedule.nests.pieces import Piece, Runs, Tiles
from eggfuse.lower.schedule.nests.tiling import Buffer, Gate, Nest, Phase, Tile
from eggfuse.lower.schedule.signature import Signature
from eggfuse.runtime import dims
from eggfuse.runtime.dims import Dim, Symbol
from eggfuse.runtime.types import DType

Pointers = Mapping[Term, Value]  # to where each buffer's box starts


class Writer:
    """With several groups of chunks, one launch accumulates and a second `finishes`."""

    def __init__(
        self, nest: Nest, tiles: Sequence[Tile], finishes: bool, signature: Signature
    ) -> None:
        self._nest, self._tiles, self._finishes = nest, tiles, finishes
        self._signature, self._b = signature, signature.builder
        self._result, self._most = signature.result, signature.scratch_bytes
        signature.streams = False
        sizes = (memory.lasting(nest, tile.before)[1] for tile in tiles)
        self._state = functools.reduce(dims.maximum, sizes)

    def task(self) -> None:
        signature, nest = self._signature, self._nest
        groups = 1 if self._finishes else self._nest.groups
        number, group = signature.task // groups, signature.task % groups
        counters = dims.unflatten(number, nest.tasks)
        for each, counter in zip(nest.parallel, counters, strict=True):
            self._count(each.tiles, counter)
        starts, size = memory.lasting(nest, nest.packing)
        self._packed = self._typed(signature.scratch(DType.uint8, size), starts)
        own = signature.scratch(DType.uint8, self._state) if self._finishes else None
        if nest.hoisting:
            left, shares = nest.grid[-1] - counters[-1], nest.hoisting.shares
            for _ in self._b.only_if(self._b.holds(left - 1)):
                self._run(nest.packing, {})
            for turn in self._b.range(dims.ceildiv(left, shares)):
                self._count(nest.parallel[-1].tiles, counters[-1] + turn * shares)
                self._tile(number, group, own)
        else:
            self._tile(number, group, own)
        signature.result, signature.scratch_bytes = self._result, self._most

    def _tile(self, number: Dim, group: Dim, own: Value | None) -> None:
        for tile in self._tiles:
            for _ in self._within(tile.piece):
                self._bind(tile.after.values)
                totals = self._totals(tile, own or self._shared(number, group))
                self._run(tile.before, totals)
                if tile.merge and self._finishes:
                    for other in self._b.range(self._nest.groups):
                        found = self._totals(tile, self._shared(number, other)).values()
                        theirs = list(tile.merge.buffers)[len(totals) : 2 * len(totals)]
                        self._run(tile.merge, {**totals, **dict(zip(theirs, found, strict=True))})
                elif self._nest.chunked:
                    self._chunks(self._nest.chunked.tiles, tile, group, totals)
                if self._finishes:
                    self._run(tile.after, totals)

    def _shared(self, tile: Dim, group: Dim) -> Value:
        """One group's accumulators, in memory that lasts from one launch to the next."""
        size = dims.product(self._nest.grid) * self._nest.groups * self._state
        every = sources.input_(name="accumulators", dtype=DType.uint8, shape=(size,))
        start = (tile * self._nest.groups + group) * self._state
        return self._b.offset(self._signature.operand(every), start)

    def _totals(self, tile: Tile, base: Value) -> dict[Term, Value]:
        return self._typed(base, memory.lasting(self._nest, tile.before)[0])

    def _typed(self, base: Value, starts: Mapping[Term, Dim]) -> dict[Term, Value]:
        b = self._b
        return {
            x: b.pure("bitcast", Type(x.dtype, 1, MAIN), b.offset(base, start))
            for x, start in starts.items()
        }

    def _chunks(self, axis: Tiles, tile: Tile, group: Dim, totals: Pointers) -> None:
        """Those that are deferred have a second turn."""
        b, runs = self._b, self._nest.runs
        first, stop = ((group + end) * axis.count // self._nest.groups for end in (0, 1))
        defers = any(len(gate.verdicts) > 1 for gate in (*tile.gates, *tile.fine_gates))
        for turn in b.range(1 + defers):
            with b.loop(first, stop, axis.count - 1) as counter:
                self._count(axis, counter)
                never = b.constant(False, DType.bool)
                due, deferred = self._judged(tile.gates, turn, never, totals, not runs)
                for _ in b.only_if(due):
                    if runs:
                        self._runs(runs, tile, counter, turn, deferred, totals)
                    for piece, phase in () if runs else tile.chunks:
                        for _ in self._within(piece):
                            self._bind(phase.values)
                            self._run(phase, totals)

    def _runs(
        self, runs: Runs, tile: Tile, chunk: Dim, turn: Dim, deferred: Value, totals: Pointers
    ) -> None:
        """A run ends at a granule that is not due, as the one after the chunk never is."""
        b, count, ((_, phase),) = self._b, runs.granules.count, tile.chunks
        first, stop = chunk * runs.most, dims.minimum((chunk + 1) * runs.most, count)
        start = b.variable(b.index(first))
        with b.loop(first, stop + 1, count) as at:
            due = b.variable(b.constant(False, DType.bool))
            for _ in b.only_if(b.op("lt", b.index(at), b.index(stop))):
                self._count(runs.granules, at)
                due.set(self._judged(tile.fine_gates, turn, deferred, totals, True)[0])
            for _ in b.only_if(b.op("xor", due.get(), True)):
                for _ in b.only_if(b.op("lt", start.get(), b.index(at))):
                    self._bind({**runs.values(b.name(start.get(), 0, count), at), **phase.values})
                    self._run(phase, totals)
                start.set(b.index(at + 1))

    def _judged(
        self, gates: Sequence[Gate], turn: Dim, outer: Value, totals: Pointers, is_finest: bool
    ) -> tuple[Value, Value]:
        """Whether the tile at hand is due on this turn; and whether it, or an `outer` one, is
        deferred. Unless it `is_finest`, a part of it may be deferred though it is not.
        """
        b, is_second = self._b, self._b.holds(turn - 1)

        def verdict(phase: Phase) -> Value:
            return b.load(self._run(phase, totals)[phase.parts[0].tensor])

        if not gates and turn == 0:
            return b.constant(True, DType.bool), outer
        skipped, deferred = b.variable(b.constant(False, DType.bool)), b.variable(outer)
        for piece, tests, verdicts in gates:
            for _ in self._within(piece) if tests else ():
                for table, recipe in tests.tables.items() if tests else ():
                    self._signature.internal[table] = self._signature.operand(recipe)
                skipped.set(verdict(verdicts[0]))
                for _ in b.only_if(b.op("xor", skipped.get(), True)) if verdicts[1:] else ():
                    deferred.set(b.op("or", outer, verdict(verdicts[1])))
                    for _ in b.only_if(b.op("and", is_second, deferred.get())):
                        skipped.set(verdict(verdicts[2]))
        is_off_turn = b.op("xor", deferred.get(), is_second)
        is_off_turn = is_off_turn if is_finest else b.op("and", is_off_turn, deferred.get())
        return b.op("xor", b.op("or", skipped.get(), is_off_turn), True), deferred.get()

    def _count(self, axis: Tiles, counter: Dim) -> None:
        self._bind(dict.fromkeys(dims.symbols(axis.counter), counter))

    def _within(self, piece: Piece | None) -> Iterator[None]:
        b = self._b
        for _ in b.only_if(b.holds(piece.guard if piece else 0)):
            # Through a variable, so that no division by a length is hoisted to where that is 0.
            for symbol, value in piece.values.items() if piece else ():
                b.bind(symbol, b.variable(b.index(value)).get())
            yield

    def _bind(self, values: Mapping[Symbol, Dim]) -> None:
        for symbol, value in values.items():
            self._b.bind(symbol, self._b.index(value))

    def _run(self, phase: Phase, placed: Pointers) -> dict[Term, Value]:
        b, signature, nest = self._b, self._signature, self._nest
        placed = {**placed, **self._packed}
        floor, (starts, size) = signature.scratch_bytes, memory.offsets(nest, phase, placed)
        pointers = {**placed, **self._typed(signature.scratch(DType.uint8, size), starts)}
        for tensor, place in phase.results.items():
            whole = (
                signature.operand(further_result(place, tensor.dtype)) if place else self._result
            )
            pointers[tensor] = b.offset(whole, _corner(phase.buffers[tensor]))
        top = signature.scratch_bytes
        for tensor, kernel, schedule, _ in phase.parts:
            signature.result = pointers[tensor]
            if kernel.body.op.role is Role.WHOLE:
                for rows, x in zip(kernel.body.operands, kernel.parameters, strict=True):
                    signature.internal[rows] = pointers[x]
            else:
                # A stage addresses whole tensors, of which only their boxes exist.
                for x in filter(pointers.__contains__, kernel.parameters):
                    signature.internal[x] = b.offset(pointers[x], -_corner(phase.buffers[x]))
            with b.sealed():
                for signature.task in b.range(schedule.tasks):
                    schedule.emit(signature)
            self._most = dims.maximum(self._most, nest.largest(signature.scratch_bytes))
            signature.scratch_bytes = top
        signature.scratch_bytes = floor
        return pointers


def _corner(buffer: Buffer) -> Dim:
    order = buffer.layout.axes(len(buffer.box))
    return dims.flatten([buffer.box[a].start for a in order], [buffer.pitches[a] for a in order])
