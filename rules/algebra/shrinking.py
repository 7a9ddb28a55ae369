"""Whatever shrinks a tensor moves earlier: slices, strides, gathers, sums and pooling."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from random import Random
from typing import TypeVar

from eggfuse.egraph import ops
from eggfuse.egraph.analysis import Analysis, Classes
from eggfuse.egraph.graph import Graph
from eggfuse.egraph.operators import contractions, elementwise, indexing, reductions
from eggfuse.egraph.operators.declare import broadcast_shapes, with_extent
from eggfuse.egraph.patterns import Head, Match
from eggfuse.egraph.term import Role, Term
from eggfuse.rules.algebra.axes import along, resized
from eggfuse.rules.algebra.demand import partly_needed, strided_axes
from eggfuse.rules.algebra.folding import biased
from eggfuse.rules.algebra.slices import AxisSlice, cut_early, sunk, without_causality
from eggfuse.rules.heads import Contraction, Conv, Summarise
from eggfuse.rules.inference import Conclusion, Visit, inference
from eggfuse.rules.rewrite import Equation, Sides, rule
from eggfuse.rules.samples import given, weight
from eggfuse.runtime import dims
from eggfuse.runtime.types import DType

_MOST_VIEWS = 8


E = TypeVar("E", bound=Equation)


def _plainest(node: Term, facts: Sequence[tuple[int, Term]]) -> tuple[int, Term]:
    is_view = node.op.role is Role.VIEW and facts
    return facts[0][0] + 1 if is_view else 0, node


# The e-node of a class that has the fewest views to pass before anything is computed.
PLAINEST = Analysis(_plainest, lambda old, new: new if new[0] < old[0] else old)


def _unless_needed_whole(equation: E) -> E:
    """Confines a rule to where the model does not need all of its first operand anyway."""
    (root,) = equation.patterns

    def scope(graph: Graph) -> Callable[[Match], bool]:
        partial = partly_needed(graph)

        def worthwhile(match: Match) -> bool:
            if isinstance(match, Visit):
                y = match.classes.oldest(match.terms[root].operands[0])
            else:
                y = match.terms[root.operands[0]]
            for _ in range(_MOST_VIEWS):  # rules leave such views on the way
                if y in partial or y.op not in (
                    indexing.slice_,
                    indexing.permute,
                    indexing.reshape,
                ):
                    break
                (y,) = y.operands
            return y in partial and not y.is_constant

        return worthwhile

    return dataclasses.replace(equation, scope=scope, runs_on=True)


def _some_result(random: Random) -> Term:
    """One of each kind of operator, with four axes."""
    shape = [random.randint(2, 6) for _ in range(4)]
    x, (_, channels, _, width) = given("x", *shape), shape
    window = {"stride": random.randint(1, 2), "padding": random.randint(0, 1)}
    return random.choice(
        [
            x * weight("scale", channels, 1, width),
            x @ weight("w", width, 5),
            ops.conv2d(x, weight("w", 4, channels, 1, 2), **window),
            ops.conv2d(x, weight("w", channels, 1, 2, 2), groups=channels, **window),
            ops.max_pool2d(x, 2, **window),
            x.softmax(random.randrange(4)),
            ops.layer_norm(x, [width]),
            x.amax(random.randrange(4), True),
            given("rows", shape[0] * shape[1], shape[2] * width).reshape(shape),
            x.permute(random.sample(range(4), 4)),
            ops.cat([x, x.neg()], random.randrange(4)),
            ops.scaled_dot_product_attention(x, x.neg(), x, is_causal=random.random() < 0.5),
        ]
    )


def _a_slice(random: Random) -> list[Term]:
    y, axis = _some_result(random), random.randrange(4)
    start = random.randrange(dims.example(y.shape[axis]))
    return [ops.slice_axis(y, axis, start, start + random.randint(1, 4), random.randint(1, 2))]


def _a_gather(random: Random) -> list[Term]:
    indices = [given(f"i{at}", 2, dtype=DType.int64) % 3 for at in range(random.randint(1, 2))]
    return [indexing.gather(_some_result(random).permute(random.sample(range(4), 4)), *indices)]


@_unless_needed_whole
@inference("a slice", PLAINEST, indexing.slice_, examples=_a_slice)
def slice_early(node: Term, classes: Classes) -> Iterator[Conclusion]:
    """`f(a, b)[part]` is `f(a[part], b[part])`, along any axis that `f` does not mix."""
    _, y = classes.fact(PLAINEST, node.operands[0])
    if moved := sunk(node.with_operands([y])):
        yield Conclusion(moved, [y])


@_unless_needed_whole
@rule(family="algebra")
def stride_early(x: Term, w: Term, conv: Conv) -> Sides:
    """A strided convolution of single pixels is a plain one of the pixels that it reads."""

    def sliced() -> Term | None:
        y: Term | None = conv(x, w)
        for axis in strided_axes(conv(x, w)):
            y = y and cut_early(y, AxisSlice(axis, 0, y.shape[axis]))
        return None if y is conv(x, w) else y

    return conv(x, w), sliced


@_unless_needed_whole
@inference("a gather", PLAINEST, indexing.gather, examples=_a_gather)
def gather_early(node: Term, classes: Classes) -> Iterator[Conclusion]:
    """`f(a, b)[i]` is `f(a[i], b[i])`, along any axis that `f` does not mix; likewise `[i, j]`."""
    table, *indices = map(classes.oldest, node.operands)
    _, y = classes.fact(PLAINEST, table)
    if moved := len(indices) <= 2 and _gathered_early(y, indices):
        yield Conclusion(moved, [y])


def _gathered_early(y: Term, indices: Sequence[Term]) -> Term | None:
    wanted = indexing.gather(y, *indices).shape
    shape = broadcast_shapes(*[index.shape for index in indices])
    indices = [index.expand(shape).reshape(dims.product(shape)) for index in indices]
    order: Sequence[int] = range(y.ndim)
    if y.op is indexing.permute:
        order, (y,) = y.attrs["order"], y.operands
    axes = order[: len(indices)]
    if y.ndim - 2 in axes:
        y = without_causality(y)
    held = [along(y, axis) for axis in axes]
    if 0 in y.shape or None in held:
        return None
    operands = []
    for operand, own in zip(
        y.operands, map(list, zip(*filter(None, held), strict=True)), strict=True
    ):
        if own[0] is None and any(axis is not None for axis in own):
            # The picked elements must lie along the first axis, which this operand lacks.
            batched = y.op.role is Role.COMPOUND and axes[0] < y.ndim - 2
            if not batched and y.op.role is not Role.ELEMENTWISE:
                return None
            own = [axis if axis is None else axis + y.ndim - operand.ndim for axis in own]
            own[0], operand = (
                axes[0],
                operand.reshape((1,) * (y.ndim - operand.ndim) + operand.shape),
            )
        picks = {axis: at for axis, at in zip(own, indices, strict=True) if axis is not None}
        operands.append(_picked(operand, picks) if picks else operand)
    extents = {**dict.fromkeys(axes, 1), axes[0]: indices[0].shape[0]}
    return resized(y, operands, extents).permute(order).reshape(wanted)


def _picked(x: Term, picks: dict[int, Term]) -> Term:
    """Keeps the rank: the elements lie along the first of the axes, and the others shrink to 1."""
    order = [*picks, *(axis for axis in range(x.ndim) if axis not in picks)]
    rows = indexing.gather(x.permute(order), *picks.values())
    spaced = rows.reshape((rows.shape[0], *[1] * (len(picks) - 1), *rows.shape[1:]))
    return spaced.permute([order.index(axis) for axis in range(x.ndim)])


def _a_token_of_each(random: Random) -> list[Term]:
    shape = [random.randint(2, 5) for _ in range(3)]
    index = given("i", shape[0], 1, 1, dtype=DType.int64) % shape[1]
    return [ops.gather(given("x", *shape), 1, index.expand(shape[0], 1, shape[2]))]


@rule(family="algebra", examples=_a_token_of_each)
def gather_whole_rows(x: Term, i: Term, j: Term, columns: Term) -> Sides:
    """`torch.gather` with an index that repeats along the last axis picks whole rows."""

    def by_rows() -> Term | None:
        if x.ndim != 3 or columns is not ops.coordinate((1, 1, x.shape[2]), 2):
            return None
        rows = [_first_column(index) for index in (i, j)]
        return None if None in rows else indexing.gather(x, *filter(None, rows))

    return indexing.gather(x, i, j, columns), by_rows


def _first_column(index: Term) -> Term | None:
    """The index less its last axis, if it is the same all along that."""
    source = index.operands[0] if index.op is indexing.broadcast else index
    if index.ndim != 3 or source.shape[-1:] not in ((), (1,)):
        return None
    return index[:, :, 0]


def _is_over_images(contract: Head, shrink: Head, bias: Term | None) -> bool:
    """A plain sum of a matmul has an index formula, and is reordered by that."""
    has_windows = contract.op is contractions.conv or shrink.op is reductions.pool
    return has_windows and shrink.kind == "sum" and (bias is None or bias.is_constant)


@rule(family="algebra", numerics="rounding", when=_is_over_images)
def sum_early(
    x: Term, w: Term, contract: Contraction, shrink: Summarise, bias: Term | None = None
) -> Sides:
    """A sum of a convolution, or an average pool of any layer, can be taken of an operand first."""

    def summed() -> Term | None:
        product = contract(x, w)
        early = _summed_early(product, shrink)
        if early is None or bias is None:
            return early
        if (product + bias).shape != product.shape:
            return None
        full = bias.reshape((1,) * (product.ndim - bias.ndim) + bias.shape)
        axes = _summed_axes(product, shrink)
        is_uniform = all(full.shape[axis] == 1 for axis in axes)
        is_unpadded = shrink.op is reductions.pool and all(x == (0, 0) for x in shrink.padding)
        if is_uniform and is_unpadded:
            return early + bias * dims.product(shrink.size)
        for axis in axes:
            full = full.expand(with_extent(full.shape, axis, product.shape[axis]))
        return early + shrink(full)

    return shrink(biased(contract(x, w), bias)), summed


def _summed_axes(x: Term, shrink: Head) -> Sequence[int]:
    if shrink.op is reductions.pool:
        return range(x.ndim - len(shrink.size), x.ndim)
    return tuple(shrink.axes)


def _summed_early(product: Term, shrink: Head) -> Term | None:
    axes = _summed_axes(product, shrink)
    held = [along(product, axis) for axis in axes]
    if not axes or any(own is None or own.count(None) != 1 for own in held):
        return None
    operands = list(product.operands)
    for place, operand in enumerate(product.operands):
        own = [each[place] for each in held if each and each[place] is not None]
        if own and shrink.op is reductions.reduce:
            operands[place] = shrink(operand, axes=own, keep=True)
        elif own == list(range(operand.ndim - len(axes), operand.ndim)):
            operands[place] = shrink(operand)
        elif own:
            return None
    return product.with_operands(operands).reshape(shrink(product).shape)


def _sees_the_image(x: Term, shrink: Head) -> bool:
    """Whether every maximum is of at least one real element."""
    if shrink.kind != "max" or not all(dims.at_most(1, extent) for extent in x.shape):
        return False
    return shrink.op is reductions.reduce or all(
        gap == 1 and all(dims.at_most(edge + 1, size) for edge in pair)
        for size, gap, pair in zip(shrink.size, shrink.dilation, shrink.padding, strict=True)
    )


@rule(family="algebra", when=_sees_the_image)
def maximum_early(x: Term, shrink: Summarise) -> Sides:
    """ReLU keeps the order of values, so it can follow max pooling."""
    return shrink(elementwise.relu(x)), elementwise.relu(shrink(x))


RULES = (
    slice_early,
    stride_early,
    gather_early,
    gather_whole_rows,
    sum_early,
    maximum_early,
)
