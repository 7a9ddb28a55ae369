"""Whatever grows a tensor moves later: broadcasts, repeats, upsampling, padding, concatenation.

A repeat, and so nearest upsampling, is a broadcast whose new axes a reshape merges away.
"""

from collections.abc import Sequence
from typing import NamedTuple

from eggfuse.egraph import ops
from eggfuse.egraph.operators import contractions, indexing, sources
from eggfuse.egraph.operators.declare import with_extent
from eggfuse.egraph.term import Role, Term
from eggfuse.rules.algebra.axes import along, resized
from eggfuse.rules.algebra.slices import AxisSlice
from eggfuse.rules.heads import (
    Attention,
    Broadcast,
    Concat,
    Contraction,
    Grow,
    OneOperand,
    Reshape,
    TwoOperands,
)
from eggfuse.rules.rewrite import Sides, in_range, rule
from eggfuse.runtime import dims
from eggfuse.runtime.dims import Dim, Shape

algebra = rule(family="algebra")
regrouping = rule(family="algebra", numerics="rounding")

_MOST_STEPS = 16  # from a concatenation's piece back to what shows that it is redundant


class _Run(NamedTuple):
    """How one axis is repeated: it is split into `before`, which is broadcast to `after`."""

    before: Shape
    after: Shape


def _runs(x: Term) -> list[_Run] | None:
    """One for each axis of a broadcast, or of a reshape that only merges a broadcast's axes."""
    expanded = x if x.op is indexing.broadcast else x.operands[0]
    source = expanded.operands[0].shape
    before, after = (1,) * (expanded.ndim - len(source)) + source, expanded.shape
    runs, start = [], 0
    for extent in x.shape:
        ends = range(start, len(after) + 1)
        end = next((end for end in ends if dims.product(after[start:end]) == extent), None)
        if end is None:
            return None
        # Axes of extent 1 are left out, or each move would add another.
        long = [axis for axis in range(start, end) if after[axis] != 1]
        runs.append(_Run(*(tuple(shape[axis] for axis in long) for shape in (before, after))))
        start = end
    return runs


def _repeated(x: Term, runs: dict[int, _Run]) -> Term:
    every = [runs.get(axis, _Run((n,), (n,))) for axis, n in enumerate(x.shape)]
    merged = [dims.product(run.after) for run in every]
    if all(dims.product(run.before) == 1 for run in runs.values()):
        return x.expand(merged)
    split = x.reshape([extent for run in every for extent in run.before])
    return split.expand([extent for run in every for extent in run.after]).reshape(merged)


def _later(term: Term, *places: int) -> Term | None:
    """The operator applied first, and the growth of its operands at `places` afterwards."""
    grown = term.operands[places[0]]
    if 0 in grown.shape:
        return None
    if grown.op is indexing.pad:
        return _padded_later(term, places[0])
    runs = _runs(grown)
    if runs is None or any(_runs(term.operands[place]) != runs for place in places):
        return None
    staying = {axis: run for axis, run in enumerate(runs) if run.before != run.after}
    moved: dict[int, _Run] = {}
    for axis in range(term.ndim):
        held = along(term, axis)
        own = held[places[0]] if held else None
        if own in staying and held == tuple(
            own if at in places else None for at in range(len(term.operands))
        ):
            moved[axis] = staying.pop(own)
    if not moved:
        return None
    operands = list(term.operands)
    for place in places:
        x = operands[place].operands[0]
        core = x if grown.op is indexing.broadcast else x.operands[0]
        operands[place] = _repeated(core.reshape([dims.product(r.before) for r in runs]), staying)
    extents = {axis: dims.product(run.before) for axis, run in moved.items()}
    return _repeated(resized(term, operands, extents), moved)


def _padded_later(term: Term, place: int) -> Term | None:
    """Padding is a concatenation with constants, on which the operator is computed ahead."""
    padded = term.operands[place]
    for axis in range(term.ndim):
        own = (along(term, axis) or [None] * len(term.operands))[place]
        if own is None or padded.attrs["padding"][own] == (0, 0):
            continue
        others = list(padded.attrs["padding"])
        amounts, others[own] = others[own], (0, 0)
        (middle,) = padded.operands
        if set(others) != {(0, 0)}:
            middle = indexing.pad(middle, padding=others, value=padded.attrs["value"])
        before, after = (
            sources.full(
                value=padded.attrs["value"],
                dtype=padded.dtype,
                shape=with_extent(padded.shape, own, n),
            )
            for n in amounts
        )
        return _piece_by_piece(term, place, axis, [before, middle, after])
    return None


def _piece_by_piece(term: Term, place: int, axis: int, pieces: Sequence[Term]) -> Term | None:
    held = along(term, axis)
    own = held[place] if held else None
    if held is None or own is None:
        return None
    pairs = list(zip(term.operands, held, strict=True))
    if any(at != place and a is not None and not x.is_constant for at, (x, a) in enumerate(pairs)):
        return None
    results = []
    start: Dim = 0
    for piece in pieces:
        if (length := piece.shape[own]) != 0:
            operands = [x if a is None else AxisSlice(a, start, length)(x) for x, a in pairs]
            operands[place] = piece
            results.append(resized(term, operands, {axis: length}))
        start += length
    return ops.cat(results, axis) if results else None


def _joined_later(term: Term) -> Term | None:
    joined = term.operands[0]
    if not any(map(_is_redundant, joined.operands)):
        return None
    for axis in range(term.ndim):
        if (along(term, axis) or [None])[0] == joined.attrs["axis"]:
            return _piece_by_piece(term, 0, axis, joined.operands)
    return None


def _is_redundant(piece: Term) -> bool:
    """Whether it is constant or grown. Otherwise the pieces together are as much work as ever."""
    for _ in range(_MOST_STEPS):
        if piece.is_constant or piece.op in (indexing.broadcast, indexing.pad):
            return True
        sources_ = [operand for operand in piece.operands if not operand.is_constant]
        if len(sources_) != 1 or piece.op.role >= Role.CONTROL:
            break
        (piece,) = sources_
    return False


def _summed_by_piece(product: Term) -> Term | None:
    joined, w = product.operands
    is_conv = product.op is contractions.conv
    axis, own = (1, 1) if is_conv else (joined.ndim - 1, w.ndim - 2)
    if joined.attrs["axis"] != axis or product.attrs.get("groups", 1) != 1:
        return None
    total = None
    start: Dim = 0
    for piece in joined.operands:
        part = product.with_operands([piece, AxisSlice(own, start, piece.shape[axis])(w)])
        total, start = part if total is None else total + part, start + piece.shape[axis]
    return total


@algebra
def grow_after_unary(x: Term, grow: Grow, f: OneOperand) -> Sides:
    """`f(grow(x))` is `grow(f(x))`, for a broadcast or padding along axes that `f` does not mix."""
    return f(grow(x)), lambda: _later(f(grow(x)), 0)


@algebra
def grow_after_left(x: Term, y: Term, grow: Grow, f: TwoOperands) -> Sides:
    """The same for `f(grow(x), y)`, where `y` does not vary along those axes."""
    return f(grow(x), y), lambda: _later(f(grow(x), y), 0)


@rule(family="algebra", when=lambda f: not f.op.commutative)
def grow_after_right(x: Term, y: Term, grow: Grow, f: TwoOperands) -> Sides:
    """The same for `f(y, grow(x))`."""
    return f(y, grow(x)), lambda: _later(f(y, grow(x)), 1)


@algebra
def grow_after_attention(q: Term, k: Term, v: Term, grow: Broadcast, attend: Attention) -> Sides:
    """Equal queries get equal answers."""
    return attend(grow(q), k, v), lambda: _later(attend(grow(q), k, v), 0)


@algebra
def repeat_after_unary(x: Term, expand: Broadcast, merge: Reshape, f: OneOperand) -> Sides:
    """`f(repeat(x))` is `repeat(f(x))`, along axes that `f` does not mix."""
    written = f(merge(expand(x)))
    return written, lambda: _later(written, 0)


@algebra
def repeat_after_left(x: Term, y: Term, expand: Broadcast, merge: Reshape, f: TwoOperands) -> Sides:
    """The same for `f(repeat(x), y)`, where `y` does not vary along those axes."""
    written = f(merge(expand(x)), y)
    return written, lambda: _later(written, 0)


@rule(family="algebra", when=lambda f: not f.op.commutative)
def repeat_after_right(
    x: Term, y: Term, expand: Broadcast, merge: Reshape, f: TwoOperands
) -> Sides:
    """The same for `f(y, repeat(x))`."""
    written = f(y, merge(expand(x)))
    return written, lambda: _later(written, 1)


@algebra
def repeat_after_both(x: Term, y: Term, expand: Broadcast, merge: Reshape, f: TwoOperands) -> Sides:
    """`f(repeat(x), repeat(y))` is `repeat(f(x, y))`."""
    written = f(merge(expand(x)), merge(expand(y)))
    return written, lambda: _later(written, 0, 1)


@algebra
def repeat_after_attention(
    q: Term, k: Term, v: Term, expand: Broadcast, merge: Reshape, attend: Attention
) -> Sides:
    """Repeated queries get repeated answers."""
    written = attend(merge(expand(q)), k, v)
    return written, lambda: _later(written, 0)


@algebra
def concat_after_unary(a: Term, b: Term, cat: Concat, f: OneOperand) -> Sides:
    """`f(cat(a, b))` is `cat(f(a), f(b))`, which pays if a piece is constant or grown."""
    return f(cat(a, b)), lambda: _joined_later(f(cat(a, b)))


@algebra
def concat_after_left(a: Term, b: Term, y: Term, cat: Concat, f: TwoOperands) -> Sides:
    """The same for `f(cat(a, b), y)`, where `y` is constant or does not vary along the axis."""
    return f(cat(a, b), y), lambda: _joined_later(f(cat(a, b), y))


@algebra
def concat_three_after_unary(a: Term, b: Term, c: Term, cat: Concat, f: OneOperand) -> Sides:
    """The same for three pieces, as padding leaves."""
    return f(cat(a, b, c)), lambda: _joined_later(f(cat(a, b, c)))


@algebra
def concat_three_after_left(
    a: Term, b: Term, c: Term, y: Term, cat: Concat, f: TwoOperands
) -> Sides:
    """The same for three pieces and a second operand."""
    return f(cat(a, b, c), y), lambda: _joined_later(f(cat(a, b, c), y))


# It adds the same terms in another order, as any contraction may.
@in_range
@regrouping
def contract_by_piece(a: Term, b: Term, w: Term, cat: Concat, contract: Contraction) -> Sides:
    """`cat(a, b) @ w` is `a @ w[:k] + b @ w[k:]`, and nothing is concatenated."""
    return contract(cat(a, b), w), lambda: _summed_by_piece(contract(cat(a, b), w))


@in_range
@regrouping
def contract_by_three_pieces(
    a: Term, b: Term, c: Term, w: Term, cat: Concat, contract: Contraction
) -> Sides:
    """The same for three pieces."""
    return contract(cat(a, b, c), w), lambda: _summed_by_piece(contract(cat(a, b, c), w))


RULES = (
    grow_after_unary,
    grow_after_left,
    grow_after_right,
    grow_after_attention,
    repeat_after_unary,
    repeat_after_left,
    repeat_after_right,
    repeat_after_both,
    repeat_after_attention,
    concat_after_unary,
    concat_after_left,
    concat_three_after_unary,
    concat_three_after_left,
    contract_by_piece,
    contract_by_three_pieces,
)
