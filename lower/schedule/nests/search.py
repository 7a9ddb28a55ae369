"""Chooses a nest's tiles, chunks and layouts, by the prices of the stages inside them."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence

from eggfuse.egraph.alternatives import Layout, Scheduling
from eggfuse.egraph.operators import contractions, reductions, winograd
from eggfuse.egraph.term import Role, Term, subterms
from eggfuse.extract.holding import BULGE, LARGE_CACHES, at_large
from eggfuse.extract.plan import Kernel
from eggfuse.extract.recomputing import compares_a_sum
from eggfuse.lower.machine import Technique
from eggfuse.lower.schedule import attention, decoding
from eggfuse.lower.schedule.nests import partials, pricing, stages
from eggfuse.lower.schedule.nests.bounds import Unbounded
from eggfuse.lower.schedule.nests.pieces import Runs, Tiles
from eggfuse.lower.schedule.nests.stages import HEAVY, Axes, Stage
from eggfuse.lower.schedule.nests.tiling import Chunked, Nest, Parallel
from eggfuse.lower.schedule.schedule import Schedule, Setting, best_of, versioned
from eggfuse.lower.schedule.signature import Signature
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
_LEAST_CHUNK = 32
_GROUPS_A_THREAD = 2

Axis = tuple[Dim, Sequence[int]]  # an extent, and where each result has it
Members = dict[Term, list[int]]  # for each stage's value, its axes that go with one of the anchor's


def _never(signature: Signature) -> None:
    raise AssertionError("A kernel with no finite price was chosen")


# The other generators would compute an inner stage again for every step of the outer one.
_HOPELESS = Schedule(math.inf, "", 0, _never, tuple, decisive=True)


def propose(kernel: Kernel, setting: Setting) -> Schedule | None:
    terms = kernel.terms
    if kernel.more or _has_stages(terms) or compares_a_sum(terms):
        return (_best(kernel, setting) or _HOPELESS)._replace(decisive=True)
    if _has_masked_factor(kernel):
        return _best(kernel, setting, skipping=True)
    if (is_long := _long_and_masked(kernel)) is None:
        return _best(kernel, setting) if _may_hold(kernel, terms, setting) else None
    found = _best(kernel, setting, skipping=True)
    if found is None or dims.at_most(0, is_long):
        return found
    short = best_of((attention.propose, decoding.propose), kernel, setting)
    return short and versioned(is_long, found, short)._replace(decisive=True)


def _has_stages(terms: Sequence[Term]) -> bool:
    """Whether some heavy operator reads another, other than as a reduction reads a reduction."""
    heaviest: dict[Term, Role] = {}
    for term in terms:
        role, below = term.op.role, max(map(heaviest.__getitem__, term.operands), default=Role.VIEW)
        is_link = role in HEAVY and below in HEAVY and max(role, below) > Role.REDUCTION
        if is_link or below >= Role.ATTENTION:
            return True
        if role is Role.WHOLE and any(x.op.role is not Role.SOURCE for x in term.operands):
            return True
        heaviest[term] = max(role if role in HEAVY else Role.VIEW, below)
    return False


def _has_masked_factor(kernel: Kernel) -> bool:
    """Whether its one product has a large factor with a pattern of zeros."""
    heavy = [x for x in kernel.terms if x.op.role in HEAVY]
    is_product = len(heavy) == 1 and heavy[0].op is contractions.matmul
    return is_product and Scheduling.SKIP in kernel.allows and bool(_masked_factors(heavy[0]))


def _masked_factors(product: Term) -> list[Term]:
    def is_large(x: Term) -> bool:
        return x.ndim > 1 and min(map(at_large, x.shape[-2:])) >= _LEAST_MASKED

    masks = {x for x in subterms([product]) if x.dtype is DType.bool and is_large(x)}
    return [x for x in product.operands if is_large(x) and not masks.isdisjoint(subterms([x]))]


def _long_and_masked(kernel: Kernel) -> Dim | None:
    """For attention whose mask might spare whole chunks: what is at least 0 at such sizes."""
    body = kernel.body
    if body.op is not contractions.attention or Scheduling.SKIP not in kernel.allows:
        return None
    q, k, _, *masks = body.operands
    is_long = dims.minimum(q.shape[-2] - 2 * _MASKED_TILE, k.shape[-2] - _LEAST_MASKED)
    has_pattern = any(x.ndim > 1 and 1 not in x.shape[-2:] for x in masks)
    return is_long if has_pattern and at_large(is_long) >= 0 else None


def _may_hold(kernel: Kernel, terms: Sequence[Term], setting: Setting) -> bool:
    if Scheduling.STREAM not in kernel.allows:
        return False
    if kernel.body.op is contractions.attention:
        q, *sides = (dims.example(dims.product(x.shape[-2:])) for x in kernel.body.operands[:3])
        is_tall = not kernel.body.attrs["causal"] and q >= _SMALL_TILE * dims.example(
            kernel.body.operands[0].shape[-1]
        )
        return is_tall and sum(sides) * kernel.body.dtype.size > setting.machine.l2_bytes
    if sum(x.op.role in HEAVY for x in terms) < 2:
        return False
    return any(_bulges(x, kernel, setting) for x in terms if x.op.role > Role.VIEW)


def _bulges(term: Term, kernel: Kernel, setting: Setting) -> bool:
    results = max(at_large(root.type.bytes) for root, _ in kernel.results)
    least = max(LARGE_CACHES * setting.machine.l2_bytes + 1, BULGE // 2 * results)
    return at_large(term.type.bytes) >= least


def _best(kernel: Kernel, setting: Setting, skipping: bool = False) -> Schedule | None:
    """If `skipping`, only a nest that follows a mask's pattern will do."""
    terms, machine = kernel.terms, setting.machine
    if not machine.uses(Technique.TILING) or any(0 in x.shape for x in terms):
        return None
    inner = (x for x in terms if x.op.role > Role.VIEW and x is not kernel.body)
    has_scores = any(x.op is contractions.attention for x in terms)
    if not (has_scores or skipping) and all(
        at_large(x.type.bytes) < machine.l2_bytes for x in inner
    ):
        return None
    search, ranked = _Search(kernel, setting, skipping), []
    for nest in search.nests():
        with contextlib.suppress(Unbounded):
            # The example may be shorter than a tile, and both it and a long call must be fast.
            is_dynamic = not skipping and any(dims.symbols(axis.extent) for axis in nest.axes)
            tiles = nest.tiles(every=is_dynamic)
            held = at_large(scratch := pricing.scratch(nest, tiles))
            follows = tiles[0].follows_pattern
            if held <= search.most_scratch and (follows or not skipping):
                rank = pricing.cycles(nest, tiles, False)
                if is_dynamic:
                    rank = math.sqrt(rank * pricing.cycles(nest, tiles, True))
                share = held * setting.threads / search.size
                is_unbounded = dims.interval(scratch)[1] > 2 * held
                order = is_dynamic and not follows, is_unbounded, rank * (1 + 4 * share)
                ranked.append((order, nest, tiles, is_dynamic))
        if ranked and not search.is_wide:
            break  # such chains are many, and little is to be won on each
    for _, nest, tiles, is_whole in sorted(ranked, key=lambda each: each[0]):
        with contextlib.suppress(Unbounded):
            is_whole |= all(len(axis.pieces) == 1 for axis in nest.axes)
            return pricing.schedule(nest, tiles if is_whole else nest.tiles(every=True))
    return None


def _power_of_two(most: float) -> int:
    return 1 << max(math.floor(math.log2(most)), 0)


class _Search:
    def __init__(self, kernel: Kernel, setting: Setting, skipping: bool) -> None:
        self._skipping = skipping
        self._kernel, self.setting, self._cache = kernel, setting, setting.machine.l2_bytes
        roots, layouts = zip(*kernel.results, strict=True)
        self._results = list(map(stages.unviewed, stages.spelled_out(roots), layouts))
        products = [x for x in subterms(roots) if x.op is contractions.matmul and skipping]
        factors = [x for each in products for x in _masked_factors(each)]
        self._inner, self._last = stages.cut(self._results, "t", factors[:1])
        sizes = {stage.value: at_large(stage.value.type.bytes) for stage in self._inner}
        self._anchor = max(sizes, key=sizes.__getitem__, default=kernel.body)
        self.size = sizes.get(self._anchor, 0)
        self._live = sum(sorted(sizes.values())[-2:])  # a stage's operand and its result
        self.is_wide = skipping or (
            Scheduling.STREAM in kernel.allows and _bulges(self._anchor, kernel, setting)
        )
        self.most_scratch = self.size / BULGE
        if not self.is_wide:
            self.most_scratch = min(4 * self._cache, 0.75 * self._live)

    def nests(self) -> Iterator[Nest]:
        if not self._inner or len(self._inner) > _MOST_STAGES:
            return
        if self.is_wide:
            yield from self._streams()
        elif self._leaves_the_cache():
            yield from self._bands()

    def _nest(
        self,
        parallel: Sequence[Parallel],
        live: float,
        chunked: Chunked | None = None,
        layouts: Callable[[Stage], Layout] = lambda stage: stage.layout,
    ) -> Nest:
        in_cache = live <= self._cache
        return Nest(self._kernel, self._results, parallel, chunked, layouts, in_cache, self.setting)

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

    def _streams(self) -> Iterator[Nest]:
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
        members_of = {axis[1][0]: members for axis, members in shared}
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
        threads, size, tried = self.setting.threads, at_large(extent), set()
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
            tasks = math.prod(dims.example(each.tiles.count) for each in parallel)
            groups = math.ceil(_GROUPS_A_THREAD * threads / tasks) if tasks < threads else 1
            groups = 1 if self._skipping else groups
            with contextlib.suppress(Unbounded):
                split, places = self._split(extent, members, length)
                tiles = Tiles("chunk", extent, length)
                selects = any(each.kind == partials.FIRST for each in split.accumulators)
                groups = 1 if selects else min(groups, at_large(tiles.count))
                runs = Runs(Tiles("granule", extent, _GRANULE), length // _GRANULE)
                chunked = Chunked(tiles, split, places, groups, runs if in_runs else None)
                yield parallel, unit * length, chunked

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
