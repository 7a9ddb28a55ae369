"""Runs rules on a graph until nothing new follows or the budget ends, and freezes the result."""

import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from eggfuse.egraph.alternatives import ROW_MAJOR, Alternatives, EClass, ENode
from eggfuse.egraph.analysis import Classes
from eggfuse.egraph.engine import EGraph
from eggfuse.egraph.graph import Graph, Origin
from eggfuse.egraph.matching import fits
from eggfuse.egraph.operators import elementwise, sources
from eggfuse.egraph.patterns import Head, Match
from eggfuse.egraph.term import Role, Term
from eggfuse.rules import BUILTIN, checks, placement
from eggfuse.rules.equation import Equation
from eggfuse.rules.inference import Inference
from eggfuse.rules.rule import CHECKING, Checking, Rule
from eggfuse.runtime import dims
from eggfuse.runtime.errors import RuleError

_DEEPEST_PATTERN = 4
_MOST_ELEMENTS = 2**48  # a rule that builds more than any memory holds is running away
_ONLY_FOR_SPEED = ("im2col", "merge")  # not worth searching for what seldom runs


@dataclass(frozen=True)
class Budget:
    """Limits are counts, never times, so that every run gives the same result."""

    iterations: int = 256
    iterations_after_a_stop: int = 16  # what a runaway rule left behind can feed others for ever
    iterations_unchecked: int = 12  # the most that rules with checks wait for the others
    terms_per_rule: int = 2000
    terms_per_rule_and_operator: int = 4  # the allowance grows with the graph
    matches_per_term: int = 8  # looking at this many matches costs as much as adding a term
    roomy_class: int = 16  # past so many equal terms, one more costs by the square of their number


@dataclass(frozen=True)
class Saturation:
    alternatives: Alternatives
    applied: Mapping[str, int]
    over_budget: tuple[str, ...]  # rules that were stopped while they still had work
    iterations: int
    equalities: Mapping[tuple[Term, Term], str]  # each with its rule, in the order found


@dataclass
class _Search:
    egraph: EGraph
    origins: dict[Term, Origin]
    allowance: int
    roomy_class: int
    checking: Checking | None
    written: set[Term]  # the model's own terms
    derivations: list[checks.Derivation] = field(default_factory=list)
    equals: dict[Term, set[Term]] = field(default_factory=dict)  # short of congruence
    built_by: dict[Term, str] = field(default_factory=dict)
    descent: dict[Term, set[Equation]] = field(default_factory=dict)  # rules that leave it alone
    applied: Counter[str] = field(default_factory=Counter)
    spent: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    known: dict[tuple[Term, Term], str] = field(default_factory=dict)
    credited: set[tuple[str, Term, Term]] = field(default_factory=set)
    matches: dict[Equation, list[Match]] = field(default_factory=lambda: defaultdict(list))

    def is_spent(self, rule: Rule) -> bool:
        return self.spent[rule.name] > self.allowance

    def charged(self, rule: Rule, matches: Iterable[Match], price: float) -> Iterator[Match]:
        for match in matches:
            if self.is_spent(rule):
                return
            self.spent[rule.name] += price
            yield match

    def spotted(self, rule: Equation, terms: Iterable[Term], classes: Classes) -> Iterator[Match]:
        """The matches among these terms, for an inference or a pattern of one operator."""
        for term in terms:
            if isinstance(rule, Inference):
                if term.op in rule.operators and rule not in self.descent.get(term, ()):
                    yield rule.visit(term, classes)
            elif fits(root := rule.patterns[0], term):
                bound = dict(zip((*root.operands, root), (*term.operands, term), strict=True))
                yield Match(bound, {root: Head(term.op, term.attrs)})

    def apply(self, rule: Equation, matches: Iterable[Match]) -> bool:
        """Whether the rule added anything."""
        fresh = [match for match in matches if not is_ahead(rule, match)]
        if len(rule.patterns) > 1:
            fresh = [match for match in fresh if self._are_siblings(rule, match)]
        before = self.applied[rule.name]
        for (left, right), sources_ in rule.derivations(fresh, self.matches[rule]) if fresh else ():
            if left is right or (rule.name, left, right) in self.credited:
                continue
            self.credited.add((rule.name, left, right))
            if left.type != right.type:
                raise RuleError(f"Rule {rule.name} made {left.type} equal to {right.type}")
            if self.checking and not self.checking.runs and _depends_on_values(rule, sources_):
                continue
            self.known.setdefault((left, right), rule.name)
            if self._must_stay_apart(rule, left, right) and not checks.stays_in_range(sources_):
                right = elementwise.watch(right)
            added = self.egraph.add([left, right])
            self.derivations.append(checks.Derivation(rule, left, right, sources_, added))
            self.egraph.union(left, right)
            for term in added:
                self.built_by[term] = rule.name
                own = [rule] * (isinstance(rule, Inference) and not rule.revisits)
                self.descent[term] = {*own}.union(*(self.descent.get(x, ()) for x in term.operands))
                if origin := self.origins.get(_forebear(term, left), self.origins.get(left)):
                    self.origins[term] = origin
            self.applied[rule.name] += 1
            # Patterns join classes with one another, so a crowded one slows every later search.
            crowding = max(self._joined(left, right) / self.roomy_class, 1) ** 2
            self.spent[rule.name] += max(len(added), 1) * crowding
            if any(dims.example(term.type.elements) > _MOST_ELEMENTS for term in added):
                self.spent[rule.name] = math.inf
            if self.is_spent(rule):
                break
        self.matches[rule] += fresh
        return self.applied[rule.name] > before

    @property
    def is_checked(self) -> bool:
        return bool(self.checking and self.checking.runs)

    def _must_stay_apart(self, rule: Equation, left: Term, right: Term) -> bool:
        """A check belongs to an e-node, so a right side that brings no new one is given one."""
        ids = self.egraph.ids
        if not self.is_checked or not checks.may_need_check(rule) or not left.dtype.is_float:
            return False
        if right in self.equals.get(left, ()):
            return False
        is_older = ids.get(right, math.inf) < ids.get(left, math.inf)
        return right.is_constant or is_older or right in self.written

    def _joined(self, *terms: Term) -> int:
        """Records that they are equal, and counts the terms that are known to be."""
        fewer, more = sorted((self.equals.setdefault(x, {x}) for x in terms), key=len)
        if fewer is not more:
            more |= fewer
            self.equals.update(dict.fromkeys(fewer, more))
        return len(more)

    def _are_siblings(self, rule: Equation, match: Match) -> bool:
        """Merging a term with itself, or with an earlier merge, would never end."""
        roots = [match.terms[root] for root in rule.spelling_of(match)]
        return len(set(roots)) == len(roots) and rule.name not in map(self.built_by.get, roots)


def _depends_on_values(rule: Equation, matches: Iterable[Match]) -> bool:
    """Whether it needs more of a call's values than that they stay in range."""
    stated = (each for match in matches for each in rule.conditions(match))
    return any(not each.is_of_range and not each.tests[0].is_constant for each in stated)


def is_ahead(rule: Equation, match: Match) -> bool:
    """What is computed ahead of the call is free, so its form does not matter."""
    return all(match.terms[root].is_constant for root in rule.spelling_of(match))


def _forebear(term: Term, left: Term) -> Term:
    """A new contraction stands for the one that the rule matched, not for what followed that."""
    near = [left] if term.op.role is Role.CONTRACTION else []
    for _ in range(_DEEPEST_PATTERN):
        if found := [each for each in near if each.op.role is Role.CONTRACTION]:
            return found[0]
        near = [operand for each in near for operand in each.operands]
    return left


def saturate(graph: Graph, rules: Sequence[Rule], budget: Budget | None = None) -> Saturation:
    budget = budget or Budget()
    equations = [each for rule in rules if isinstance(rule, Equation) for each in rule.directions]
    # A term is credited to the rule that first builds it, and a user looks for their own.
    equations.sort(key=BUILTIN.__contains__)
    with EGraph() as egraph:
        written = set(egraph.add([*graph.inputs, *graph.roots]))
        allowance = budget.terms_per_rule + budget.terms_per_rule_and_operator * len(written)
        checking = next((rule for rule in rules if isinstance(rule, Checking)), None)
        origins = dict(graph.origins)
        search = _Search(egraph, origins, allowance, budget.roomy_class, checking, written)
        queries = {
            rule: [] if isinstance(rule, Inference) else list(map(egraph.watch, rule.spellings))
            for rule in equations
        }
        inferences = [rule for rule in equations if isinstance(rule, Inference)]
        classes = Classes(graph.roots, [rule.analysis for rule in inferences])
        scopes = {rule: rule.scope(graph) for rule in equations if rule.scope}
        busy, iterations, last = equations, 0, budget.iterations
        # A form that needs no check must be found first, or it would inherit one from its twin.
        waiting: dict[Equation, list[Iterator[Match]]] = {
            rule: [] for rule in equations if search.is_checked and checks.may_need_check(rule)
        }
        while (busy or waiting) and iterations < last:
            is_early = bool(busy) and iterations < min(budget.iterations_unchecked, last - 1)
            found, busy = egraph.search(), []
            classes.add(egraph.terms[len(classes) :])
            for pair in egraph.joined():
                classes.join(*pair)
            changed = {each: classes.changed(each) for each in {x.analysis for x in inferences}}
            for rule, numbers in list(queries.items()):
                fresh = [found[number] for number in numbers if number in found]
                if isinstance(rule, Inference):
                    fresh = [search.spotted(rule, changed[rule.analysis], classes)]
                if is_early and rule in waiting:
                    waiting[rule] += fresh
                    continue
                matches = itertools.chain(*waiting.pop(rule, ()), *fresh)
                price = 0 if isinstance(rule, Inference) else 1 / budget.matches_per_term
                paid = search.charged(rule, matches, price)
                before = len(egraph.terms)
                if search.apply(rule, filter(scopes.get(rule), paid)):
                    busy.append(rule)
                while rule.runs_on and (added := egraph.terms[before:]):
                    before = len(egraph.terms)
                    classes.add(egraph.terms[len(classes) :])
                    paid = search.charged(rule, search.spotted(rule, added, classes), price)
                    search.apply(rule, filter(scopes.get(rule), paid))
                if search.is_spent(rule):
                    for number in queries.pop(rule):
                        egraph.unwatch(number)
                    last = min(last, iterations + budget.iterations_after_a_stop)
            iterations += 1
        stopped = dict.fromkeys(r.name for r in equations if r in busy or search.is_spent(r))
        alternatives, placed = _freeze(graph, search, rules)
    applied = search.applied + placed
    bodies = {region: saturate(region.graph, rules, budget) for region in graph.regions}
    for body in bodies.values():
        applied.update(body.applied)
        stopped.update(dict.fromkeys(body.over_budget))
    alternatives = replace(alternatives, regions={k: v.alternatives for k, v in bodies.items()})
    counts = {rule.name: applied[rule.name] for rule in rules if rule is not checking}
    return Saturation(alternatives, counts, tuple(stopped), iterations, search.known)


def _freeze(
    graph: Graph, search: _Search, rules: Sequence[Rule]
) -> tuple[Alternatives, Counter[str]]:
    egraph = search.egraph
    class_of = dict(zip(egraph.terms, egraph.classes(), strict=True))
    placed = placement.derive(egraph, rules)
    ahead = [rule for rule in rules if isinstance(rule, placement.Ahead)]
    nodes: dict[int, dict[checks.Key, ENode]] = defaultdict(dict)
    constants: dict[int, Term] = {}
    for term, number in class_of.items():
        children = tuple(class_of[operand] for operand in term.operands)
        key = checks.key_of(term.op, term.label, children)
        nodes[number].setdefault(key, ENode(term, children, search.built_by.get(term)))
        if term.op is sources.weight:
            constants[number] = term
        elif number not in constants and (by := next((r for r in ahead if r.applies(term)), None)):
            constants[number] = term
            placed.applied[by.name] += bool(term.operands)
    classes = {
        number: EClass(
            nodes=tuple(found.values()),
            constant=constants.get(number),
            layouts={ROW_MAJOR: None, **placed.layouts[number]},
            inlines=placed.inlines[number],
            origin=search.origins.get(egraph.terms[number]),
        )
        for number, found in nodes.items()
    }
    alternatives = Alternatives(graph, classes, class_of, allows=placement.allowed(rules))
    if search.is_checked and any(each.needs_check for each in search.derivations):
        found = checks.checks_of(search.derivations, class_of, lambda x: x not in search.written)
        marked = {
            x.term: found[key] for own in nodes.values() for key, x in own.items() if key in found
        }
        unchecked = functools.partial(_unchecked, list(filter(_is_plain, rules)))
        alternatives = replace(alternatives, checks=marked, unchecked=unchecked)
    return alternatives, placed.applied


def _is_plain(rule: Rule) -> bool:
    if not isinstance(rule, Equation):
        return not isinstance(rule, Checking)
    return (
        rule in BUILTIN and rule.family not in _ONLY_FOR_SPEED and not checks.may_need_check(rule)
    )


def _unchecked(rules: Sequence[Rule], graph: Graph) -> Alternatives:
    """Some of the rules need a check only now and then, and those forms are left out."""
    return saturate(graph, [*rules, CHECKING]).alternatives.without_checks()
