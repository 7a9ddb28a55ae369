"""A saturated e-graph, frozen: every way to compute each tensor, to fuse it and to store it."""

import enum
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from eggfuse.egraph.graph import Graph, Origin, Region
from eggfuse.egraph.term import Role, Term, spell_call
from eggfuse.runtime.dims import Shape


class Fused(enum.IntEnum):
    """The kind of a group of operators that share a kernel. Joined groups take the larger kind."""

    VIEW = enum.auto()
    POINTWISE = enum.auto()
    ROWS = enum.auto()
    CONTRACTION = enum.auto()
    COMPOUND = enum.auto()


KIND_OF_ROLE = {
    Role.VIEW: Fused.VIEW,
    Role.ELEMENTWISE: Fused.POINTWISE,
    Role.MOVE: Fused.POINTWISE,
    Role.REDUCTION: Fused.ROWS,
    Role.CONTRACTION: Fused.CONTRACTION,
    Role.COMPOUND: Fused.COMPOUND,
}


class Scheduling(enum.Enum):
    """What a kernel's schedule may do, beyond computing its formula one element at a time."""

    STREAM = enum.auto()  # hold any stages, tiled along the axes that they share or reduce
    RESCALE = enum.auto()  # sum exponentials before their maximum is known, and correct the sum
    SKIP = enum.auto()  # leave out terms that a mask makes zero


class Layout(NamedTuple):
    """How a tensor lies in memory: its axes from outermost to innermost. Empty means row-major."""

    order: tuple[int, ...] = ()
    packed: bool = False  # a weight, laid out however the kernel that reads it likes

    @staticmethod
    def of(order: tuple[int, ...], shape: Shape) -> "Layout":
        """Axes of extent 1 can stand anywhere, so many orders are row-major in effect."""
        long = [axis for axis in order if shape[axis] != 1]
        return ROW_MAJOR if long == sorted(long) else Layout(order)

    def axes(self, rank: int) -> tuple[int, ...]:
        return self.order or tuple(range(rank))

    def __str__(self) -> str:
        if not self.order:
            return "packed" if self.packed else "row-major"
        if len(self.order) > 2 and self.order == (0, *range(2, len(self.order)), 1):
            return "channels-last"
        return f"order {self.order}"


ROW_MAJOR = Layout()
PACKED = Layout(packed=True)


class ENode(NamedTuple):
    term: Term  # gives the operator and attributes; its own operands are only witnesses
    children: tuple[int, ...]
    rule: str | None  # the rule that first built it


class Condition(NamedTuple):
    """It holds if any of its tests, each one bool, is true. They are tried in order."""

    tests: tuple[Term, ...]
    is_of_range: bool = False  # it only asks that values stay clear of underflow


class Checked(NamedTuple):
    """One use of a rewrite that holds only if its result is finite and its conditions hold."""

    rule: str
    conditions: tuple[Condition, ...]
    operands: tuple[Term, ...]  # what its variables stood for


@dataclass(frozen=True)
class EClass:
    """Equal tensors. The first node is the oldest: the model's own, if the model has one here."""

    nodes: tuple[ENode, ...]
    constant: Term | None  # how to make it ahead of the call, if that can be done
    layouts: Mapping[Layout, str | None]  # where it may be stored, and by which rule
    inlines: Mapping[tuple[Fused, Role], str | None]  # which groups may join which readers
    origin: Origin | None

    @property
    def term(self) -> Term:
        return self.nodes[0].term


@dataclass(frozen=True)
class Alternatives:
    graph: Graph
    classes: Mapping[int, EClass]
    class_of: Mapping[Term, int]
    regions: Mapping[Region, "Alternatives"] = field(default_factory=dict)
    # By an e-node's term: the rewrites that it rests on, and the seconds that checking them takes.
    checks: Mapping[Term, tuple[Checked, ...]] = field(default_factory=dict)
    surcharges: Mapping[Term, float] = field(default_factory=dict)
    # The alternatives of another graph, such as a condition, by rules that need no check.
    unchecked: Callable[[Graph], "Alternatives"] | None = None
    allows: Mapping[Scheduling, str] = field(default_factory=dict)  # each by its rule

    def without(self, terms: Collection[Term]) -> "Alternatives":
        """Less the e-nodes of these terms. A class always keeps its oldest."""
        classes = {
            number: replace(
                each, nodes=(each.nodes[0], *(x for x in each.nodes[1:] if x.term not in terms))
            )
            for number, each in self.classes.items()
        }
        checks = {term: each for term, each in self.checks.items() if term not in terms}
        return replace(self, classes=classes, checks=checks)

    def storing(self, numbers: Collection[int]) -> "Alternatives":
        """No reader may compute these classes for itself."""
        kept = {number: replace(self.classes[number], inlines={}) for number in numbers}
        return replace(self, classes={**self.classes, **kept})

    def without_checks(self) -> "Alternatives":
        regions = {region: each.without_checks() for region, each in self.regions.items()}
        return replace(self.without(self.checks) if self.checks else self, regions=regions)

    def __str__(self) -> str:
        lines = []
        for number, eclass in self.classes.items():
            lines.append(f"#{number}: {eclass.term.type} in {', '.join(map(str, eclass.layouts))}")
            for term, children, rule in eclass.nodes:
                call = spell_call(term, [f"#{child}" for child in children])
                lines.append(f"    = {call}" + (f"  by {rule}" if rule else ""))
        return "\n".join(lines)
