"""E-class analyses: facts that are made for each e-node, and merged when classes are."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from eggfuse.egraph.term import Term, subterms

F = TypeVar("F")


@dataclass(frozen=True, eq=False)
class Analysis(Generic[F]):
    """`make` gives an e-node's fact from those of its operands.

    `merge` gives a class's from two, the older first. It must return the older one itself unless it
    has learnt something, and may learn only finitely often.
    """

    make: Callable[[Term, Sequence[F]], F]
    merge: Callable[[F, F], F]


def first_few(most: int) -> Callable[[tuple[F, ...], tuple[F, ...]], tuple[F, ...]]:
    """Merges facts that each list some ways to spell a class."""

    def merge(old: tuple[F, ...], new: tuple[F, ...]) -> tuple[F, ...]:
        both = tuple(dict.fromkeys(old + new))[:most]
        return both if len(both) > len(old) else old

    return merge


class Classes:
    """The classes of a model's e-graph, with their facts. Each goes by its oldest term."""

    def __init__(self, roots: Sequence[Term], analyses: Iterable[Analysis[Any]]) -> None:
        written = subterms(roots)
        self._written = set(written)
        self._readers = Counter([*roots, *(x for term in written for x in term.operands)])
        self.fruitless: set[object] = set()  # cases that rules have looked into, as layers repeat
        self._older: dict[Term, Term] = {}
        self._ages: dict[Term, int] = {}
        self._users: dict[Term, list[Term]] = {}
        self._facts: dict[Analysis[Any], dict[Term, Any]] = {each: {} for each in analyses}
        self._changed: dict[Analysis[Any], dict[Term, None]] = {each: {} for each in self._facts}

    def __contains__(self, term: object) -> bool:
        return term in self._ages

    def __len__(self) -> int:
        """The number of terms."""
        return len(self._ages)

    def add(self, terms: Iterable[Term]) -> None:
        """They must be new, and come after their operands."""
        for term in terms:
            self._ages[term], self._users[term] = len(self._ages), []
            operands = list(map(self.oldest, term.operands))
            for operand in operands:
                self._users[operand].append(term)
            for analysis, facts in self._facts.items():
                facts[term] = analysis.make(term, [facts[each] for each in operands])
                self._changed[analysis][term] = None

    def join(self, a: Term, b: Term) -> None:
        older, younger = sorted(map(self.oldest, (a, b)), key=self._ages.__getitem__)
        if older is younger:
            return
        self._older[younger] = older
        self._readers[older] = max(self._readers[older], self._readers[younger])
        ours, theirs = list(self._users[older]), self._users.pop(younger)
        self._users[older] += theirs
        for analysis, facts in self._facts.items():
            old, young = facts[older], facts.pop(younger)
            facts[older] = merged = analysis.merge(old, young)
            self._remake(analysis, ours * (merged is not old) + theirs * (merged is not young))

    def _remake(self, analysis: Analysis[Any], nodes: list[Term]) -> None:
        facts = self._facts[analysis]
        while nodes:
            node = nodes.pop()
            self._changed[analysis][node] = None
            owner = self.oldest(node)
            merged = analysis.merge(facts[owner], self.made(analysis, node))
            if merged is not facts[owner]:
                facts[owner] = merged
                nodes += self._users[owner]

    def changed(self, analysis: Analysis[Any]) -> list[Term]:
        """The e-nodes that are new since the last call, or whose operands have new facts."""
        nodes, self._changed[analysis] = self._changed[analysis], {}
        return list(nodes)

    def fact(self, analysis: Analysis[F], term: Term) -> F:
        """That of the term's class."""
        found: F = self._facts[analysis][self.oldest(term)]
        return found

    def made(self, analysis: Analysis[F], node: Term) -> F:
        """That of one e-node."""
        return analysis.make(node, [self.fact(analysis, each) for each in node.operands])

    def oldest(self, term: Term) -> Term:
        while term in self._older:
            term = self._older[term]
        return term

    def canonical(self, node: Term) -> Term:
        """The one term that stands for all that are congruent to this."""
        operands = tuple(map(self.oldest, node.operands))
        return node if operands == node.operands else node.with_operands(operands)

    def is_written(self, node: Term) -> bool:
        """Whether the model has it, rather than a rule."""
        return node in self._written

    def readers(self, term: Term) -> int:
        """How often the model reads its class."""
        return self._readers[self.oldest(term)]
