"""How much arithmetic an operator holds, on any machine."""

from collections.abc import Mapping

from eggfuse.egraph.operators import narrow
from eggfuse.egraph.term import Role, Term, subterms
from eggfuse.runtime import dims

MULTIPLY_ADDS_AN_ELEMENT = 16  # that take as long as moving one element


def multiply_adds(term: Term, sizes: Mapping[dims.Symbol, int] | None = None) -> int:
    """Of the term's own operator, at these sizes or else at the example's."""
    if term.op.role is Role.COMPOUND:
        inner = subterms([term.defined()], down_to=term.operands)
        return sum(multiply_adds(each, sizes) for each in inner if each not in term.operands)
    if term.op in narrow.CONVOLUTIONS:
        depth = dims.product(term.operands[1].shape[1:])
    else:
        depth = term.operands[0].shape[-1] if term.op.role is Role.CONTRACTION else 0
    return dims.example(dims.substitute(term.type.elements * depth, sizes or {}))
