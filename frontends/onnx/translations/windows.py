"""ONNX's convolution and pooling."""

import functools
from collections.abc import Sequence
from typing import Any

from eggfuse.egraph import ops
from eggfuse.egraph.operators import contractions, indexing, reductions
from eggfuse.egraph.operators.declare import require
from eggfuse.egraph.operators.sources import iota
from eggfuse.egraph.term import Term
from eggfuse.frontends.onnx.table import OnnxCall, choice, moves, translates
from eggfuse.frontends.torch.aten.transposed import conv_transpose
from eggfuse.runtime import dims
from eggfuse.runtime.dims import Dim, Shape

Ints = Sequence[int]
Pair = tuple[Dim, Dim]


def _halves(total: Dim, auto_pad: str) -> Pair:
    half = total // 2
    return (half, total - half) if auto_pad == "SAME_UPPER" else (total - half, half)


def geometry(
    image: Shape,
    size: Shape,
    *,
    auto_pad: str = "NOTSET",
    pads: Ints = (),
    strides: Ints = (),
    dilations: Ints = (),
) -> dict[str, Any]:
    """The stride, dilation and padding, as the tensor language has them."""
    rank = len(image)
    stride, dilation, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0] * 2 * rank
    padding: list[Pair] = list(zip(pads[:rank], pads[rank:], strict=True))
    is_same = {"NOTSET": False, "": False, "VALID": False, "SAME_UPPER": True, "SAME_LOWER": True}
    if choice("auto_pad", auto_pad, is_same):
        padding = [
            _halves(dims.maximum((taps - 1) * gap - (n - 1) % step, 0), auto_pad)
            for n, taps, step, gap in zip(image, size, stride, dilation, strict=True)
        ]
    return {"stride": stride, "dilation": dilation, "padding": padding}


def per_channel(values: Term, like: Term) -> Term:
    return values.reshape((-1, *[1] * (like.ndim - 2)))


@translates("Conv")
def conv(
    call: OnnxCall,
    x: Term,
    w: Term,
    bias: Term | None = None,
    *,
    group: int,
    kernel_shape: Ints = (),
    **options: Any,
) -> Term:
    x = call.known.respelled(x, 1, w.shape[1] * group)
    y = contractions.conv(x, w, groups=group, **geometry(x.shape[2:], w.shape[2:], **options))
    return y if bias is None else y + per_channel(bias, y)


@translates("ConvTranspose")
def transposed_conv(
    call: OnnxCall,
    x: Term,
    w: Term,
    bias: Term | None = None,
    *,
    auto_pad: str,
    group: int,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    **options: Any,
) -> Term:
    image = x.shape[2:]
    stride, dilation, padding = geometry(image, w.shape[2:], **options).values()
    whole = [
        (n - 1) * step + (taps - 1) * gap + 1 + extra
        for n, taps, step, gap, extra in zip(
            image, w.shape[2:], stride, dilation, output_padding or [0] * len(image), strict=True
        )
    ]
    if output_shape or auto_pad.startswith("SAME"):
        same = [n * step for n, step in zip(image, stride, strict=True)]
        wanted = zip(whole, output_shape[-len(image) :] or same, strict=True)
        padding = [_halves(dims.maximum(full - n, 0), auto_pad) for full, n in wanted]
        whole = [
            dims.maximum(*pair)
            for pair in zip(whole, output_shape[-len(image) :] or whole, strict=True)
        ]
    extents = tuple(n - before - after for n, (before, after) in zip(whole, padding, strict=True))
    y = conv_transpose(x, w, extents, stride, [int(n) for n, _ in padding], dilation, group)
    return y if bias is None else y + per_channel(bias, y)


def _pooling(
    x: Term, *, kernel_shape: Ints, ceil_mode: int = 0, **options: Any
) -> tuple[dict[str, Any], list[Pair]]:
    """The geometry, and the padding that was asked for."""
    shape = {"size": kernel_shape, **geometry(x.shape[2:], tuple(kernel_shape), **options)}
    asked = list(shape["padding"])
    for place, (before, after) in enumerate(asked if ceil_mode else ()):
        extent, step = x.shape[2 + place], shape["stride"][place]
        span = (kernel_shape[place] - 1) * shape["dilation"][place] + 1
        # The last window may overhang, but must start inside the input or its left padding.
        last = dims.ceildiv(extent + before + after - span, step)
        last = dims.minimum(last, (extent + before - 1) // step)
        shape["padding"][place] = before, dims.maximum(last * step + span - extent - before, 0)
    return shape, asked


@translates("AveragePool")
def average_pool(call: OnnxCall, x: Term, *, count_include_pad: int = 0, **options: Any) -> Term:
    shape, asked = _pooling(x, **options)
    extents, uncounted = [], []
    for n, (before, after), (_, most) in zip(x.shape[2:], shape["padding"], asked, strict=True):
        counted = (before, dims.minimum(after, most)) if count_include_pad else (0, 0)
        extents.append(n + dims.total(counted))
        uncounted.append((before - counted[0], after - counted[1]))
    sums = reductions.pool(x, kind="sum", **shape)
    if count_include_pad and set(uncounted) != {(0, 0)} and set(shape["dilation"]) != {1}:
        # ONNX's reference counts it, and ONNX Runtime does not. Undilated, PyTorch settles that.
        raise NotImplementedError("runtimes disagree on whether a dilated window's overhang counts")
    if set(uncounted) == {(0, 0)}:
        return sums / dims.product(shape["size"])
    ones = ops.full(extents, 1, dtype=x.dtype)
    return sums / reductions.pool(ones, kind="sum", **{**shape, "padding": uncounted})


@translates("MaxPool")
def max_pool(call: OnnxCall, x: Term, *, storage_order: int = 0, **options: Any) -> list[Term]:
    shape, _ = _pooling(x, **options)
    top = reductions.pool(x, kind="max", **shape)
    if not call.wants(1):
        return [top]
    padding, taps, count = shape.pop("padding"), range(2 - x.ndim, 0), x.type.elements

    def windows(x: Term, filling: Any) -> Term:
        return indexing.window(indexing.pad(x, padding=padding, value=filling), **shape)

    values = windows(x, reductions.neutral("max", x.dtype))
    is_top = values.eq(top.reshape((*top.shape, *[1] * len(taps)))) | values.isnan()
    first = windows(iota(length=count).reshape(x.shape), count).where(is_top, count).amin(taps)
    if storage_order:
        by_columns = iota(length=count).reshape((*x.shape[:2], *x.shape[:1:-1]))
        first = first.embedding(by_columns.permute((0, 1, *taps[::-1])).reshape(count))
    return [top, first]


@translates("LpPool")
def _lp_pool(call: OnnxCall, x: Term, *, p: int, **options: Any) -> Term:
    shape, _ = _pooling(x, **options)
    return reductions.pool(x.abs() ** p, kind="sum", **shape) ** (1 / p)


def _global(pool: Any, call: OnnxCall, x: Term, *, p: int = 1) -> Term:
    result: Term = pool(x.abs() ** p if pool is ops.sum else x, tuple(range(2, x.ndim)), True)
    return result ** (1 / p)


translates("GlobalAveragePool")(functools.partial(_global, ops.mean))
translates("GlobalMaxPool")(functools.partial(_global, ops.amax))
translates("GlobalLpPool")(functools.partial(_global, ops.sum))


@moves("MaxUnpool")
def _max_unpool(
    call: OnnxCall,
    x: Term,
    places: Term,
    shape: Term | None = None,
    *,
    kernel_shape: Ints,
    **rest: Any,
) -> Term:
    stride, _, padding = geometry(x.shape[2:], tuple(kernel_shape), **rest).values()
    axes = zip(x.shape[2:], kernel_shape, stride, padding, strict=True)
    image = [(n - 1) * step + taps - dims.total(pair) for n, taps, step, pair in axes]
    zeros = ops.full(call.numbers(shape, [*x.shape[:2], *image]), 0, dtype=x.dtype)
    result: Term = call.aten("put", zeros, *call.known.aligned(places, x), False, result=zeros.type)
    return result


@translates("Col2Im")
def _col2im(call: OnnxCall, x: Term, image_shape: Term, block_shape: Term, **options: Any) -> Term:
    image, block = call.numbers(image_shape), call.numbers(block_shape)
    stride, dilation, padding = geometry(image, block, **options).values()
    count, rank = dims.product(image), len(image)
    padded = indexing.pad(iota(length=count).reshape(image), padding=padding, value=count)
    places = indexing.window(padded, size=block, stride=stride, dilation=dilation)
    places = places.permute([*range(rank, 2 * rank), *range(rank)]).flatten()
    require(x.shape[2] * dims.product(block) == places.shape[0], "the blocks do not fit the image")
    columns = x.reshape((x.shape[0], x.shape[1] // dims.product(block), places.shape[0]))
    zeros = ops.full((*columns.shape[:2], count + 1), 0, dtype=x.dtype)  # the last takes padding
    sums: Term = call.aten("index_add", zeros, 2, places, columns, result=zeros.type)
    return sums.narrow(2, 0, count).reshape((*columns.shape[:2], *image))


@translates("CausalConvWithState")
def _causal_conv(
    call: OnnxCall,
    x: Term,
    w: Term,
    bias: Term | None = None,
    past: Term | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> list[Term]:
    history, (batch, channels, length) = (w.shape[2] - 1) * dilation, x.shape
    past = ops.full((batch, channels, history), 0, dtype=x.dtype) if past is None else past
    both = ops.cat([past, x], 2)
    y = x if length == 0 else conv(call, both, w, bias, group=int(channels), dilations=[dilation])
    is_gated = choice("activation", activation, {"none": False, "silu": True, "swish": True})
    return [y.silu() if is_gated else y, both.narrow(2, length, history)]
