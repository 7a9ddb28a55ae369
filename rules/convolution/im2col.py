"""Other ways to compute a convolution."""

from collections.abc import Sequence

from eggfuse.egraph import ops
from eggfuse.egraph.operators import contractions, indexing
from eggfuse.egraph.patterns import Head
from eggfuse.egraph.term import Term
from eggfuse.rules.heads import Conv
from eggfuse.rules.rewrite import Sides, rule
from eggfuse.runtime import dims
from eggfuse.runtime.dims import Dim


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


def _whole_strides(w: Term, conv: Head) -> bool:
    pairs = zip(w.shape[2:], conv.stride, conv.dilation, strict=True)
    tiled = all(gap == 1 and (taps == 1 or taps % step == 0) for taps, step, gap in pairs)
    return tiled and max(conv.stride) > 1


@rule(family="im2col", when=_whole_strides)
def strided_as_dense(x: Term, w: Term, conv: Conv) -> Sides:
    """A strided convolution is a smaller dense one, over the image's phases as extra channels."""

    def dense() -> Term:
        ones = (1,) * len(conv.stride)
        phases = [
            1 if taps == 1 else step for taps, step in zip(w.shape[2:], conv.stride, strict=True)
        ]

        def by_phase(image: Term, stride: Sequence[Dim]) -> Term:
            cells = indexing.window(image, size=phases, stride=stride, dilation=ones)
            order = (0, 1, *range(x.ndim, cells.ndim), *range(2, x.ndim))
            return cells.permute(order).flatten(1, x.ndim - 1)

        image = ops.pad(x, [amount for pair in reversed(conv.padding) for amount in pair])
        unpadded = [(0, 0)] * len(ones)
        return conv(
            by_phase(image, conv.stride), by_phase(w, phases), stride=ones, padding=unpadded
        )

    return conv(x, w), dense


RULES = (im2col, pad_before_conv, strided_as_dense)
