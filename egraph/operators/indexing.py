"""Operators that move elements without changing them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided, sliding_window_view

from eggfuse.egraph.operators.declare import (
    Typed,
    axes_of,
    axis_of,
    broadcast_shapes,
    common_dtype,
    operator,
    require,
    with_extent,
)
from eggfuse.egraph.operators.sources import full
from eggfuse.egraph.term import Role
from eggfuse.runtime import dims
from eggfuse.runtime.dims import Dim, Shape
from eggfuse.runtime.types import Array, DType, TensorType

Padding = tuple[tuple[Dim, Dim], ...]


def _possible(small: Dim, large: Dim) -> bool:
    """Whether `small <= large` can hold. Capture has already constrained symbolic sizes."""
    return not dims.at_most(large + 1, small)


@operator(Role.VIEW, 1, meaning=lambda x, shape: x.reshape(shape))
def reshape(x: TensorType, *, shape: Shape) -> Typed:
    result = TensorType(x.dtype, tuple(shape))
    require(all(_possible(0, extent) for extent in shape), "an extent is negative")
    require(dims.example(result.elements) == dims.example(x.elements), f"does not fit {shape}")
    return result, {"shape": result.shape}


@operator(Role.VIEW, 1, meaning=lambda x, order: x.transpose(order))
def permute(x: TensorType, *, order: Sequence[int]) -> Typed:
    require(len(order) == len(x.shape), "needs every axis once")
    order = axes_of(order, len(x.shape))
    return TensorType(x.dtype, tuple(x.shape[axis] for axis in order)), {"order": order}


@operator(Role.VIEW, 1, meaning=lambda x, shape: np.broadcast_to(x, shape))
def broadcast(x: TensorType, *, shape: Shape) -> Typed:
    shape = tuple(shape)
    require(all(_possible(0, extent) for extent in shape), "an extent is negative")
    require(broadcast_shapes(x.shape, shape) == shape, f"does not expand to {shape}")
    return TensorType(x.dtype, shape), {"shape": shape}


def _slice(x: Array, axis: int, start: int, length: int, step: int) -> Array:
    return x[(slice(None),) * axis + (slice(start, None, step),)][
        (slice(None),) * axis + (slice(length),)
    ]


@operator(Role.VIEW, 1, meaning=_slice)
def slice_(x: TensorType, *, axis: int, start: Dim, length: Dim, step: int = 1) -> Typed:
    """`length` elements from `start`. A negative step runs backwards."""
    axis = axis_of(axis, len(x.shape))
    require(step != 0 and _possible(0, length), "has a zero step or a negative length")
    if length in (0, 1):
        start, step = start * length, 1
    if length != 0:
        for end in (start, start + (length - 1) * step):
            require(_possible(0, end) and _possible(end + 1, x.shape[axis]), "is out of range")
    result = TensorType(x.dtype, with_extent(x.shape, axis, length))
    return result, {"axis": axis, "start": start, "length": length, "step": step}


def _window(x: Array, size: Sequence[int], stride: Sequence[int], dilation: Sequence[int]) -> Array:
    spans = [(extent - 1) * gap + 1 for extent, gap in zip(size, dilation, strict=True)]
    every = sliding_window_view(x, spans, tuple(range(-len(size), 0)))
    picks: Any = (..., *[slice(None, None, step) for step in (*stride, *dilation)])
    return np.asarray(every[picks])


@operator(Role.VIEW, 1, meaning=_window)
def window(x: TensorType, *, size: Shape, stride: Sequence[int], dilation: Sequence[int]) -> Typed:
    """Sliding windows over the last axes: `[..., *image]` becomes `[..., *positions, *size]`."""
    rank = len(size)
    require(0 < rank == len(stride) == len(dilation) <= len(x.shape), "the ranks differ")
    require(all(_possible(1, n) for n in (*size, *stride, *dilation)), "needs positive attributes")
    positions = [
        (extent - (taps - 1) * gap - 1) // step + 1
        for extent, taps, step, gap in zip(x.shape[-rank:], size, stride, dilation, strict=True)
    ]
    require(all(_possible(1, count) for count in positions), "the window exceeds the input")
    attributes = {"size": tuple(size), "stride": tuple(stride), "dilation": tuple(dilation)}
    return TensorType(x.dtype, (*x.shape[:-rank], *positions, *size)), attributes


def _pad(x: Array, padding: Sequence[tuple[int, int]], value: Any) -> Array:
    pairs = list(zip(x.shape, padding, strict=True))
    result = np.full([before + n + after for n, (before, after) in pairs], value, x.dtype)
    result[tuple(slice(before, before + n) for n, (before, _) in pairs)] = x
    return result


@operator(Role.MOVE, 1, meaning=_pad)
def pad(x: TensorType, *, padding: Padding, value: Any = 0) -> Typed:
    """`padding` is a pair (before, after) for each of the last axes."""
    require(len(padding) <= len(x.shape), "pads more axes than there are")
    padding = ((0, 0),) * (len(x.shape) - len(padding)) + tuple((a, b) for a, b in padding)
    require(all(_possible(0, n) for pair in padding for n in pair), "the padding is negative")
    shape = tuple(a + extent + b for extent, (a, b) in zip(x.shape, padding, strict=True))
    value = full(value=value, dtype=x.dtype, shape=()).attrs["value"]
    return TensorType(x.dtype, shape), {"padding": padding, "value": value}


@operator(Role.MOVE, None, meaning=lambda *pieces, axis: np.concatenate(pieces, axis))
def concat(*pieces: TensorType, axis: int) -> Typed:
    axis = axis_of(axis, len(pieces[0].shape))
    first, *others = ((len(piece.shape), with_extent(piece.shape, axis, 0)) for piece in pieces)
    require(all(each == first for each in others), "the shapes differ")
    shape = with_extent(pieces[0].shape, axis, dims.total(piece.shape[axis] for piece in pieces))
    return TensorType(common_dtype(*pieces), shape), {"axis": axis}


def _gather(x: Array, *indices: Array) -> Array:
    if x.size == 0:
        shape = np.broadcast_shapes(*[index.shape for index in indices]) + x.shape[len(indices) :]
        return np.zeros(shape, x.dtype)
    clamped = (np.clip(index, 0, n - 1) for index, n in zip(indices, x.shape, strict=False))
    return np.asarray(x[tuple(clamped)])


@operator(Role.MOVE, None, meaning=_gather)
def gather(x: TensorType, *indices: TensorType) -> Typed:
    """`x[i, j, ...]` on the leading axes. Indices are clamped: the graph's checks raise errors."""
    require(0 < len(indices) <= len(x.shape), "needs one index for each of the leading axes")
    require(common_dtype(*indices) is DType.int64, "indices must be int64")
    shape = broadcast_shapes(*[index.shape for index in indices]) + x.shape[len(indices) :]
    return TensorType(x.dtype, shape), {}


@operator(Role.MOVE, 1, definition=lambda x: x)
def fence(x: TensorType) -> Typed:
    """Its operand, which no rule sees through it and no plan computes twice."""
    return x, {}


def _affine(
    x: Array, shape: Sequence[int], start: Sequence[int], steps: Sequence[Sequence[int]]
) -> Array:
    strides = [int(np.dot(step, x.strides)) for step in steps]
    picks: Any = (*[slice(first, None) for first in start], ...)
    corner = x[picks]
    return as_strided(corner.view(f"u{x.itemsize}"), shape, strides, writeable=False).view(x.dtype)


@operator(Role.VIEW, 1, meaning=_affine)
def affine(
    x: TensorType, *, shape: Shape, start: Sequence[int], steps: Sequence[Sequence[int]]
) -> Typed:
    """Element `i` is `x[start + sum(i[axis] * steps[axis])]`. This is how weights are packed."""
    require(len(steps) == len(shape), "needs a step for each axis")
    for axis, extent in enumerate(x.shape):
        moves = [(n - 1) * step[axis] for n, step in zip(shape, steps, strict=True)]
        first = start[axis] + dims.total(move for move in moves if dims.example(move) < 0)
        last = start[axis] + dims.total(move for move in moves if dims.example(move) > 0)
        require(dims.at_most(0, first) and dims.at_most(last + 1, extent), "is out of range")
    attributes = {"shape": tuple(shape), "start": tuple(start), "steps": tuple(map(tuple, steps))}
    return TensorType(x.dtype, tuple(shape)), attributes
