"""Tests a rule about fusion, layout or weights, by compiling plans that rest on it."""

from collections.abc import Iterator, Sequence
from random import Random

import numpy as np

from eggfuse import targets
from eggfuse.egraph.graph import Graph
from eggfuse.egraph.operators import sources
from eggfuse.egraph.term import Term, flat, subterms
from eggfuse.extract.plan import Plan
from eggfuse.lower.target import Target
from eggfuse.rules import BUILTIN
from eggfuse.rules.equation import several
from eggfuse.rules.placement import Ahead
from eggfuse.rules.rule import Numerics, Rule
from eggfuse.rules.saturate import saturate
from eggfuse.runtime.types import Array
from eggfuse.testing.fuzz import Extractions, Tally
from eggfuse.testing.programs import random_program
from eggfuse.testing.values import Flavour, values

_BATCH = 12
_BATCHES_PER_CASE = 6
_PLANS_PER_PROGRAM = 8


def check_placement(rule: Rule, cases: int, seed: int, target: str | Target) -> tuple[int, int]:
    """Returns how many programs were compiled, and how many trials they ran."""
    machine = target if isinstance(target, Target) else targets.get(target)
    others = [x for x in (*BUILTIN, *machine.rules) if x.name != rule.name]
    # A fact goes to the first rule that derives it.
    rules = [rule, *(each for each in others if each.numerics <= Numerics.rounding)]
    random, tally, compiled = Random(seed), Tally(), 0
    for outputs in _programs(rule, rules, random, cases * _BATCHES_PER_CASE):
        trials = _trials(outputs, random)
        before = tally.telling
        try:
            extractions = Extractions(outputs, trials, rules, machine, random)
            for _ in range(_PLANS_PER_PROGRAM * bool(extractions.saturation.applied[rule.name])):
                if _rests_on(plan := extractions.draw(), rule):
                    extractions.check(plan, tally)
                    break
        except Exception as error:
            raise AssertionError(f"Rule {rule.name} fails on\n{outputs}\n{error}") from error
        compiled += tally.telling > before
        if compiled == cases:
            return compiled, 2 * compiled
    raise AssertionError(
        f"Rule {rule.name} was not tested: too few valid cases. Only {compiled} programs had a"
        " plan that rests on it. If it is right, give the rule examples=."
    )


def _programs(
    rule: Rule, rules: Sequence[Rule], random: Random, batches: int
) -> Iterator[list[Term]]:
    """The rule's examples, or else those random programs of which it says something."""
    for _ in range(batches):
        if rule.examples:
            yield list(several(rule.examples(random)))
            continue
        programs = [random_program(random.randrange(2**30), 3, 9) for _ in range(_BATCH)]
        batch = [list(each.run(each.terms(f"p{at}."))) for at, each in enumerate(programs)]
        classes = saturate(Graph((), tuple(flat(batch))), rules).alternatives.classes.values()
        touched = [
            each.term
            for each in classes
            if rule.name in (*each.layouts.values(), *each.inlines.values())
            or (isinstance(rule, Ahead) and each.constant and each.term.operands)
        ]
        leaves = {x for x in subterms(touched) if x.op in (sources.input_, sources.weight)}
        yield from (outputs for outputs in batch if leaves.intersection(subterms(outputs)))


def _trials(outputs: list[Term], random: Random) -> list[dict[Term, Array]]:
    generator = np.random.default_rng(random.randrange(2**30))
    leaves = [x for x in subterms(outputs) if x.op in (sources.input_, sources.weight)]
    plain = {x: values(generator, *x.type, Flavour.ORDINARY) for x in leaves}
    special = {x: values(generator, *x.type, Flavour.SPECIAL) for x in leaves if not x.is_constant}
    return [plain, plain | special]


def _rests_on(plan: Plan, rule: Rule) -> bool:
    if isinstance(rule, Ahead):
        read = [each for step in plan.steps for each in step.operands] + [*plan.stored.values()]
        return any(x.constant and x.term.operands and rule.applies(x.term) for x in read)
    return any(rule.name in step.rules for step in plan.steps)
