"""Winograd's convolution: a 3x3 filter in 2.25 or 4 times fewer multiplications."""

from eggfuse.egraph.operators import winograd
from eggfuse.egraph.patterns import Head
from eggfuse.egraph.term import Term
from eggfuse.rules.heads import Conv
from eggfuse.rules.rewrite import Sides, rule


def _dense_3x3(w: Term, conv: Head) -> bool:
    plain = conv.groups == 1 and conv.stride == conv.dilation == (1, 1)
    return plain and w.is_constant and w.shape[2:] == (winograd.TAPS, winograd.TAPS)


def _in_tiles(x: Term, w: Term, conv: Head, tile: int) -> Term:
    filters = winograd.mix(w, axes=(2, 3), matrix=winograd.transforms(tile).filter)
    by_point = filters.permute(2, 3, 1, 0).flatten(0, 1)
    products = winograd.to_tiles(x, tile=tile, padding=conv.padding) @ by_point
    return winograd.from_tiles(products, tile=tile, shape=conv(x, w).shape)


@rule(family="winograd", numerics="rounding", when=_dense_3x3)
def winograd_2x2(x: Term, w: Term, conv: Conv) -> Sides:
    """Each 2x2 tile of a 3x3 convolution takes 16 products rather than 36."""
    return conv(x, w), lambda: _in_tiles(x, w, conv, 2)


@rule(family="winograd", numerics="rounding", when=_dense_3x3)
def winograd_4x4(x: Term, w: Term, conv: Conv) -> Sides:
    """Each 4x4 tile of a 3x3 convolution takes 36 products rather than 144."""
    return conv(x, w), lambda: _in_tiles(x, w, conv, 4)


RULES = (winograd_2x2, winograd_4x4)
