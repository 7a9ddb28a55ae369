"""Assignments to slices, kept as a rope: a shallow tree of concatenations along one axis.

A read goes straight to the piece that was written, and a write replaces only the pieces that it
covers. So a loop that fills a tensor row by row does not build the whole tensor at every turn.
"""

from eggfuse.egraph import ops
from eggfuse.egraph.operators import indexing
from eggfuse.egraph.ops.shapes import MOST_PIECES, slice_axis
from eggfuse.egraph.term import Term
from eggfuse.runtime import dims
from eggfuse.runtime.dims import Dim

_DEEPEST = 8  # levels that are opened; a tensor that grows by `cat` is as deep as it is long


def forwarded(x: Term) -> Term:
    """A slice that lies within one piece of a concatenation, as a slice of that piece."""
    if x.op is not indexing.slice_ or x.attrs["step"] != 1 or 0 in x.shape:
        return x
    (whole,), axis, start = x.operands, x.attrs["axis"], x.attrs["start"]
    end = start + x.shape[axis]
    if not _is_joined(whole, axis) or not isinstance(start, int) or not isinstance(end, int):
        return x
    first, *others = _covering(whole, axis, start, end)
    return x if others else first


def selected(x: Term, dim: int, index: Dim) -> Term:
    """`x.select(dim, index)`. A row that was assigned comes back as it was, to be cut again."""
    row = forwarded(x.narrow(dim, index, 1))
    wanted = row.squeeze(dim)
    was_row = row.op is indexing.reshape and row.operands[0].shape == wanted.shape
    return row.operands[0] if was_row else wanted


def spliced(x: Term, dim: int, start: Dim, part: Term) -> Term:
    """`x`, with `part` in place of as many of its elements from `start`."""
    axis = dim % x.ndim
    end, extent = start + part.shape[axis], x.shape[axis]
    if not (isinstance(start, int) and isinstance(end, int) and isinstance(extent, int)):
        return ops.cat([slice_axis(x, axis, 0, start), part, slice_axis(x, axis, end)], axis)
    return ops.cat(_inserted(x, axis, start, end, part), axis)


def _inserted(x: Term, axis: int, start: int, end: int, part: Term, depth: int = 0) -> list[Term]:
    """What takes the place of `x`. As in a B-tree, a node that overflows becomes two."""
    children, first = x.operands if _is_joined(x, axis) and depth < _DEEPEST else (), 0
    for at, child in enumerate(children):
        last = first + dims.example(child.shape[axis])
        if first <= start and end <= last and _is_joined(child, axis):
            inner = _inserted(child, axis, start - first, end - first, part, depth + 1)
            pieces = [*children[:at], *inner, *children[at + 1 :]]
            break
        first = last
    else:
        after = _covering(x, axis, end, dims.example(x.shape[axis]))
        pieces = [*_covering(x, axis, 0, start), part, *after]
    half = len(pieces) // 2
    nodes = [pieces] if len(pieces) <= MOST_PIECES else [pieces[:half], pieces[half:]]
    return [ops.cat(each, axis) for each in nodes]


def _is_joined(x: Term, axis: int) -> bool:
    is_static = isinstance(x.shape[axis], int)
    return x.op is indexing.concat and x.attrs["axis"] == axis and is_static


def _covering(x: Term, axis: int, start: int, end: int, depth: int = 0) -> list[Term]:
    """The pieces of `x[start:end]`. One that is wanted whole stays whole."""
    if start >= end:
        return []
    if end - start == x.shape[axis]:
        return [x]
    if _is_joined(x, axis) and depth < _DEEPEST:
        found = []
        for piece in x.operands:
            length = dims.example(piece.shape[axis])
            found += _covering(piece, axis, max(start, 0), min(end, length), depth + 1)
            start, end = start - length, end - length
        return found
    if x.op is indexing.slice_ and (x.attrs["axis"], x.attrs["step"]) == (axis, 1):
        return [x.operands[0].narrow(axis, x.attrs["start"] + start, end - start)]
    return [x.narrow(axis, start, end - start)]
