"""A nest as data: which axes are tiled, and which stages run for a tile and for each chunk."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from eggfuse.egraph.alternatives import ROW_MAJOR, Layout, Scheduling
from eggfuse.egraph.operators import sources
from eggfuse.egraph.term import Role, Term, subterms
from eggfuse.extract.plan import Kernel
from eggfuse.lower.machine import PAGE_BYTES
from eggfuse.lower.schedule import contraction, loops, ordering
from eggfuse.lower.schedule.nests import bounds, masks, partials, stages
from eggfuse.lower.schedule.nests.bounds import Bounds, Box, Run, Unbounded
from eggfuse.lower.schedule.nests.partials import Accumulator
from eggfuse.lower.schedule.nests.stages import Stage
from eggfuse.lower.schedule.schedule import Schedule, Setting, best_of
from eggfuse.runtime import dims
from eggfuse.runtime.abi import CACHE_LINE
from eggfuse.runtime.dims import Dim, Shape, Symbol
from eggfuse.runtime.types import DType

TURN = dims.symbol("chunk.turn", 0, 1)  # the chunks that were deferred have the second

_GENERATORS = (ordering.propose, contraction.propose, loops.propose)


class Piece(NamedTuple):
    """The tiles of an axis that have one length: the whole ones, or the last."""

    run: Run
    guard: Dim  # at least 0 for just these tiles
    values: Mapping[Symbol, Dim]  # of the symbols in the run, from the axis's counter
    repeats: int  # at the example's sizes


@dataclass(frozen=True)
class Tiles:
    """An axis of `extent`, cut into tiles of `length`."""

    name: str
    extent: Dim
    length: int

    @property
    def count(self) -> Dim:
        return dims.ceildiv(self.extent, self.length)

    @property
    def counter(self) -> Dim:
        return dims.symbol(f"{self.name}.tile", 0, self.count - 1)

    @functools.cached_property
    def pieces(self) -> list[Piece]:
        name, size, length, counter = self.name, self.extent, self.length, self.counter
        whole, rest = size // length, size % length
        repeats, spare = divmod(dims.example(size), length)
        if rest == 0:
            return [Piece(Run(counter * length, length), 0, {}, repeats)]
        if isinstance(size, int):
            number = dims.symbol(f"{name}.whole", 0, whole - 1)
            runs, values = (
                (Run(number * length, length), Run(size - rest, rest)),
                [(number, counter)],
            )
        else:
            # Symbols with these bounds let every index be seen to stay in range.
            start = dims.symbol(f"{name}.start", 0, size - length)
            short = dims.symbol(f"{name}.rest", 1, dims.minimum(size, length), spare or length // 2)
            runs = Run(start, length), Run(size - short, short)
            values = [(start, counter * length), (short, rest)]
        named = [dict.fromkeys(symbol.symbols, value) for symbol, value in values]
        return [
            Piece(runs[0], whole - 1 - counter, named[0], repeats),
            Piece(runs[1], counter - whole, named[1] if named[1:] else {}, int(spare > 0)),
        ]

    @property
    def counters(self) -> frozenset[Symbol]:
        """Those that number the tiles, if there is a known count of them."""
        return dims.symbols(self.pieces[0].run.start if isinstance(self.extent, int) else 0)

    def largest(self, size: Dim) -> Dim:
        """The most that a size which grows with the last tile's can be."""
        short = dims.symbols(self.pieces[-1].run.length)
        return dims.substitute(size, dict.fromkeys(short, self.length))


class Parallel(NamedTuple):
    """An axis whose tiles are independent."""

    tiles: Tiles
    axes: Sequence[int]  # in each result


class Chunked(NamedTuple):
    """An axis that some stages reduce, and whose tiles they take in turn."""

    tiles: Tiles
    split: partials.Split
    axes: Sequence[int | None]  # in each result that has it
    groups: int = 1  # tasks that share the chunks of one tile; a second launch merges theirs


class Buffer(NamedTuple):
    """Where a box of a tensor lies."""

    box: Box
    layout: Layout
    pitches: Shape  # the extents of its memory


class Part(NamedTuple):
    """A stage, for one box of its result."""

    tensor: Term
    kernel: Kernel
    schedule: Schedule
    overwritable: Sequence[Term]  # tensors that it reads only where it writes


class Phase(NamedTuple):
    """Stages that run in turn."""

    parts: list[Part]
    buffers: dict[Term, Buffer]
    values: Mapping[Symbol, Dim]  # of the symbols that its boxes bring in
    results: Mapping[Term, int]  # its tensors that are the kernel's results


class Chunk(NamedTuple):
    piece: Piece
    phase: Phase
    tests: masks.Tests | None = None
    verdicts: Sequence[Phase] = ()  # that it is to be skipped on this turn; and if it was deferred


class Tile(NamedTuple):
    """All that runs for the tiles of one piece."""

    piece: Piece | None
    before: Phase
    chunks: list[Chunk]
    merge: Phase | None  # of one group's accumulators
    after: Phase


@dataclass(frozen=True)
class Nest:
    kernel: Kernel
    results: Sequence[tuple[Term, Layout]]
    parallel: Sequence[Parallel]  # all but the last have tiles of 1
    chunked: Chunked | None
    layouts: Callable[[Stage], Layout]
    in_cache: bool
    outer: Setting

    @property
    def axes(self) -> list[Tiles]:
        return [each.tiles for each in self.parallel] + (
            [self.chunked.tiles] if self.chunked else []
        )

    @property
    def grid(self) -> Shape:
        return tuple(each.tiles.count for each in self.parallel)

    @functools.cached_property
    def setting(self) -> Setting:
        """For the stages, which run on one thread and without a launch."""
        machine, parameters = self.outer.machine, self.kernel.parameters
        rates = dataclasses.replace(machine.rates, launch=40, barrier=40, task=20)
        return dataclasses.replace(
            self.outer,
            machine=dataclasses.replace(machine, rates=rates),
            threads=1,
            weight_bytes=sum(dims.example(x.type.bytes) for x in parameters if x.is_constant),
            in_cache=self.in_cache,
            counters=frozenset().union(*(tiles.counters for tiles in self.axes)),
        )

    def largest(self, size: Dim) -> Dim:
        return functools.reduce(lambda x, tiles: tiles.largest(x), self.axes, size)

    def tiles(self, every: bool) -> list[Tile]:
        """Without `every` piece, only the whole tiles and chunks, which are enough to compare."""
        count = None if every else 1
        pieces: Sequence[Piece | None] = self.parallel[-1].tiles.pieces if self.parallel else [None]
        return [self._tile(f"t{at}", piece, count) for at, piece in enumerate(pieces[:count])]

    def _tile(self, name: str, piece: Piece | None, count: int | None) -> Tile:
        chunked = self.chunked
        runs = [each.tiles.pieces[0].run for each in self.parallel[:-1]]
        runs += [piece.run] if piece else []
        boxes = [list(bounds.whole(root.shape)) for root, _ in self.results]
        for each, run in zip(self.parallel, runs, strict=True):
            for box, axis in zip(boxes, each.axes, strict=True):
                box[axis] = run
        if chunked is None:
            wanted = dict(enumerate(zip(self.results, map(tuple, boxes), strict=True)))
            return Tile(piece, Phase([], {}, {}, {}), [], None, self._finish(name, wanted, []))
        accumulators = chunked.split.accumulators
        totals = [each.tensor for each in accumulators]
        pairs = zip(chunked.split.results, self.results, boxes, strict=True)
        wanted = {at: ((x, layout), tuple(box)) for at, (x, (_, layout), box) in enumerate(pairs)}
        late = {at: each for at, each in wanted.items() if chunked.axes[at] is None}
        after = self._finish(name, late, accumulators)
        kept = {x: after.buffers[x] for x in totals}
        chunks = []
        for number, own in enumerate(chunked.tiles.pieces[:count]):
            along = {
                at: (result, (*box[:place], own.run, *box[place + 1 :]))
                for at, (result, box) in wanted.items()
                if (place := chunked.axes[at]) is not None
            }
            chunks.append(self._chunk(f"{name}c{number}", own, along, kept))
        merge = None
        if chunked.groups > 1:
            others = {stages.placeholder(f"other {x}", x): kept[x] for x in totals}
            merge = self._merging(f"{name}m", list(others), {**kept, **others}, {})
        before = self._phase(f"{name}b", partials.emptying(accumulators), kept)
        return Tile(piece, before, chunks, merge, after)

    def _finish(self, name: str, wanted: "_Wanted", totals: Sequence[Accumulator]) -> Phase:
        inner, last = stages.cut([result for result, _ in wanted.values()], "t")
        return self._phase(name, [*inner, *last], *_in_results(wanted, last), totals)

    def _chunk(
        self, name: str, piece: Piece, wanted: "_Wanted", kept: Mapping[Term, Buffer]
    ) -> Chunk:
        assert self.chunked
        accumulators = self.chunked.split.accumulators
        sums = [each.partial(piece.run) for each in accumulators]
        phase = self._merging(name, sums, kept, wanted)
        if wanted or Scheduling.SKIP not in self.kernel.allows:
            return Chunk(piece, phase)
        formulas = {
            each.tensor: self.setting.formula_of(bounds.part_of(partial, kept[each.tensor].box))
            for each, partial in zip(accumulators, sums, strict=True)
        }
        peak, (first, *others) = None, {each.peak or each.tensor for each in accumulators}
        if (
            not others
            and any(x.peak for x in accumulators)
            and not any(x.missing for x in accumulators)
        ):
            peak = formulas[first], bounds.part_of(first, kept[first].box).amin()
        tests = masks.tests_of(list(formulas.values()), peak, self.setting.counters)
        if tests is None:
            return Chunk(piece, phase)
        skips = [tests.discarded]
        if tests.deferred and tests.negligible:
            is_second = sources.full(value=TURN, dtype=DType.int64, shape=()) > 0
            skips = [tests.discarded | (tests.deferred ^ is_second), tests.negligible]
        verdicts = ([stages.plain(stages.placeholder("skip", x), x)] for x in skips)
        return Chunk(piece, phase, tests, [self._phase(f"{name}t", x, kept) for x in verdicts])

    def _merging(
        self, name: str, sums: Sequence[Term], given: Mapping[Term, Buffer], wanted: "_Wanted"
    ) -> Phase:
        """Merges partial results as they are computed, and computes the results that are wanted."""
        assert self.chunked
        updates, weights = partials.merged(self.chunked.split.accumulators, sums)
        roots = [result for result, _ in wanted.values()]
        inner, last = stages.cut(
            [*roots, *((x, ROW_MAJOR) for x in updates.values())], "c", weights
        )
        own, merges = last[: len(roots)], last[len(roots) :]
        merges = [stage._replace(tensor=x) for stage, x in zip(merges, updates, strict=True)]
        buffers, results = _in_results(wanted, own)
        return self._phase(name, [*inner, *own, *merges], {**given, **buffers}, results)

    def _phase(
        self,
        name: str,
        ordered: Sequence[Stage],
        given: Mapping[Term, Buffer],
        results: Mapping[Term, int] | None = None,
        totals: Iterable[Accumulator] = (),
    ) -> Phase:
        inferred = Bounds(name, self.setting, {x: each.box for x, each in given.items()})
        inferred.infer(ordered)
        buffers = dict(given)
        for total, _, _, peak, spread, _ in sorted(totals, key=lambda each: not each.peak):
            inferred.settle(total)
            if peak and spread:
                inferred.read(spread(peak).expand(total.shape), inferred.boxes[total])
            buffers[total] = self._buffer(inferred.boxes[total], ROW_MAJOR, total)
        whole = [stage for stage in ordered if stage.body.op.role is Role.WHOLE]
        dense = {x for stage in whole for x in (stage.tensor, *stage.body.operands)}
        for stage in ordered:
            box = inferred.boxes[stage.tensor]
            if stage.tensor in dense:
                buffers[stage.tensor] = Buffer(box, ROW_MAJOR, bounds.lengths(box))
            elif stage.tensor not in buffers:
                buffers[stage.tensor] = self._buffer(box, self.layouts(stage), stage.tensor)
        parts = [self._part(stage, buffers) for stage in ordered]
        return Phase(parts, buffers, inferred.values, results or {})

    def _buffer(self, box: Box, layout: Layout, tensor: Term) -> Buffer:
        pitches = list(map(self.largest, bounds.lengths(box)))
        long = [axis for axis in layout.axes(len(box)) if pitches[axis] != 1]
        if long[1:] and pitches[long[-1]] * tensor.dtype.size % (PAGE_BYTES // 2) == 0:
            pitches[long[-1]] += CACHE_LINE // tensor.dtype.size  # or rows would share cache sets
        return Buffer(box, layout, tuple(pitches))

    def _part(self, stage: Stage, buffers: Mapping[Term, Buffer]) -> Part:
        own, layouts = buffers[stage.tensor], dict(zip(*self.kernel[1:3], strict=True))
        if stage.body.op.role is Role.WHOLE:
            (x,), axis = stage.body.operands, stage.body.attrs.get("axis", stage.body.ndim - 1)
            box = buffers[x].box
            if box[:axis] + box[axis + 1 :] != own.box[:axis] + own.box[axis + 1 :]:
                raise Unbounded
            rows = stages.placeholder(str(x), bounds.part_of(x, box))
            kernel = Kernel(stage.body.with_operands([rows]), (rows,), (ROW_MAJOR,), ROW_MAJOR)
            return Part(stage.tensor, kernel._replace(parameters=(x,)), self._schedule(kernel), ())
        body = bounds.part_of(stage.body, own.box)
        read = tuple(x for x in subterms([body]) if x.op.role is Role.SOURCE)
        kernel = Kernel(
            body,
            read,
            tuple(buffers[x].layout if x in buffers else layouts.get(x, ROW_MAJOR) for x in read),
            own.layout,
            pitches=(*(buffers[x].pitches if x in buffers else x.shape for x in read), own.pitches),
        )
        spare = [x for x in kernel._replace(body=stage.body).overwritable if buffers.get(x) == own]
        return Part(stage.tensor, kernel, self._schedule(kernel), spare)

    def _schedule(self, kernel: Kernel) -> Schedule:
        setting = self.setting
        weights = setting.bandwidth(setting.weight_bytes)
        key = kernel, setting.machine, setting.in_cache, weights, setting.counters
        if key not in setting.stages:
            setting.stages[key] = best_of(_GENERATORS, kernel, setting)
        if (found := setting.stages[key]) is None:
            raise Unbounded
        return found


_Wanted = Mapping[int, tuple[tuple[Term, Layout], Box]]  # some of the results, by their places


def _in_results(
    wanted: _Wanted, last: Sequence[Stage]
) -> tuple[dict[Term, Buffer], dict[Term, int]]:
    buffers = {
        stage.tensor: Buffer(box, stage.layout, stage.tensor.shape)
        for stage, (_, box) in zip(last, wanted.values(), strict=True)
    }
    return buffers, dict(zip(buffers, wanted, strict=True))
