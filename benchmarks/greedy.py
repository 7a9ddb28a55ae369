"""The baseline that a search must beat: the same rules, each applied for good, in a fixed order.

A rule takes one step wherever the target's own prices say that the whole program is then no slower,
and what it replaced is forgotten. Two things favour this baseline: fusion and layout are still
chosen by extraction, and its rewrites pay for no checks.
"""

from collections.abc import Mapping, Sequence

from eggfuse.egraph.alternatives import Alternatives, ENode
from eggfuse.egraph.graph import Graph
from eggfuse.egraph.operators import sources
from eggfuse.egraph.term import Term, in_order, replace, subterms
from eggfuse.extract.choose import extract
from eggfuse.extract.plan import CostModel, Plan
from eggfuse.rules.equation import Equation
from eggfuse.rules.rule import Checking, Rule
from eggfuse.rules.saturate import Budget, saturate

_MOST_PASSES = 64
_NOISE = 1 + 1e-6  # of sums taken in another order
_ONE_STEP = Budget(iterations=1)


def placing(rules: Sequence[Rule]) -> list[Rule]:
    """Those that fuse and lay out, and so leave the program's operators as they are."""
    return [rule for rule in rules if not isinstance(rule, Equation | Checking)]


def rewritten(graph: Graph, rules: Sequence[Rule], costs: CostModel) -> Graph:
    equations, fixed = [rule for rule in rules if isinstance(rule, Equation)], placing(rules)

    def price(graph: Graph) -> float:
        return extract(saturate(graph, fixed).alternatives, costs, explained=False).seconds

    seconds = price(graph)
    # Rewrites that have had their turn since the last gain by their rule. Without this, one that
    # changes nothing could go back and forth for ever.
    tried: dict[str, set[object]] = {rule.name: set() for rule in equations}
    for _ in range(_MOST_PASSES):
        found = saturate(graph, equations, _ONE_STEP)
        offered: dict[str, set[object]] = {name: set() for name in tried}
        for sides, name in found.equalities.items():
            offered[name].add(tuple(map(_kind, sides)))
        waiting = [rule for rule in equations if offered[rule.name] - tried[rule.name]]
        if not waiting:
            break
        for rule in waiting:
            step = saturate(graph, [rule, *fixed], _ONE_STEP)
            plan = extract(step.alternatives, costs, explained=False)
            # Extraction takes the rewrites that pay. Those that tie may open the way for others.
            everywhere = _applied(graph, dict(step.equalities.keys()))
            has_gained = plan.seconds * _NOISE < seconds
            if (total := price(everywhere)) <= min(plan.seconds, seconds) * _NOISE:
                graph, seconds = everywhere, total
            elif has_gained:
                graph, seconds = _chosen(step.alternatives, plan), plan.seconds
            tried[rule.name] = set() if has_gained else tried[rule.name] | offered[rule.name]
    return graph


def _kind(term: Term) -> object:
    """Unlike the term, it stays the same when something that it reads is rewritten."""
    return term.op, term.label, tuple((x.op, x.type) for x in term.operands)


def _applied(graph: Graph, rewrites: Mapping[Term, Term]) -> Graph:
    made: dict[Term, Term] = {}
    for term in subterms(graph.roots):
        if term in rewrites:
            made[term] = replace(rewrites[term], made)
        else:
            made[term] = term.with_operands(map(made.__getitem__, term.operands))
    return graph.with_roots(made)


def _chosen(alternatives: Alternatives, plan: Plan) -> Graph:
    """The plan's operators, without their kernels and layouts."""
    nodes: dict[int, ENode] = {}
    for step in plan.steps:
        nodes = {**step.members, **nodes}  # the first choice for a class reads only earlier ones
    graph, made = alternatives.graph, dict[int, Term]()
    roots = {root: alternatives.class_of[root] for root in graph.roots}
    for number in in_order(roots.values(), lambda at: nodes[at].children if at in nodes else ()):
        eclass = alternatives.classes[number]
        if node := nodes.get(number):
            made[number] = node.term.with_operands(map(made.__getitem__, node.children))
        else:
            inputs = (each.term for each in eclass.nodes if each.term.op is sources.input_)
            made[number] = eclass.constant or next(inputs)
    return graph.with_roots({root: made[number] for root, number in roots.items()})
