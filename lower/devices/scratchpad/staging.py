"""The ways to lay a formula's loops over a core, and the on-chip copy that each read then needs.

The result's variables fall into three axes: a batch, rows that are computed side by side, and the
axis of the vectors. Each reduction is one more. A read is staged as a dense array over the axes
that it depends on, with the vectors' axis last. So the transfer does all the indexing (strides,
transposition, padding, im2col, lookups), and the core reads only whole vectors and scalars.
"""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from eggfuse.egraph.formula import Formula, Node, Read, Recomputed, Reduce
from eggfuse.egraph.term import Term
from eggfuse.extract.plan import Kernel
from eggfuse.lower.devices.scratchpad import operators
from eggfuse.lower.devices.scratchpad.cluster import SCALAR, VECTOR
from eggfuse.lower.schedule.addresses import Addresses, Nest, in_result_order, place
from eggfuse.runtime import dims
from eggfuse.runtime.dims import Dim, Symbol
from eggfuse.runtime.types import DType

_FOLDED = ("sum", "max", "min")
_MOST_ROW_CHOICES = 2


@dataclass(frozen=True, eq=False)
class Stream:
    """The tiles of an operand or of the result, which pass through one of a core's memories."""

    recipe: Term | None  # None for the result
    address: Dim
    guards: tuple[Dim, ...]
    axes: tuple[Nest, ...]
    space: str
    # In elements. The others take a loop, because no one transfer can describe them.
    strides: Mapping[Symbol, int]
    is_near: bool  # whether its tensor lies in the shared memory, as those between stages do

    @property
    def variables(self) -> list[Symbol]:
        return [variable for axis in self.axes for variable in axis]

    @property
    def element_bytes(self) -> int:
        return (self.recipe.dtype if self.recipe else DType.float32).size

    @functools.cached_property
    def in_far_order(self) -> list[Symbol]:
        """The strided variables, innermost first, so that each burst of main memory is used up."""
        inward = self.variables[::-1]  # of two with one stride, the chip's innermost goes first
        rest = sorted(inward, key=lambda v: abs(self.strides.get(v, 0)) or 1 << 60)
        steps: set[int] = set()
        first, again = list[Symbol](), list[Symbol]()
        for variable in (each for each in rest if each in self.strides):
            (again if self.strides[variable] in steps else first).append(variable)
            steps.add(self.strides[variable])
        return first + again


@dataclass(frozen=True, eq=False)
class Arrangement:
    addresses: Addresses
    nodes: Sequence[Node]
    batch: Nest
    rows: Nest
    vector: Nest
    reductions: Mapping[Reduce, Nest]  # outermost first
    lanes: int

    @property
    def formula(self) -> Formula:
        return self.addresses.formula

    @functools.cached_property
    def axes(self) -> list[Nest]:
        """Outermost first."""
        every = self.batch, self.rows, self.vector, *self.reductions.values()
        return [axis for axis in every if axis]

    @functools.cached_property
    def in_lanes(self) -> set[Nest]:
        """A reduction that would be a scalar's runs along the lanes itself, and folds them."""
        found = {self.vector} if self.vector and self.lanes > 1 else set()
        for node, axis in self.reductions.items() if self.lanes > 1 else ():
            if (
                node.kind in _FOLDED
                and node.dtype.is_float
                and found.isdisjoint(self.axes_of(node))
            ):
                found.add(axis)
        return found

    def axes_of(self, node: Node) -> tuple[Nest, ...]:
        return self._axes_of[node]

    @functools.cached_property
    def _axes_of(self) -> dict[Node, tuple[Nest, ...]]:
        return {
            node: tuple(axis for axis in self.axes if not set(axis).isdisjoint(node.free))
            for node in self.nodes
        }

    def is_vector(self, node: Node) -> bool:
        return not self.in_lanes.isdisjoint(self.axes_of(node))

    @functools.cached_property
    def principal(self) -> Reduce | None:
        """The reduction that may be cut into chunks, with partial results in the result's tile."""
        outer = tuple(axis for axis in (self.batch, self.rows, self.vector) if axis)
        inner = {x for node in self.reductions for x in self.formula.below(*node.operands)}
        found = [
            node
            for node in self.reductions
            if node not in inner and self.axes_of(node) == outer and node.dtype is DType.float32
        ]
        return max(found, key=lambda node: self.reductions[node].size, default=None)

    @property
    def depth(self) -> Nest:
        return self.reductions[self.principal] if self.principal else Nest()

    @functools.cached_property
    def recomputed(self) -> Recomputed | None:
        """The dearest value that a reduction can leave in the result's tile, for the result."""
        outer = tuple(axis for axis in (self.batch, self.rows) if axis)
        found = [
            each
            for each in self.formula.recomputed
            if self.vector == (each.variable,)
            and self.reductions.get(each.reduction) in self.in_lanes
            and self.axes_of(each.reduction) == outer
            and each.inner.dtype is DType.float32
            and each.inner.operands
            and not self.principal
        ]
        return max(found, key=lambda each: len(self.formula.below(each.inner)), default=None)

    @functools.cached_property
    def result(self) -> Stream:
        axes = tuple(axis for axis in (self.batch, self.rows, self.vector) if axis)
        return self._stream(None, self.addresses.result, (), axes)

    @functools.cached_property
    def operands(self) -> dict[Read, Stream]:
        reads = [node for node in self.nodes if isinstance(node, Read)]
        return {
            read: self._stream(*self.addresses.of(read), read.guards, self.axes_of(read))
            for read in reads
        }

    @functools.cached_property
    def streams(self) -> list[Stream]:
        return [*self.operands.values(), self.result]

    @functools.cached_property
    def equals(self) -> dict[Stream, tuple[Stream, set[Nest]]]:
        """Streams that are the same as an earlier one, provided that some axes are not cut."""
        firsts: dict[object, Stream] = {}
        found = {}
        for stream in sorted(self.operands.values(), key=lambda x: self.vector in x.axes):
            places: dict[Symbol, Dim] = {}
            for number, axis in enumerate(stream.axes):
                places |= axis.at(dims.symbol(f"place{number}", 0, axis.size - 1))
            indices = tuple(place(at, places) for at in (stream.address, *stream.guards))
            form = stream.recipe, indices, stream.space, *(axis.size for axis in stream.axes)
            first = firsts.setdefault(form, stream)
            if first is not stream:
                pairs = zip(first.axes, stream.axes, strict=True)
                found[stream] = first, {axis for a, b in pairs if a != b for axis in (a, b)}
        return found

    def _stream(
        self, recipe: Term | None, address: Dim, guards: tuple[Dim, ...], axes: tuple[Nest, ...]
    ) -> Stream:
        lookups = self.formula.lookups
        looped = {v for s in dims.symbols(address) if s in lookups for v in lookups[s].free}
        variables = [variable for axis in axes for variable in axis]
        for index in (address, *guards):
            looped |= {v for v in variables if not isinstance(dims.coefficient(index, v), int)}
        for guard in guards:  # each may cut short only one dimension of a transfer
            moving = [v for v in variables if v in dims.symbols(guard) and v not in looped]
            looped.update(sorted(moving, key=lambda v: v.high)[:-1])
        steps = {v: dims.coefficient(address, v) for v in variables if v not in looped}
        ordered = tuple(sorted(axes, key=self.in_lanes.__contains__))
        space = SCALAR if self.in_lanes.isdisjoint(axes) else VECTOR
        strides = {v: step for v, step in steps.items() if isinstance(step, int)}
        is_near = self.addresses.in_scratch.get(recipe, False)
        return Stream(recipe, address, guards, ordered, space, strides, is_near)


def arrangements(formula: Formula, kernel: Kernel, lanes: int) -> Iterator[Arrangement]:
    nodes, order = operators.computed(formula), in_result_order(formula, kernel)
    plain = Addresses(formula, kernel, order)
    reductions = {
        node: Nest(plain.innermost_first(node.variables[::-1], formula.below(node))[::-1])
        for node in reversed(nodes)
        if isinstance(node, Reduce) and node.variables
    }
    steps = [variable for axis in reductions.values() for variable in axis]
    telling = formula.below(*reductions) if reductions else nodes
    kinds = {
        v: tuple(v in node.free for node in telling if isinstance(node, Read | Reduce))
        for v in order
    }
    for vector in _vector_axes(order, kinds, list(reductions)):
        rest = [variable for variable in order if variable not in vector]
        alike = dict.fromkeys(
            Nest(v for v in rest if kinds[v] == kinds[last]) for last in rest[::-1]
        )
        # Rows are best if they have some operand in common.
        for rows in sorted(alike, key=lambda axis: all(kinds[axis[0]]))[:_MOST_ROW_CHOICES] or [
            Nest()
        ]:
            batch = Nest(variable for variable in rest if variable not in rows)
            first = Arrangement(plain, nodes, batch, rows, vector, reductions, lanes)
            along = any(axis in first.in_lanes for axis in reductions.values()) or lanes == 1
            loops = [*batch, *rows, *([*vector, *steps] if along else [*steps, *vector])]
            addresses = Addresses(formula, kernel, loops)
            yield Arrangement(addresses, nodes, batch, rows, vector, reductions, lanes)


def _vector_axes(
    order: Sequence[Symbol], kinds: Mapping[Symbol, object], reductions: Sequence[Reduce]
) -> list[Nest]:
    """Variables that the same reads depend on, or a run of the result's innermost."""
    found = [Nest(v for v in order if kinds[v] == kinds[last]) for last in order[::-1]]
    runs = [Nest(run) for _, run in itertools.groupby(order, kinds.__getitem__)]
    for count in range(1, len(runs) + 1):
        joined = Nest(itertools.chain(*runs[-count:]))
        if all(len({v in node.free for v in joined}) == 1 for node in reductions):
            found.append(joined)
    every = all(set(order) <= set(node.free) for node in reductions)
    return list(dict.fromkeys(found + [Nest()] * (not order or (bool(reductions) and every))))
