"""ONNX operators that read or write at computed positions."""

from eggfuse.egraph import ops
from eggfuse.egraph.operators import indexing, ordering
from eggfuse.egraph.operators.declare import axis_of, require
from eggfuse.egraph.ops.shapes import coordinate
from eggfuse.egraph.term import Term
from eggfuse.frontends.onnx.elements import narrowed
from eggfuse.frontends.onnx.table import OnnxCall, choice, moves
from eggfuse.runtime import dims
from eggfuse.runtime.capacity import measured_in
from eggfuse.runtime.types import DType, Kind

_REDUCTIONS = {
    "none": "set",
    "add": "sum",
    "mul": "prod",
    "max": "amax",
    "min": "amin",
    "mean": "mean",
}


@moves("Gather")
def gather(call: OnnxCall, x: Term, indices: Term, *, axis: int) -> Term:
    axis = axis_of(axis, x.ndim)
    before, extent, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    known = call.known.certain(indices) if indices.type.elements == 1 else None
    if known is not None and not measured_in(extent, known.item()):
        place = known.item()
        place = place if call.known.at_most(0, place) else place + extent
        if call.known.at_most(0, place) and call.known.at_most(place + 1, extent):
            return x.narrow(axis, place, 1).reshape((*before, *indices.shape, *after))
    picked, rank = indexing.gather(x.movedim(axis, 0), call.index(indices, extent)), indices.ndim
    return picked.permute(
        [*range(rank, rank + axis), *range(rank), *range(rank + axis, picked.ndim)]
    )


@moves("GatherElements")
def _gather_elements(call: OnnxCall, x: Term, indices: Term, *, axis: int) -> Term:
    others = set(range(x.ndim)) - {axis_of(axis, x.ndim)}
    require(x.ndim == indices.ndim, "the ranks differ")
    fits = all(call.known.assume(indices.shape[at], x.shape[at]) for at in others)
    require(fits, "the indices are larger than the data")
    return ops.gather(x, axis, call.index(indices, x.shape[axis]))


def _along(indices: Term, place: int) -> Term:
    """One coordinate of each index. Exporters stack them, and may transpose the stack."""
    is_transposed = indices.ndim == 2 and indices.op is indexing.permute
    stack, axis = (indices.operands[0], 0) if is_transposed else (indices, indices.ndim - 1)
    is_stacked = stack.op is indexing.concat and stack.attrs["axis"] == axis
    if is_stacked and all(each.shape[axis] == 1 for each in stack.operands):
        return stack.operands[place].reshape(indices.shape[:-1])
    return indices[..., place]


@moves("GatherND")
def _gather_nd(call: OnnxCall, x: Term, indices: Term, *, batch_dims: int = 0) -> Term:
    *shape, count = indices.shape
    fits = all(call.known.assume(shape[at], x.shape[at]) for at in range(batch_dims))
    require(fits, "the batches differ")
    leading = [coordinate(shape, axis) for axis in range(batch_dims)]
    places = [call.index(_along(indices, at), x.shape[batch_dims + at]) for at in range(count)]
    picked = indexing.gather(x, *leading, *places) if leading or places else x
    return picked.expand((*shape, *x.shape[batch_dims + len(places) :]))


def _scattered(
    call: OnnxCall,
    name: str,
    x: Term,
    axis: int,
    index: Term,
    updates: Term,
    reduction: str = "none",
) -> Term:
    """By ATen's `scatter_reduce` or `index_reduce`."""
    how = choice("reduction", reduction, _REDUCTIONS)
    if how == "mean" and x.dtype.kind is Kind.INTEGER:
        x, updates = x.to(DType.int64), updates.to(DType.int64)
    result: Term = call.aten(name, x, axis, index, updates, how, result=x.type)
    return result if how == "set" else narrowed(result, call.result)


@moves("ScatterElements", "Scatter")
def _scatter_elements(
    call: OnnxCall, x: Term, indices: Term, updates: Term, *, axis: int, reduction: str = "none"
) -> Term:
    for other in set(range(x.ndim)) - {axis_of(axis, x.ndim)}:
        indices = call.known.respelled(indices, other, x.shape[other])
    places, updates = call.known.aligned(call.index(indices, x.shape[axis]), updates)
    return _scattered(call, "scatter_reduce", x, axis, places, updates, reduction)


@moves("ScatterND")
def _scatter_nd(
    call: OnnxCall, x: Term, indices: Term, updates: Term, *, reduction: str = "none"
) -> Term:
    depth, place = int(indices.shape[-1]), ops.full(indices.shape[:-1], 0)
    for axis, extent in enumerate(x.shape[:depth]):
        place = place * extent + call.index(_along(indices, axis), extent)
    if 0 in updates.shape:
        return x
    count = place.type.elements
    for axis, extent in enumerate(place.shape[: updates.ndim]):
        updates = call.known.respelled(updates, axis, extent)
    rows = x.reshape((dims.product(x.shape[:depth]), *x.shape[depth:]))
    updates = updates.reshape((count, *x.shape[depth:]))
    if reduction == "none":  # the places have been checked
        result = ordering.scatter(rows, place.reshape(count), updates, kind="set", axis=0)
    else:
        result = _scattered(call, "index_reduce", rows, 0, place.reshape(count), updates, reduction)
    return result.reshape(x.shape)


@moves("TensorScatter")
def _tensor_scatter(
    call: OnnxCall, cache: Term, update: Term, starts: Term | None = None, *, axis: int, mode: str
) -> Term:
    extent, places = cache.shape[axis], coordinate(update.shape, axis)
    if starts is not None:
        places = places + starts.reshape((-1, *[1] * (cache.ndim - 1)))
    places = choice("mode", mode, {"linear": places, "circular": places % extent})
    return _scattered(call, "scatter_reduce", cache, axis, places.expand(update.shape), update)


@moves("ReverseSequence")
def _reverse_sequence(
    call: OnnxCall, x: Term, lengths: Term, *, batch_axis: int, time_axis: int
) -> Term:
    is_outside = (lengths < 0) | (lengths > x.shape[time_axis])
    call.raises(IndexError, "a length is out of range", is_outside)
    times = coordinate(x.shape, time_axis)
    lengths = lengths.reshape(coordinate(x.shape, batch_axis).shape)
    places = ops.where(times < lengths, lengths - 1 - times, times)
    return ops.gather(x, time_axis, places.expand(x.shape))
