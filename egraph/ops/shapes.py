"""PyTorch's functions that rearrange elements.

A pattern has no shape to compute attributes from, so it gets the bare operator; matching then
builds the call again on the real operands and compares.
"""

import functools
from collections.abc import Sequence
from typing import Any

from eggfuse.egraph.operators import indexing as op
from eggfuse.egraph.operators import sources
from eggfuse.egraph.operators.declare import axis_of, require, with_extent
from eggfuse.egraph.ops.promotion import any_pattern, dtype_named, result_dtype, scalar_dtype, to
from eggfuse.egraph.term import Term, pattern
from eggfuse.runtime import dims
from eggfuse.runtime.dims import Dim

# A wider concatenation is a tree: the e-graph needs memory quadratic in the width of an operator.
MOST_PIECES = 32


def _listed(values: Sequence[Any]) -> Any:
    """Accepts `f(x, 2, 3)` as well as `f(x, (2, 3))`, as tensor methods do."""
    whole = len(values) == 1 and isinstance(values[0], Sequence | Term)
    return values[0] if whole else tuple(values)


def full(size: Sequence[Dim], fill_value: Any, *, dtype: Any = None) -> Term:
    dtype = scalar_dtype(fill_value) if dtype is None else dtype_named(dtype)
    return sources.full(value=fill_value, dtype=dtype, shape=size)


def full_like(x: Term, fill_value: Any) -> Term:
    if x.is_pattern:
        return pattern(sources.full, (), {"value": fill_value})
    return full(x.shape, fill_value, dtype=x.dtype)


def zeros_like(x: Term) -> Term:
    return full_like(x, 0)


def ones_like(x: Term) -> Term:
    return full_like(x, 1)


def reshape(x: Term, *shape: Any) -> Term:
    wanted = _listed(shape)
    if x.is_pattern:
        return op.reshape(x, shape=wanted)
    if -1 in wanted:
        known = dims.product(extent for extent in wanted if extent != -1)
        require(known != 0, "cannot infer an extent beside an empty one")
        wanted = [x.type.elements // known if extent == -1 else extent for extent in wanted]
    return x if tuple(wanted) == x.shape else op.reshape(x, shape=wanted)


def unsqueeze(x: Term, dim: int) -> Term:
    if x.is_pattern:
        return op.reshape(x)
    axis = axis_of(dim, x.ndim + 1)
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def squeeze(x: Term, dim: int | None = None) -> Term:
    if x.is_pattern:
        return op.reshape(x)
    axes = range(x.ndim) if dim is None else [axis_of(dim, x.ndim)]
    return reshape(x, [n for axis, n in enumerate(x.shape) if n != 1 or axis not in axes])


def flatten(x: Term, start_dim: int = 0, end_dim: int = -1) -> Term:
    if x.is_pattern:
        return op.reshape(x)
    if x.ndim == 0:
        return reshape(x, 1)
    first, end = axis_of(start_dim, x.ndim), axis_of(end_dim, x.ndim) + 1
    return reshape(x, (*x.shape[:first], dims.product(x.shape[first:end]), *x.shape[end:]))


def permute(x: Term, *order: Any) -> Term:
    result = op.permute(x, order=_listed(order))
    return x if not x.is_pattern and result.attrs["order"] == tuple(range(x.ndim)) else result


def transpose(x: Term, dim0: int, dim1: int) -> Term:
    if x.is_pattern:
        return op.permute(x)
    if x.ndim == 0:
        return x
    order = list(range(x.ndim))
    a, b = axis_of(dim0, x.ndim), axis_of(dim1, x.ndim)
    order[a], order[b] = b, a
    return permute(x, order)


def t(x: Term) -> Term:
    return op.permute(x) if x.is_pattern else permute(x, range(x.ndim)[::-1])


def movedim(x: Term, source: int, destination: int) -> Term:
    if x.is_pattern:
        return op.permute(x)
    order = list(range(x.ndim))
    order.insert(axis_of(destination, x.ndim), order.pop(axis_of(source, x.ndim)))
    return permute(x, order)


def expand(x: Term, *shape: Any) -> Term:
    wanted = _listed(shape)
    if x.is_pattern:
        return op.broadcast(x, shape=wanted)
    require(len(wanted) >= x.ndim, "cannot expand to fewer axes")
    wanted = tuple(x.shape[at] if n == -1 else n for at, n in enumerate(wanted, -len(wanted)))
    return x if wanted == x.shape else op.broadcast(x, shape=wanted)


def narrow(x: Term, dim: int, start: Dim, length: Dim, step: int = 1) -> Term:
    if not x.is_pattern and isinstance(start, int | dims.Expr) and dims.example(start) < 0:
        start = start + x.shape[axis_of(dim, x.ndim)]
    result = op.slice_(x, axis=dim, start=start, length=length, step=step)
    return x if not x.is_pattern and result.shape == x.shape and step == 1 else result


def slice_axis(
    x: Term, dim: int = 0, start: Dim | None = None, end: Dim | None = None, step: int = 1
) -> Term:
    """Python's slicing on one axis: bounds count from the end if negative, and are clamped."""
    if x.is_pattern:
        return op.slice_(x, axis=dim)
    extent = x.shape[axis_of(dim, x.ndim)]

    def clamped(bound: Dim) -> Dim:
        if isinstance(bound, int) and bound >= 2**62:
            return extent
        bound = bound + extent if dims.example(bound) < 0 else bound
        return dims.minimum(dims.maximum(bound, 0), extent)

    first, stop = clamped(0 if start is None else start), clamped(extent if end is None else end)
    return narrow(x, dim, first, dims.maximum(dims.ceildiv(stop - first, step), 0), step)


def select(x: Term, dim: int, index: Dim) -> Term:
    if x.is_pattern:
        return op.reshape(op.slice_(x, axis=dim, start=index))
    return squeeze(narrow(x, dim, index, 1), dim)


def flip(x: Term, axes: int | Sequence[int], *more: int) -> Term:
    for axis in (axes, *more) if isinstance(axes, int) else axes:
        if x.is_pattern:
            x = op.slice_(x, axis=axis)
        elif x.shape and x.shape[axis] not in (0, 1):
            x = narrow(x, axis, x.shape[axis] - 1, x.shape[axis], -1)
    return x


def cat(tensors: Sequence[Term], dim: int = 0) -> Term:
    if any_pattern(*tensors):
        return op.concat(*tensors, axis=dim)
    dtype = result_dtype(*tensors)
    # PyTorch lets a one-dimensional empty tensor stand beside any shape.
    shaped = [x for x in tensors if x.shape != (0,)] or list(tensors)
    pieces = [to(x, dtype) for x in shaped if x.shape[dim] != 0] or [to(shaped[0], dtype)]
    while len(pieces) > MOST_PIECES:
        runs = range(0, len(pieces), MOST_PIECES)
        pieces = [cat(pieces[first : first + MOST_PIECES], dim) for first in runs]
    return op.concat(*pieces, axis=dim) if len(pieces) > 1 else pieces[0]


def stack(tensors: Sequence[Term], dim: int = 0) -> Term:
    return cat([unsqueeze(x, dim) for x in tensors], dim)


def repeat(x: Term, *repeats: Any) -> Term:
    if x.is_pattern:
        return op.reshape(op.broadcast(op.reshape(x)))
    counts = _listed(repeats)
    return _repeated(x, counts, (1,) * (len(counts) - x.ndim) + x.shape, interleave=False)


def repeat_interleave(x: Term, repeats: Dim, dim: int) -> Term:
    if x.is_pattern:
        return op.reshape(op.broadcast(op.reshape(x)))
    counts = with_extent((1,) * x.ndim, axis_of(dim, x.ndim), repeats)
    return _repeated(x, counts, x.shape, interleave=True)


def _repeated(x: Term, counts: Sequence[Dim], shape: Sequence[Dim], interleave: bool) -> Term:
    single: list[Dim] = []
    many: list[Dim] = []
    for count, extent in zip(counts, shape, strict=True):
        order = 1 if interleave else -1
        single += [extent] if count == 1 else [extent, 1][::order]
        many += [extent] if count == 1 else [extent, count][::order]
    merged = [count * extent for count, extent in zip(counts, shape, strict=True)]
    return reshape(expand(reshape(x, single), many), merged)


def pad(x: Term, pad: Sequence[Dim], mode: str = "constant", value: Any = None) -> Term:
    """As `torch.nn.functional.pad`: the last axis comes first, and negative amounts crop."""
    if x.is_pattern:
        return op.pad(x)
    pairs = [(pad[at], pad[at + 1]) for at in range(0, len(pad), 2)][::-1]
    grown = tuple((dims.maximum(before, 0), dims.maximum(after, 0)) for before, after in pairs)
    if mode == "circular" and grown != tuple(pairs):
        raise NotImplementedError("circular padding crops")
    if mode != "constant":
        x = functools.reduce(
            lambda x, at: _extended(x, at, *grown[at], mode), range(-len(pairs), 0), x
        )
    elif any(pair != (0, 0) for pair in grown):
        x = op.pad(x, padding=grown, value=0 if value is None else value)
    for axis, (before, after) in enumerate(pairs, -len(pairs)):
        start = dims.maximum(-before, 0)
        x = narrow(x, axis, start, x.shape[axis] - start + dims.minimum(after, 0))
    return x


def _extended(x: Term, axis: int, before: Dim, after: Dim, mode: str) -> Term:
    extent = x.shape[axis]
    if mode == "reflect":
        ends = [narrow(x, axis, before, before, -1), narrow(x, axis, extent - 2, after, -1)]
    elif mode == "circular":
        ends = [narrow(x, axis, extent - before, before), narrow(x, axis, 0, after)]
    else:
        ends = [
            expand(narrow(x, axis, edge, 1), with_extent(x.shape, axis % x.ndim, amount))
            for edge, amount in ((0, before), (extent - 1, after))
        ]
    return cat([ends[0], x, ends[1]], axis)


def coordinate(shape: Sequence[Dim], axis: int) -> Term:
    """Each element's position along `axis`, ready to broadcast against `shape`."""
    extent = shape[axis]
    return reshape(
        sources.iota(length=extent), with_extent((1,) * len(shape), axis % len(shape), extent)
    )


def tril(x: Term, diagonal: int = 0) -> Term:
    return x.masked_fill(coordinate(x.shape[-2:], 1) > coordinate(x.shape[-2:], 0) + diagonal, 0)


def triu(x: Term, diagonal: int = 0) -> Term:
    return x.masked_fill(coordinate(x.shape[-2:], 1) < coordinate(x.shape[-2:], 0) + diagonal, 0)


def embedding(indices: Term, weight: Term) -> Term:
    return op.gather(weight, indices if indices.is_pattern else to(indices, "int64"))


def index_select(x: Term, dim: int, index: Term) -> Term:
    return movedim(embedding(index, movedim(x, dim, 0)), 0, dim)


def gather(x: Term, dim: int, index: Term) -> Term:
    axis = axis_of(dim, x.ndim)
    indices = [
        to(index, "int64") if at == axis else coordinate(index.shape, at) for at in range(x.ndim)
    ]
    return op.gather(x, *indices)
