"""Reads the recipe of a packed weight as strided copies, which can be made in either direction."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from eggfuse.egraph.operators import indexing
from eggfuse.egraph.term import Term, in_order
from eggfuse.runtime import dims
from eggfuse.runtime.saved.rearranging import Copy, Places, Rearranged, Source

_VIEWS = (indexing.reshape, indexing.permute, indexing.slice_, indexing.affine)


class _Part(NamedTuple):
    """A `Copy` whose source is a term, which is dense and row-major."""

    source: Term
    shape: tuple[int, ...]
    read: Places
    written: Places


def rearranged(term: Term, earlier: Callable[[Term], Source | None]) -> Rearranged | None:
    """None unless `earlier` has every tensor that it is made of."""
    copies = []
    for part in _parts(term):
        inner = part.source
        source = earlier(inner) if _is_tensor(inner) else rearranged(inner, earlier)
        if source is None:
            return None
        copies.append(Copy(source, *part[1:]))
    return Rearranged(_elements(term), term.dtype.size, tuple(copies))


def recovered(recipes: Sequence[Term], weights: Sequence[Source]) -> Mapping[Term, Source]:
    """The tensors that these weights are made of, with zeros for what they leave out."""
    found: dict[Term, list[Copy]] = defaultdict(list)

    def spread(term: Term, value: Source) -> None:
        for source, shape, read, written in _parts(term):
            found[source].append(Copy(value, shape, written, read))

    def inside(term: Term) -> tuple[Term, ...]:
        return () if _is_tensor(term) else term.operands

    def whole(term: Term, copies: list[Copy]) -> Source:
        full = [x for x in copies if math.prod(x.shape) == _elements(term) and _is_dense(x)]
        return Rearranged(_elements(term), term.dtype.size, tuple(full[:1] or copies))

    for recipe, weight in zip(recipes, weights, strict=True):
        spread(recipe, weight)
    for term in reversed(in_order(recipes, inside)):
        if term in found and not _is_tensor(term):
            spread(term, whole(term, found.pop(term)))
    return {term: whole(term, copies) for term, copies in found.items()}


def _is_dense(copy: Copy) -> bool:
    """Whether it writes no element twice, and leaves no gap."""
    pairs = sorted((x, n) for x, n in zip(copy.written.strides, copy.shape, strict=True) if n > 1)
    return [x for x, _ in pairs] == list(_dense([n for _, n in pairs][::-1]).strides[::-1])


def _is_tensor(term: Term) -> bool:
    """Whether it is more than a rearrangement."""
    is_zero_padding = term.op is indexing.pad and not term.attrs["value"]
    return not (term.op in _VIEWS or term.op is indexing.concat or is_zero_padding)


def _parts(term: Term) -> list[_Part]:
    """The copies that make it, out of tensors or of rearrangements that no view can reach into."""
    dense = _dense(_shape(term))
    pieces, starts = [term], [0]
    if term.op is indexing.concat:
        pieces, axis = list(term.operands), term.attrs["axis"]
        starts = list(np.cumsum([0, *(_shape(x)[axis] for x in pieces)]) * dense.strides[axis])
    elif term.op is indexing.pad and not _is_tensor(term):
        before = [each for each, _ in term.attrs["padding"]]
        pieces, starts = list(term.operands), [np.dot(before, dense.strides)]
    parts = []
    for piece, start in zip(pieces, starts, strict=False):
        source, read = _viewed(piece)
        if _elements(piece):
            parts.append(_Part(source, _shape(piece), read, Places(int(start), dense.strides)))
    return parts


def _viewed(term: Term) -> tuple[Term, Places]:
    """What it is a strided view of, and how."""
    if term.op not in _VIEWS:
        return term, _dense(_shape(term))
    (x,), attrs = term.operands, term.attrs
    source, places = _viewed(x)
    offset, strides = places.offset, list(places.strides)
    if term.op is indexing.permute:
        strides = [strides[axis] for axis in attrs["order"]]
    elif term.op is indexing.slice_:
        offset += attrs["start"] * strides[attrs["axis"]]
        strides[attrs["axis"]] *= attrs["step"]
    elif term.op is indexing.affine:
        offset += int(np.dot(attrs["start"], strides))
        strides = [int(np.dot(step, strides)) for step in attrs["steps"]]
    elif (reshaped := _reshaped(_shape(x), strides, _shape(term))) is None:
        return x, _dense(_shape(term))
    else:
        strides = reshaped
    return source, Places(offset, tuple(strides))


def _reshaped(old: Sequence[int], strides: Sequence[int], new: Sequence[int]) -> list[int] | None:
    """None if an axis of the new shape would cross from one even run of elements to another."""
    runs = [pair for pair in zip(old, strides, strict=True) if pair[0] != 1]
    found, (left, stride) = [], (1, 1)
    for extent in reversed(new):
        while extent and left % extent:
            if not runs or (left != 1 and runs[-1][1] != left * stride):
                return None
            more, theirs = runs.pop()
            left, stride = left * more, theirs if left == 1 else stride
        found.append(stride)
        left, stride = left // max(extent, 1), stride * extent
    return found[::-1]


def _dense(shape: Sequence[int]) -> Places:
    return Places(0, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))


def _shape(term: Term) -> tuple[int, ...]:
    return tuple(map(dims.example, term.shape))


def _elements(term: Term) -> int:
    return dims.example(term.type.elements)
