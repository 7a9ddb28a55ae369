"""ONNX's sequences and optionals, which exist only while the model is imported."""

from typing import Any

from eggfuse.egraph import ops
from eggfuse.egraph.operators.declare import require
from eggfuse.egraph.term import Term
from eggfuse.frontends.onnx.table import OnnxCall, Tensors, moves
from eggfuse.frontends.onnx.translations.views import joined, pieces_of


def _place(call: OnnxCall, position: Term | None, default: int, count: int, most: int) -> int:
    place = int(call.number(position, default))
    require(-count <= place <= most, f"position {place} is outside a sequence of {count}")
    return place + count if place < 0 else place


@moves("SequenceEmpty", "SequenceConstruct")
def _construct(call: OnnxCall, *tensors: Term, dtype: int = 0) -> Tensors:
    return Tensors(tensors)


@moves("SequenceInsert")
def _insert(call: OnnxCall, tensors: Tensors, x: Term, position: Term | None = None) -> Tensors:
    place = _place(call, position, len(tensors), len(tensors), len(tensors))
    return Tensors((*tensors[:place], x, *tensors[place:]))


@moves("SequenceAt")
def _at(call: OnnxCall, tensors: Tensors, position: Term) -> Term:
    return tensors[_place(call, position, 0, len(tensors), len(tensors) - 1)]


@moves("SequenceErase")
def _erase(call: OnnxCall, tensors: Tensors, position: Term | None = None) -> Tensors:
    place = _place(call, position, -1, len(tensors), len(tensors) - 1)
    return Tensors((*tensors[:place], *tensors[place + 1 :]))


@moves("SequenceLength")
def _length(call: OnnxCall, tensors: Tensors) -> Term:
    return ops.full((), len(tensors))


@moves("SplitToSequence")
def _split(
    call: OnnxCall, x: Term, split: Term | None = None, *, axis: int, keepdims: int
) -> Tensors:
    lengths = call.sizes(split) if split and split.shape else call.numbers(split, [1])
    if split is None or not split.shape:
        whole, rest = divmod(int(x.shape[axis]), int(lengths[0]))
        lengths = lengths * whole + [rest] * bool(rest)
    pieces = pieces_of(call, x, axis, lengths)
    return Tensors(pieces if keepdims or split is not None else (x.squeeze(axis) for x in pieces))


@moves("ConcatFromSequence")
def _concat(call: OnnxCall, tensors: Tensors, *, axis: int, new_axis: int) -> Term:
    return joined(call, [x.unsqueeze(axis) for x in tensors] if new_axis else tensors, axis)


@moves("Optional")
def _optional(call: OnnxCall, content: Any = None, *, type: Any = None) -> Any:
    return content


@moves("OptionalHasElement")
def _has_element(call: OnnxCall, content: Any = None) -> Term:
    return ops.full((), content is not None)


@moves("OptionalGetElement")
def _get_element(call: OnnxCall, content: Any) -> Any:
    require(content is not None, "the optional is empty")
    return content
