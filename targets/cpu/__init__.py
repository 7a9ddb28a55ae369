"""The CPU that this process runs on."""

import dataclasses
from collections.abc import Callable, Mapping

from eggfuse.egraph.alternatives import Alternatives
from eggfuse.egraph.graph import Graph
from eggfuse.egraph.quantise.layers import FORMS
from eggfuse.egraph.term import Term
from eggfuse.extract.plan import Plan
from eggfuse.lower.machine import Machine
from eggfuse.lower.native import NativeBackend, setting_for
from eggfuse.lower.target import Backend, Lowered, Target
from eggfuse.rules import narrow
from eggfuse.runtime.types import Array
from eggfuse.targets.cpu import chains, host, rates
from eggfuse.targets.cpu.tuning import Tuner


class Cpu(Target):
    """`isa` limits the instructions used: "avx512", "avx2", "neon" or "portable"."""

    name = "cpu"
    rules = (*chains.RULES, *narrow.RULES)
    precisions = tuple(FORMS)

    def __init__(self, isa: str | None = None, *, machine: Machine | None = None) -> None:
        if machine is None:
            machine = host.machine(isa)
            machine = dataclasses.replace(machine, rates=rates.load(machine))
        self.machine = machine

    def backend(self, graph: Graph, threads: int) -> Backend:
        return NativeBackend(setting_for(graph, self.machine, threads))

    def tune(
        self,
        alternatives: Alternatives,
        threads: int,
        values: Mapping[Term, Array],
        seconds: float,
        report: Callable[[float], None],
    ) -> tuple[Plan, Lowered]:
        setting = setting_for(alternatives.graph, self.machine, threads)
        return Tuner(alternatives, setting, values).run(seconds, report)
