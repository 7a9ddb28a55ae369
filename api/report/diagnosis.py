"""`eggfuse.why_not`: what became of a rule on a model."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch

from eggfuse.custom_costs import with_custom_costs
from eggfuse.egraph.alternatives import Alternatives
from eggfuse.egraph.graph import Graph
from eggfuse.egraph.matching import fits, matches, orders
from eggfuse.egraph.patterns import Match, is_variable, spell_pattern
from eggfuse.egraph.term import Term, replace, spell_call, subterms
from eggfuse.extract.plan import Plan
from eggfuse.frontends.torch.boundary import import_program
from eggfuse.frontends.torch.capture import capture
from eggfuse.options import Options, check_options
from eggfuse.rules import BUILTIN
from eggfuse.rules.equation import Declined, Equation, Rewrite
from eggfuse.rules.inference import Inference
from eggfuse.rules.rule import Rule, each_rule, unknown_rule
from eggfuse.rules.saturate import Saturation, is_ahead
from eggfuse.rules.variables import bound_by
from eggfuse.runtime.errors import OptionError, UnsupportedError
from eggfuse.search import cheapest, saturations


class Diagnosis(str):
    """An explanation. Its `verdict` is one of "used", "left out", "never matched",
    "guard declined", "types differ", "constant" and "cost more".
    """

    verdict: str

    @classmethod
    def of(cls, rule: Rule, verdict: str, detail: str) -> Self:
        diagnosis = cls(f"{rule.name}: {verdict}. {detail}")
        diagnosis.verdict = verdict
        return diagnosis


def why_not(
    rule: Rule | str,
    model: Any,
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> Diagnosis:
    """Says why `optimize`, given this rule and these options, would not use the rule.

    `rule` may be a built-in rule's name.
    """
    added = list(each_rule(options.pop("rules", ())))
    if isinstance(rule, str):
        known = {x.name: x for x in (*BUILTIN, *check_options(**options).target.rules, *added)}
        if rule not in known:
            raise unknown_rule("rule", rule, known)
        rule = known[rule]
    if not isinstance(rule, Rule):
        raise OptionError(f"why_not takes a rule, or a built-in rule's name, not {rule!r}")
    settings = check_options(rules=[*added, rule], **options)
    if reason := settings.selection.left_out.get(rule.name):
        return Diagnosis.of(rule, "left out", f"It {'is ' * (reason == 'disabled')}{reason}.")
    given = (args,) if isinstance(args, torch.Tensor) else tuple(args or ())
    graph = import_program(capture(model, given, kwargs or {}, settings.dynamic_shapes)).graph
    searches = saturations(graph, settings.selection.rules, settings.target)
    if searches[0].applied[rule.name]:
        return _by_cost(rule, searches, settings)
    if not isinstance(rule, Equation):
        return Diagnosis.of(rule, "never matched", "It has nothing to offer any tensor here.")
    if isinstance(rule, Inference):
        wanted = spell_pattern(rule.patterns[0])
        return Diagnosis.of(
            rule, "never matched", f"It looks for {wanted}, and found none to improve."
        )
    return _by_matches(rule, searches[0].alternatives)


def _plan(searches: Sequence[Saturation], settings: Options) -> Plan:
    backend = settings.target.backend(searches[0].alternatives.graph, settings.threads)
    return cheapest(searches, with_custom_costs(backend, settings.selection.rules))[1]


def _by_cost(rule: Rule, searches: Sequence[Saturation], settings: Options) -> Diagnosis:
    saturation, plan = searches[0], _plan(searches, settings)
    graph = saturation.alternatives.graph
    matched = f"It matched {_times(saturation.applied[rule.name])}"
    others = [each for each in settings.selection.rules if each is not rule]
    without = _plan(saturations(graph, others, settings.target), settings).seconds
    # A rule that only removes operators leaves no node of its own in the plan.
    if any(rule.name in step.rules for step in plan.steps) or plan.seconds < without:
        figures = f"{_time(plan.seconds)}, against {_time(without)} without it"
        return Diagnosis.of(rule, "used", f"{matched}, and the plan is predicted at {figures}.")
    detail = f"{matched}, but no plan with its right side is cheaper than {_time(plan.seconds)}"
    written = set(subterms(graph.roots))
    pairs = [x for x, by in saturation.equalities.items() if by == rule.name and x[0] in written]
    if pairs:
        outputs = tuple(replace(each, dict(pairs[:1])) for each in graph.outputs)
        forced: Graph = dataclasses.replace(graph, outputs=outputs)
        try:
            seconds = _time(_plan(saturations(forced, others, settings.target), settings).seconds)
        except UnsupportedError:
            seconds = "for ever: the target has no kernel for it"
        detail += f". Rewritten {_place(saturation.alternatives, pairs[0][0])}, it takes {seconds}"
    return Diagnosis.of(rule, "cost more", detail + ".")


def _by_matches(rule: Equation, alternatives: Alternatives) -> Diagnosis:
    def nodes(number: int) -> list[tuple[Term, Sequence[int]]]:
        return [(node.term, node.children) for node in alternatives.classes[number].nodes]

    outcomes: dict[object, list[tuple[Equation, Match]]] = {}
    for direction in rule.directions:
        for roots in direction.spellings:
            for match in matches(roots, alternatives.classes, nodes):
                outcomes.setdefault(_outcome(direction, match), []).append((direction, match))
    for outcome, (verdict, detail) in _OUTCOMES.items():
        if outcome in outcomes:
            direction, match = outcomes[outcome][0]
            root = match.terms[direction.spelling_of(match)[0]]
            first = f"{_place(alternatives, root)}, where {_bound(direction, match)}"
            count = _times(len(outcomes[outcome]))
            return Diagnosis.of(rule, verdict, f"{detail} ({count}; first {first}).")
    return Diagnosis.of(rule, "never matched", _nearest(rule, alternatives))


_OUTCOMES: dict[object, tuple[str, str]] = {
    Declined.GUARD: ("guard declined", "The left side is there, but its conditions do not hold"),
    Declined.TYPES: ("types differ", "The two sides are not both well typed, with one type"),
    "constant": ("constant", "The left side is computed ahead of the call, so it is left alone"),
    Declined.ATTRIBUTES: (
        "never matched",
        "Nearest: all its operators are there, but with other attributes or numbers",
    ),
}


def _outcome(rule: Equation, match: Match) -> object:
    outcome = rule.apply(match) if isinstance(rule, Rewrite) else Declined.GUARD
    if outcome is not Declined.ATTRIBUTES and is_ahead(rule, match):
        return "constant"
    return outcome if isinstance(outcome, Declined) else Declined.GUARD


def _bound(rule: Equation, match: Match) -> str:
    """The variables' types, and the attributes that the model has."""
    bindings = bound_by(match, rule.variables) if isinstance(rule, Rewrite) else {}
    parts = [
        f"{name} is {'a constant ' * x.is_constant}{x.type}"
        for name, x in bindings.items()
        if isinstance(x, Term)
    ]
    for node, head in match.heads.items():
        shown = {k: v for k, v in head.attrs.items() if node.operands or k == "value"}
        listed = ", ".join(f"{name}={value}" for name, value in shown.items())
        parts += [f"{head.op.name if node.operands else 'a number'} has {listed}"] * bool(shown)
    return "; ".join(parts) or "it has no variables"


class _Approach(NamedTuple):
    found: int  # how many of the pattern's operators
    miss: str  # the first place at which the model differs


def _nearest(rule: Equation, alternatives: Alternatives) -> str:
    @functools.cache
    def approach(pattern: Term, number: int) -> _Approach:
        if is_variable(pattern):
            return _Approach(0, "")
        eclass = alternatives.classes[number]
        has = "an input or weight" if "name" in eclass.term.attrs else eclass.term.op.name
        best = _Approach(0, f"the rule wants {spell_pattern(pattern)} where the model has {has}")
        for node in eclass.nodes:
            for order in orders(node.term, node.children) if fits(pattern, node.term) else ():
                parts = list(map(approach, pattern.operands, order))
                found = bool(pattern.operands) + sum(each.found for each in parts)
                if found > best.found or not pattern.operands:
                    best = _Approach(found, next((each.miss for each in parts if each.miss), ""))
        return best

    root = rule.patterns[0]
    total = _operators([root])
    inner = [node for node in reversed(subterms([root])) if node.operands]
    options = [(approach(x, number), x, number) for x in inner for number in alternatives.classes]
    if not options or not max(each[0].found for each in options):
        return f"The model has none of the operators of {spell_pattern(root)}."
    (found, miss), node, number = max(options, key=lambda each: each[0].found)
    if not miss and node is not root:
        miss = f"the model has {spell_pattern(node)}, but not the rest of {spell_pattern(root)}"
    miss = miss or "a variable that the rule uses twice is two different tensors in the model"
    place = _place(alternatives, alternatives.classes[number].term)
    return f"Nearest: {found} of its {total} operators {place}; {miss}."


def _operators(patterns: Iterable[Term]) -> int:
    return sum(1 + _operators(each.operands) for each in patterns if each.operands)


def _place(alternatives: Alternatives, term: Term) -> str:
    origin = alternatives.classes[alternatives.class_of[term]].origin
    return f"at {origin or spell_call(term, ['...'])}"


def _times(count: int) -> str:
    return "once" if count == 1 else f"{count} times"


def _time(seconds: float) -> str:
    return f"{seconds * 1e6:.4g} us"
