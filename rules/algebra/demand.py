"""Finds the tensors of which a model needs only a part.

A slice can move up a residual network for ever, but gains nothing once it reaches a tensor that
something else needs whole. The rules that move it stop there.
"""

from eggfuse.egraph.graph import Graph
from eggfuse.egraph.operators import contractions, indexing, reductions, sources
from eggfuse.egraph.term import Role, Term, subterms
from eggfuse.rules.algebra.axes import along
from eggfuse.rules.algebra.slices import AxisSlice, operand_cuts, without_causality
from eggfuse.runtime import dims

_MOST_PARTS = 4
# In place of an axis that views have scrambled. A plainer spelling may still let a slice through.
_SOMEWHERE = -1

# By axis, the parts that are read, each with its share of the tensor. A gather names its own part.
Demand = dict[int, dict[AxisSlice | Term, float]]


def partly_needed(graph: Graph) -> set[Term]:
    demands: dict[Term, Demand] = {root: {} for root in graph.roots}
    partial = set()
    for term in reversed(subterms(graph.roots)):
        demand = {
            axis: parts
            for axis, parts in demands.pop(term).items()
            if len(parts) <= _MOST_PARTS and sum(parts.values()) < 1 - 1e-9
        }
        if demand:
            partial.add(term)
        for operand, own in zip(term.operands, _of_operands(term, demand), strict=True):
            others = demands.get(operand, own)
            demands[operand] = _both(others, own)
    return partial


def _both(ours: Demand, theirs: Demand) -> Demand:
    """What two readers need."""
    if ours and theirs and _SOMEWHERE in (*ours, *theirs):
        return ours if _SOMEWHERE in ours else theirs
    shared = (axis for axis in theirs if axis in ours and len(ours[axis]) <= _MOST_PARTS)
    return {axis: {**ours[axis], **theirs[axis]} for axis in shared}


def strided_axes(term: Term) -> list[int]:
    """Those along which a convolution or a pool skips most of its image."""
    if term.op not in (contractions.conv, reductions.pool):
        return []
    taps = term.attrs["size"] if term.op is reductions.pool else term.operands[1].shape[2:]
    windows = zip(taps, term.attrs["stride"], term.attrs["padding"], strict=True)
    return [
        axis
        for axis, (size, stride, padding) in enumerate(windows, term.ndim - len(taps))
        if size == 1 and stride > 1 and padding == (0, 0)
    ]


def _of_operands(term: Term, demand: Demand) -> list[Demand]:
    found: list[Demand] = [{} for _ in term.operands]
    whole: Demand = {axis: {AxisSlice(axis, 0, term.shape[axis]): 1} for axis in strided_axes(term)}
    for axis, parts in {**whole, **demand}.items():
        if axis == _SOMEWHERE:
            continue
        passed = [_passed(term, axis, *each) for each in parts.items()]
        for place, own in enumerate(found):
            wanted = [each[place] for each in passed]
            if all(wanted) and len({each[0] for each in wanted if each}) == 1:
                for own_axis, part, share in filter(None, wanted):
                    own.setdefault(own_axis, {})[part] = share
    is_lost = demand and not any(found) and term.op in (indexing.reshape, indexing.permute)
    if is_lost or (_SOMEWHERE in demand and term.op.role <= Role.CONTRACTION):
        share = min(sum(parts.values()) for parts in demand.values())
        found = [{_SOMEWHERE: {term: share}} for _ in term.operands]
    if term.op is indexing.slice_:
        cut = AxisSlice(**term.attrs)
        found[0][cut.axis] = {cut: _share(cut, term.operands[0])}
    elif term.op is indexing.gather:
        share = dims.example(term.type.elements) / max(
            dims.example(term.operands[0].type.elements), 1
        )
        picking = [axis for axis, index in enumerate(term.operands[1:]) if not _counts(index)]
        found[0][max(picking, default=0)] = {term: share}
    return found


def _passed(
    term: Term, axis: int, part: AxisSlice | Term, share: float
) -> list[tuple[int, AxisSlice | Term, float] | None]:
    """For each operand, what is needed of it for one part of the result; None for all of it."""
    count, term = len(term.operands), without_causality(term)
    if isinstance(part, Term):
        axes = along(term, axis) or [None] * count
        return [None if own is None else (own, part, share) for own in axes]
    cuts = operand_cuts(term, part) or [None] * len(term.operands)
    return [
        cut and (cut.axis, cut, _share(cut, x)) for cut, x in zip(cuts, term.operands, strict=True)
    ]


def _counts(index: Term) -> bool:
    """Whether it runs through every position, as all but one of `torch.gather`'s indices do."""
    return index.op is indexing.reshape and index.operands[0].op is sources.iota


def _share(cut: AxisSlice, x: Term) -> float:
    return dims.example(cut.length) / max(dims.example(x.shape[cut.axis]), 1)
