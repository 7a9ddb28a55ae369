"""Says how a term's leaves might change so that an operator which refused it will take it.

Each operator's type rule is read as equations between its operands' axes, and each axis is traced
back to those of the leaves. These are proposals: the type rule still has the last word.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from eggfuse.egraph.operators import contractions, indexing, reductions
from eggfuse.egraph.term import Misfit, Operator, Term, subterms
from eggfuse.runtime.types import DType

Axis = tuple[Term, int]


class Edit(NamedTuple):
    of: Term | str  # a leaf, or the name of a variable that is no tensor
    part: int | str  # an axis, "shape", "dtype", "source" or "value"
    to: Any


Repair = tuple[Edit, ...]


def _shape(x: Term) -> tuple[int, ...]:
    return x.shape  # type: ignore[return-value]  # static, in all that is proposed


def leaves_of(*terms: Term) -> list[Term]:
    return [x for x in subterms(terms) if not x.operands and "shape" in x.attrs]


def with_extent(x: Term, axis: int, extent: int) -> list[Repair]:
    """Ways to move one axis towards that extent. What this breaks is for the next repair."""
    if extent < 0 or not -x.ndim <= axis < x.ndim:
        return []
    axis %= x.ndim
    if not x.operands:
        return [(Edit(x, axis, extent),)]
    (source, *_), others = x.operands, x.shape[:axis] + x.shape[axis + 1 :]
    if x.op is indexing.reshape and not source.operands and set(others) <= {1}:
        return [(Edit(source, "shape", (extent,)),)]  # a value for each channel
    origins = _ORIGINS.get(x.op, _aligned)(x, axis, extent)
    return [repair for origin in origins for repair in with_extent(*origin)]


def with_rank(x: Term, rank: int, extent: Callable[[], int]) -> list[Repair]:
    """Most operators give a result as many more axes as an operand gets."""
    found: list[Repair] = []
    for leaf in leaves_of(x):
        if (wanted := leaf.ndim + rank - x.ndim) >= 0:
            longer = (*(extent() for _ in range(wanted - leaf.ndim)), *leaf.shape)
            found.append((Edit(leaf, "shape", longer[len(longer) - wanted :]),))
    return found


def with_shape(x: Term, shape: Sequence[Any], extent: Callable[[], int]) -> list[Repair]:
    if not x.operands:
        return [(Edit(x, "shape", tuple(shape)),)]
    if x.ndim != len(shape):
        return with_rank(x, len(shape), extent)
    return next((with_extent(x, at, n) for at, n in enumerate(shape) if x.shape[at] != n), [])


def with_dtype(x: Term, dtype: DType) -> list[Repair]:
    return [tuple(Edit(leaf, "dtype", dtype) for leaf in leaves_of(x) if "name" in leaf.attrs)]


def equated(a: Axis, b: Axis) -> list[Repair]:
    """Nothing if they are equal. An axis that both come from would only move both."""
    (x, i), (y, j) = a, b
    if x.shape[i] == y.shape[j]:
        return []
    ours, theirs = with_extent(x, i, _shape(y)[j]), with_extent(y, j, _shape(x)[i])
    shared = {each[0][:2] for each in ours} & {each[0][:2] for each in theirs}
    return [each for each in ours + theirs if each[0][:2] not in shared] or ours + theirs


def repairs(misfit: Misfit, extent: Callable[[], int]) -> list[Repair]:
    """Alternatives, for the first thing that is wrong."""
    op, operands, attributes = misfit.use
    needs = _NEEDS.get(op, _of_any)
    return next(filter(None, needs(operands, attributes, extent)), None) or _retyped(misfit)


def _retyped(misfit: Misfit) -> list[Repair]:
    op, operands, attributes = misfit.use
    groups = [*((x,) for x in operands), operands, operands[1:]]
    dtypes = dict.fromkeys([*(x.dtype for x in operands), DType.float32, DType.int64, DType.bool])
    found: list[Repair] = []
    for group, dtype in itertools.product(groups, dtypes):
        types = [x.type._replace(dtype=dtype) if x in group else x.type for x in operands]
        try:
            op.infer(*types, **attributes)
        except (TypeError, ValueError, IndexError):
            continue
        found.append(tuple(edit for x in group for edit in with_dtype(x, dtype)[0]))
    return found


# Where an axis of a result comes from: operands' axes, each with the extent that it would need.
Origins = Iterator[tuple[Term, int, int]]


def _aligned(x: Term, axis: int, extent: int, operands: Sequence[Term] = ()) -> Origins:
    for operand in operands or x.operands:
        own = axis - x.ndim
        if -own <= operand.ndim and operand.shape[own] == x.shape[axis]:
            yield operand, own, extent


def _shifted(x: Term, axis: int, extent: int) -> Origins:
    more = extent - _shape(x)[axis]
    if x.op is indexing.slice_ and axis == x.attrs["axis"]:
        more *= abs(x.attrs["step"])
    elif "stride" in x.attrs and axis - x.ndim >= -len(x.attrs["stride"]):
        more *= x.attrs["stride"][axis - x.ndim]
    return ((each, axis, _shape(each)[axis] + more) for each in x.operands)


def _permuted(x: Term, axis: int, extent: int) -> Origins:
    yield x.operands[0], x.attrs["order"][axis], extent


def _unreduced(x: Term, axis: int, extent: int) -> Origins:
    (source,), gone = x.operands, x.attrs["axes"]
    own = axis if x.attrs["keep"] else [a for a in range(source.ndim) if a not in gone][axis]
    if own not in gone:
        yield source, own, extent


def overlapping(shape: Sequence[int], axis: int, other: Sequence[int]) -> list[int]:
    """The axes of another shape of the same elements that this one is split into, or is part of."""
    start, end = math.prod(shape[:axis]), math.prod(shape[: axis + 1])
    spans = [(math.prod(other[:at]), math.prod(other[: at + 1])) for at in range(len(other))]
    same = [at for at, span in enumerate(spans) if span == (start, end)]
    return same or [at for at, (low, high) in enumerate(spans) if low < end and start < high]


def _regrouped(x: Term, axis: int, extent: int) -> Origins:
    (source,), now = x.operands, _shape(x)[axis]
    for own in overlapping(_shape(x), axis, _shape(source)) if now else ():
        if _shape(source)[own] * extent % now == 0:
            yield source, own, _shape(source)[own] * extent // now


def _multiplied(x: Term, axis: int, extent: int) -> Origins:
    """The rows are the first operand's, and the columns are the second's, or the values'."""
    sides = x.operands[0], x.operands[1 + (x.op is contractions.attention)]
    own = axis - x.ndim
    return _aligned(x, axis, extent, x.operands if own < -2 else [sides[own]])


def _convolved(x: Term, axis: int, extent: int) -> Origins:
    image, w = x.operands
    if axis < 2:
        yield x.operands[axis], 0, extent
        return
    more = (extent - _shape(x)[axis]) * x.attrs["stride"][axis - 2]
    yield image, axis, _shape(image)[axis] + more
    if (taps := _shape(w)[axis] - more // x.attrs["dilation"][axis - 2]) > 0:
        yield w, axis, taps


def _gathered(x: Term, axis: int, extent: int) -> Origins:
    table, *indices = x.operands
    kept = table.ndim - len(indices)
    if axis >= x.ndim - kept:
        yield table, axis - x.ndim, extent
    else:
        yield from ((index, axis + kept - x.ndim, extent) for index in indices)


_ORIGINS: dict[Operator, Callable[[Term, int, int], Origins]] = {
    **dict.fromkeys((indexing.slice_, indexing.pad, indexing.concat, reductions.pool), _shifted),
    **dict.fromkeys((contractions.matmul, contractions.attention), _multiplied),
    indexing.permute: _permuted,
    indexing.reshape: _regrouped,
    indexing.gather: _gathered,
    reductions.reduce: _unreduced,
    contractions.conv: _convolved,
}

# For each thing that an operator needs, in turn: the repairs, or nothing if it is so already.
Needs = Iterator[list[Repair]]
Extent = Callable[[], int]


def _ranked(operands: Sequence[Term], least: int, extent: Extent, most: int = 99) -> Needs:
    for x in operands:
        if not least <= x.ndim <= most:
            yield with_rank(x, least if x.ndim < least else most, extent)


def _broadcasting(operands: Sequence[Term], skipped: int = 0) -> Needs:
    for a, b in itertools.combinations(operands, 2):
        for axis in range(-min(a.ndim, b.ndim), -skipped):
            if 1 not in (a.shape[axis], b.shape[axis]):
                yield equated((a, axis), (b, axis))


def _of_any(operands: Sequence[Term], attributes: Any, extent: Extent) -> Needs:
    axes = [*attributes.get("axes", ()), *([attributes["axis"]] if "axis" in attributes else [])]
    least = max((-axis if axis < 0 else axis + 1 for axis in axes), default=0)
    yield from _ranked(operands, max(least, len(attributes.get("padding", ()))), extent)
    yield from _broadcasting(operands)


def _of_matmul(operands: Sequence[Term], attributes: Any, extent: Extent) -> Needs:
    a, b = operands
    yield from _ranked(operands, 2, extent)
    yield equated((a, -1), (b, -2))
    yield from _broadcasting(operands, 2)


def _of_attention(operands: Sequence[Term], attributes: Any, extent: Extent) -> Needs:
    q, k, v, *masks = operands
    yield from _ranked((q, k, v), 2, extent)
    yield equated((q, -1), (k, -1))
    yield equated((k, -2), (v, -2))
    yield from _broadcasting((q, k, v), 2)
    for mask in masks:
        yield from _ranked([mask], 0, extent, q.ndim)
        for axis in range(-mask.ndim, 0):
            if mask.shape[axis] != 1:
                yield equated((mask, axis), (k, -2) if axis == -1 else (q, axis))


def _of_windows(operands: Sequence[Term], attributes: Any, extent: Extent) -> Needs:
    x, size = operands[0], attributes.get("size") or operands[1].shape[2:]
    yield from _ranked([x], len(size), extent)
    padding = attributes.get("padding", [(0, 0)] * len(size))
    windows = zip(range(-len(size), 0), size, attributes["dilation"], padding, strict=True)
    for axis, taps, gap, pair in windows:
        if taps < 1:
            yield with_extent(operands[-1], axis, 1)
        elif x.shape[axis] < (least := (taps - 1) * gap + 1 - sum(pair)):
            yield with_extent(x, axis, least + extent() % 6)


def _of_conv(operands: Sequence[Term], attributes: Any, extent: Extent) -> Needs:
    (x, w), groups, rank = operands, attributes["groups"], 2 + len(attributes["stride"])
    yield from _ranked(operands, rank, extent, rank)
    (outputs, inputs, *_), channels = _shape(w), _shape(x)[1]
    if outputs % groups:
        yield with_extent(w, 0, groups * (1 + outputs % 2))
    if channels != inputs * groups:
        fewer = [] if channels % groups else with_extent(w, 1, channels // groups)
        yield fewer + with_extent(x, 1, inputs * groups)
    yield from _of_windows(operands, attributes, extent)


def _of_concat(operands: Sequence[Term], attributes: Any, extent: Extent) -> Needs:
    axis = attributes["axis"]
    yield from _ranked(operands, -axis if axis < 0 else axis + 1, extent)
    for a, b in itertools.pairwise(operands):
        if a.ndim != b.ndim:
            yield with_rank(a, b.ndim, extent) + with_rank(b, a.ndim, extent)
        yield from (equated((a, at), (b, at)) for at in range(a.ndim) if at != axis % a.ndim)


def _of_permute(operands: Sequence[Term], attributes: Any, extent: Extent) -> Needs:
    return _ranked(operands, len(attributes["order"]), extent, len(attributes["order"]))


def _of_slice(operands: Sequence[Term], attributes: Any, extent: Extent) -> Needs:
    yield from _of_any(operands, attributes, extent)
    start, length, step = attributes["start"], attributes["length"], attributes.get("step", 1)
    last = max(start, start + (length - 1) * step)
    yield with_extent(operands[0], attributes["axis"], last + 1 + extent() % 3)


def _of_reshape(operands: Sequence[Term], attributes: Any, extent: Extent) -> Needs:
    """The shape is fixed, or else was computed from an extent that did not divide."""
    (x,), wanted = operands, tuple(attributes["shape"])
    found: list[Repair] = [] if x.operands else [(Edit(x, "shape", wanted[::-1]),)]
    for axis, old in enumerate(_shape(x)):
        rest = math.prod(_shape(x)[:axis] + _shape(x)[axis + 1 :])
        if rest and math.prod(wanted) % rest == 0:
            found += with_extent(x, axis, math.prod(wanted) // rest)
        for part in dict.fromkeys(wanted) if old not in wanted else ():
            if part > 1 and old % part:
                found += with_extent(x, axis, part * (1 + old % 3))
    yield found


def _of_broadcast(operands: Sequence[Term], attributes: Any, extent: Extent) -> Needs:
    (x,), wanted = operands, attributes["shape"]
    yield from _ranked(operands, 0, extent, len(wanted))
    for axis in range(-x.ndim, 0):
        if x.shape[axis] not in (1, wanted[axis]):
            yield with_extent(x, axis, 1) + with_extent(x, axis, wanted[axis])


def _of_gather(operands: Sequence[Term], attributes: Any, extent: Extent) -> Needs:
    yield from _ranked(operands[:1], len(operands) - 1, extent)
    yield from _broadcasting(operands[1:])


_NEEDS: dict[Operator, Callable[[Sequence[Term], Any, Extent], Needs]] = {
    contractions.matmul: _of_matmul,
    contractions.attention: _of_attention,
    contractions.conv: _of_conv,
    reductions.pool: _of_windows,
    indexing.window: _of_windows,
    indexing.concat: _of_concat,
    indexing.permute: _of_permute,
    indexing.slice_: _of_slice,
    indexing.reshape: _of_reshape,
    indexing.broadcast: _of_broadcast,
    indexing.gather: _of_gather,
}
