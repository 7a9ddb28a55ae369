"""Fences the tensors that a model compares with their own elements.

A target's rank, `(s > s.gather(1, target)).sum(1)`, relies on one element equalling itself. A rule
that computed the picked elements apart, or a second kernel, could round them differently.
"""

import math
from collections.abc import Container, Iterable, Iterator
from dataclasses import replace

from eggfuse.egraph.graph import Graph
from eggfuse.egraph.operators import elementwise, indexing, reductions, sources
from eggfuse.egraph.term import Role, Term, subterms, under_views

_COMPARISONS = (elementwise.eq, elementwise.ne, elementwise.lt, elementwise.le)
_IN_PLACE = (indexing.reshape, indexing.broadcast)
_FARTHEST = 32  # terms, from one side of a comparison


def fenced(graph: Graph) -> Graph:
    terms = subterms(graph.roots)
    compared = {x for term in terms for pair in _sides(term) for x in _shared(*pair)}
    if not compared:
        return graph
    made: dict[Term, Term] = {}
    origins = dict(graph.origins)
    for term in terms:
        # What reads only stored tensors needs no fence, and would have a copy made of it.
        fences = compared if term.op.role < Role.WHOLE else ()
        operands = tuple(indexing.fence(made[x]) if x in fences else made[x] for x in term.operands)
        made[term] = term if operands == term.operands else term.with_operands(operands)
        if term in origins:
            origins[made[term]] = origins[term]
    return replace(graph.with_roots(made), origins=origins)


def _sides(term: Term) -> Iterator[tuple[Term, ...]]:
    """Of a comparison of floats, and of each difference whose sign it may test. Also of one that
    takes some elements away, as `s - diag(s.diagonal())` does.
    """
    if term.op is elementwise.sub and term.operands[1].op is elementwise.where:
        yield term.operands
    if term.op not in _COMPARISONS or not term.operands[0].dtype.is_float:
        return
    limits = (
        abs(x.attrs["value"]) for x in term.operands if x.op is sources.full and x.is_constant
    )
    if term.operands[0] is not term.operands[1] and math.inf not in limits:
        yield term.operands
        yield from (x.operands for x in _read(term.operands) if x.op is elementwise.sub)


def _shared(a: Term, b: Term) -> list[Term]:
    """The last computed tensors that both read, if either picks elements from them."""
    both = _read([a]).keys() & _read([b]).keys()
    ours, theirs = _read([a], both), _read([b], both)
    picked = (x for x in ours if x in theirs and (ours[x] or theirs[x]))
    return [x for x in picked if _is_computed(x)]


def _read(roots: Iterable[Term], ends: Container[Term] = ()) -> dict[Term, bool]:
    """The floats whose elements reach these unmixed, and whether some are picked on the way."""
    found: dict[Term, bool] = {}
    pending = [(root, False) for root in roots]
    for term, is_picked in pending:
        is_new = term not in found or is_picked > found[term]
        if is_new and term.dtype.is_float and not term.is_constant and len(found) < _FARTHEST:
            found[term] = is_picked
            if term not in ends and (picks := _picks(term)) is not None:
                pending += [(x, is_picked or picks) for x in term.operands]
    return found


def _picks(term: Term) -> bool | None:
    """None if it mixes elements. An extreme needs no fence, as no rule computes one apart."""
    if term.op is reductions.reduce and term.attrs["kind"] == "sum":
        return term.operands[0].op in (elementwise.mul, elementwise.where) or None  # by a mask
    if term.attrs.get("kind") in ("max", "min") or term.op.role is Role.ELEMENTWISE:
        return False
    return term.op not in _IN_PLACE if term.op.role in (Role.VIEW, Role.MOVE) else None


def _is_computed(term: Term) -> bool:
    term = under_views(term)
    return Role.VIEW < term.op.role < Role.WHOLE and term.op is not indexing.fence
