"""Shows added rules a narrow layer as a model would write it: a product of casts."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Annotated

from eggfuse.egraph.graph import Graph
from eggfuse.egraph.operators import elementwise, narrow
from eggfuse.egraph.patterns import Head, Match
from eggfuse.egraph.term import Term, subterms
from eggfuse.rules.equation import Equation, Sides
from eggfuse.rules.rewrite import rule
from eggfuse.rules.rule import Rule

_PLAIN = {narrowed: plain for plain, narrowed in narrow.OF.items()}


def _as_quantised(graph: Graph) -> Callable[[Match], bool]:
    """Other rules narrow the wide form again in other ways, and so would feed this one for ever."""
    written = set(subterms(graph.roots))
    return lambda match: all(
        head(*map(match.terms.__getitem__, node.operands)) in written
        for node, head in match.heads.items()
    )


@rule(family="narrow", name="widen_operands")
def _widened(x: Term, w: Term, product: Annotated[Head, tuple(_PLAIN)]) -> Sides:
    """A narrow product is a plain one of casts."""
    left = product(x, w)
    geometry = {k: v for k, v in product.attrs.items() if k not in ("dtype", "short")}
    return left, lambda: _PLAIN[product.op](x.to(left.dtype), w.to(left.dtype), **geometry)


widen_operands = dataclasses.replace(_widened, scope=_as_quantised)


def needed_by(rules: Iterable[Rule]) -> list[Rule]:
    """That rule, if any of these looks for a product of a cast."""
    equations = (x for each in rules if isinstance(each, Equation) for x in each.directions)
    nodes = subterms(root for each in equations for root in each.patterns)
    operands = (x for node in nodes if node.op in narrow.OF for x in node.operands)
    return [widen_operands] * any(each.op is elementwise.cast for each in operands)
