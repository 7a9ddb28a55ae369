"""Whatever shrinks a tensor moves earlier: slices, strides, gathers, sums and pooling."""

import dataclasses
from collections.abc import Callable, Sequence
from random import Random

from eggfuse.egraph import ops
from eggfuse.egraph.graph import Graph
from eggfuse.egraph.operators import elementwise, indexing, reductions
from eggfuse.egraph.operators.declare import broadcast_shapes, with_extent
from eggfuse.egraph.patterns import Head, Match
from eggfuse.egraph.term import Role, Term
from eggfuse.rules.algebra.axes import along, resized
from eggfuse.rules.algebra.demand import partly_needed, strided_axes
from eggfuse.rules.algebra.slices import AxisSlice, cut_early, sunk, without_causality
from eggfuse.rules.heads import Contraction, Conv, Slice, Summarise
from eggfuse.rules.rewrite import Rewrite, Sides, rule
from eggfuse.rules.samples import given, weight
from eggfuse.runtime import dims
from eggfuse.runtime.types import DType

_MOST_VIEWS = 8


def _unless_needed_whole(rewrite: Rewrite) -> Rewrite:
    """Confines a rule to where the model does not need all of its first operand anyway."""
    operand = rewrite.patterns[0].operands[0]

    def scope(graph: Graph) -> Callable[[Match], bool]:
        partial = partly_needed(graph)

        def worthwhile(match: Match) -> bool:
            y = match.terms[operand]
            for _ in range(_MOST_VIEWS):  # these rules themselves leave such views on the way
                if y in partial or y.op not in (indexing.slice_, indexing.permute):
                    break
                (y,) = y.operands
            return y in partial and not y.is_constant

        return worthwhile

    return dataclasses.replace(rewrite, scope=scope, runs_on=True)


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


def _a_gather(count: int) -> Callable[[Random], list[Term]]:
    def example(random: Random) -> list[Term]:
        indices = [given(f"i{place}", 2, dtype=DType.int64) % 3 for place in range(count)]
        return [indexing.gather(_some_result(random).permute(random.sample(range(4), 4)), *indices)]

    return example


@_unless_needed_whole
@rule(family="algebra", examples=_a_slice)
def slice_early(y: Term, take: Slice) -> Sides:
    """`f(a, b)[part]` is `f(a[part], b[part])`, along any axis that `f` does not mix."""
    return take(y), lambda: sunk(take(y))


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
@rule(family="algebra", examples=_a_gather(1))
def gather_early(y: Term, i: Term) -> Sides:
    """`f(a, b)[i]` is `f(a[i], b[i])`, along any axis that `f` does not mix."""
    return indexing.gather(y, i), lambda: _gathered_early(y, [i])


@_unless_needed_whole
@rule(family="algebra", examples=_a_gather(2))
def gather_pairs_early(y: Term, i: Term, j: Term) -> Sides:
    """The same for `f(a, b)[i, j]`, as when each sequence gives up one token."""
    return indexing.gather(y, i, j), lambda: _gathered_early(y, [i, j])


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
            batched = y.op.role is Role.ATTENTION and axes[0] < y.ndim - 2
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


def _is_sum(shrink: Head) -> bool:
    return bool(shrink.kind == "sum")


@rule(family="algebra", numerics="rounding", when=_is_sum)
def sum_early(x: Term, w: Term, contract: Contraction, shrink: Summarise) -> Sides:
    """A sum or an average over a product's rows or columns can be taken of the factor first."""
    return shrink(contract(x, w)), lambda: _summed_early(contract(x, w), shrink)


@rule(
    family="algebra",
    numerics="rounding",
    when=lambda shrink, bias: _is_sum(shrink) and bias.is_constant,
)
def sum_early_past_bias(
    x: Term, w: Term, bias: Term, contract: Contraction, shrink: Summarise
) -> Sides:
    """The same, with the bias counted once for each term of the sum."""

    def summed() -> Term | None:
        product = contract(x, w)
        early = _summed_early(product, shrink)
        if early is None or (product + bias).shape != product.shape:
            return None
        full = bias.reshape((1,) * (product.ndim - bias.ndim) + bias.shape)
        axes = _summed_axes(product, shrink)
        is_uniform = all(full.shape[axis] == 1 for axis in axes)
        if is_uniform and shrink.op is reductions.pool and set(shrink.padding) == {(0, 0)}:
            return early + bias * dims.product(shrink.size)
        for axis in axes:
            full = full.expand(with_extent(full.shape, axis, product.shape[axis]))
        return early + shrink(full)

    return shrink(contract(x, w) + bias), summed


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
    gather_pairs_early,
    gather_whole_rows,
    sum_early,
    sum_early_past_bias,
    maximum_early,
)
