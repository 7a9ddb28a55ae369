"""ONNX operators that rearrange elements."""

import itertools
from collections.abc import Sequence
from typing import Any

from eggfuse.egraph import ops
from eggfuse.egraph.operators import indexing, sources
from eggfuse.egraph.operators.declare import axes_of, axis_of, broadcast_shapes, require
from eggfuse.egraph.term import Term
from eggfuse.frontends.onnx.table import OnnxCall, Tensors, choice, moves
from eggfuse.runtime import dims
from eggfuse.runtime.dims import Dim, Shape
from eggfuse.runtime.types import DType


@moves("Identity")
def _identity(call: OnnxCall, x: Term | Tensors | None) -> Any:
    return x


@moves("Reshape")
def _reshape(call: OnnxCall, x: Term, shape: Term, *, allowzero: int = 0) -> Term:
    wanted = call.numbers(shape)
    for axis, extent in enumerate(wanted):
        if not call.known.at_most(1, extent):
            is_zero = call.known.at_most(0, extent)
            require(is_zero or call.known.at_most(-1, extent), f"an extent of {extent}")
            wanted[axis] = -1 if not is_zero else 0 if allowzero else x.shape[axis]
    return _reshaped(x, x.reshape(wanted).shape)


def _reshaped(x: Term, shape: Shape) -> Term:
    """Exporters transpose matrices between two reshapes of their batch, which cancel."""
    is_transposed = x.op is indexing.permute and x.operands[0].mT is x
    if is_transposed and shape[-2:] == x.shape[-2:]:
        return _reshaped(x.operands[0], (*shape[:-2], shape[-1], shape[-2])).mT
    return ops.reshape(x.operands[0] if x.op is indexing.reshape else x, shape)


@moves("Flatten")
def _flatten(call: OnnxCall, x: Term, *, axis: int) -> Term:
    return x.reshape((dims.product(x.shape[:axis]), dims.product(x.shape[axis:])))


@moves("Squeeze")
def _squeeze(call: OnnxCall, x: Term, axes: Any = None) -> Term:
    def is_single(axis: int) -> bool:
        return call.known.at_most(x.shape[axis], 1) and call.known.at_most(1, x.shape[axis])

    gone = axes_of(call.numbers(axes) or filter(is_single, range(x.ndim)), x.ndim)
    require(all(map(is_single, gone)), "an axis to remove is longer than 1")
    return x.reshape([n for axis, n in enumerate(x.shape) if axis not in gone])


@moves("Unsqueeze")
def _unsqueeze(call: OnnxCall, x: Term, axes: Any) -> Term:
    rank = x.ndim + len(added := call.numbers(axes))
    new, old = axes_of(added, rank), iter(x.shape)
    return x.reshape([1 if axis in new else next(old) for axis in range(rank)])


@moves("Transpose")
def _transpose(call: OnnxCall, x: Term, *, perm: Sequence[int] | None = None) -> Term:
    return x.T if perm is None else x.permute(perm)


@moves("Expand")
def _expand(call: OnnxCall, x: Term, shape: Term) -> Term:
    x, like = call.known.aligned(x, ops.full(call.numbers(shape), 0))
    whole = broadcast_shapes(x.shape, like.shape)
    return sources.full(**{**x.attrs, "shape": whole}) if x.op is sources.full else x.expand(whole)


@moves("Tile")
def _tile(call: OnnxCall, x: Term, repeats: Term) -> Term:
    return x.repeat(call.numbers(repeats))


def joined(call: OnnxCall, pieces: Sequence[Term], axis: int) -> Term:
    first = pieces[0]
    for other in set(range(first.ndim)) - {axis_of(axis, first.ndim)}:
        pieces = [call.known.respelled(x, other, first.shape[other]) for x in pieces]
    return ops.cat(pieces, axis)


@moves("Concat")
def _concat(call: OnnxCall, *pieces: Term, axis: int) -> Term:
    return joined(call, pieces, axis)


def pieces_of(call: OnnxCall, x: Term, axis: int, lengths: Sequence[Dim]) -> list[Term]:
    x = call.known.respelled(x, axis, dims.total(lengths))
    require(dims.total(lengths) == x.shape[axis], "the lengths do not add up")
    starts = itertools.accumulate(lengths, initial=0)
    return [x.narrow(axis, start, n) for start, n in zip(starts, lengths, strict=False)]


@moves("Split")
def _split(call: OnnxCall, x: Term, split: Any = None, *, axis: int, num_outputs: int = 0) -> Any:
    count, extent = num_outputs or len(call.outputs), x.shape[axis]
    most = dims.ceildiv(extent, count)
    ends = [most * n if call.known.at_most(most * n, extent) else extent for n in range(count)]
    even = [end - start for start, end in itertools.pairwise([*ends, extent])]
    return pieces_of(call, x, axis, call.numbers(split) or even)


@moves("Slice")
def sliced(
    call: OnnxCall, x: Term, starts: Any, ends: Any, axes: Any = None, steps: Any = None
) -> Term:
    firsts, at_most = call.numbers(starts), call.known.at_most

    def clamped(bound: Dim, extent: Dim, low: int, high: Dim) -> Dim:
        if not at_most(0, bound):
            bound = bound + extent if at_most(low - bound, extent) else low
        return bound if at_most(bound, high) else high

    for axis, start, end, step in zip(
        call.numbers(axes, range(len(firsts))),
        firsts,
        call.numbers(ends),
        call.numbers(steps, [1] * len(firsts)),
        strict=True,
    ):
        extent, last = x.shape[axis], x.shape[axis] - (step < 0)
        start, end = clamped(start, extent, 0, last), clamped(end, extent, -(step < 0), last)
        span = end - start if step > 0 else start - end
        length = dims.ceildiv(span, abs(step)) if at_most(1, span) else 0
        x = ops.narrow(x, axis, start if length != 0 else 0, length, step)
    return x


@moves("Pad")
def _pad(
    call: OnnxCall, x: Term, pads: Any, value: Any = None, axes: Any = None, *, mode: str
) -> Term:
    amounts, at_most = call.numbers(pads), call.known.at_most
    named = axes_of(call.numbers(axes, range(x.ndim)), x.ndim)
    require(len(amounts) == 2 * len(named), "needs two amounts for each axis")
    padding: list[tuple[Dim, Dim]] = [(0, 0)] * x.ndim
    for axis, before, after in zip(named, amounts, amounts[len(named) :], strict=False):
        whole = x.shape[axis] + before + after
        first, last = (0 if at_most(0, n) else -n for n in (before, after))
        if at_most(first + last, x.shape[axis]):
            x = x.narrow(axis, first, x.shape[axis] - first - last)
            padding[axis] = before + first, after + last
        else:  # all of it is cropped, and some of the padding
            x, padding[axis] = x.narrow(axis, 0, 0), (whole, 0)
    if set(padding) <= {(0, 0)}:
        return x
    if 0 in x.shape:
        require(mode == "constant", "there is nothing to extend")
        shape = [dims.total((n, *pair)) for n, pair in zip(x.shape, padding, strict=True)]
        return ops.to(0 if value is None else value, x.dtype).reshape(()).expand(shape)
    if mode != "constant":
        for axis, (before, after) in enumerate(padding):
            x = x if before == after == 0 else _extended(x, axis, before, after, mode)
        return x
    if isinstance(value, Term) and value.op is sources.full and value.is_constant:
        value = value.attrs["value"] * (0 not in value.shape)
    if not isinstance(value, Term):
        return indexing.pad(x, padding=padding, value=0 if value is None else value)
    inside = indexing.pad(ops.full(x.shape, True, dtype=DType.bool), padding=padding)
    return ops.where(inside, indexing.pad(x, padding=padding), value.reshape(()))


def _extended(x: Term, axis: int, before: Dim, after: Dim, mode: str) -> Term:
    extent = x.shape[axis]
    if dims.at_most(before + 1, extent) and dims.at_most(after + 1, extent):
        ours = choice("mode", mode, {"edge": "replicate", "reflect": "reflect", "wrap": "circular"})
        return ops.pad(x, [*[0, 0] * (x.ndim - 1 - axis), before, after], ours)
    places = sources.iota(length=before + extent + after) - before
    last = extent - 1
    folded = last - (places % dims.maximum(2 * last, 1) - last).abs()
    clamped = places  # as any lookup is
    modes = {"edge": clamped, "reflect": folded, "wrap": places % extent}
    return x.index_select(axis, choice("mode", mode, modes))


@moves("Trilu")
def _trilu(call: OnnxCall, x: Term, k: Term | None = None, *, upper: int) -> Term:
    diagonal: Any = 0 if k is None else call.known.folded(k.reshape(()))
    return ops.triu(x, diagonal) if upper else ops.tril(x, diagonal)


@moves("DepthToSpace")
def _depth_to_space(call: OnnxCall, x: Term, *, blocksize: int, mode: str = "DCR") -> Term:
    (n, c, h, w), b = x.shape, blocksize
    forms = {
        "DCR": ((b, b, c // b**2), (0, 3, 4, 1, 5, 2)),
        "CRD": ((c // b**2, b, b), (0, 1, 4, 2, 5, 3)),
    }
    depth, order = choice("mode", mode, forms)
    return x.reshape((n, *depth, h, w)).permute(order).reshape((n, c // b**2, h * b, w * b))


@moves("SpaceToDepth")
def _space_to_depth(call: OnnxCall, x: Term, *, blocksize: int, mode: str = "DCR") -> Term:
    (n, c, h, w), b = x.shape, blocksize
    order = choice("mode", mode, {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)})
    blocks = x.reshape((n, c, h // b, b, w // b, b))
    return blocks.permute(order).reshape((n, c * b * b, h // b, w // b))
