"""Linear maps of one input compose when they are adjacent, and add up when they are parallel.

Matrix products compose by reassociation, and biases get out of the way by the rules that fold them.
"""

from collections.abc import Callable
from random import Random

from eggfuse.egraph import ops
from eggfuse.egraph.operators import contractions, elementwise, indexing
from eggfuse.egraph.patterns import Head
from eggfuse.egraph.term import Term
from eggfuse.rules.algebra.folding import by_channel, is_bias, is_ordinary, may_compose
from eggfuse.rules.conditions import products_stay_normal
from eggfuse.rules.heads import Contraction, Conv, PlusOrMinus
from eggfuse.rules.rewrite import Sides, rule
from eggfuse.rules.samples import given, weight
from eggfuse.runtime import dims

regrouping = rule(family="algebra", numerics="rounding")

_ADD = Head(elementwise.add, {})


def _composable(x: Term, a: Term, b: Term, inner: Head) -> bool:
    return a.is_constant and b.is_constant and inner.groups == 1 and may_compose(x, a, b)


@rule(
    family="algebra",
    numerics="rounding",
    when=_composable,
    condition=lambda a, b: products_stay_normal(a, b),
)
def compose_convolutions(x: Term, a: Term, b: Term, inner: Conv, outer: Conv) -> Sides:
    """Two convolutions are one, by the convolution of their filters."""

    def composed() -> Term | None:
        rank = x.ndim - 2
        filters, gaps, strides, padding = _dense(a, inner.dilation), [], [], []
        for axis in range(rank):
            step, own, outer_own = inner.stride[axis], inner.padding[axis], outer.padding[axis]
            # The outer padding is zero, but the inner convolution of a border would not be.
            if outer_own != (0, 0) and (a.shape[2 + axis], own) != (1, (0, 0)):
                return None
            gaps.append(step * outer.dilation[axis])
            strides.append(step * outer.stride[axis])
            padding.append(tuple(p + q * step for p, q in zip(own, outer_own, strict=True)))
        reach = [((taps - 1) * gap,) * 2 for taps, gap in zip(b.shape[2:], gaps, strict=True)]
        flipped = b.flip(range(2, b.ndim))
        w = outer(filters.transpose(0, 1), flipped, stride=[1] * rank, dilation=gaps, padding=reach)
        return inner(x, w.transpose(0, 1), stride=strides, dilation=[1] * rank, padding=padding)

    return outer(inner(x, a), b), composed


def _dense(w: Term, dilation: tuple[int, ...]) -> Term:
    """A dilated filter, with its gaps as zeros."""
    for axis, gap in enumerate(dilation, 2):
        taps = w.shape[axis]
        if gap > 1 and taps != 1:
            padding = [(0, gap - 1), *[(0, 0)] * (w.ndim - axis - 1)]
            spaced = indexing.pad(w.unsqueeze(axis + 1), padding=padding).flatten(axis, axis + 1)
            w = spaced.narrow(axis, 0, (taps - 1) * gap + 1)
    return w


def _ungrouped(w: Term, groups: int, wanted: int) -> Term:
    """The filters for fewer groups, with zeros for the channels that they did not read."""
    if groups == wanted:
        return w
    count, (outputs, inputs, *taps) = groups // wanted, w.shape
    blocks = w.reshape((wanted, count, outputs // groups, 1, inputs, *taps))
    shape = (count, 1, count, 1, *[1] * len(taps))
    diagonal = ops.coordinate(shape, 0).eq(ops.coordinate(shape, 2))
    return blocks.where(diagonal, 0).reshape((outputs, count * inputs, *taps))


def _parallel(p: Term, q: Term, join: Head) -> Term | None:
    """Two contractions of one input as one."""
    (x, a), (_, b) = p.operands, q.operands
    if p.op is not q.op or p.shape != q.shape:
        return None
    if p.attrs == q.attrs and (a.shape == b.shape or p.op is contractions.matmul):
        return p.with_operands([x, join(a, b)])
    groups = min(p.attrs["groups"], q.attrs["groups"])
    if p.attrs["stride"] != q.attrs["stride"] or not (a.is_constant and b.is_constant):
        return None
    if any(each.attrs["groups"] % groups for each in (p, q)):
        return None
    # Each filter is set in a window that holds both, at the place that its padding gives it.
    filters = [
        _ungrouped(_dense(each.operands[1], each.attrs["dilation"]), each.attrs["groups"], groups)
        for each in (p, q)
    ]
    margins: list[list[tuple[dims.Dim, dims.Dim]]] = [[], []]
    padding = []
    for axis, pairs in enumerate(zip(p.attrs["padding"], q.attrs["padding"], strict=True), 2):
        before = dims.maximum(pairs[0][0], pairs[1][0])
        ends = [before - pair[0] + w.shape[axis] for pair, w in zip(pairs, filters, strict=True)]
        taps = dims.maximum(*ends)
        for own, pair, end in zip(margins, pairs, ends, strict=True):
            own.append((before - pair[0], taps - end))
        padding.append((before, pairs[0][1] + taps - ends[0]))
    w = join(*(indexing.pad(w, padding=own) for w, own in zip(filters, margins, strict=True)))
    return p.op(
        x, w, stride=p.attrs["stride"], dilation=[1] * len(padding), padding=padding, groups=groups
    )


def _with_identity(p: Term, s: Term | None = None) -> Term | None:
    """`p + x * s`, where `p` is a contraction of `x`."""
    x, w = p.operands
    contract = Head(p.op, p.attrs)
    scales = ops.full((1,), 1, dtype=x.dtype) if s is None else by_channel(s, contract)
    if scales is None or not w.is_constant or p.shape != x.shape:
        return None
    if p.op is contractions.matmul:
        square = w.shape[-2:]
        diagonal = scales.where(ops.coordinate(square, 0).eq(ops.coordinate(square, 1)), 0)
        return _parallel(p, x @ diagonal, _ADD)
    channels, ones = x.shape[1], [1] * (x.ndim - 2)
    filters = scales.expand(channels).reshape((channels, 1, *ones))
    plain = {"stride": ones, "dilation": ones, "padding": [(0, 0)] * len(ones)}
    return _parallel(p, contract(x, filters, groups=channels, **plain), _ADD)


def _plus(term: Term | None, bias: Term) -> Term | None:
    return term and term + bias


def _branches(biases: int) -> Callable[[Random], list[Term]]:
    """Convolutions that keep an image's size, in windows that differ: chance seldom gives two."""

    def example(random: Random) -> list[Term]:
        x, sides = given("x", 1, 4, 5, 6), []
        for at in range(2):
            taps, gap, groups = (random.choice(each) for each in ((1, 3, 3), (1, 2), (1, 1, 2, 4)))
            w, bias = weight(f"w{at}", 4, 4 // groups, taps, taps), weight(f"b{at}", 4)
            window = 1, taps // 2 * gap, gap, groups
            sides.append(x.conv2d(w, bias if at < biases else None, *window))
        return [random.choice([sides[0] + sides[1], sides[0] - sides[1]])]

    return example


@rule(family="algebra", numerics="rounding", examples=_branches(0))
def sum_parallel(
    x: Term, a: Term, b: Term, f: Contraction, g: Contraction, join: PlusOrMinus
) -> Sides:
    """`x @ a + x @ b` is `x @ (a + b)`, and likewise for convolutions of any sizes."""
    return join(f(x, a), g(x, b)), lambda: _parallel(f(x, a), g(x, b), join)


@rule(family="algebra", numerics="rounding", when=lambda c: is_bias(c), examples=_branches(1))
def sum_parallel_past_bias(
    x: Term, a: Term, b: Term, c: Term, f: Contraction, g: Contraction, join: PlusOrMinus
) -> Sides:
    """The same, where the first has a bias."""
    return join(f(x, a) + c, g(x, b)), lambda: _plus(_parallel(f(x, a), g(x, b), join), c)


@rule(
    family="algebra",
    numerics="rounding",
    when=lambda c, d: is_bias(c) and is_bias(d),
    examples=_branches(2),
)
def sum_parallel_past_biases(
    x: Term, a: Term, b: Term, c: Term, d: Term, f: Contraction, g: Contraction, join: PlusOrMinus
) -> Sides:
    """The same, where both have one."""
    written = join(f(x, a) + c, g(x, b) + d)
    return written, lambda: _plus(_parallel(f(x, a), g(x, b), join), join(c, d))


@regrouping
def absorb_identity(x: Term, w: Term, f: Contraction) -> Sides:
    """`x @ w + x` is `x @ (w + I)`."""
    return f(x, w) + x, lambda: _with_identity(f(x, w))


@rule(family="algebra", numerics="rounding", when=lambda c: is_bias(c))
def absorb_identity_past_bias(x: Term, w: Term, c: Term, f: Contraction) -> Sides:
    """The same, with a bias."""
    return f(x, w) + c + x, lambda: _plus(_with_identity(f(x, w)), c)


@rule(family="algebra", numerics="rounding", when=lambda s: is_ordinary(s))
def absorb_scaled_identity(x: Term, w: Term, s: Term, f: Contraction) -> Sides:
    """The same, where the identity branch scales each channel."""
    return f(x, w) + x * s, lambda: _with_identity(f(x, w), s)


@rule(
    family="algebra",
    numerics="rounding",
    when=lambda c, s, d: is_bias(c) and is_ordinary(s) and is_bias(d),
)
def absorb_normalised_identity(
    x: Term, w: Term, c: Term, s: Term, d: Term, f: Contraction
) -> Sides:
    """The same, where each branch ends in a batch norm."""
    return f(x, w) + c + (x * s + d), lambda: _plus(_with_identity(f(x, w), s), c + d)


RULES = (
    compose_convolutions,
    sum_parallel,
    sum_parallel_past_bias,
    sum_parallel_past_biases,
    absorb_identity,
    absorb_identity_past_bias,
    absorb_scaled_identity,
    absorb_normalised_identity,
)
