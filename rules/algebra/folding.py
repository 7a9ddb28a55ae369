"""Constants are computed once, and scales and shifts fold into a contraction's weights.

Batch norm and the affine part of the other norms are a scale and a shift, so they need no rules
of their own.
"""

import dataclasses

from eggfuse.egraph.alternatives import Condition
from eggfuse.egraph.operators import contractions, elementwise, indexing, reductions, sources
from eggfuse.egraph.patterns import Head, Match
from eggfuse.egraph.sum_product import is_literal
from eggfuse.egraph.term import Role, Term, in_order
from eggfuse.rules.conditions import does_not_cancel, products_stay_normal
from eggfuse.rules.heads import Contraction, PlusOrMinus, Scale
from eggfuse.rules.placement import Ahead
from eggfuse.rules.rewrite import Rewrite, Sides, rule

_WIDEST_SCALE = 2.0**40
_PICKING = (indexing.slice_, indexing.gather, indexing.reshape, indexing.permute)
_SCALES = (elementwise.mul, elementwise.div)
_AFFINE = (*_SCALES, elementwise.add, elementwise.sub)
_MOST_AFFINE_STEPS = 6
_MOST_PICKS = 6
_SHORT_RUN = 3  # so many layers compose wherever they stand
_LONG_RUN = 16  # and so many from the first; each takes two more searches of the whole graph
_SMALL_SHIFT = 8  # a norm that shifts by more has found a large mean

fold_constants = Ahead(
    name="fold_constants",
    family="algebra",
    doc="What depends on literals and weights alone is computed once, when weights are prepared.",
    applies=lambda term: term.is_constant,
)


def is_ordinary(scale: Term) -> bool:
    """Whether it may move: a constant, but no literal that is zero or near to overflowing."""
    if scale.op is sources.full and scale.is_constant:
        return bool(1 / _WIDEST_SCALE < abs(scale.attrs["value"]) < _WIDEST_SCALE)
    return scale.is_constant


def is_composed(w: Term) -> bool:
    """Whether a constant is a product already. Weights compose in one order only, first to last."""
    return bool(_last_products([w]))


def _last_products(constants: list[Term]) -> list[Term]:
    recipe = in_order(constants, lambda x: () if x.op.role is Role.CONTRACTION else x.operands)
    return [term for term in recipe if term.op.role is Role.CONTRACTION]


def may_compose(x: Term, first: Term, second: Term) -> bool:
    """Whether the weights of two layers on `x` may become one."""
    factors = [first]
    for _ in range(_most_composed(x) - 1):
        factors = [each for product in _last_products(factors) for each in product.operands]
    return not factors and not is_composed(second)


def _may_pass_shift(x: Term) -> bool:
    """Whether the shift of `x` may pass one more layer."""
    passed = 0
    while (x.op in _SCALES or x.op.role is Role.CONTRACTION) and passed < _LONG_RUN:
        if len(varying := _varying(x)) != 1:
            break
        passed += x.op.role is Role.CONTRACTION
        (x,) = varying
    return passed < _most_composed(x)


def _most_composed(x: Term) -> int:
    """Of the layers that follow `x`. Without a limit, a run has a form for each pair of layers."""
    return _SHORT_RUN if _ends_a_layer(x) else _LONG_RUN


def _ends_a_layer(x: Term) -> bool:
    """Whether it is a contraction with a weight, but for a few scales and sums."""
    near = [x]
    for _ in range(_MOST_AFFINE_STEPS):
        if any(each.op.role is Role.CONTRACTION and len(_varying(each)) == 1 for each in near):
            return True
        near = [operand for each in near if each.op in _AFFINE for operand in _varying(each)]
    return False


def _varying(x: Term) -> list[Term]:
    return [each for each in x.operands if not each.is_constant]


def _once(rewrite: Rewrite) -> Rewrite:
    """Confines a rule to the operators that feed a layer in the model, and to that layer's weight.

    Folded forms offer the same operators again, and a chain of layers would get every subset.
    """
    operand, w = rewrite.patterns[0].operands

    def is_first(match: Match) -> bool:
        written = match.terms[operand]
        for _ in range(_MOST_PICKS):  # a slice or gather that has moved past it changes nothing
            if written.op in _PICKING:
                written = written.operands[0]
        return written.op is match.heads[operand].op and not is_composed(match.terms[w])

    return dataclasses.replace(rewrite, scope=lambda graph: is_first)


def channel_axis(contract: Head) -> int:
    """Where a contraction's input and result have their channels, counted from the end."""
    return -1 - len(contract.stride) if contract.op is contractions.conv else -1


def by_channel(values: Term, contract: Head) -> Term | None:
    """As a vector, if they vary along the channels alone."""
    channel = channel_axis(contract)
    others = [n for axis, n in enumerate(values.shape, -values.ndim) if axis != channel]
    return values.reshape(-1) if all(n == 1 for n in others) else None


def _output_scaled(w: Term, s: Term, contract: Head, scale: Head) -> Term | None:
    factors = by_channel(s, contract)
    trailing = w.ndim - 1 if contract.op is contractions.conv else 0
    return factors and scale(w, factors.reshape((-1, *[1] * trailing)))


def scales_safely(w: Term, s: Term, scale: Head) -> Term | None:
    return products_stay_normal(w, s, divides=scale.op is elementwise.div)


def biased(x: Term, bias: Term | None) -> Term:
    return x if bias is None else x + bias


def _may_fold(w: Term, s: Term, bias: Term | None) -> bool:
    """`y * 1` can come to share a class with `y`, and would then fold for ever."""
    return w.is_constant and (bias or w).is_constant and is_ordinary(s) and not is_literal(s, 1)


@rule(family="algebra", numerics="rounding", when=_may_fold, condition=scales_safely)
def fold_scale(
    x: Term, w: Term, s: Term, contract: Contraction, scale: Scale, bias: Term | None = None
) -> Sides:
    """A scale for each output channel moves into the weights, and into any bias."""

    def folded() -> Term | None:
        weight = _output_scaled(w, s, contract, scale)
        return weight and biased(contract(x, weight), bias and scale(bias, s))

    return scale(biased(contract(x, w), bias), s), folded


def is_bias(term: Term) -> bool:
    # Literals stay as written: adding a large one and taking it away is a way to round.
    return term.is_constant and bool(term.shape)


@rule(family="algebra", numerics="rounding", when=lambda bias, c: is_bias(bias) and is_bias(c))
def fold_shift(
    x: Term, w: Term, bias: Term, c: Term, contract: Contraction, shift: PlusOrMinus
) -> Sides:
    """A shift after a contraction's bias joins the bias."""
    return shift(contract(x, w) + bias, c), contract(x, w) + shift(bias, c)


@_once
@rule(
    family="algebra",
    numerics="rounding",
    when=lambda w, s: w.is_constant and is_ordinary(s),
    condition=scales_safely,
)
def fold_input_scale(x: Term, w: Term, s: Term, contract: Contraction, scale: Scale) -> Sides:
    """A scale for each input channel moves into the weights."""

    def folded() -> Term | None:
        factors = by_channel(s, contract)
        if factors is None or scale(x, s).shape != x.shape:
            return None
        if contract.op is contractions.matmul:
            return contract(x, scale(w, factors.unsqueeze(-1)))
        groups, taps = contract.groups, [1] * (w.ndim - 2)
        factors = factors.expand(x.shape[1]).reshape((groups, 1, -1, *taps))
        return contract(x, scale(w.reshape((groups, -1, *w.shape[1:])), factors).reshape(w.shape))

    return contract(scale(x, s), w), folded


def _removes_no_mean(x: Term, w: Term, c: Term, contract: Head) -> Condition | Term | None:
    """What cancels here costs nothing more if `x` was rounded at the same size when it was made.

    A contraction or a norm errs as much as the next product can. One multiplication errs less, so
    after that only a small shift goes untested.
    """
    source = x
    while source.op.role is Role.VIEW or source.op in _SCALES:
        if len(varying := _varying(source)) != 1:
            break
        (source,) = varying
    is_rounded = source.op.role is Role.CONTRACTION or source.op is reductions.normalize
    if is_rounded or not x.dtype.is_float:
        return None
    shifts = c.reshape(-1).expand(x.shape[channel_axis(contract)])
    if contract.op is contractions.matmul:
        test = does_not_cancel(x + c, shifts[None], w)
    else:  # each group is a product, with a column for each tap of each filter
        groups, (filters, channels, *_) = contract.groups, w.shape
        pixels = (x + c).reshape((x.shape[0], groups, channels, *x.shape[2:])).flatten(3).mT
        columns = w.reshape((groups, filters // groups, *w.shape[1:])).transpose(1, 2).flatten(2)
        test = does_not_cancel(pixels, shifts.reshape((groups, 1, channels)), columns)
    is_scaled = x.op in _SCALES
    return Condition((c.abs().amax() <= _SMALL_SHIFT, test)) if is_scaled else test


# Only an addition: a subtraction often removes a large mean, and the check would then always fail.
@_once
@rule(
    family="algebra",
    numerics="rounding",
    when=lambda x, w, c: w.is_constant and is_bias(c) and _may_pass_shift(x),
    condition=_removes_no_mean,
)
def fold_input_shift(x: Term, w: Term, c: Term, contract: Contraction) -> Sides:
    """A shift for each input channel becomes a bias, which differs near a padded border."""

    def folded() -> Term | None:
        shifts = by_channel(c, contract)
        if shifts is None or (x + c).shape != x.shape:
            return None
        if contract.op is contractions.matmul:
            return x @ w + shifts.expand((1, x.shape[-1])) @ w
        windows = zip(x.shape[2:], w.shape[2:], contract.dilation, contract.padding, strict=True)
        image = [(taps - 1) * gap + 1 if pair == (0, 0) else n for n, taps, gap, pair in windows]
        uniform = shifts.reshape((-1, *[1] * len(image))).expand((1, x.shape[1], *image))
        return contract(x, w) + contract(uniform, w) if uniform.is_constant else None

    return contract(x + c, w), folded


RULES = (
    fold_constants,
    fold_scale,
    fold_shift,
    fold_input_scale,
    fold_input_shift,
)
