"""Lists the few nests that are worth pricing for a kernel: their tiles, chunks and layouts."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from eggfuse.egraph.alternatives import Layout, Scheduling
from eggfuse.egraph.operators import contractions, indexing, reductions, winograd
from eggfuse.egraph.term import Role, Term, subterms
from eggfuse.extract.holding import BULGE, at_large
from eggfuse.extract.plan import Kernel
from eggfuse.lower.schedule.nests import partials, stages
from eggfuse.lower.schedule.nests.bounds import Unbounded
from eggfuse.lower.schedule.nests.pieces import Runs, Tiles
from eggfuse.lower.schedule.nests.stages import HEAVY, Axes, Stage
from eggfuse.lower.schedule.nests.tiling import Chunked, Hoisting, Nest, Parallel
from eggfuse.lower.schedule.schedule import Setting
from eggfuse.rules.algebra.axes import along
from eggfuse.runtime import dims
from eggfuse.runtime.dims import Dim
from eggfuse.runtime.types import DType

_MOST_STAGES = 24
_MOST_BANDED = 6  # stages, where tiling could only save some trips to memory
_BANDS_TRIED = 3  # as some lengths cut through a stage's own tiles
_TALL = (32, 64)  # tiles, where fewer rows would fit the cache but would starve a product
_CHUNKS = (256, 1024)
_SMALL_CHUNK, _SMALL_TILE = 128, 64  # which stay in L1
_MASKED_CHUNK, _MASKED_TILE, _GRANULE = 256, 32, 16  # which follow a mask's edge closely
_LEAST_MASKED = 512  # positions, below which testing a mask would save too little
_LEAST_COUNTED = 96  # the same, for a mask that reads no tensor
_LEAST_CHUNK = 32
_TILE_VECTORS = 4
_PACKING_TILES = 0.15  # what packing the factors takes, as a share of one tile
_GROUPS_A_THREAD = 2

Axis = tuple[Dim, Sequence[int]]  # an extent, and where each result has it
Members = dict[Term, list[int]]  # for each stage's value, its axes that go with one of the anchor's


class _Linked(NamedTuple):
    """The axes of the largest stage."""

    axes: list[Axis]  # that the results have too
    members_of: dict[int, Members]  # by their places in the first result
    chunkable: list[tuple[Dim, Members]]  # that some stage reduces
    rows: Axis | None


def masked_factors(product: Term) -> list[Term]:
    def is_large(x: Term) -> bool:
        return x.ndim > 1 and min(map(at_large, x.shape[-2:])) >= _LEAST_MASKED

    masks = {x for x in subterms([product]) if x.dtype is DType.bool and is_large(x)}
    return [x for x in product.operands if is_large(x) and not masks.isdisjoint(subterms([x]))]


def bulges(term: Term, kernel: Kernel, setting: Setting) -> bool:
    results = max(at_large(root.type.bytes) for root, _ in kernel.results)
    least = max(setting.room.cached + 1, BULGE // 2 * results)
    return at_large(term.type.bytes) >= least


def _power_of_two(most: float) -> int:
    return 1 << max(math.floor(math.log2(most)), 0)


class Candidates:
    def __init__(self, kernel: Kernel, setting: Setting, skipping: bool) -> None:
        """If `skipping`, the kernel is a product with a masked factor."""
        self._skipping = skipping
        self._kernel, self.setting, self._cache = kernel, setting, setting.machine.l2_bytes
        roots, layouts = zip(*kernel.results, strict=True)
        self._results = list(map(stages.unviewed, stages.spelled_out(roots), layouts))
        products = [x for x in subterms(roots) if x.op is contractions.matmul and skipping]
        factors = [x for each in products for x in masked_factors(each)]
        self._inner, self._last = stages.cut(self._results, "t", factors[:1])
        sizes = {stage.value: at_large(stage.value.type.bytes) for stage in self._inner}
        self._anchor = max(sizes, key=sizes.__getitem__, default=kernel.body)
        self.size = sizes.get(self._anchor, 0)
        self._live = sum(sorted(sizes.values())[-2:])  # a stage's operand and its result
        self.is_wide = skipping or (
            Scheduling.STREAM in kernel.allows and bulges(self._anchor, kernel, setting)
        )
        self.most_scratch = self.size / BULGE
        if not self.is_wide:
            self.most_scratch = min(4 * self._cache, 0.75 * self._live)
        if setting.scratch_bytes < math.inf:  # it is set aside, and so costs nothing
            self.most_scratch = setting.scratch_bytes

    def nests(self) -> Iterator[Nest]:
        if not self._inner or len(self._inner) > _MOST_STAGES:
            return
        if self.is_wide:
            yield from self._streams()
        elif self._leaves_the_cache():
            yield from self._bands()

    @functools.cached_property
    def rows(self) -> Dim:
        """Of the largest stage, if the results have them too."""
        return self._linked.rows[0] if self._linked.rows else 1

    def of_a_compound(self, few_rows: bool) -> Iterator[Nest]:
        """The rows of its largest stage share their operands, and its other axes share none."""
        (axes, members_of, chunkable, rows), machine = self._linked, self.setting.machine
        outer = [_tiled(axis, 1, at) for at, axis in enumerate(x for x in axes if x is not rows)]
        *_, columns = self._anchor.shape
        itemsize = self._anchor.dtype.size
        row = dims.example(columns) * itemsize
        if rows is None:
            yield self._nest(outer, row)
            return
        if few_rows:
            for length in dict.fromkeys((1, rows[0] if isinstance(rows[0], int) else 1)):
                yield self._nest([*outer, _tiled(rows, length, len(outer))], row * length)
            return

        def tiled(length: int, chunk: int = 0, in_runs: bool = False) -> Iterator[Nest]:
            parallel = [*outer, _tiled(rows, length, len(outer))]
            *_, transposed = self._layouts(parallel, members_of)
            hoisting = self._hoisting(parallel)
            if not chunk:
                yield replace(
                    self._nest(parallel, row * length, None, transposed), hoisting=hoisting
                )
            for extent, members in chunkable if chunk else ():
                for chunked in self._chunked(parallel, extent, members, chunk, in_runs):
                    nest = self._nest(
                        parallel, length * min(chunk * itemsize, row), chunked, transposed
                    )
                    yield nest if chunked.groups > 1 else replace(nest, hoisting=hoisting)

        tile = _TILE_VECTORS * machine.lanes(self._anchor.dtype)
        if Scheduling.SKIP in self._kernel.allows and self._may_be_masked():
            yield from tiled(_MASKED_TILE, _MASKED_CHUNK, True)
        read = sum(dims.example(x.type.bytes) for x in self._kernel.parameters)
        tasks = math.prod(dims.example(each.tiles.extent) for each in outer)
        if min(read / tasks, 2 * row * _SMALL_TILE) > self._cache:
            yield from tiled(_CHUNKS[0], _CHUNKS[0])
        if isinstance(columns, int) and columns > _CHUNKS[0] * 2:
            yield from tiled(_SMALL_TILE, _SMALL_CHUNK)
        yield from tiled(tile)

    def _hoisting(self, parallel: Sequence[Parallel]) -> Hoisting | None:
        """A view's rows may lie far apart, and crowd into a few cache sets."""
        *outer, last = parallel
        factors, size = dict[Term, list[int | None]](), 0
        for *_, value, product in (*self._inner, *self._last):
            if product and product.op is contractions.matmul and product.shape == value.shape:
                owns = (self._linked.members_of[each.axes[0]].get(value, []) for each in outer)
                axes = [(along(product, own[0]) or [None])[-1] if own else None for own in owns]
                factor = product.operands[1]
                if factor.op is indexing.permute and factor.operands[0].mT is factor:
                    factor = factor.operands[0]
                size += dims.example(dims.product(factor.shape[-2:])) * factor.dtype.size
                if factor.operands and not factor.is_constant:
                    factors[factor] = axes
        count, threads = dims.example(last.tiles.count), self.setting.threads
        if not factors or count < 2 or size > self._cache:
            return None
        tasks = math.prod(dims.example(each.tiles.extent) for each in outer)

        def elapsed(shares: int) -> float:
            return math.ceil(tasks * shares / threads) * (
                math.ceil(count / shares) + _PACKING_TILES
            )

        return Hoisting(factors, min((1, threads, 2 * threads), key=elapsed))

    def _may_be_masked(self) -> bool:
        """Whether a term that is as large as the largest stage, and is no product, goes into it."""
        face, light = self._anchor.shape[-2:], set[Term]()
        terms = subterms([self._anchor])
        for term in terms:
            if term.op.role not in HEAVY and light.issuperset(term.operands):
                light.add(term)
        masks = [
            x
            for each in terms
            if each not in light and each.op.role not in HEAVY
            for x in each.operands
            if x in light and x.shape[-2:] == face
        ]
        reads = any(x.op.role is Role.SOURCE for x in subterms(masks))
        return bool(masks) and at_large(face[1]) >= (_LEAST_MASKED if reads else _LEAST_COUNTED)

    def _nest(
        self,
        parallel: Sequence[Parallel],
        live: float,
        chunked: Chunked | None = None,
        layouts: Callable[[Stage], Layout] = lambda stage: stage.layout,
    ) -> Nest:
        return Nest(self._kernel, self._results, parallel, chunked, layouts, live, self.setting)

    def _leaves_the_cache(self) -> bool:
        """Every tile reads all the weights, to spare what would have gone out to memory."""
        kernel, links = self._kernel, [x for x in self._inner if not _is_statistic(x)]
        if kernel.more or not links or len(self._inner) >= _MOST_BANDED:
            return False
        if kernel.body.op is winograd.to_tiles:
            return False  # it belongs with the product that reads it, which is much the larger link
        weights = sum(dims.example(x.type.bytes) for x in kernel.parameters if x.is_constant)
        least = min(dims.example(stage.value.type.bytes) for stage in links)
        is_static = all(x.type.is_static for x in (*kernel.parameters, self._anchor))
        return is_static and least >= max(self._cache * self.setting.threads, weights)

    def _bands(self) -> Iterator[Nest]:
        """Along the outermost axes of the result, with stages that fill about half of the cache."""
        ((root, layout),), threads = self._results, self.setting.threads
        axes = [(root.shape[a], [a]) for a in layout.axes(root.ndim) if root.shape[a] != 1]
        outer, main, unit = self._outermost(axes[:-1] or axes, self._live, self._cache)
        if main is None:
            return
        extent, ideal = dims.example(main[0]), self._cache / 2 / unit
        tasks = math.prod(dims.example(each.tiles.extent) for each in outer)

        def misfit(length: int) -> float:
            count = tasks * math.ceil(extent / length)
            idle = 8 * (-count % threads) / count
            return abs(math.log(length / ideal)) + idle + (extent % length > 0)

        lengths = {max(min(round(ideal), extent // 2), 1)}
        lengths.update(n for n in range(1, min(extent // 2, int(8 * ideal)) + 1) if extent % n == 0)
        for length in sorted(sorted(lengths), key=misfit)[:_BANDS_TRIED]:
            yield self._nest([*outer, _tiled(main, length, len(outer))], unit * length)

    @staticmethod
    def _outermost(
        axes: Sequence[Axis], size: float, room: float
    ) -> tuple[list[Parallel], Axis | None, float]:
        """The axes taken a place at a time, the one that then has room, and a place's bytes."""
        outer: list[Parallel] = []
        for place, axis in enumerate(axes, 1):
            size /= at_large(axis[0])
            if size <= room or place == len(axes):
                return outer, axis, size
            outer.append(_tiled(axis, 1, len(outer)))
        return outer, None, size

    @functools.cached_property
    def _linked(self) -> _Linked:
        every = [*self._inner, *self._last]
        linked, layout = Axes(every, self.setting), self._layout(self._anchor)
        shared: list[tuple[Axis, Members]] = []
        chunkable = []
        for axis in layout.axes(self._anchor.ndim):
            members = linked.with_(self._anchor, axis)
            if self._anchor.shape[axis] == 1:
                continue
            if any(own < 0 for axes in members.values() for own in axes):
                chunkable.append((self._anchor.shape[axis], members))
                continue
            # Where a view has split the axis, the first result has several.
            owns = sorted(members.get(self._last[0].value, ()))
            if sum(self._last[0].value.shape[x] == self._anchor.shape[axis] for x in owns) > 1:
                continue  # it meets itself, as in `h.T @ h`, so each tile would need all of it
            for own in owns:
                extent = self._last[0].value.shape[own]
                places = [own, *(_place(x.value, members, extent) for x in self._last[1:])]
                if None not in places and all(own != x[0][1][0] for x in shared):
                    shared.append(((extent, [x for x in places if x is not None]), members))
        axes = [axis for axis, _ in shared]
        last = self._anchor.ndim - 2
        rows = [axis for axis, members in shared if members.get(self._anchor) == [last]]
        members_of = {axis[1][0]: members for axis, members in shared}
        return _Linked(axes, members_of, chunkable, rows[-1] if rows else None)

    def _streams(self) -> Iterator[Nest]:
        axes, members_of, chunkable, _ = self._linked
        if not self._skipping:
            for parallel, live in self._tilings(axes, self.size, self._cache / 2, _TALL):
                for layouts in self._layouts(parallel, members_of) if parallel else ():
                    yield self._nest(parallel, live, None, layouts)
        for extent, members in chunkable:
            for parallel, live, chunked in self._chunkings(axes, extent, members):
                # A run's length varies, so vectors do better along the tile.
                for layouts in [*self._layouts(parallel, members_of)][-bool(chunked.runs) :]:
                    yield self._nest(parallel, live, chunked, layouts)

    def _layout(self, value: Term) -> Layout:
        return next(stage.layout for stage in self._inner if stage.value is value)

    def _tilings(
        self, axes: Sequence[Axis], size: float, room: float, tall: Sequence[int] = ()
    ) -> Iterator[tuple[list[Parallel], float]]:
        """Each with the bytes of one tile of the largest stage."""
        outer, main, unit = self._outermost(axes, size, room)
        if main is None:
            yield outer, unit
            return
        tasks = math.prod(dims.example(each.tiles.extent) for each in outer)
        fitting = _power_of_two(room / unit)
        wanted = math.ceil(2 * self.setting.threads / tasks) if self.setting.threads > 1 else 1
        shared = _power_of_two(max(dims.example(main[0]) / wanted, min(fitting, _TALL[0])))
        lengths = [min(fitting, shared)]
        if main is axes[-1] and tall and lengths[0] < tall[-1]:
            lengths = [n for n in (lengths[0], *tall) if n >= max(lengths[0], tall[0] // 2)]
        for length in dict.fromkeys(min(n, at_large(main[0])) for n in lengths):
            is_tiled = length < at_large(main[0])
            yield [*outer, *[_tiled(main, length, len(outer))] * is_tiled], unit * length

    def _chunkings(
        self, axes: Sequence[Axis], extent: Dim, members: Members
    ) -> Iterator[tuple[list[Parallel], float, Chunked]]:
        size, tried = at_large(extent), set()
        itemsize = self._anchor.dtype.size
        options = [(length, self._cache / 4, False) for length in _CHUNKS]
        options.append((_SMALL_CHUNK, _SMALL_CHUNK * _SMALL_TILE * itemsize, False))
        options *= not self._skipping
        if Scheduling.SKIP in self._kernel.allows:
            options.append((_MASKED_CHUNK, _MASKED_CHUNK * _MASKED_TILE * itemsize, True))
        for length, room, in_runs in options:
            ((parallel, live),) = self._tilings(axes, self.size / size * length, room)
            unit = live / length
            length = max(_power_of_two(room / unit), _LEAST_CHUNK)
            key = length, in_runs, tuple(each.tiles for each in parallel)
            if (length >= size and not in_runs) or key in tried:
                continue
            tried.add(key)
            for chunked in self._chunked(parallel, extent, members, length, in_runs):
                yield parallel, unit * length, chunked

    def _chunked(
        self,
        parallel: Sequence[Parallel],
        extent: Dim,
        members: Members,
        length: int,
        in_runs: bool,
    ) -> Iterator[Chunked]:
        """If the reductions can be split."""
        try:
            split, places = self._split(extent, members, length)
        except Unbounded:
            return
        threads, tiles = self.setting.threads, Tiles("chunk", extent, length)
        tasks = math.prod(dims.example(each.tiles.count) for each in parallel)
        selects = any(each.kind == partials.FIRST for each in split.accumulators)
        is_varying = in_runs and not all(isinstance(x.tiles.extent, int) for x in parallel)
        groups = math.ceil(_GROUPS_A_THREAD * threads / tasks) if tasks < threads else 1
        groups = 1 if selects or is_varying else min(groups, at_large(tiles.count))
        runs = Runs(Tiles("granule", extent, _GRANULE), length // _GRANULE)
        yield Chunked(tiles, split, places, groups, runs if in_runs else None)

    def _split(
        self, extent: Dim, members: Members, length: int
    ) -> tuple[partials.Split, list[int | None]]:
        reduced, carried = {}, {}
        for stage in (*self._inner, *self._last):
            axes = members.get(stage.value, [])
            if len(axes) > 1:
                raise Unbounded
            if axes and axes[0] >= 0:
                carried[stage.value] = axes[0]
            elif axes and stage.heavy:
                (operand, axis), *_ = stages.reduced_axes(stage.heavy)[~axes[0]]
                if operand.shape[axis] != extent:
                    raise Unbounded
                reduced[stage.heavy] = ~axes[0]
        roots = [root for root, _ in self._results]
        rescales = Scheduling.RESCALE in self._kernel.allows
        split = partials.split(roots, reduced, carried, extent, length, rescales)
        places = [_place(root, members, extent) for root in roots]
        for root, final, place in zip(roots, split.results, places, strict=True):
            # A value that is computed twice might be rounded in two ways, and differ from itself.
            again = place is None and not carried.keys().isdisjoint(subterms([final]))
            if again or (place is not None and final is not root):
                raise Unbounded
        return split, places

    def _layouts(
        self, parallel: Sequence[Parallel], members_of: dict[int, Members]
    ) -> Iterator[Callable[[Stage], Layout]]:
        """As the stages are; and with the tiled axis innermost, so that only tiles are packed."""
        yield lambda stage: stage.layout
        if not parallel or parallel[-1].tiles.length < self.setting.machine.lanes():
            return
        axes = members_of[parallel[-1].axes[0]].get(self._anchor, [])
        if len(axes) == 1 and any(
            x.heavy and x.heavy.op is contractions.matmul for x in self._inner
        ):
            shape = self._anchor.shape
            order = (*(axis for axis in range(len(shape)) if axis != axes[0]), axes[0])
            transposed = Layout.of(order, shape)
            if transposed != self._layout(self._anchor):
                yield lambda stage: transposed if stage.value.shape == shape else stage.layout


def _is_statistic(stage: Stage) -> bool:
    return bool(stage.heavy and stage.heavy.op is reductions.reduce)


def _tiled(axis: Axis, length: int, place: int) -> Parallel:
    return Parallel(Tiles(f"axis{place}", axis[0], length), axis[1])


def _place(value: Term, members: Members, extent: Dim) -> int | None:
    """The one axis of the value that is among the members, if it has just that extent."""
    axes = [axis for axis in members.get(value, ()) if axis >= 0 and value.shape[axis] == extent]
    return axes[0] if len(axes) == 1 else None
