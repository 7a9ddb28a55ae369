"""Other ways to compute a convolution."""

from eggfuse.egraph.operators import contractions, indexing
from eggfuse.egraph.term import Term
from eggfuse.rules.heads import Conv
from eggfuse.rules.rewrite import Sides, rule
from eggfuse.runtime import dims


@rule(family="im2col", when=lambda conv: conv.groups == 1)
def im2col(x: Term, w: Term, conv: Conv) -> Sides:
    """A convolution is a matrix of patches times a matrix of filters."""

    def as_matmul() -> Term:
        rank = x.ndim - 2
        windows = contractions.patches(x, w, conv.padding, conv.stride, conv.dilation)
        by_position = windows.movedim(1, -1)
        depth = dims.product(w.shape[1:])
        rows = by_position.reshape((*by_position.shape[: rank + 1], depth))
        filters = w.movedim(1, -1).reshape((w.shape[0], depth))
        return (rows @ filters.T).movedim(-1, 1)

    return conv(x, w), as_matmul


@rule(family="im2col", when=lambda conv: any(pair != (0, 0) for pair in conv.padding))
def pad_before_conv(x: Term, w: Term, conv: Conv) -> Sides:
    """A convolution of an image padded beforehand has no border to test for."""

    def unpadded() -> Term:
        return conv(indexing.pad(x, padding=conv.padding), w, padding=[(0, 0)] * (x.ndim - 2))

    return conv(x, w), unpadded


RULES = (im2col, pad_before_conv)
