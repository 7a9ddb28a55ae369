"""What a machine must provide to be compiled for."""

import abc
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from eggfuse.egraph.graph import Graph
from eggfuse.egraph.term import Term
from eggfuse.extract.plan import CostModel, Plan
from eggfuse.rules.rule import Rule
from eggfuse.runtime.program import Program


class StepNote(NamedTuple):
    """What one of a Program's steps does, for the report."""

    planned: int | None  # its place in the Plan; None for a check or a final copy
    method: str


@dataclass(frozen=True)
class Lowered:
    program: Program
    weights: tuple[Term, ...]  # how to make each of the program's weight buffers
    notes: tuple[StepNote, ...]


class Backend(CostModel, Protocol):
    """Prices kernels and lowers plans for one compile, so it may remember what it works out."""

    def lower(self, plan: Plan) -> Lowered: ...


class Target(abc.ABC):
    """A machine: the rules that it adds, its prices, and how its code is made."""

    name: str
    rules: tuple[Rule, ...] = ()

    @abc.abstractmethod
    def backend(self, graph: Graph, threads: int) -> Backend: ...
