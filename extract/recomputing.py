"""Finds tensors that a plan computes twice, and that must have just one value.

Two kernels may round one tensor differently. That is mostly harmless, but the place of a maximum is
found by comparing the tensor with it, and a softmax relies on no element exceeding it.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from eggfuse.egraph.alternatives import ENode
from eggfuse.egraph.operators import indexing, ordering, reductions
from eggfuse.egraph.term import Role, Term, in_order, subterms
from eggfuse.extract.candidates import Candidate

_READ_ONE_VALUE = (ordering.argsort, indexing.fence)


def compared_with_itself(kernels: Iterable[Candidate]) -> set[int]:
    """The classes that are ranked or fenced, and that several kernels might compute differently."""
    makers: dict[int, list[Mapping[int, ENode]]] = defaultdict(list)
    sources: dict[int, set[int]] = defaultdict(set)  # what each is a view, or a padded copy, of
    ranked: list[int] = []
    for members in (each.members for each in kernels):
        for number, (term, children, _) in members.items():
            makers[number].append(members)
            if term.op.role in (Role.VIEW, Role.MOVE):
                sources[number].update(children)
            if term.attrs.get("kind") in ("max", "min") or term.op in _READ_ONE_VALUE:
                ranked += children
    return {
        number
        for number in in_order(ranked, lambda number: sources.get(number, ()))
        if len(makers[number]) > 1 and number not in sources and _may_differ(number, makers[number])
    }


def compares_a_sum(terms: Sequence[Term]) -> bool:
    """Whether one loop nest for these terms would compute such a tensor twice, by summing."""
    for term in terms:
        if term.op is indexing.fence:
            if any(x.op.role >= Role.REDUCTION for x in subterms([term])):
                return True
        elif term.op is reductions.reduce and term.attrs["kind"] in ("max", "min"):
            (x,) = term.operands
            sums = (each for each in subterms([x]) if each.op.role >= Role.REDUCTION)
            is_summed = any(y.dtype.is_float and y.type.elements == x.type.elements for y in sums)
            if is_summed and sum(x in each.operands for each in terms) > 1:
                return True
    return False


def _may_differ(number: int, makers: Iterable[Mapping[int, ENode]]) -> bool:
    """The same elementwise operators give the same bits. Sums may be added in any order."""
    forms = []
    for members in makers:
        below = in_order([number], functools.partial(_children, members))
        forms.append([members[x] for x in below if x in members])
    is_float = any(node.term.dtype.is_float for form in forms for node in form)
    sums = any(node.term.op.role >= Role.REDUCTION for form in forms for node in form)
    return is_float and (sums or any(form != forms[0] for form in forms))


def _children(members: Mapping[int, ENode], number: int) -> tuple[int, ...]:
    return members[number].children if number in members else ()
