"""Whatever grows a tensor moves later: broadcasts, repeats, upsampling, padding, concatenation.

A repeat, and so nearest upsampling, is a broadcast whose new axes a reshape merges away.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from random import Random
from typing import NamedTuple

from eggfuse.egraph import ops
from eggfuse.egraph.analysis import Analysis, Classes, first_few
from eggfuse.egraph.operators import contractions, indexing, sources
from eggfuse.egraph.operators.declare import with_extent
from eggfuse.egraph.term import Role, Term, flat
from eggfuse.rules.algebra.axes import along, resized
from eggfuse.rules.algebra.slices import AxisSlice
from eggfuse.rules.heads import Attention, Concat, Contraction, OneOperand, TwoOperands
from eggfuse.rules.inference import Conclusion, inference
from eggfuse.rules.rewrite import Sides, in_range, rule
from eggfuse.rules.samples import given, weight
from eggfuse.runtime import dims
from eggfuse.runtime.dims import Dim, Shape

_MOST_WAYS = 4
_MOST_PIECES = 8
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
    if grown.op is indexing.concat:
        return _joined_later(term, places[0])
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
        if any(pair != (0, 0) for pair in others):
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


def _joined_later(term: Term, place: int) -> Term | None:
    joined = term.operands[place]
    if not any(map(_is_redundant, joined.operands)):
        return None
    for axis in range(term.ndim):
        if (held := along(term, axis)) and held[place] == joined.attrs["axis"]:
            return _piece_by_piece(term, place, axis, joined.operands)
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


# The ways in which a class is grown: an e-node, and for a repeat the broadcast below it.
Growths = tuple[tuple[Term, ...], ...]


def _growths(node: Term, facts: Sequence[Growths]) -> Growths:
    if node.op is indexing.reshape:
        return tuple((node, *way) for way in facts[0] if way[0].op is indexing.broadcast)
    is_joined = node.op is indexing.concat and not node.is_constant
    is_joined = is_joined and len(node.operands) <= _MOST_PIECES
    return ((node,),) if is_joined or node.op in (indexing.broadcast, indexing.pad) else ()


GROWTHS = Analysis(_growths, first_few(_MOST_WAYS))


def _something_grown(random: Random) -> list[Term]:
    x, axis = given("x", *(random.randint(1, 3) for _ in range(4))), random.randrange(4)
    pieces = [x, weight("piece", *map(dims.example, x.shape)), x.neg()][: random.randint(2, 3)]
    ways: list[Callable[[Term], Term]] = [
        lambda x: x.narrow(axis, 0, 1).expand(with_extent(x.shape, axis, 3)),
        lambda x: x.repeat_interleave(2, axis),
        lambda x: x.repeat(with_extent((1,) * 4, axis, 2)),
        lambda x: indexing.pad(
            x, padding=[(int(at == axis), at % 2 * 2) for at in range(4)], value=2
        ),
        lambda x: ops.cat([x, *pieces[1:]], axis),
    ]
    grow = random.choice(ways)
    y = grow(x)
    _, channels, rows, width = map(dims.example, y.shape)
    return [
        random.choice(
            [
                *(y.exp(), y.softmax(random.randrange(4)), y.sum(random.randrange(4)), y.mT),
                *(y @ weight("w", width, 2), given("a", 2, rows) @ y, given("s", 1) / y),
                *(y - grow(x.tanh()), y.conv2d(weight("f", 2, channels, 1, 1))),
                y.scaled_dot_product_attention(given("k", 3, width), given("v", 3, 2)),
            ]
        )
    ]


@inference(
    "an operator on a broadcast, a repeat, padding or a concatenation",
    GROWTHS,
    *flat(each.__metadata__ for each in (OneOperand, TwoOperands, Attention)),  # type: ignore[attr-defined]
    examples=_something_grown,
)
def grow_late(node: Term, classes: Classes) -> Iterator[Conclusion]:
    """`f(grow(x), y)` is `grow(f(x, y))`, along axes that `f` does not mix and `y` lacks."""
    ways = [(at, way) for at, x in enumerate(node.operands) for way in classes.fact(GROWTHS, x)]
    repeats = [(at, way) for at, way in ways if len(way) == 2]
    pairs = (pair for pair in itertools.combinations(repeats, 2) if pair[0][0] != pair[1][0])
    for chosen in map(dict, (*zip(ways, strict=True), *pairs)):
        operands = list(map(classes.oldest, node.operands))
        for place, (*outer, inner) in chosen.items():
            grown = classes.canonical(inner)
            operands[place] = outer[0].with_operands([grown]) if outer else grown
        if later := _later(node.with_operands(operands), *chosen):
            yield Conclusion(later, list(flat(chosen.values())))


# It adds the same terms in another order, as any contraction may.
@in_range
@rule(family="algebra", numerics="rounding")
def contract_by_piece(
    a: Term, b: Term, w: Term, cat: Concat, contract: Contraction, c: Term | None = None
) -> Sides:
    """`cat(a, b) @ w` is `a @ w[:k] + b @ w[k:]`, and likewise for three pieces."""
    written = contract(cat(a, b) if c is None else cat(a, b, c), w)
    return written, lambda: _summed_by_piece(written)


def _is_no_larger(table: Term, w: Term) -> bool:
    are_weights = table.is_constant and w.is_constant and table.ndim == w.ndim == 2
    return are_weights and dims.at_most(w.shape[1], w.shape[0])


@rule(family="algebra", when=_is_no_larger)
def look_up_late(table: Term, i: Term, w: Term) -> Sides:
    """`table[i] @ w` is `(table @ w)[i]`, and that product of weights is made ahead."""
    return indexing.gather(table, i) @ w, lambda: indexing.gather(table @ w, i)


RULES = (grow_late, contract_by_piece, look_up_late)
