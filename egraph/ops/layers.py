"""PyTorch's matrix products, convolution, pooling and attention."""

import math
from collections.abc import Sequence
from typing import Any

from eggfuse.egraph.operators import contractions as op
from eggfuse.egraph.operators import indexing, reductions, sources
from eggfuse.egraph.operators.declare import require
from eggfuse.egraph.ops import shapes
from eggfuse.egraph.ops.promotion import any_pattern, promoted, to
from eggfuse.egraph.term import Term
from eggfuse.runtime import dims
from eggfuse.runtime.dims import Dim
from eggfuse.runtime.types import DType

Sizes = int | Sequence[int]


def matmul(a: Term, b: Term) -> Term:
    if any_pattern(a, b) or min(a.ndim, b.ndim) > 1:
        return promoted(op.matmul, a, b)
    require(min(a.ndim, b.ndim) > 0, "matmul needs an axis in each operand")
    if b.ndim == 1:
        return matmul(a, b.unsqueeze(-1)).squeeze(-1)
    return matmul(a.unsqueeze(0), b).squeeze(-2)


def linear(x: Term, weight: Term, bias: Term | None = None) -> Term:
    if bias is None:
        return matmul(x, weight.T)
    return promoted(lambda x, weight, bias: matmul(x, weight.T) + bias, x, weight, bias)


def addmm(bias: Term, a: Term, b: Term, *, beta: Any = 1, alpha: Any = 1) -> Term:
    """With `beta=0` the bias is ignored, even where it is not finite."""

    def compute(a: Term, b: Term) -> Term:
        product = matmul(a, b) if alpha == 1 else matmul(a, b) * alpha
        return product if beta == 0 else product + (bias if beta == 1 else bias * beta)

    return promoted(compute, a, b)


def _each(values: Any, rank: int) -> Any:
    """One value for each image axis. A rule's attribute variable stands for them all."""
    if isinstance(values, Term):
        return values
    values = tuple(values) if isinstance(values, Sequence) else (values,)
    return values * rank if len(values) == 1 else values


def _pairs(padding: Any, rank: int) -> Any:
    if isinstance(padding, Term):
        return padding
    return tuple(n if isinstance(n, tuple) else (n, n) for n in _each(padding, rank))


def _convolution(rank: int) -> Any:
    def function(
        x: Term,
        weight: Term,
        bias: Term | None = None,
        stride: Sizes = 1,
        padding: Any = 0,
        dilation: Sizes = 1,
        groups: int = 1,
    ) -> Term:
        if not x.is_pattern and x.ndim == rank + 1:
            return function(x.unsqueeze(0), weight, bias, stride, padding, dilation, groups)[0]
        gaps = _each(dilation, rank)
        if padding == "same" and not weight.is_pattern:
            spans = [(taps - 1) * gap for taps, gap in zip(weight.shape[2:], gaps, strict=True)]
            padding = [(span // 2, span - span // 2) for span in spans]
        pairs = _pairs(0 if isinstance(padding, str) else padding, rank)

        def compute(x: Term, w: Term) -> Term:
            y = op.conv(
                x, w, stride=_each(stride, rank), dilation=gaps, padding=pairs, groups=groups
            )
            return y if bias is None else y + bias.reshape((-1, *[1] * rank))

        return promoted(compute, x, weight)

    return function


conv1d, conv2d, conv3d = map(_convolution, (1, 2, 3))


def pooling_geometry(
    x: Term, rank: int, size: Sizes, stride: Any, padding: Any, dilation: Sizes, ceil_mode: bool
) -> dict[str, Any]:
    sizes, gaps, pairs = _each(size, rank), _each(dilation, rank), _pairs(padding, rank)
    steps = _each(stride or size, rank)
    if ceil_mode and not x.is_pattern:
        grown = []
        for extent, taps, step, gap, (pad, _) in zip(
            x.shape[-rank:], sizes, steps, gaps, pairs, strict=True
        ):
            span = (taps - 1) * gap + 1
            # The last window may overhang, but must start inside the input or its left padding.
            last = dims.minimum(
                dims.ceildiv(extent + 2 * pad - span, step), (extent + pad - 1) // step
            )
            grown.append((pad, dims.maximum(last * step + span - extent - pad, pad)))
        pairs = tuple(grown)
    return {"size": sizes, "stride": steps, "dilation": gaps, "padding": pairs}


def _max_pool(rank: int) -> Any:
    def function(
        x: Term,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        ceil_mode: bool = False,
    ) -> Term:
        geometry = pooling_geometry(x, rank, kernel_size, stride, padding, dilation, ceil_mode)
        return promoted(lambda x: reductions.pool(x, kind="max", **geometry), x)

    return function


def _avg_pool(rank: int) -> Any:
    def function(
        x: Term,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Term:
        geometry = pooling_geometry(x, rank, kernel_size, stride, padding, 1, ceil_mode)

        def divisor(x: Term) -> Any:
            if divisor_override or x.is_pattern:
                return divisor_override or 1
            counted = _pairs(padding if count_include_pad else 0, rank)
            uncounted = [
                (a - c, b - d) for (a, b), (c, d) in zip(geometry["padding"], counted, strict=True)
            ]
            if all(pair == (0, 0) for pair in uncounted):
                return dims.product(geometry["size"])
            extents = [n + a + b for n, (a, b) in zip(x.shape[-rank:], counted, strict=True)]
            ones = shapes.full(extents, 1, dtype=x.dtype)
            return reductions.pool(ones, kind="sum", **{**geometry, "padding": uncounted})

        return promoted(lambda x: reductions.pool(x, kind="sum", **geometry) / divisor(x), x)

    return function


max_pool1d, max_pool2d, max_pool3d = map(_max_pool, (1, 2, 3))
avg_pool1d, avg_pool2d, avg_pool3d = map(_avg_pool, (1, 2, 3))


def _adaptive_avg_pool(rank: int) -> Any:
    def function(x: Term, output_size: Sizes) -> Term:
        counts = _each(output_size, rank)
        if all(count == 1 for count in counts):
            return x.mean(tuple(range(-rank, 0)), True)
        extents = x.shape[-rank:]
        if all(count != 0 and n % count == 0 for n, count in zip(extents, counts, strict=True)):
            sizes = [n // count for n, count in zip(extents, counts, strict=True)]
            means: Term = _avg_pool(rank)(x, sizes)
            return means

        def compute(x: Term) -> Term:
            windows, sizes = adaptive_windows(x, counts, 0)
            return windows.sum(tuple(range(-rank, 0))) / sizes

        return promoted(compute, x)

    return function


def adaptive_windows(x: Term, counts: Sequence[Dim], filling: Any) -> tuple[Term, Term]:
    """`[..., *position, *tap]`, with short windows filled out, and the size of each window."""
    rank = len(counts)
    sizes = shapes.full((), 1)
    for place, count in enumerate(counts):
        axis = x.ndim - rank  # each axis that is done has put its taps at the end
        extent, positions = x.shape[axis], sources.iota(length=count).unsqueeze(-1)
        first, end = positions * extent // count, ((positions + 1) * extent + (count - 1)) // count
        places = first + sources.iota(length=dims.minimum(dims.ceildiv(extent, count) + 1, extent))
        picked = indexing.gather(x.movedim(axis, 0), places)
        outside = (places >= end).reshape((*places.shape, *[1] * (x.ndim - 1)))
        x = picked.masked_fill(outside, filling).movedim(1, -1).movedim(0, axis)
        sizes = sizes * (end - first).reshape((count, *[1] * (rank - 1 - place)))
    return x, sizes


adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = map(_adaptive_avg_pool, (1, 2, 3))


def unfold(x: Term, dimension: int, size: int, step: int) -> Term:
    if x.ndim == 0:
        return x.reshape(1)[:size]
    axis = dimension % x.ndim
    windows = indexing.window(x.movedim(axis, -1), size=(size,), stride=(step,), dilation=(1,))
    return windows.movedim(-2, axis)


def scaled_dot_product_attention(
    query: Term,
    key: Term,
    value: Term,
    attn_mask: Term | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Term:
    if dropout_p > 0:
        raise NotImplementedError("dropout is random")

    def compute(q: Term, k: Term, v: Term) -> Term:
        mask = [] if attn_mask is None else [attn_mask]
        if any_pattern(q, k, v):
            return op.attention(q, k, v, *mask, scale=scale, causal=is_causal)
        if enable_gqa:
            k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
        # The built-in adds its mask, so a masked score that is NaN stays NaN.
        mask = [
            shapes.full((), 0, dtype=q.dtype).where(m, -math.inf)
            if m.dtype is DType.bool
            else to(m, q.dtype)
            for m in mask
        ]
        width = q.shape[-1]
        if scale is None and not isinstance(width, int):
            raise NotImplementedError("the head size is symbolic")
        factor = 1 / math.sqrt(dims.example(width) or 1) if scale is None else scale
        return op.attention(q, k, v, *mask, scale=factor, causal=is_causal, zero_empty=True)

    return promoted(compute, query, key, value)
