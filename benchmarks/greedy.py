"""The baseline that a search must beat: the same rules, each applied for good, in a fixed order.

A rewrite is taken if it does not add to the graph's work, as a pass in a conventional compiler
would decide. Fusion and layout are still chosen by extraction, which favours this baseline.
"""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from unittest import mock

from eggfuse.egraph.graph import Graph
from eggfuse.egraph.term import Term, in_order, subterms
from eggfuse.extract.sharing import work
from eggfuse.rules.equation import Equation
from eggfuse.rules.rule import Rule
from eggfuse.rules.saturate import Budget, Saturation, saturate

MOST_ROUNDS = 64

Rewrite = Mapping[Term, Term]  # several results at once, where siblings merge


@contextlib.contextmanager
def instead_of_search() -> Iterator[None]:
    with mock.patch("eggfuse.search.saturate", greedily):
        yield


def greedily(graph: Graph, rules: Sequence[Rule]) -> Saturation:
    equations = [rule for rule in rules if isinstance(rule, Equation)]
    abandoned: set[Term] = set()
    for _ in range(MOST_ROUNDS):
        taken = _take(graph, _rewrites(graph, equations), abandoned)
        if not taken:
            break
        abandoned.update(taken)
        graph = _replaced(graph, taken)
    return saturate(graph, [rule for rule in rules if not isinstance(rule, Equation)])


def _rewrites(graph: Graph, rules: Sequence[Rule]) -> list[Rewrite]:
    """Every one that applies now, in the order of the rules."""
    families = {rule.name: rule.family for rule in rules}
    found: dict[object, dict[Term, Term]] = defaultdict(dict)
    for (left, right), name in saturate(graph, rules, Budget(iterations=1)).equalities.items():
        found[right.operands[0] if families[name] == "merge" else (left, right)][left] = right
    return list(found.values())


def _take(graph: Graph, rewrites: Sequence[Rewrite], abandoned: set[Term]) -> dict[Term, Term]:
    """Those that do not overlap. The others get their turn in the next round."""
    terms = set(subterms(graph.roots))
    readers = Counter([*graph.roots, *(x for term in terms for x in term.operands)])
    taken: dict[Term, Term] = {}
    touched: set[Term] = set()
    for rewrite in rewrites:
        reached = in_order(rewrite.values(), lambda term: () if term in terms else term.operands)
        added = [term for term in reached if term not in terms]
        gained = Counter([*rewrite.values(), *(x for term in added for x in term.operands)])
        dropped = list(rewrite)
        for term in dropped:
            for operand in term.operands:
                gained[operand] -= 1
                if readers[operand] + gained[operand] == 0:
                    dropped.append(operand)
        is_free = touched.isdisjoint(dropped) and not rewrite.keys() & set(reached)
        if is_free and abandoned.isdisjoint(rewrite.values()) and _work(added) <= _work(dropped):
            taken.update(rewrite)
            touched.update(dropped)
    return taken


def _work(terms: Sequence[Term]) -> float:
    return sum(work(term) for term in terms if not term.is_constant)


def _replaced(graph: Graph, taken: Rewrite) -> Graph:
    made: dict[Term, Term] = {}
    for term in in_order(graph.roots, lambda x: [taken[x]] if x in taken else x.operands):
        if term in taken:
            made[term] = made[taken[term]]
        else:
            made[term] = term.with_operands(map(made.__getitem__, term.operands))
    return graph.with_roots(made)
