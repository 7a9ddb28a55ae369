"""Tensors whose axes are named by indices, as in einsum, and the terms that combine them."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from eggfuse.egraph import ops
from eggfuse.egraph.operators import indexing, ordering, reductions, sources
from eggfuse.egraph.term import Term
from eggfuse.runtime import dims
from eggfuse.runtime.dims import Dim, Shape
from eggfuse.runtime.types import DType


class Index:
    """It runs over `size` positions, and may turn out to be another, or to split into several."""

    __slots__ = ("parts", "size")

    def __init__(self, size: Dim) -> None:
        self.size = size
        self.parts: Axis | None = () if size == 1 else None


Axis = tuple[Index, ...]  # outermost first; an axis of extent 1 has none


def atoms(indices: Iterable[Index]) -> Axis:
    """What the indices have turned out to be."""
    return tuple(y for x in indices for y in ((x,) if x.parts is None else atoms(x.parts)))


def extent(axis: Iterable[Index]) -> Dim:
    return dims.product(index.size for index in axis)


def unify(ours: Iterable[Index], theirs: Iterable[Index]) -> bool:
    """Makes them name the same positions. False if no splitting does, as for 6 by 4 and 4 by 6."""
    while (ours := atoms(ours)) != (theirs := atoms(theirs)):
        if not ours or not theirs:
            return False
        a, b = ours[0], theirs[0]
        if a is b:
            ours, theirs = ours[1:], theirs[1:]
        elif a.size == b.size:
            b.parts = (a,)
        else:
            small, large = sorted((a, b), key=lambda index: dims.example(index.size))
            if large.size % small.size != 0:
                small, large = large, small  # a dynamic size may be 1 in the example
            if large.size % small.size != 0:
                return False
            large.parts = (small, Index(large.size // small.size))
    return True


def _shape(axes: Iterable[Axis]) -> Shape:
    return tuple(map(extent, axes))


def _joined(axes: Iterable[Axis]) -> Axis:
    return tuple(itertools.chain(*axes))


def _are_runs(axes: Iterable[Axis], order: Axis) -> bool:
    return all(order[order.index(x[0]) :][: len(x)] == x for x in axes if x)


def _runs(ours: Axis, theirs: Axis) -> list[Axis]:
    """The longest that stand together in both orders."""
    runs: list[Axis] = []
    for index in ours:
        if runs and _are_runs([(runs[-1][-1], index)], theirs):
            runs[-1] += (index,)
        else:
            runs.append((index,))
    return runs


class Indexed(NamedTuple):
    term: Term
    axes: tuple[Axis, ...]

    @property
    def indices(self) -> Axis:
        """In the order of its elements."""
        return _joined(self.axes)

    def viewed(self, wanted: Sequence[Axis]) -> Term:
        """With these axes, in few views. It does not repeat along an index that it lacks."""
        order = self.indices
        wanted = [tuple(index for index in axis if index in order) for axis in wanted]
        target, term = _joined(wanted), self.term
        if target != order:
            blocks: Sequence[Axis] = self.axes
            if not _are_runs(blocks, target):
                is_whole = _are_runs(wanted, order)
                blocks = list(wanted) if is_whole else _runs(order, target)
                blocks = sorted(blocks, key=lambda x: order.index(x[0]) if x else -1)
            places = [at for at, block in enumerate(blocks) if block]
            places.sort(key=lambda at: target.index(blocks[at][0]))
            empty = (at for at, block in enumerate(blocks) if not block)
            for place in (at for at, axis in enumerate(wanted) if not axis):
                places[place:place] = itertools.islice(empty, 1)
            term = term.reshape(_shape(blocks)).permute([*places, *empty])
        return term.reshape(_shape(wanted))

    def broadcast(self, wanted: Sequence[Axis]) -> Term:
        """With these axes, repeated along the indices that it lacks."""
        held = set(self.indices)
        is_aligned = all(held.issuperset(axis) or held.isdisjoint(axis) for axis in wanted)
        axes = wanted if is_aligned else [(index,) for index in _joined(wanted)]
        if held.issuperset(_joined(wanted)):
            return self.viewed(wanted)
        return self._beside(axes).expand(_shape(axes)).reshape(_shape(wanted))

    def _beside(self, axes: Sequence[Axis], least_rank: int = 0) -> Term:
        """Ready to broadcast against a tensor with these axes."""
        held = set(self.indices)
        first = next((at for at, axis in enumerate(axes) if held.intersection(axis)), len(axes))
        rank = 0 if self.term.is_constant else min(self.term.ndim, len(axes))
        first = min(first, len(axes) - max(least_rank, rank))
        return self.viewed(axes[first:])

    def summed(self, kept: Collection[Index]) -> Indexed:
        """Over all its other indices."""
        if all(index in kept for index in self.indices):
            return self
        axes = _parted(self.axes, kept)
        over = [at for at, axis in enumerate(axes) if axis and axis[0] not in kept]
        total = reductions.reduce(self.viewed(axes), kind="sum", axes=over, keep=False)
        return Indexed(total, tuple(axis for at, axis in enumerate(axes) if at not in over))

    def where(self, keep: Indexed) -> Indexed:
        """Zero elsewhere."""
        x, mask, axes = _aligned(self, keep)
        return Indexed(x.where(mask, 0), axes)

    def scattered(self, picked: Axis, by: Indexed) -> Indexed:
        """Summed over the indices of `by`, each term at the position of `picked` that it holds."""
        rest = tuple(x for x in self.indices if x not in by.indices)
        updates, dtype = self.broadcast([by.indices, rest]), self.term.dtype
        # They are added in plain order.
        is_long = dtype.is_float and not dims.at_most(extent(by.indices), reductions.PLAIN_TERMS)
        zeros = ops.full(_shape([picked, rest]), 0, dtype=DType.float64 if is_long else dtype)
        sums = ordering.scatter(zeros, by.viewed([by.indices]), updates, kind="sum", axis=0)
        return Indexed(sums.to(dtype), (picked, rest))

    def one_hot(self, picked: Axis, dtype: DType) -> Indexed:
        """1 where `picked` is what it holds, and otherwise 0."""
        hot = self.term.unsqueeze(-1).eq(sources.iota(length=extent(picked)))
        return Indexed(hot.to(dtype), (*self.axes, picked)).diagonal()

    def diagonal(self) -> Indexed:
        """With each index once."""
        is_plain = len(set(self.indices)) == len(self.indices)
        return self if is_plain else self.gathered((), Indexed(ops.full((), 0), ()))

    def gathered(self, picked: Axis, by: Indexed) -> Indexed:
        """Where `picked` is what `by` holds."""
        own = self.indices
        shared = dict.fromkeys(x for x in own if x in by.indices or own.count(x) > 1)
        front = [*by.axes, *((x,) for x in shared if x not in by.indices and x not in picked)]
        front = _parted(front, *([x] for x in shared))
        at = by.viewed(front)
        positions = {
            x: ops.coordinate(_shape(front), n) for n, axis in enumerate(front) for x in axis
        }
        for place, index in enumerate(picked):
            inner = extent(picked[place + 1 :])
            position = at if inner == 1 else at // inner
            positions[index] = position % index.size if place else position
        order = sorted(range(len(own)), key=lambda place: own[place] not in {*picked, *shared})
        count = sum(x in picked or x in shared for x in own)
        table = self.term.reshape([x.size for x in own]).permute(order)
        chosen = [positions[own[place]] for place in order[:count]]
        rows = indexing.gather(table, *chosen)
        found = [axis if n != 1 else () for axis, n in zip(front, rows.shape, strict=False)]
        return Indexed(rows, (*found, *((own[place],) for place in order[count:])))


def _parted(axes: Iterable[Axis], *sets: Collection[Index]) -> list[Axis]:
    """The axes, each cut wherever it enters or leaves one of the sets."""
    parts: list[Axis] = []
    for axis in axes:
        runs = itertools.groupby(axis, lambda index: [index in each for each in sets])
        parts += [tuple(run) for _, run in runs] or [()]
    return parts


def _fits(axes: Sequence[Axis], *operands: Indexed) -> bool:
    """Whether each operand has all of an axis or none of it."""
    return len(_parted(axes, *(x.indices for x in operands))) == len(axes)


def _aligned(
    a: Indexed, b: Indexed, like: Sequence[Axis] = ()
) -> tuple[Term, Term, tuple[Axis, ...]]:
    """The two, ready to broadcast, and the axes of the result: those of `like` if they will do."""
    every = {*a.indices, *b.indices}
    if set(_joined(like)) != every:
        large, small = sorted((a, b), key=lambda x: -dims.example(x.term.type.elements))
        others = [tuple(x for x in axis if x not in large.indices) for axis in small.axes]
        like = [*filter(None, others), *large.axes]
    axes = tuple(_parted(like, a.indices, b.indices))
    rank = len(axes) * (max(a.term.ndim, b.term.ndim) < len(axes))
    return a._beside(axes, rank), b._beside(axes), axes


def multiplied(a: Indexed, b: Indexed, like: Sequence[Axis] = ()) -> Indexed:
    x, y, axes = _aligned(a, b, like)
    return Indexed((x * y).reshape(_shape(axes)), axes)


def matmul(a: Indexed, b: Indexed, kept: Collection[Index], like: Sequence[Axis] = ()) -> Indexed:
    """Sums over the shared indices that are not kept. The columns are `b`'s."""
    ours, theirs = a.indices, b.indices
    longer = max(a, b, key=lambda x: (not x.term.is_constant, dims.example(x.term.type.elements)))
    steps = tuple(x for x in longer.indices if x not in kept)
    axes, only_ours, only_theirs = list(like), {*ours} - {*theirs}, {*theirs} - {*ours}
    is_like = len(axes) >= 2 and set(_joined(axes)) == {*ours, *theirs} - {*steps}
    sides = zip(axes[-2:], (only_ours, only_theirs), strict=False)
    is_like = is_like and all(own >= {*axis} and bool(own) == bool(axis) for axis, own in sides)
    if not (is_like and _fits(axes, a, b)):
        # What lies outside the steps in `b` stays there, so that its rows are read as they lie.
        inside = theirs[min(map(theirs.index, steps)) :]
        columns = tuple(
            x for x in (inside if only_theirs & {*inside} else theirs) if x in only_theirs
        )
        other = [x for x in _parted(b.axes, ours, steps, columns) if x]
        batch = [x for x in other if x[0] not in steps and x[0] not in columns]
        axes = [*batch, tuple(x for x in ours if x in only_ours), columns]
    *batch, rows, columns = axes
    left, right = (*batch, rows, steps), (*batch, steps, columns)
    product = a._beside(left, 2) @ b._beside(right, 2)
    return Indexed(product.reshape(_shape(axes)), tuple(axes))
