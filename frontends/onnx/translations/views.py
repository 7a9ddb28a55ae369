"""ONNX operators that rearrange elements."""

import itertools
from collections.abc import Sequence
from typing import Any

from eggfuse.egraph import ops
from eggfuse.egraph.operators import indexing, sources
from eggfuse.egraph.operators.declare import axes_of, axis_of, broadcast_shapes, require
from eggfuse.egraph.ops import selecting
from eggfuse.egraph.term import Term
from eggfuse.frontends.onnx.known import NO_LIMIT
from eggfuse.frontends.onnx.scalars import scalars
from eggfuse.frontends.onnx.table import OnnxCall, Tensors, choice, moves
from eggfuse.runtime import dims
from eggfuse.runtime.capacity import measured_in
from eggfuse.runtime.dims import Dim, Shape
from eggfuse.runtime.types import DType


@moves("Identity")
def _identity(call: OnnxCall, x: Term | Tensors | None) -> Any:
    return x


@moves("Reshape")
def _reshape(call: OnnxCall, x: Term, shape: Term, *, allowzero: int = 0) -> Term:
    wanted = call.numbers(shape) if call.known.can_know(shape) else call.sizes(shape)
    for axis, extent in enumerate(wanted):
        if not (measured_in(extent) or call.known.at_most(1, extent)):
            is_zero = call.known.at_most(0, extent)
            require(is_zero or call.known.at_most(-1, extent), f"an extent of {extent}")
            wanted[axis] = -1 if not is_zero else 0 if allowzero else x.shape[axis]
    if -1 not in wanted and measured_in(x.type.elements - (count := dims.product(wanted))):
        x = call.known.respelled(x.reshape(x.type.elements), 0, count)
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
        at_most = call.known.assume if named else call.known.at_most
        return at_most(x.shape[axis], 1) and at_most(1, x.shape[axis])

    named = call.numbers(axes)
    gone = axes_of(named or filter(is_single, range(x.ndim)), x.ndim)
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
    x, like = call.known.aligned(x, ops.full(call.sizes(shape), 0))
    whole = broadcast_shapes(x.shape, like.shape)
    return sources.full(**{**x.attrs, "shape": whole}) if x.op is sources.full else x.expand(whole)


@moves("Tile")
def _tile(call: OnnxCall, x: Term, repeats: Term) -> Term:
    return x.repeat(call.sizes(repeats))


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
    if not (lengths := call.sizes(split)):
        ends = [_lesser(call, dims.ceildiv(extent, count) * n, extent) for n in range(count)]
        lengths = [end - start for start, end in itertools.pairwise([*ends, extent])]
    return pieces_of(call, x, axis, lengths)


def _lesser(call: OnnxCall, a: Dim, b: Dim) -> Dim:
    """A program can be compiled for each outcome of a comparison, unless a size is measured."""
    if measured_in(a - b) and dims.example(a) < NO_LIMIT:
        return dims.minimum(a, b)
    return a if call.known.at_most(a, b) else b


@moves("Slice")
def sliced(
    call: OnnxCall, x: Term, starts: Any, ends: Any, axes: Any = None, steps: Any = None
) -> Term:
    def bounds(given: Any) -> list[Any]:
        if not (isinstance(given, Term) and call.known.is_measured(given)):
            return list(call.numbers(given))
        parts = scalars(given.to(DType.int64), call.known.folded)
        return [each if call.known.is_measured(each) else call.number(each) for each in parts]

    def clamped(bound: Dim, extent: Dim, low: int, high: Dim) -> Dim:
        if not call.known.at_most(0, bound):
            bound = extent - _lesser(call, -bound, extent - low)
        return _lesser(call, bound, high)

    firsts = bounds(starts)
    for axis, start, end, step in zip(
        call.numbers(axes, range(len(firsts))),
        firsts,
        bounds(ends),
        call.numbers(steps, [1] * len(firsts)),
        strict=True,
    ):
        extent, last = x.shape[axis], x.shape[axis] - (step < 0)
        if not (_has_sign(start) and _has_sign(end)):
            x = _computed_slice(call, x, axis, start, end, step)
            continue
        start, end = clamped(start, extent, 0, last), clamped(end, extent, -(step < 0), last)
        span = end - start if step > 0 else start - end
        length = dims.ceildiv(span, abs(step))
        if measured_in(span):
            length = dims.maximum(length, 0)
        elif not call.known.at_most(1, span):
            length = 0
        x = ops.narrow(x, axis, start if length != 0 else 0, length, step)
    return x


def _has_sign(bound: Term | Dim) -> bool:
    """Whether it is known before the call which end of the axis it counts from."""
    if isinstance(bound, Term):
        return False
    return not measured_in(bound) or dims.at_most(0, bound) or dims.at_most(bound, -1)


def _computed_slice(call: OnnxCall, x: Term, axis: int, start: Any, end: Any, step: int) -> Term:
    require(step != 0, "a step is zero")
    if step < 0:  # a place from one end is its complement from the other
        x, step = x.flip([axis]), -step
        start, end = -1 - ops.to(start, DType.int64).maximum(-x.shape[axis]), -1 - end
    first = None if start == 0 else start
    return selecting.slice_between(x, axis, first, end, step, call.known.measure)


@moves("Pad")
def _pad(
    call: OnnxCall, x: Term, pads: Any, value: Any = None, axes: Any = None, *, mode: str
) -> Term:
    amounts, at_most = call.sizes(pads, signed=True), call.known.at_most
    named = axes_of(call.numbers(axes, range(x.ndim)), x.ndim)
    require(len(amounts) == 2 * len(named), "needs two amounts for each axis")
    padding: list[tuple[Dim, Dim]] = [(0, 0)] * x.ndim
    crops = []
    for axis, before, after in zip(named, amounts, amounts[len(named) :], strict=False):
        whole = x.shape[axis] + before + after
        is_decided = all(dims.at_most(0, n) or dims.at_most(n, 0) for n in (before, after))
        if mode == "constant" and (measured_in(whole) or not is_decided):
            padding[axis] = dims.maximum(before, 0), dims.maximum(after, 0)
            crops.append((axis, dims.maximum(-before, 0), whole))
            continue
        first, last = (0 if at_most(0, n) else -n for n in (before, after))
        if at_most(first + last, x.shape[axis]):
            x = x.narrow(axis, first, x.shape[axis] - first - last)
            padding[axis] = before + first, after + last
        else:  # all of it is cropped, and some of the padding
            x, padding[axis] = x.narrow(axis, 0, 0), (whole, 0)
    x = _padded(x, padding, value, mode)
    for crop in crops:
        x = x.narrow(*crop)
    return x


def _padded(x: Term, padding: list[tuple[Dim, Dim]], value: Any, mode: str) -> Term:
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
