"""ATen operators that rearrange elements."""

import itertools
from collections.abc import Sequence
from typing import Any

from eggfuse.egraph import ops
from eggfuse.egraph.operators import indexing
from eggfuse.egraph.operators.sources import iota
from eggfuse.egraph.ops import selecting, subscripts
from eggfuse.egraph.ops.shapes import slice_axis
from eggfuse.egraph.term import Term
from eggfuse.frontends import assumptions
from eggfuse.frontends.torch import pieces
from eggfuse.frontends.torch.aten.table import AtenCall, as_in_ops, same_as, translates
from eggfuse.runtime import capacity, dims
from eggfuse.runtime.dims import Dim
from eggfuse.runtime.types import DType

as_in_ops("""
    cat flip movedim.int pad permute repeat stack t transpose.int tril triu unfold
""")
same_as(ops.cat, "concat", "concatenate")
same_as(ops.transpose, "swapaxes", "swapdims")
same_as(ops.t, "numpy_T")
same_as(lambda x: x.mT, "mT")
same_as(lambda x, pad, value: ops.pad(x, pad, value=value), "constant_pad_nd")
same_as(lambda x: x, "alias", "clone", "contiguous", "detach", "lift_fresh", "lift_fresh_copy")


@translates("slice.Tensor")
def _slice(call: AtenCall, x: Term, dim: int, start: Any, end: Any, step: int) -> Term:
    if isinstance(start, Term) or isinstance(end, Term):
        return selecting.slice_between(x, dim, start, end, step, call.measure)
    return pieces.forwarded(slice_axis(x, dim, start, end, step))


@translates("narrow.default")
def _narrow(call: AtenCall, x: Term, dim: int, start: Dim | Term, length: Dim) -> Term:
    if not isinstance(start, Term):
        return pieces.forwarded(ops.narrow(x, dim, start, length))
    extent = x.shape[dim]
    call.raises(IndexError, "the start is out of range", (start < -extent) | (start > extent))
    start = subscripts.from_the_front(start, extent)
    call.raises(RuntimeError, "start + length exceeds the dimension", start + length > extent)
    return x.index_select(dim, iota(length=length) + start)


@translates("view.default", "reshape", "_unsafe_view", "flatten", "unflatten")
@translates("unsqueeze", "view_as", "reshape_as", "ravel", "_reshape_alias")
def _reshape(call: AtenCall, x: Term, *_: Any) -> Term:
    return x.reshape(call.result.shape)


@translates("squeeze")
def _squeeze(call: AtenCall, x: Term, dim: int | Sequence[int] | None = None) -> Term:
    named = range(x.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    for axis in named if x.shape else ():
        if not isinstance(x.shape[axis], int):  # at size 1, the axis would go
            call.assumptions += assumptions.at_most(2, x.shape[axis])
    return x.reshape(call.result.shape)


@translates("expand", "expand_as", "broadcast_to")
def _expand(call: AtenCall, x: Term, *_: Any, **__: Any) -> Term:
    return x.expand(call.result.shape)


@translates("split", "split_with_sizes", "chunk", "unsafe_split", "unsafe_chunk")
def _split(call: AtenCall, x: Term, _: Any, dim: int) -> list[Term]:
    lengths = [piece.shape[dim] for piece in call.results]
    if capacity.measured_in(spare := x.shape[dim] - dims.total(lengths)):
        call.raises(RuntimeError, "the sizes must add up", ops.to(spare, DType.int64).ne(0))
    else:
        call.assumptions += assumptions.equal(dims.total(lengths), x.shape[dim])
    starts = itertools.accumulate(lengths, initial=0)
    return [x.narrow(dim, start, length) for start, length in zip(starts, lengths, strict=False)]


@translates("tensor_split.sections")
def _split_evenly(call: AtenCall, x: Term, sections: int, dim: int) -> list[Term]:
    return _split(call, x, sections, dim)


@translates("unbind")
def _unbind(call: AtenCall, x: Term, dim: int) -> list[Term]:
    return [x.select(dim, place) for place in range(len(call.results))]


@translates("repeat_interleave.self_int")
def _repeat_interleave(call: AtenCall, x: Term, repeats: int, dim: int | None, **_: Any) -> Term:
    return ops.repeat_interleave(x.flatten() if dim is None else x, repeats, dim or 0)


@translates("roll")
def _roll(call: AtenCall, x: Term, shifts: Sequence[Dim], axes: Sequence[int]) -> Term:
    if 0 in x.shape or not x.shape:
        return x
    if not axes:
        return _roll(call, x.flatten(), shifts, [0]).reshape(x.shape)
    for shift, axis in zip(shifts, axes, strict=True):
        extent = x.shape[axis]
        if isinstance(cut := -shift % extent, int):
            x = ops.cat([x.narrow(axis, cut, extent - cut), x.narrow(axis, 0, cut)], axis)
        else:
            x = x.index_select(axis, (iota(length=extent) + cut) % extent)
    return x


@translates("diagonal.default")
def _diagonal(call: AtenCall, x: Term, offset: int, dim1: int, dim2: int) -> Term:
    axes = dim1 % x.ndim, dim2 % x.ndim
    order = [*axes, *(axis for axis in range(x.ndim) if axis not in axes)]
    along = iota(length=call.result.shape[-1])
    starts = max(-offset, 0), max(offset, 0)
    return indexing.gather(x.permute(order), *(along + start for start in starts)).movedim(0, -1)


@translates("as_strided", "as_strided_copy")
def _as_strided(call: AtenCall, x: Term, shape: Any, strides: Any, offset: Dim | None) -> Term:
    memory = call.memory()
    return memory.view(tuple(shape), strides, memory.offset if offset is None else offset)
