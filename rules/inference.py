"""Equations that read what an analysis knows of e-classes, in place of a pattern."""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from eggfuse.egraph.alternatives import Condition
from eggfuse.egraph.analysis import Analysis, Classes
from eggfuse.egraph.patterns import Match, variable
from eggfuse.egraph.term import Operator, Term, subterms
from eggfuse.rules.equation import UNSUITED, Equality, Equation
from eggfuse.rules.rule import Numerics


class Conclusion(NamedTuple):
    """A term that equals the e-node at hand."""

    term: Term
    premises: Sequence[Term] = ()  # the other e-nodes that it rests on, whose checks it inherits
    conditions: Sequence[Condition] = ()
    operands: Sequence[Term] = ()  # what its checks may read; by default, what it reads
    keeps_range: bool | None = None  # if this one differs from the rule's others


Infer = Callable[[Term, Classes], Iterable[Conclusion]]


@dataclass(slots=True)
class Visit(Match):
    """An e-node to look at, or what came of that."""

    classes: Classes
    conclusion: Conclusion | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class Inference(Equation):
    """It sees each e-node of its `operators`, and again whenever an operand's fact has changed."""

    analysis: Analysis[Any]
    operators: Container[Operator]
    infer: Infer
    revisits: bool = True  # the e-nodes that it has built, and those that are built on them

    def visit(self, node: Term, classes: Classes) -> Visit:
        return Visit({self.patterns[0]: node}, {}, classes)

    def equalities(self, fresh: Sequence[Match], earlier: Sequence[Match]) -> Iterator[Equality]:
        return (equality for equality, _ in self.derivations(fresh, earlier))

    def derivations(
        self, fresh: Sequence[Match], earlier: Sequence[Match]
    ) -> Iterator[tuple[Equality, Sequence[Match]]]:
        nodes = [match.terms[self.patterns[0]] for match in fresh]
        classes = fresh[0].classes if fresh and isinstance(fresh[0], Visit) else self.alone(nodes)
        distinct: dict[object, Term] = {}
        for node in (each for each in nodes if each.op in self.operators):
            distinct.setdefault((node.op, node.label, *map(classes.oldest, node.operands)), node)
        for node in distinct.values():
            try:
                conclusions = list(self.infer(node, classes))
            except UNSUITED:
                continue
            for each in conclusions:
                if each.term.type == node.type:
                    read = each.operands or _known_in(each.term, classes)
                    found = each._replace(premises=(node, *each.premises), operands=read)
                    visit = Visit({self.patterns[0]: node}, {}, classes, found)
                    yield (classes.oldest(node), each.term), [visit]

    def conditions(self, match: Match) -> list[Condition]:
        return list(conclusion_of(match).conditions)

    def alone(self, nodes: Sequence[Term]) -> Classes:
        """Outside a search, each term is a class."""
        read = {operand for node in nodes for operand in node.operands}
        classes = Classes([node for node in nodes if node not in read], [self.analysis])
        classes.add(subterms(nodes))
        return classes


def _known_in(term: Term, classes: Classes) -> list[Term]:
    terms = subterms([term], down_to=classes)
    return [each for each in terms if each in classes]


def conclusion_of(match: Match) -> Conclusion:
    assert isinstance(match, Visit) and match.conclusion
    return match.conclusion


def inference(
    looks_for: str, analysis: Analysis[Any], *operators: Operator, **fields: Any
) -> Callable[[Infer], Inference]:
    """Makes a rule of a function from an e-node to the terms that equal it."""
    fields["numerics"] = Numerics.named(fields.get("numerics", "exact"))

    def define(infer: Infer) -> Inference:
        return Inference(
            name=infer.__name__,
            doc=infer.__doc__ or "",
            patterns=(variable(looks_for),),
            analysis=analysis,
            operators=frozenset(operators),
            infer=infer,
            **{"family": "algebra", **fields},
        )

    return define
