"""Describes a model's operators and a program's launches, for the report."""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from eggfuse.egraph.alternatives import Alternatives, ENode
from eggfuse.egraph.graph import Graph, Origin
from eggfuse.egraph.term import Role, Term, spell_call, subterms
from eggfuse.extract.plan import Kernel, Plan, Step, Stored, copy_kernel
from eggfuse.lower.target import Lowered
from eggfuse.report.entries import (
    Alternative,
    ClassEntry,
    Form,
    KernelEntry,
    OperatorEntry,
    counted,
)
from eggfuse.runtime.program import Launch

_MOST_FORMS = 24  # shown for one class


def _written(graph: Graph) -> dict[Term, int]:
    terms = [term for term in subterms([*graph.inputs, *graph.roots]) if not term.is_constant]
    return {term: place for place, term in enumerate(terms)}


def operator_entries(graph: Graph) -> tuple[OperatorEntry, ...]:
    places = _written(graph)
    return tuple(
        OperatorEntry(
            name=str(term.attrs.get("name") or term.attrs.get("call") or term.op.name),
            result=str(term.type),
            module=graph.origins[term].module if term in graph.origins else "",
            reads=tuple(dict.fromkeys(places[x] for x in term.operands if x in places)),
        )
        for term in places
    )


def kernel_entries(
    alternatives: Alternatives, plan: Plan, lowered: Lowered
) -> tuple[KernelEntry, ...]:
    describer = _Describer(alternatives, plan)
    entries: list[KernelEntry] = []
    makers: dict[Stored, int] = {}
    formula = functools.cache(lambda kernel: kernel.formula)  # layers repeat
    for launch, note in zip(lowered.program.steps, lowered.notes, strict=True):
        planned, method = note.planned, note.method
        if not isinstance(launch, Launch) or launch.failure or note.guards:
            continue
        if planned is None:
            type = lowered.program.buffers[launch.buffers[0]].type
            result, plain, kernel = str(type), "row-major", copy_kernel(type)
            entry = KernelEntry(
                launch.function, (), (), "", result, plain, (plain,), method, (), 0.0
            )
        else:
            entry = describer.entry(plan.steps[planned], launch.function, method, makers)
            makers.update(dict.fromkeys(plan.steps[planned].results, len(entries)))
            kernel = plan.steps[planned].kernel
        entries.append(replace(entry, formula=formula(kernel), nest=note.nest))
    return tuple(entries)


class _Describer:
    def __init__(self, alternatives: Alternatives, plan: Plan) -> None:
        self._classes, self._seconds = alternatives.classes, plan.seconds
        self._outlines: dict[Kernel, str] = {}
        self._from: dict[Origin, list[int]] = defaultdict(list)
        for term, place in _written(plan.graph).items():
            if term in plan.graph.origins and term.op.role is not Role.SOURCE:
                self._from[plan.graph.origins[term]].append(place)
        self._in: dict[int | None, list[int]] = defaultdict(list)
        for term, place in _written(plan.graph).items():
            self._in[alternatives.class_of.get(term)].append(place)

    def entry(
        self, step: Step, name: str, method: str, makers: Mapping[Stored, int]
    ) -> KernelEntry:
        kernel = step.kernel
        result = next(reversed(list(step.members)), None)
        own = [place for number in step.members for place in self._in[number]]
        # A rewrite's new tensors are not the model's, but they remember where they came from.
        own += [place for origin in step.origins for place in self._from[origin][:1]]
        return KernelEntry(
            name=name,
            operators=kernel.operators,
            sources=tuple(origin.operator for origin in step.origins),
            module=_common_module([origin.module for origin in step.origins]),
            result=", ".join(str(body.type) for body, _ in kernel.results),
            layout=str(kernel.layout),
            operand_layouts=tuple(map(str, kernel.layouts)),
            method=method,
            rules=step.rules,
            predicted_seconds=step.seconds,
            rewrites=step.rewrites,
            checks=step.guard.rules if step.guard else (),
            alternatives=tuple(
                Alternative(tuple(map(self._outline, kernels)), rules, self._seconds + extra, extra)
                for extra, kernels, rules in step.alternatives
            ),
            classes=tuple(
                self._class(number, node)
                for number, node in step.members.items()
                if number == result or len(self._classes[number].nodes) > 1
            ),
            reads=tuple(dict.fromkeys(makers[x] for x in step.operands if x in makers)),
            computes=tuple(dict.fromkeys(own)),
        )

    def _outline(self, kernel: Kernel) -> str:
        if kernel not in self._outlines:
            pairs = zip(kernel.parameters, kernel.layouts, strict=True)
            layouts = ", ".join(dict.fromkeys(str(at) for x, at in pairs if not x.is_constant))
            self._outlines[kernel] = f"{counted(kernel.operators)} ({layouts} -> {kernel.layout})"
        return self._outlines[kernel]

    def _class(self, number: int, chosen: ENode) -> ClassEntry:
        eclass = self._classes[number]
        forms = (
            Form(spell_call(node.term, map(self._name, node.children)), node.rule, node is chosen)
            for place, node in enumerate(eclass.nodes)
            if place < _MOST_FORMS or node is chosen
        )
        return ClassEntry(number, str(eclass.term.type), tuple(forms))

    def _name(self, number: int) -> str:
        eclass = self._classes[number]
        if not eclass.term.operands and "value" in eclass.term.attrs:
            return str(eclass.term.attrs["value"])
        kind = "constant" if eclass.constant else eclass.term.op.name
        return f"#{number} {eclass.term.attrs.get('name', kind)}{list(eclass.term.shape)}"


def _common_module(paths: Sequence[str]) -> str:
    common = []
    for parts in zip(*[path.split(".") for path in paths], strict=False):
        if len(set(parts)) > 1:
            break
        common.append(parts[0])
    return ".".join(common)
