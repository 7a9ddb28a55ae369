"""Constants are computed once, and scales and shifts fold into a contraction's weights.

Batch norm is a scale and a shift, so it needs no rule of its own.
"""

from eggfuse.egraph.operators import contractions
from eggfuse.egraph.term import Term
from eggfuse.rules.heads import Contraction
from eggfuse.rules.placement import Ahead
from eggfuse.rules.rewrite import Sides, rule

fold_constants = Ahead(
    name="fold_constants",
    family="algebra",
    doc="What depends on literals and weights alone is computed once, when weights are prepared.",
    applies=lambda term: term.is_constant,
)


def scaled_weight(product: Term, w: Term, scale: Term) -> Term | None:
    """`w` with `scale` folded in, if that varies along the product's output channels alone."""
    channel = 1 - product.ndim if product.op is contractions.conv else -1
    if any(extent != 1 and axis != channel for axis, extent in enumerate(scale.shape, -scale.ndim)):
        return None
    trailing = w.ndim - 1 if product.op is contractions.conv else 0
    return w * scale.reshape((-1, *[1] * trailing))


@rule(
    family="algebra", numerics="rounding", when=lambda w, scale: w.is_constant and scale.is_constant
)
def fold_scale(x: Term, w: Term, scale: Term, contract: Contraction) -> Sides:
    """A scale for each output channel moves into the weights."""

    def folded() -> Term | None:
        weight = scaled_weight(contract(x, w), w, scale)
        return weight and contract(x, weight)

    return contract(x, w) * scale, folded


@rule(
    family="algebra",
    numerics="rounding",
    when=lambda w, bias, scale: w.is_constant and bias.is_constant and scale.is_constant,
)
def fold_scale_past_bias(x: Term, w: Term, bias: Term, scale: Term, contract: Contraction) -> Sides:
    """A scale after a bias moves into both the weights and the bias."""

    def folded() -> Term | None:
        weight = scaled_weight(contract(x, w), w, scale)
        return weight and contract(x, weight) + bias * scale

    return (contract(x, w) + bias) * scale, folded


def _joinable(bias: Term, shift: Term) -> bool:
    # Literals stay as written: adding a large one and taking it away is a way to round.
    return all(each.is_constant and each.shape for each in (bias, shift))


@rule(family="algebra", numerics="rounding", when=_joinable)
def fold_shift(x: Term, w: Term, bias: Term, shift: Term, contract: Contraction) -> Sides:
    """A shift after a contraction's bias joins the bias."""
    return contract(x, w) + bias + shift, contract(x, w) + (bias + shift)


RULES = (fold_constants, fold_scale, fold_scale_past_bias, fold_shift)
