"""A kernel's stages and their shared axes, from which its candidate nests are made."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from eggfuse.egraph.alternatives import Layout, Scheduling
from eggfuse.egraph.operators import contractions
from eggfuse.egraph.term import Term, subterms
from eggfuse.extract.holding import BULGE, at_large
from eggfuse.extract.plan import Kernel
from eggfuse.lower.schedule.nests import partials, stages
from eggfuse.lower.schedule.nests.bounds import Unbounded
from eggfuse.lower.schedule.nests.pieces import Runs, Tiles
from eggfuse.lower.schedule.nests.stages import Axes, Stage
from eggfuse.lower.schedule.nests.tiling import Chunked, Nest, Parallel
from eggfuse.lower.schedule.schedule import Setting
from eggfuse.runtime import dims
from eggfuse.runtime.dims import Dim
from eggfuse.runtime.types import DType

CHUNKS = (256, 1024)
SMALL_CHUNK, SMALL_TILE = 128, 64  # which stay in L1
MASKED_CHUNK, MASKED_TILE, _GRANULE = 256, 32, 16  # which follow a mask's edge closely
LEAST_MASKED = 512  # positions, below which testing a mask would save too little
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
        return x.ndim > 1 and min(map(at_large, x.shape[-2:])) >= LEAST_MASKED

    masks = {x for x in subterms([product]) if x.dtype is DType.bool and is_large(x)}
    return [x for x in product.operands if is_large(x) and not masks.isdisjoint(subterms([x]))]


def bulges(term: Term, kernel: Kernel, setting: Setting) -> bool:
    results = max(at_large(root.type.bytes) for root, _ in kernel.results)
    least = max(setting.room.cached + 1, BULGE // 2 * results)
    return at_large(term.type.bytes) >= least


class Candidates:
    def __init__(self, kernel: Kernel, setting: Setting, skipping: bool) -> None:
        """If `skipping`, the kernel is a product with a masked factor."""
        self.skipping = skipping
        self.kernel, self.setting, self.cache = kernel, setting, setting.machine.l2_bytes
        roots, layouts = zip(*kernel.results, strict=True)
        self.results = list(map(stages.unviewed, stages.spelled_out(roots), layouts))
        products = [x for x in subterms(roots) if x.op is contractions.matmul and skipping]
        factors = [x for each in products for x in masked_factors(each)]
        self.inner, self.last = stages.cut(self.results, "t", factors[:1])
        sizes = {stage.value: at_large(stage.value.type.bytes) for stage in self.inner}
        self.anchor = max(sizes, key=sizes.__getitem__, default=kernel.body)
        self.size = sizes.get(self.anchor, 0)
        self.live = sum(sorted(sizes.values())[-2:])  # a stage's operand and its result
        self.is_wide = skipping or (
            Scheduling.STREAM in kernel.allows and bulges(self.anchor, kernel, setting)
        )
        self.most_scratch = self.size / BULGE
        if not self.is_wide:
            self.most_scratch = min(4 * self.cache, 0.75 * self.live)
        if setting.scratch_bytes < math.inf:  # it is set aside, and so costs nothing
            self.most_scratch = setting.scratch_bytes

    @functools.cached_property
    def rows(self) -> Dim:
        """Of the largest stage, if the results have them too."""
        return self.linked.rows[0] if self.linked.rows else 1

    def nest(
        self,
        parallel: Sequence[Parallel],
        live: float,
        chunked: Chunked | None = None,
        layouts: Callable[[Stage], Layout] = lambda stage: stage.layout,
    ) -> Nest:
        return Nest(self.kernel, self.results, parallel, chunked, layouts, live, self.setting)

    @staticmethod
    def outermost(
        axes: Sequence[Axis], size: float, room: float
    ) -> tuple[list[Parallel], Axis | None, float]:
        """The axes taken a place at a time, the one that then has room, and a place's bytes."""
        outer: list[Parallel] = []
        for place, axis in enumerate(axes, 1):
            size /= at_large(axis[0])
            if size <= room or place == len(axes):
                return outer, axis, size
            outer.append(tiled(axis, 1, len(outer)))
        return outer, None, size

    @functools.cached_property
    def linked(self) -> _Linked:
        every = [*self.inner, *self.last]
        linked, layout = Axes(every, self.setting), self._layout(self.anchor)
        shared: list[tuple[Axis, Members]] = []
        chunkable = []
        for axis in layout.axes(self.anchor.ndim):
            members = linked.with_(self.anchor, axis)
            if self.anchor.shape[axis] == 1:
                continue
            if any(own < 0 for axes in members.values() for own in axes):
                chunkable.append((self.anchor.shape[axis], members))
                continue
            # Where a view has split the axis, the first result has several.
            owns = sorted(members.get(self.last[0].value, ()))
            if sum(self.last[0].value.shape[x] == self.anchor.shape[axis] for x in owns) > 1:
                continue  # it meets itself, as in `h.T @ h`, so each tile would need all of it
            for own in owns:
                extent = self.last[0].value.shape[own]
                places = [own, *(_place(x.value, members, extent) for x in self.last[1:])]
                if None not in places and all(own != x[0][1][0] for x in shared):
                    shared.append(((extent, [x for x in places if x is not None]), members))
        axes = [axis for axis, _ in shared]
        last = self.anchor.ndim - 2
        rows = [axis for axis, members in shared if members.get(self.anchor) == [last]]
        members_of = {axis[1][0]: members for axis, members in shared}
        return _Linked(axes, members_of, chunkable, rows[-1] if rows else None)

    def _layout(self, value: Term) -> Layout:
        return next(stage.layout for stage in self.inner if stage.value is value)

    def chunked(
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
        for stage in (*self.inner, *self.last):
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
        roots = [root for root, _ in self.results]
        rescales = Scheduling.RESCALE in self.kernel.allows
        split = partials.split(roots, reduced, carried, extent, length, rescales)
        places = [_place(root, members, extent) for root in roots]
        for root, final, place in zip(roots, split.results, places, strict=True):
            # A value that is computed twice might be rounded in two ways, and differ from itself.
            again = place is None and not carried.keys().isdisjoint(subterms([final]))
            if again or (place is not None and final is not root):
                raise Unbounded
        return split, places

    def layouts(
        self, parallel: Sequence[Parallel], members_of: dict[int, Members]
    ) -> Iterator[Callable[[Stage], Layout]]:
        """As the stages are; and with the tiled axis innermost, so that only tiles are packed."""
        yield lambda stage: stage.layout
        if not parallel or parallel[-1].tiles.length < self.setting.machine.lanes():
            return
        axes = members_of[parallel[-1].axes[0]].get(self.anchor, [])
        if len(axes) == 1 and any(
            x.heavy and x.heavy.op is contractions.matmul for x in self.inner
        ):
            shape = self.anchor.shape
            order = (*(axis for axis in range(len(shape)) if axis != axes[0]), axes[0])
            transposed = Layout.of(order, shape)
            if transposed != self._layout(self.anchor):
                yield lambda stage: transposed if stage.value.shape == shape else stage.layout


def tiled(axis: Axis, length: int, place: int) -> Parallel:
    return Parallel(Tiles(f"axis{place}", axis[0], length), axis[1])


def _place(value: Term, members: Members, extent: Dim) -> int | None:
    """The one axis of the value that is among the members, if it has just that extent."""
    axes = [axis for axis in members.get(value, ()) if axis >= 0 and value.shape[axis] == extent]
    return axes[0] if len(axes) == 1 else None
