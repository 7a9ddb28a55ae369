"""Decides which constants are too large to make ahead of the call, and to store with the weights.

To the cost model a constant is free. But `arange(n)`, a mask or a tensor of zeros is as large as
the job's input, though the model holds nothing of that size. Such a table is computed in the call,
mostly inside the kernel that reads it.
"""

import math
from collections.abc import Callable, Container
from dataclasses import replace

from eggfuse.egraph.alternatives import ROW_MAJOR, Alternatives
from eggfuse.egraph.operators import sources
from eggfuse.egraph.term import Role, Term, in_order
from eggfuse.extract.plan import Kernel, copy_kernel, parameter
from eggfuse.runtime import dims
from eggfuse.runtime.types import DType

# In elements. A constant may always be this large, or so many times what it is made from.
_SMALL = 1 << 16
_MOST_GROWTH = 16
_LARGEST = 1 << 23  # for one that is worth its room, or that is only a step towards another
_COPIES = 1.25  # one that takes longer to compute than so many copies of it is worth its room
_MOST_OPERATORS = 48  # as is one that has so many


def without_tables(alternatives: Alternatives, price: Callable[[Kernel], float]) -> Alternatives:
    """The same classes, but that the tables among them are no longer constants."""
    classes, class_of = dict(alternatives.classes), alternatives.class_of
    packed = {  # as a product's weights are, once
        child
        for eclass in classes.values()
        for node in eclass.nodes
        if node.term.op.role is Role.CONTRACTION
        for child in node.children
    }
    held: dict[Term, int] = {}  # the stored elements that a constant is made from
    tables: set[Term] = set()
    vast: set[Term] = set()  # tables that take too much memory even to make, and what reads them
    for term in (term for term in class_of if term.is_constant):  # operands come first
        size = _elements(term)
        made_from = size if term.op is sources.weight else sum(map(held.__getitem__, term.operands))
        is_table = size > max(_SMALL, _MOST_GROWTH * made_from)
        if is_table and size <= _LARGEST:
            is_table = class_of[term] not in packed and _is_cheap(term, tables, price)
            made_from = made_from if is_table else size
        elif is_table or not vast.isdisjoint(term.operands):
            is_table = price(_kernel(term, ())) < math.inf
            if is_table and term.op is not sources.full:
                vast.add(term)
        held[term] = min(made_from, max(size, _LARGEST))
        if is_table:
            tables.add(term)
    for term in tables:
        if classes[class_of[term]].constant is term:
            classes[class_of[term]] = replace(classes[class_of[term]], constant=None)
    return replace(alternatives, classes=classes)


def _elements(term: Term) -> int:
    return dims.example(term.type.elements)


def _is_cheap(term: Term, tables: Container[Term], price: Callable[[Kernel], float]) -> bool:
    kernel = _kernel(term, tables)
    like = term.type if term.dtype.size > 4 else term.type._replace(dtype=DType.float32)
    is_short = len(kernel.operators) <= _MOST_OPERATORS
    return is_short and price(kernel) <= _COPIES * price(copy_kernel(like)) < math.inf


def _kernel(term: Term, inlined: Container[Term]) -> Kernel:
    """One that computes the term, with those of its subterms that are to be inlined."""
    made: dict[Term, Term] = {}
    parameters: list[Term] = []
    for each in in_order([term], lambda x: x.operands if x is term or x in inlined else ()):
        if each is term or each in inlined:
            made[each] = each.with_operands(made[x] for x in each.operands)
        else:
            made[each] = parameter(len(parameters), each.type, constant=True)
            parameters.append(made[each])
    return Kernel(made[term], tuple(parameters), (ROW_MAJOR,) * len(parameters), ROW_MAJOR)
