"""A nest as data: which axes are tiled, and which stages run for a tile and for each chunk."""

import dataclasses
import functools
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from eggfuse.egraph.alternatives import ROW_MAJOR, Layout, Scheduling
from eggfuse.egraph.term import Role, Term, replace, subterms
from eggfuse.extract.plan import Kernel
from eggfuse.lower.machine import PAGE_BYTES
from eggfuse.lower.schedule.nests import bounds, masks, partials, stages
from eggfuse.lower.schedule.nests.bounds import Bounds, Box, Run, Unbounded
from eggfuse.lower.schedule.nests.partials import Accumulator
from eggfuse.lower.schedule.nests.pieces import Piece, Runs, Tiles
from eggfuse.lower.schedule.nests.stages import Stage
from eggfuse.lower.schedule.schedule import Schedule, Setting, best_of
from eggfuse.runtime import dims
from eggfuse.runtime.abi import CACHE_LINE
from eggfuse.runtime.dims import Dim, Shape, Symbol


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
    runs: Runs | None = None  # if a chunk is computed only in the runs that its mask leaves


class Hoisting(NamedTuple):
    """Factors that all tiles of the last axis read. A task packs them once, for several tiles."""

    factors: Mapping[Term, Sequence[int | None]]  # where each has the other parallel axes
    shares: int  # tasks that take those tiles in turn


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


class Gate(NamedTuple):
    """The tests of a chunk, or of a granule."""

    piece: Piece
    tests: masks.Tests | None
    verdicts: Sequence[Phase]  # one for each test


class Tile(NamedTuple):
    """All that runs for the tiles of one piece."""

    piece: Piece | None
    before: Phase
    chunks: list[Chunk]
    merge: Phase | None  # of one group's accumulators
    after: Phase
    gates: Sequence[Gate] = ()  # of the chunks
    fine_gates: Sequence[Gate] = ()  # of their granules

    @property
    def follows_pattern(self) -> bool:
        return any(gate.tests and gate.tests.is_pattern for gate in self.gates)


@dataclass(frozen=True)
class Nest:
    kernel: Kernel
    results: Sequence[tuple[Term, Layout]]
    parallel: Sequence[Parallel]  # all but the last have tiles of 1
    chunked: Chunked | None
    layouts: Callable[[Stage], Layout]
    live: float  # the bytes of a tile of its largest stage
    outer: Setting
    hoisting: Hoisting | None = None

    @property
    def axes(self) -> list[Tiles]:
        return [each.tiles for each in self.parallel] + (
            [self.chunked.tiles] if self.chunked else []
        )

    @property
    def runs(self) -> Runs | None:
        return self.chunked.runs if self.chunked else None

    @property
    def groups(self) -> int:
        return self.chunked.groups if self.chunked else 1

    @property
    def grid(self) -> Shape:
        return tuple(each.tiles.count for each in self.parallel)

    @property
    def tasks(self) -> Shape:
        """The grid, less the tiles that share a task."""
        return (*self.grid[:-1], self.hoisting.shares) if self.hoisting else self.grid

    @functools.cached_property
    def _packed(self) -> dict[Term, Term]:
        factors = self.hoisting.factors if self.hoisting else ()
        return {x: stages.placeholder(f"packed{at}", x) for at, x in enumerate(factors)}

    @functools.cached_property
    def packing(self) -> Phase:
        buffers = {}
        for factor, axes in self.hoisting.factors.items() if self.hoisting else ():
            box = list(bounds.whole(factor.shape))
            for each, axis in zip(self.parallel, axes, strict=False):
                if axis is not None:
                    box[axis] = each.tiles.pieces[0].run
            buffers[self._packed[factor]] = self._buffer(tuple(box), ROW_MAJOR, factor)
        copies = (stages.plain(tensor, factor) for factor, tensor in self._packed.items())
        return Phase([self._part(each, buffers, ()) for each in copies], buffers, {}, {})

    @functools.cached_property
    def setting(self) -> Setting:
        """For the stages, which run on one thread and without a launch."""
        machine, parameters = self.outer.machine, self.kernel.parameters
        axes = [*self.axes, *([self.runs.granules] if self.runs else [])]
        rates = dataclasses.replace(machine.rates, launch=40, barrier=40, task=20)
        if self.live <= machine.l1_bytes:
            rates = dataclasses.replace(rates, l2=rates.loads * machine.vector_bytes)
        return dataclasses.replace(
            self.outer,
            machine=dataclasses.replace(machine, rates=rates),
            threads=1,
            weight_bytes=sum(dims.example(x.type.bytes) for x in parameters if x.is_constant),
            in_cache=self.live <= machine.l2_bytes,
            counters=frozenset().union(*(tiles.counters for tiles in axes)),
        )

    def largest(self, size: Dim) -> Dim:
        size = self.runs.largest(size) if self.runs else size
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
            return Tile(piece, Phase([], {}, {}, {}), [], None, self._finish(name, wanted))
        accumulators = chunked.split.accumulators
        totals = [each.tensor for each in accumulators]
        pairs = zip(chunked.split.results, self.results, boxes, strict=True)
        wanted = {at: ((x, layout), tuple(box)) for at, (x, (_, layout), box) in enumerate(pairs)}
        late = {at: each for at, each in wanted.items() if chunked.axes[at] is None}
        after = self._finish(name, late, accumulators, chunked.split.factors)
        kept = {x: after.buffers[x] for x in totals}
        pieces, chunks = chunked.tiles.pieces[:count], []
        skips = len(late) == len(wanted) and Scheduling.SKIP in self.kernel.allows
        gates = self._gates(f"{name}g", pieces, kept) if skips else []
        fine: Sequence[Gate] = ()
        if chunked.runs:
            is_first = not piece or piece is self.parallel[-1].tiles.pieces[0]
            # A last tile of one row shows no pattern, and needs none.
            if is_first and not any(gate.tests and gate.tests.is_pattern for gate in gates):
                raise Unbounded
            fine = [] if count else self._gates(f"{name}f", chunked.runs.granules.pieces, kept)
            pieces = [Piece(chunked.runs.run, 0, {}, dims.example(chunked.tiles.count))]
        for number, own in enumerate(pieces):
            along = {
                at: (result, (*box[:place], own.run, *box[place + 1 :]))
                for at, (result, box) in wanted.items()
                if (place := chunked.axes[at]) is not None
            }
            sums = [each.partial(own.run) for each in accumulators]
            chunks.append(Chunk(own, self._merging(f"{name}c{number}", sums, kept, along)))
        merge = None
        if chunked.groups > 1:
            others = {stages.placeholder(f"other {x}", x): kept[x] for x in totals}
            merge = self._merging(f"{name}m", list(others), {**kept, **others}, {})
        before = self._phase(f"{name}b", partials.emptying(accumulators), kept)
        return Tile(piece, before, chunks, merge, after, gates, fine)

    def _finish(
        self,
        name: str,
        wanted: "_Wanted",
        totals: Sequence[Accumulator] = (),
        factors: Sequence[Term] = (),
    ) -> Phase:
        inner, last = stages.cut([result for result, _ in wanted.values()], "t", factors)
        return self._phase(name, [*inner, *last], *_in_results(wanted, last), totals)

    def _gates(self, name: str, pieces: Sequence[Piece], kept: Mapping[Term, Buffer]) -> list[Gate]:
        """None, if there is no mask to test."""
        gates = []
        for number, piece in enumerate(pieces):
            tests = self._tests(piece.run, kept)
            verdicts = [
                self._phase(
                    f"{name}{number}", [stages.plain(stages.placeholder("skip", x), x)], kept
                )
                for x in filter(None, tests[:3] if tests else ())
            ]
            gates.append(Gate(piece, tests, verdicts))
        return gates if any(gate.tests for gate in gates) else []

    def _tests(self, run: Run, kept: Mapping[Term, Buffer]) -> masks.Tests | None:
        assert self.chunked
        accumulators = self.chunked.split.accumulators
        if any(each.kind == partials.FIRST for each in accumulators):
            return None
        sums = [each.partial(run) for each in accumulators]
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
        return masks.tests_of(list(formulas.values()), peak, self.setting.counters)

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
        if self._packed:
            ordered = [x._replace(body=replace(x.body, self._packed)) for x in ordered]
            given = {**given, **self.packing.buffers}
        inferred = Bounds(name, self.setting, {x: each.box for x, each in given.items()})
        inferred.infer(ordered)
        buffers = dict(given)
        for total, kind, _, peak, spread, _ in sorted(totals, key=lambda each: not each.peak):
            inferred.settle(total)
            if kind == partials.FIRST:  # its values and places are updated together
                inferred.boxes[total] = (*inferred.boxes[total][:-1], Run(0, total.shape[-1]))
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
        parts = [self._part(stage, buffers, results or ()) for stage in ordered]
        return Phase(parts, buffers, inferred.values, results or {})

    def _buffer(self, box: Box, layout: Layout, tensor: Term) -> Buffer:
        pitches = list(map(self.largest, bounds.lengths(box)))
        long = [axis for axis in layout.axes(len(box)) if pitches[axis] != 1]
        if long[1:] and pitches[long[-1]] * tensor.dtype.size % (PAGE_BYTES // 2) == 0:
            pitches[long[-1]] += CACHE_LINE // tensor.dtype.size  # or rows would share cache sets
        return Buffer(box, layout, tuple(pitches))

    def _part(self, stage: Stage, buffers: Mapping[Term, Buffer], results: Container[Term]) -> Part:
        own, layouts = buffers[stage.tensor], dict(zip(*self.kernel[1:3], strict=True))
        if stage.body.op.role is Role.WHOLE:
            given, axis = stage.body.operands, stage.body.attrs.get("axis", stage.body.ndim - 1)
            boxes = [own.box, *(buffers[x].box for x in given)]
            if len({box[:axis] + box[axis + 1 :] for box in boxes}) > 1:
                raise Unbounded
            rows = tuple(
                stages.placeholder(str(x), bounds.part_of(x, buffers[x].box)) for x in given
            )
            kernel = Kernel(
                stage.body.with_operands(rows), rows, (ROW_MAJOR,) * len(rows), ROW_MAJOR
            )
            return Part(stage.tensor, kernel._replace(parameters=given), self._schedule(kernel), ())
        body = bounds.part_of(stage.body, own.box)
        read = tuple(x for x in subterms([body]) if x.op.role is Role.SOURCE)
        kernel = Kernel(
            body,
            read,
            tuple(buffers[x].layout if x in buffers else layouts.get(x, ROW_MAJOR) for x in read),
            own.layout,
            pitches=(*(buffers[x].pitches if x in buffers else x.shape for x in read), own.pitches),
            in_scratch=tuple(x in buffers and x not in results for x in (*read, stage.tensor)),
        )
        spare = [x for x in kernel._replace(body=stage.body).overwritable if buffers.get(x) == own]
        return Part(stage.tensor, kernel, self._schedule(kernel), spare)

    def _schedule(self, kernel: Kernel) -> Schedule:
        setting = self.setting
        weights = setting.bandwidth(setting.weight_bytes)
        key = kernel, setting.machine, setting.in_cache, weights, setting.counters
        if key not in setting.stages:
            setting.stages[key] = best_of(setting.generators, kernel, setting)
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
