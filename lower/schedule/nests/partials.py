"""Splits the reductions along one axis into chunks, whose partial results merge in accumulators.

A sum may depend on an earlier reduction along the same axis, as softmax's does on a maximum, if its
terms are `exp(x - r)`, for the maximum `r`, times factors that are the same along the axis. Each
chunk then subtracts its own maximum, merging rescales by the gap between maxima, and `r` and the
factors are applied once, at the end. The place of a maximum or minimum is found in the same way.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from eggfuse.egraph.operators import (
    contractions,
    elementwise,
    indexing,
    ordering,
    reductions,
    sources,
)
from eggfuse.egraph.term import Role, Term, replace, subterms, under_views
from eggfuse.lower.ir.primitives import exp_of_negative
from eggfuse.lower.schedule.nests.bounds import Run, Unbounded
from eggfuse.lower.schedule.nests.stages import Stage, placeholder, plain, reduced_axes, sliced
from eggfuse.lower.schedule.sorting import first_few
from eggfuse.rules.algebra.axes import along
from eggfuse.runtime import capacity, dims
from eggfuse.runtime.dims import Dim, Shape
from eggfuse.runtime.types import DType

_WIDE = DType.float64
_EXPONENTIALS = (elementwise.exp, exp_of_negative)
_MOST_NARROW = 64  # chunks; more are merged in the wide type, so that the error stays as it is

FIRST = "first few"  # the kind of an accumulator of the first elements in a sorted order

Spread = Callable[[Term], Term]


class Accumulator(NamedTuple):
    tensor: Term
    kind: str
    partial: Callable[[Run], Term]  # of one chunk
    peak: Term | None = None  # the accumulator of the extreme that it depends on
    spread: Spread | None = None  # from that one's shape to this one's
    missing: Term | None = None  # if it is the place of that extreme: what stands for no place


class Split(NamedTuple):
    accumulators: list[Accumulator]
    results: list[Term]  # in terms of the accumulators
    factors: list[Term]  # in those: the same along a row, and so worth computing only once


class _Factors(NamedTuple):
    """A term as `local(chunk) * factor`. The factor is wide, and is the same along the axis."""

    local: Callable[[Run], Term]
    factor: Term
    peak: Term
    spread: Spread


def split(
    roots: Sequence[Term],
    reduced: Mapping[Term, int],
    carried: Mapping[Term, int],
    extent: Dim,
    longest: int,
    rescales: bool,
) -> Split:
    """`reduced` gives heavy terms with their keys in `reduced_axes`, and `carried` some of the
    terms that have the axis. A chunk is at most `longest`.
    """
    splitter = _Splitter(reduced, dict(carried), extent, longest, rescales)
    for term in subterms(roots):
        splitter.visit(term)
    results = [splitter.final[root] for root in roots]
    read = set(subterms(results))
    read.update(x.peak for x in splitter.accumulators.values() if x.peak and x.tensor in read)
    accumulators = [x for x in splitter.accumulators.values() if x.tensor in read]
    return Split(accumulators, results, [x for x in splitter.factors if x in read])


def _finite(x: Term) -> Term:
    """A chunk may be wholly masked, or hold an infinity, and must still have a usable shift."""
    largest = float(np.finfo(x.dtype.numpy).max)
    return x.maximum(-largest).minimum(largest)


def _chunk(term: Term, axis: int, chunk: Run) -> Term:
    return sliced(term, axis, chunk.start, chunk.length)


class _Splitter:
    def __init__(
        self,
        reduced: Mapping[Term, int],
        axes: dict[Term, int],
        extent: Dim,
        longest: int,
        rescales: bool,
    ) -> None:
        self._reduced, self._axes, self._rescales = reduced, axes, rescales
        most = dims.interval(extent)[1]
        self._widens = most > _MOST_NARROW * longest
        # So that a sum of weighted values stays within the range of the values.
        self._headroom = 2.0 ** math.ceil(math.log2(longest if self._widens else most))
        self._late: set[Term] = set()  # known only once every chunk has been seen
        self.final: dict[Term, Term] = {}
        self.factors: dict[Term, None] = {}
        self.accumulators: dict[Term, Accumulator] = {}

    def visit(self, term: Term) -> None:
        if term in self._reduced and term.op is ordering.argsort:
            self.final[term] = self._first_few(term)[1].to(term.dtype)
        elif self._is_first_few(term):
            self.final[term] = self._first_few(term.operands[-1])[0].to(term.dtype)
        elif term in self._reduced:
            self.final[term] = self._reduction(term, self._reduced[term])
        elif term.op is indexing.gather and self._picks(term):
            self.final[term] = self._picked(term.operands[0], term)
        else:
            self.final[term] = term.with_operands(map(self.final.__getitem__, term.operands))
            self._carry(term)
        if self.final[term] is not term:
            self._late.add(term)

    def _carry(self, term: Term) -> None:
        if term in self._axes or self._axes.keys().isdisjoint(term.operands):
            return
        for axis in range(term.ndim):
            pairs = zip(term.operands, along(term, axis) or (), strict=False)
            if any(own is not None and self._axes.get(x) == own for x, own in pairs):
                self._axes[term] = axis

    def _accumulate(
        self,
        term: Term,
        kind: str,
        partial: Callable[[Run], Term],
        peak: Term | None = None,
        spread: Spread | None = None,
        missing: Term | None = None,
    ) -> Term:
        if term not in self.accumulators:
            dtype = _WIDE if kind == "sum" and term.dtype.is_float and self._widens else term.dtype
            tensor = placeholder(f"total{len(self.accumulators)}", term.to(dtype))
            self.accumulators[term] = Accumulator(tensor, kind, partial, peak, spread, missing)
        return self.accumulators[term].tensor

    def _reduction(self, term: Term, number: int) -> Term:
        operands, kind = reduced_axes(term)[number], term.attrs.get("kind", "sum")
        late = [place for place, (x, _) in enumerate(operands) if x in self._late]
        if not late:
            total = self._accumulate(
                term, kind, lambda run: term.with_operands(_chunk(*x, run) for x in operands)
            )
            return total.to(term.dtype)
        if kind == "min" and len(reduced_axes(term)) == 1:
            return self._place_of_extreme(term, *operands[0])
        if kind == "sum" and len(reduced_axes(term)) > 1:  # the other axes are summed at the end
            along = term.op(*term.operands, kind=kind, axes=(number,), keep=True)
            return term.with_operands([self._reduction(along, number)])
        if kind != "sum" or len(late) > 1 or not self._rescales or term.dtype is not DType.float32:
            raise Unbounded
        (place,) = late
        operand, axis = operands[place]
        local, factor, peak, spread = self._factors(operand, axis, len(operands) == 1)

        def partial(run: Run) -> Term:
            chunks = [_chunk(*each, run) for each in operands]
            chunks[place] = _chunk(local(run), axis, run)
            return term.with_operands(chunks)

        def collapsed(x: Term) -> Term:
            x = sliced(x.expand(operand.shape), axis, 0, 1)
            return x if term.op is contractions.matmul else x.reshape(term.shape)

        total = self._accumulate(term, kind, partial, peak, lambda x: collapsed(spread(x)))
        # An infinite exponent leaves NaN in the sum. That of the powers alone must be infinite.
        total = total.to(_WIDE)
        if term.op is reductions.reduce and _is_positive(operand):
            total = total.where(collapsed(spread(peak)).ne(math.inf), math.inf)
        if capacity.measured_in(length := operand.shape[axis]):  # a sum of nothing is not 0 / 0
            factor = factor.where(sources.full(value=length, dtype=DType.int64, shape=()) > 0, 0)
        if term.op is contractions.matmul:
            self.factors[collapsed(factor)] = None
        return (total * collapsed(factor)).to(term.dtype)

    def _first_few(self, order: Term) -> tuple[Term, Term]:
        """Their values and their places. A chunk's partial result has merged them already."""
        (x,), (*rows, count) = order.operands, order.shape
        if x in self._late:
            raise Unbounded
        if order not in self.accumulators:
            both = sources.full(value=0, dtype=_WIDE, shape=(*rows, 2 * count))
            kept = placeholder(f"total{len(self.accumulators)}", both)
            attributes = {"descending": order.attrs["descending"], "length": x.shape[-1]}

            def partial(run: Run) -> Term:
                return first_few(_chunk(x, x.ndim - 1, run), kept, start=run.start, **attributes)

            self.accumulators[order] = Accumulator(kept, FIRST, partial)
        kept = self.accumulators[order].tensor
        return kept.narrow(-1, 0, count), kept.narrow(-1, count, count)

    def _is_first_few(self, term: Term) -> bool:
        """Whether it looks up the values of the first few, row by row."""
        if term.op is not indexing.gather or term.operands[-1] not in self._reduced:
            return False
        table, *rows, order = term.operands
        if (
            order.op is not ordering.argsort
            or order.operands != (table,)
            or term.shape != order.shape
        ):
            return False
        return len(rows) == table.ndim - 1 and all(
            table.shape[axis] == 1 or _is_coordinate(each, table.shape, axis)
            for axis, each in enumerate(rows)
        )

    def _place_of_extreme(self, term: Term, places: Term, axis: int) -> Term:
        """The least of `where(x == extreme(x) | x != x, arange, beyond)`."""
        if places.op is not elementwise.where:
            raise Unbounded
        hit, counted, missing = places.operands
        extremes = [x for x in subterms([hit]) if x in self.accumulators and x in self._late]
        extreme = extremes[-1] if extremes else hit
        if extreme.op is not reductions.reduce or extreme.attrs["kind"] not in ("max", "min"):
            raise Unbounded
        (x,), numbers = extreme.operands, subterms([counted])[0]
        tests = hit.operands if hit.op is elementwise.bitwise_or else [hit]
        found = {(each.op, frozenset(each.operands)) for each in tests}
        equal, nan = (elementwise.eq, frozenset((x, extreme))), (elementwise.ne, frozenset((x,)))
        is_hit = found == {equal, nan} or (found == {equal} and not x.dtype.is_float)
        is_along = extreme.attrs["axes"] == (axis,) and extreme.attrs["keep"]
        if not (is_hit and is_along and x.shape == places.shape and _counts(counted)):
            raise Unbounded
        if missing.op is not sources.full or not dims.at_most(
            numbers.shape[0], missing.attrs["value"]
        ):
            raise Unbounded
        peak = self.accumulators[extreme]

        def partial(run: Run) -> Term:
            local = replace(places, {extreme: peak.partial(run)})
            return term.with_operands([_chunk(local, axis, run)])

        nowhere = sources.full(value=missing.attrs["value"], dtype=term.dtype, shape=())
        return self._accumulate(
            term, "min", partial, peak.tensor, lambda x: x.reshape(term.shape), nowhere
        )

    def _factors(self, term: Term, axis: int, weighted: bool) -> _Factors:
        """If it may be `weighted`, one factor that varies along the axis can stay in the sum."""
        op, operands, axes = term.op, term.operands, along(term, axis)
        if op in _EXPONENTIALS:
            return self._powers(operands[0], axis)
        if op is contractions.triangle:
            powers = self._factors(operands[0], axis, weighted)
            return powers._replace(local=lambda run: op(powers.local(run)))
        if axes is None or op.role not in (Role.VIEW, Role.ELEMENTWISE):
            raise Unbounded
        rows = [self._is_row(x, own) for x, own in zip(operands, axes, strict=True)]
        varying = [at for at, x in enumerate(operands) if x in self._late and not rows[at]]
        if len(varying) != 1:
            raise Unbounded
        (place,) = varying
        inner, others = operands[place], rows[:place] + rows[place + 1 :]

        def applied(x: Term, rest: Sequence[Term] = operands) -> Term:
            return term.with_operands((*rest[:place], x, *rest[place + 1 :]))

        selects = op is elementwise.where and place > 0 and _is_zero(operands[3 - place])
        scales = op in (elementwise.mul, elementwise.neg) or (op is elementwise.div and not place)
        weights = op is elementwise.mul and not all(others)
        if not (op.role is Role.VIEW or selects or scales) or (weights and not weighted):
            raise Unbounded
        own = axes[place]
        assert own is not None
        local, factor, peak, spread = self._factors(inner, own, weighted and not weights)
        if op.role is Role.VIEW:
            return _Factors(
                lambda run: applied(local(run)),
                applied(factor.expand(inner.shape)),
                peak,
                lambda x: applied(spread(x).expand(inner.shape)),
            )
        if weights or (selects and not rows[0]):
            return _Factors(lambda run: applied(local(run)), factor, peak, spread)
        if not all(others):
            raise Unbounded
        wide = [self.final[x].to(_WIDE if x.dtype.is_float else x.dtype) for x in operands]
        return _Factors(
            lambda run: local(run).expand(term.shape), applied(factor, wide), peak, spread
        )

    def _powers(self, gap: Term, axis: int) -> _Factors:
        if gap.op is not elementwise.sub or gap.operands[0].shape != gap.shape:
            raise Unbounded
        (x, shift), (_, own) = gap.operands, along(gap, axis) or (None, None)
        if x in self._late or not self._is_row(shift, own) or not _is_peak(shift, x, axis):
            raise Unbounded
        largest = reductions.reduce(x, kind="max", axes=(axis,), keep=True)
        peak = self._reduction(largest, axis)

        def local(run: Run) -> Term:
            own = _finite(self.accumulators[largest].partial(run))
            return exp_of_negative(x - own) * (1 / self._headroom)

        factor = (_finite(peak) - self.final[shift]).exp().to(_WIDE) * self._headroom
        return _Factors(local, factor, peak, lambda x: x)

    def _is_row(self, term: Term, axis: int | None) -> bool:
        """Whether it is the same all along the axis."""
        while axis is not None and term.op.role is Role.VIEW and term.operands:
            if (axes := along(term, axis)) is None:
                return False
            (term,), (axis,) = term.operands, axes
        return axis is None or term.op is sources.full

    def _picks(self, gather: Term) -> bool:
        """Whether it looks up places along the axis, which are known before the chunks are."""
        table, *indices = gather.operands
        is_early = self._late.isdisjoint(indices) and self._rescales and table.dtype.is_float
        axis = self._axes.get(table, table.ndim)
        return is_early and axis < len(indices) and not _counts(indices[axis])

    def _picked(self, table: Term, gather: Term) -> Term:
        """An element is taken from the one chunk that has it, and the other chunks add nothing."""
        whole, *indices = gather.operands
        axis = self._axes[whole]
        if table not in self._axes:
            return indexing.gather(self.final[table].expand(whole.shape), *indices)
        is_late = table in self._late
        if not table.dtype.is_float or (is_late and table.op.role is not Role.ELEMENTWISE):
            raise Unbounded
        if is_late:
            return table.with_operands(self._picked(x, gather) for x in table.operands)
        table = table.expand(whole.shape)

        def partial(run: Run) -> Term:
            at = indices[axis].maximum(0).minimum(whole.shape[axis] - 1) - run.start
            there = (*indices[:axis], at, *indices[axis + 1 :])
            found = indexing.gather(_chunk(table, axis, run), *there)
            inside = (at >= 0) & (at < run.length)
            return found.where(inside.reshape((*at.shape, *[1] * (table.ndim - len(there)))), 0)

        picked = indexing.gather(table, *indices)
        return self._accumulate(picked, "sum", partial).to(table.dtype)


def _is_peak(shift: Term, x: Term, axis: int) -> bool:
    """Whether it is at least the finite maximum of `x`. Below that, a chunk's own would lose the
    small terms, which matter if the large ones are masked or weighted away.
    """
    while shift.op in (indexing.reshape, indexing.broadcast):
        (shift,) = shift.operands
    if shift.op is elementwise.maximum:
        return any(_is_peak(each, x, axis) for each in shift.operands)
    if shift.op is elementwise.where:  # as logsumexp replaces an infinite one
        test, _, usual = shift.operands
        if test.op is not elementwise.eq or not _is_peak(usual, x, axis):
            return False
        tested, limit = sorted(test.operands, key=lambda each: each.op is sources.full)
        is_infinite = limit.op is sources.full and limit.attrs["value"] in (-math.inf, math.inf)
        return is_infinite and tested in (usual, usual.abs())
    is_maximum = shift.op is reductions.reduce and shift.attrs["kind"] == "max"
    return is_maximum and shift.operands[0] is x and axis in shift.attrs["axes"]


def _is_positive(term: Term) -> bool:
    return under_views(term).op in _EXPONENTIALS


def _counts(index: Term) -> bool:
    return under_views(index).op is sources.iota


def _is_coordinate(index: Term, shape: Shape, axis: int) -> bool:
    is_along = (
        index.shape[axis - len(shape) :][:1] == (shape[axis],) and index.ndim >= len(shape) - axis
    )
    while index.op is indexing.reshape:
        (index,) = index.operands
    return is_along and index is sources.iota(length=shape[axis])


def _is_zero(term: Term) -> bool:
    return term.op is sources.full and term.attrs["value"] == 0


def emptying(accumulators: Sequence[Accumulator]) -> list[Stage]:
    stages = []
    for x, kind, *_ in accumulators:
        value = 0 if kind == FIRST else reductions.neutral(kind, x.dtype)
        stages.append(plain(x, sources.full(value=value, **x.type._asdict())))
    return stages


def merged(
    accumulators: Sequence[Accumulator], partials: Sequence[Term]
) -> tuple[dict[Term, Term], list[Term]]:
    """Each accumulator's next value, in an order in which they can be updated in place; and the
    terms in those that are worth computing only once.
    """
    partial_of = {each.tensor: x for each, x in zip(accumulators, partials, strict=True)}
    updates, weights = {}, []
    kinds = {each.tensor: each.kind for each in accumulators}
    for tensor, kind, _, peak, spread, missing in sorted(
        accumulators, key=lambda each: not each.peak
    ):
        old, new = tensor, partial_of[tensor].to(tensor.dtype)
        if peak and spread and missing:
            sides = peak, partial_of[peak]
            best = reductions.COMBINE[kinds[peak]](*sides)
            old, new = (
                x.where(spread(side.eq(best) | side.ne(side)), missing)
                for x, side in zip((old, new), sides, strict=True)
            )
        elif peak and spread:
            sides = peak, partial_of[peak]
            gaps = (_finite(side) - _finite(elementwise.maximum(*sides)) for side in sides)
            weights += [exp_of_negative(gap).to(tensor.dtype) for gap in gaps]
            old, new = old * spread(weights[-2]), new * spread(weights[-1])
        updates[tensor] = new if kind == FIRST else reductions.COMBINE[kind](old, new)
    return updates, weights
