"""Matches patterns in Python, where there is too little to search for an e-graph to pay."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from eggfuse.egraph.patterns import ANY_OF, Head, Match, is_variable
from eggfuse.egraph.term import Term, subterms

K = TypeVar("K")
# A class's nodes, oldest first: each a term, and the classes of its operands.
Nodes = Callable[[K], Sequence[tuple[Term, Sequence[K]]]]


def fits(pattern: Term, term: Term) -> bool:
    """Whether the top operator is one that the pattern asks for."""
    wanted = pattern.attrs["head"].operators if pattern.op is ANY_OF else (pattern.op,)
    return term.op in wanted and len(term.operands) == len(pattern.operands)


def orders(term: Term, children: Sequence[K]) -> list[Sequence[K]]:
    swaps = term.op.commutative and children[0] != children[1]
    return [children, children[::-1]] if swaps else [children]


def matches(roots: Sequence[Term], classes: Iterable[K], nodes: Nodes[K]) -> Iterator[Match]:
    """What the e-graph would find for these patterns together."""
    classes = list(classes)

    def extend(
        pending: list[tuple[Term, K | None]], bound: dict[Term, K], heads: dict[Any, Term]
    ) -> Iterator[Match]:
        if not pending:
            operators = {node: heads[_key(node)] for node in bound if not is_variable(node)}
            yield Match(
                {node: nodes(eclass)[0][0] for node, eclass in bound.items()},
                {node: Head(term.op, term.attrs) for node, term in operators.items()},
            )
            return
        (node, eclass), *rest = pending
        if eclass is None:
            for each in classes:
                yield from extend([(node, each), *rest], bound, heads)
        elif node in bound or is_variable(node):
            if bound.get(node, eclass) == eclass:
                yield from extend(rest, {**bound, node: eclass}, heads)
        else:
            for term, children in nodes(eclass):
                same = heads.get(_key(node), term)
                if fits(node, term) and (same.op, same.label) == (term.op, term.label):
                    for order in orders(term, children):
                        yield from extend(
                            [*zip(node.operands, order, strict=True), *rest],
                            {**bound, node: eclass},
                            {**heads, _key(node): term},
                        )

    return extend([(root, None) for root in roots], {}, {})


def matches_in(roots: Sequence[Term], program: Iterable[Term]) -> Iterator[Match]:
    return matches(roots, subterms(program), lambda term: [(term, term.operands)])


def _key(node: Term) -> Any:
    """Every use of one operator variable is the same operator."""
    return node.attrs["head"].name if node.op is ANY_OF else node
