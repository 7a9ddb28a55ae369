"""Checks that whatever can be drawn from a program's e-graph computes what the program does.

Programs become terms without capture, and several share one compile.
"""

import functools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from random import Random

import numpy as np

from eggfuse.egraph.graph import Graph
from eggfuse.egraph.operators import sources
from eggfuse.egraph.term import Term, flat, spell
from eggfuse.extract.plan import Plan
from eggfuse.frontends.torch import tensors
from eggfuse.lower.target import Target
from eggfuse.rules.rule import Rule
from eggfuse.rules.saturate import saturate
from eggfuse.runtime.types import Array, DType
from eggfuse.testing import plans
from eggfuse.testing.bounds import Bounds, Leeway, apart, enclose, telling
from eggfuse.testing.plans import Arrays, difference
from eggfuse.testing.programs import Program
from eggfuse.testing.values import Flavour


@dataclass
class Tally:
    """How much a check covered."""

    elements: int = 0
    telling: int = 0  # elements whose bounds were narrow
    kernels: int = 0
    over_budget: Counter[str] = field(default_factory=Counter)  # rules that did not finish
    equalities: Counter[str] = field(default_factory=Counter)  # by rule
    compiled: Counter[str] = field(default_factory=Counter)  # kernels that rest on each rule


def check_programs(
    programs: Sequence[Program],
    rules: Sequence[Rule],
    target: Target,
    random: Random,
    flavours: Iterable[Flavour],
    tally: Tally,
) -> None:
    """Compares eager PyTorch, the terms, every equality, and one random plan."""
    leaves = [program.terms(f"p{at}.") for at, program in enumerate(programs)]
    outputs = [program.run(named) for program, named in zip(programs, leaves, strict=True)]
    trials: list[dict[Term, Array]] = []
    for flavour in (Flavour.ORDINARY, *flavours):
        trials.append({})
        for program, named, terms in zip(programs, leaves, outputs, strict=True):
            arrays = {named[name]: array for name, array in program.arrays(flavour).items()}
            trials[-1].update(arrays)
            if flavour is Flavour.ORDINARY:
                _check_eager(program, terms, arrays)
    extractions = Extractions(list(flat(outputs)), trials, rules, target, random)
    extractions.check(extractions.draw(), tally)


def _check_eager(program: Program, terms: Sequence[Term], arrays: Arrays) -> None:
    known = enclose(terms, _points(arrays), Leeway(loose_casts=frozenset([DType.float16])))
    eager = program.run({name: tensors.to_tensor(x) for name, x in program.arrays().items()})
    for name, term, tensor in zip(program.results, terms, eager, strict=True):
        assert term.type == tensors.type_of(tensor), f"{name} is {term.type}, unlike in PyTorch"
        want = Bounds.at(tensors.to_array(tensor))
        # PyTorch has formulas of its own for norms and activations, with errors of their own.
        want = want.widened(1e-4 * want.size[np.isfinite(want.size)].max(initial=0))
        found = difference(want, known[term], signed_zeros=False)
        assert not found, f"{name} differs from PyTorch's: {found}"


class Extractions:
    """Each trial gives values for the inputs and the weights. All have the same weights."""

    def __init__(
        self,
        outputs: Sequence[Term],
        trials: Sequence[Arrays],
        rules: Sequence[Rule],
        target: Target,
        random: Random,
    ) -> None:
        graph = Graph(tuple(x for x in trials[0] if x.op is sources.input_), tuple(outputs))
        self.saturation = saturate(graph, rules)
        self._trials, self._random = trials, random
        self._new_backend = functools.partial(target.backend, graph, random.choice((1, 2)))
        self._backend = self._new_backend()

    def draw(self) -> Plan:
        return plans.random_plan(self.saturation.alternatives, self._backend, self._random)

    def check(self, plan: Plan, tally: Tally) -> None:
        outputs, equalities = plan.graph.outputs, self.saturation.equalities
        chosen, loaded = plans.as_terms(plan), plans.Loaded(plan, self._backend, self._trials[0])
        is_guarded = any(step.guard for step in plan.steps)
        for arrays in self._trials:
            known = enclose([*outputs, *chosen, *flat(equalities)], _points(arrays), Leeway())
            for (left, right), name in equalities.items():
                if found := difference(known[left], known[right]):
                    raise AssertionError(f"Rule {name} is wrong on {spell(left, 3)}: {found}")
            for output, term, result in zip(outputs, chosen, loaded(arrays), strict=True):
                if found := difference(known[output], known[term]):
                    raise AssertionError(f"{spell(output, 3)} became {spell(term, 3)}: {found}")
                got = Bounds.at(result)
                # Where a check fails, its step is computed as the model wrote it.
                as_written = is_guarded & ~apart(known[output], got, True)
                if found := difference(known[term].freed(as_written), got):
                    fault = plans.faulty_kernel(plan, self._new_backend(), arrays)
                    raise AssertionError(f"Compiled code is wrong: {fault or found}")
                tally.elements += result.size
                tally.telling += int(telling(known[term]).sum())
        tally.kernels += len(plan.steps)
        tally.over_budget.update(self.saturation.over_budget)
        tally.equalities.update(equalities.values())
        tally.compiled.update(name for step in plan.steps for name in step.rules)


def _points(arrays: Arrays) -> dict[Term, Bounds]:
    return {term: Bounds.at(array) for term, array in arrays.items()}
