"""ATen operators that rearrange elements."""

import itertools
from typing import Any

from eggfuse.egraph import ops
from eggfuse.egraph.aten.table import Call, as_in_ops, same_as, translates
from eggfuse.egraph.term import Term

as_in_ops("""
    cat flip movedim.int narrow.default pad permute repeat select.int stack t transpose.int tril
    triu unfold
""")
same_as(ops.cat, "concat", "concatenate")
same_as(ops.slice_axis, "slice.Tensor")
same_as(ops.transpose, "swapaxes", "swapdims")
same_as(ops.t, "numpy_T")
same_as(lambda x: x.mT, "mT")
same_as(lambda x, pad, value: ops.pad(x, pad, value=value), "constant_pad_nd")
same_as(lambda x: x, "alias", "clone", "contiguous", "detach", "lift_fresh", "lift_fresh_copy")


@translates("view.default", "reshape", "_unsafe_view", "flatten", "unflatten", "squeeze")
@translates("unsqueeze", "view_as", "reshape_as", "ravel")
def _reshape(call: Call, x: Term, *_: Any) -> Term:
    return x.reshape(call.result.shape)


@translates("expand", "expand_as", "broadcast_to")
def _expand(call: Call, x: Term, *_: Any, **__: Any) -> Term:
    return x.expand(call.result.shape)


@translates("split", "split_with_sizes", "chunk", "unsafe_split", "unsafe_chunk")
def _split(call: Call, x: Term, _: Any, dim: int) -> list[Term]:
    lengths = [piece.shape[dim] for piece in call.results]
    starts = itertools.accumulate(lengths, initial=0)
    return [x.narrow(dim, start, length) for start, length in zip(starts, lengths, strict=False)]


@translates("unbind")
def _unbind(call: Call, x: Term, dim: int) -> list[Term]:
    return [x.select(dim, place) for place in range(len(call.results))]


@translates("repeat_interleave.self_int")
def _repeat_interleave(call: Call, x: Term, repeats: int, dim: int | None, **_: Any) -> Term:
    return ops.repeat_interleave(x.reshape(-1) if dim is None else x, repeats, dim or 0)


@translates("slice_scatter")
def _slice_scatter(
    call: Call, x: Term, part: Term, dim: int, start: Any, end: Any, step: int
) -> Term:
    if part.shape[dim] == 0:
        return x
    before = ops.slice_axis(x, dim, 0, start or 0)
    first, count = before.shape[dim], part.shape[dim]
    if step == 1:
        return ops.cat([before, part.to(x.dtype), ops.slice_axis(x, dim, first + count)], dim)
    offset = ops.coordinate((x.shape[dim],), 0) - first
    written = (offset >= 0) & (offset < count * step) & (offset % step).eq(0)
    spread = ops.index_select(part.to(x.dtype), dim, offset // step)
    return ops.where(written.reshape(ops.coordinate(x.shape, dim).shape), spread, x)


@translates("select_scatter")
def _select_scatter(call: Call, x: Term, part: Term, dim: int, index: int) -> Term:
    return _slice_scatter(call, x, part.unsqueeze(dim), dim, index, None, 1)


@translates("upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d")
def _upsample_nearest(call: Call, x: Term, _: Any, *scales: Any) -> Term:
    given = scales[0] if isinstance(scales[0], list) else scales
    for axis, extent in enumerate(call.result.shape[2:], 2):
        factor = extent // x.shape[axis]
        scale = given[axis - 2] if any(given) else None
        if factor * x.shape[axis] != extent or scale not in (None, factor):
            raise NotImplementedError("the scale is not a whole number")
        x = x.repeat_interleave(factor, axis)
    return x
