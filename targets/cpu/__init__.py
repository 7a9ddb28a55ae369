"""The CPU that this process runs on."""

from eggfuse.egraph.graph import Graph
from eggfuse.egraph.operators import sources
from eggfuse.egraph.term import subterms
from eggfuse.lower.kernels.schedule import Setting
from eggfuse.lower.machine import Machine
from eggfuse.lower.native import NativeBackend
from eggfuse.lower.target import Backend, Target
from eggfuse.runtime import dims
from eggfuse.targets.cpu import host


class Cpu(Target):
    """`isa` limits the instructions used: "avx512", "avx2", "neon" or "portable"."""

    name = "cpu"

    def __init__(self, isa: str | None = None, *, machine: Machine | None = None) -> None:
        self.machine = machine or host.machine(isa)

    def backend(self, graph: Graph, threads: int) -> Backend:
        weights = [term for term in subterms(graph.roots) if term.op is sources.weight]
        weight_bytes = sum(dims.example(term.type.bytes) for term in weights)
        return NativeBackend(Setting(self.machine, threads, weight_bytes))
