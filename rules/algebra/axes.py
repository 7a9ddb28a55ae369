"""The axes along which an operator treats each position by itself.

Whatever picks, repeats or joins positions along such an axis commutes with the operator. Every
rule that moves one of those earlier or later asks here, so an operator is described once.
"""

from collections.abc import Callable, Mapping, Sequence

from eggfuse.egraph.operators import contractions, indexing, reductions
from eggfuse.egraph.term import Operator, Role, Term
from eggfuse.runtime import dims
from eggfuse.runtime.dims import Dim

# For each operand, its own axis, or None if every position reads the same elements of it.
Axes = tuple[int | None, ...]
Describe = Callable[[Term, int], Axes | None]

_DESCRIBED: dict[Operator, Describe] = {}


def along(term: Term, axis: int) -> Axes | None:
    """Where the operands hold the result's `axis`, or None if the operator mixes its positions."""
    if term.op.role is Role.ELEMENTWISE:
        return _aligned(term, axis)
    return _DESCRIBED[term.op](term, axis) if term.op in _DESCRIBED else None


def resized(term: Term, operands: Sequence[Term], extents: Mapping[int, Dim]) -> Term:
    """The operator on operands that are longer or shorter along some of those axes."""
    shape = tuple(extents.get(axis, extent) for axis, extent in enumerate(term.shape))
    attributes = dict(term.attrs)
    if "shape" in attributes:
        return (operands[0].reshape if term.op is indexing.reshape else operands[0].expand)(shape)
    if term.op is contractions.conv and attributes["groups"] > 1:
        attributes["groups"] = operands[0].shape[1] // operands[1].shape[1]
    return term.op(*operands, **attributes).expand(shape)


def _describes(*operators: Operator) -> Callable[[Describe], Describe]:
    def enrol(describe: Describe) -> Describe:
        _DESCRIBED.update(dict.fromkeys(operators, describe))
        return describe

    return enrol


def _from_end(operand: Term, axis: int) -> int | None:
    """`axis` is negative. An operand that is broadcast along it has none."""
    varies = -axis <= operand.ndim and operand.shape[axis] != 1
    return operand.ndim + axis if varies else None


@_describes(indexing.broadcast)
def _aligned(term: Term, axis: int) -> Axes:
    return tuple(_from_end(operand, axis - term.ndim) for operand in term.operands)


@_describes(indexing.permute)
def _permuted(term: Term, axis: int) -> Axes:
    return (term.attrs["order"][axis],)


@_describes(indexing.reshape)
def _intact(term: Term, axis: int) -> Axes | None:
    source, before = term.operands[0].shape, dims.product(term.shape[:axis])
    for own, extent in enumerate(source):
        if extent == term.shape[axis] and dims.product(source[:own]) == before:
            return (own,)
    return None


@_describes(indexing.slice_, indexing.concat, reductions.softmax, reductions.log_softmax)
def _but_its_axis(term: Term, axis: int) -> Axes | None:
    return None if axis == term.attrs["axis"] else (axis,) * len(term.operands)


@_describes(indexing.pad)
def _unpadded(term: Term, axis: int) -> Axes | None:
    return (axis,) if term.attrs["padding"][axis] == (0, 0) else None


@_describes(indexing.gather)
def _gathered(term: Term, axis: int) -> Axes:
    table, *indices = term.operands
    shared = term.ndim - table.ndim + len(indices)
    if axis < shared:
        return (None, *(_from_end(index, axis - shared) for index in indices))
    return (axis - shared + len(indices), *[None] * len(indices))


@_describes(reductions.reduce, reductions.normalize)
def _unreduced(term: Term, axis: int) -> Axes | None:
    (x,), axes = term.operands, term.attrs["axes"]
    own = axis if x.ndim == term.ndim else [a for a in range(x.ndim) if a not in axes][axis]
    return None if own in axes else (own,)


@_describes(reductions.pool)
def _unpooled(term: Term, axis: int) -> Axes | None:
    return (axis,) if axis < term.ndim - len(term.attrs["size"]) else None


@_describes(contractions.matmul)
def _uncontracted(term: Term, axis: int) -> Axes:
    a, b = term.operands
    if axis < term.ndim - 2:
        return tuple(_from_end(operand, axis - term.ndim) for operand in term.operands)
    return (None, b.ndim - 1) if axis == term.ndim - 1 else (a.ndim - 2, None)


@_describes(contractions.conv)
def _unconvolved(term: Term, axis: int) -> Axes | None:
    (x, w), groups = term.operands, term.attrs["groups"]
    if axis == 0:
        return (0, None)
    if axis == 1:
        return (None, 0) if groups == 1 else (1, 0) if groups == x.shape[1] == w.shape[0] else None
    window = w.shape[axis], term.attrs["stride"][axis - 2], term.attrs["padding"][axis - 2]
    return (axis, None) if window == (1, 1, (0, 0)) else None


@_describes(contractions.attention)
def _attended(term: Term, axis: int) -> Axes | None:
    q, _, v, *masks = term.operands
    if axis == term.ndim - 1:
        return (None, None, v.ndim - 1, *[None] * len(masks))
    if axis < term.ndim - 2:
        return _aligned(term, axis)
    if term.attrs["causal"]:
        return None
    return (q.ndim - 2, None, None, *(_from_end(mask, -2) for mask in masks))
