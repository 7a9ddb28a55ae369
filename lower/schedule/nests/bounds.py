"""Infers the box of each stage that a tile of the results needs, halos included."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from eggfuse.egraph.formula import Formula, Read, Reduce, extent
from eggfuse.egraph.term import Role, Term
from eggfuse.lower.schedule.nests.stages import Stage, sliced
from eggfuse.lower.schedule.schedule import Setting
from eggfuse.runtime import dims
from eggfuse.runtime.dims import Dim, Shape, Symbol


class Run(NamedTuple):
    start: Dim
    length: Dim
    inside: bool = True  # whether it is known to lie within its axis


Box = tuple[Run, ...]


class Unbounded(Exception):
    """The stages cannot share this tile."""


def whole(shape: Shape) -> Box:
    return tuple(Run(0, size) for size in shape)


def part_of(term: Term, box: Box) -> Term:
    for axis, (start, length, _) in enumerate(box):
        term = sliced(term, axis, start, length)
    return term


def variables_of(formula: Formula) -> frozenset[Symbol]:
    reduced = (node.variables for node in formula.nodes if isinstance(node, Reduce))
    return frozenset(formula.lookups).union(*formula.variables, *reduced)


def covered(index: Dim, variables: frozenset[Symbol]) -> Run | None:
    """What the index runs through as the variables do, if that has one length for every tile."""
    moving = dims.symbols(index) & variables
    steps = {variable: dims.coefficient(index, variable) for variable in moving}
    if None not in steps.values():
        low = high = dims.substitute(index, dict.fromkeys(moving, 0))
        for variable, step in steps.items():
            assert step is not None
            if dims.at_most(0, step):
                high += step * (extent(variable) - 1)
            elif dims.at_most(step, 0):
                low += step * (extent(variable) - 1)
            else:
                return None
        return Run(low, high - low + 1)
    rest = dims.total(
        dims.product(map(dims.of, monomial)) * factor
        for monomial, factor in dims.terms(index)
        if any(atom.symbols & moving for atom in monomial)
    )
    least, most = dims.interval(rest)
    if not dims.symbols(rest) <= moving or not math.isfinite(most - least):
        return None
    return Run(index - rest + int(least), int(most - least) + 1, inside=False)


def box_read(read: Read, variables: frozenset[Symbol]) -> Box:
    runs = (covered(index, variables) for index in read.index)
    return tuple(
        run._replace(inside=run.inside and not read.guards) if run else Run(0, size)
        for run, size in zip(runs, read.parameter.shape, strict=True)
    )


def _hull(a: Run, b: Run, size: Dim) -> Run:
    before, after = a.start - b.start, a.start + a.length - b.start - b.length
    if not isinstance(before, int) or not isinstance(after, int):
        return Run(0, size)
    start = a.start - max(before, 0)
    return Run(start, a.start + a.length - min(after, 0) - start, a.inside and b.inside)


class Bounds:
    """The boxes of one tile. `name` keeps the symbols that it makes apart from other tiles'."""

    def __init__(self, name: str, setting: Setting, known: Mapping[Term, Box]) -> None:
        self._name, self._setting = name, setting
        self.boxes = dict(known)
        self.values: dict[Symbol, Dim] = {}  # of those symbols; readers' come first
        self._needed: dict[Term, Box] = {}

    def infer(self, stages: Sequence[Stage]) -> None:
        for stage in reversed(stages):
            if stage.tensor not in self.boxes:
                self.settle(stage.tensor)
            if stage.body.op.role is Role.WHOLE:
                self._whole(stage)
            else:
                self.read(stage.body, self.boxes[stage.tensor])

    def read(self, body: Term, box: Box) -> None:
        """Notes what this box of the body needs of each tensor."""
        formula = self._setting.formula_of(part_of(body, box))
        variables = variables_of(formula)
        for node in formula.nodes:
            if isinstance(node, Read) and not node.parameter.is_constant:
                self._need(node.parameter, box_read(node, variables))

    def settle(self, tensor: Term) -> None:
        """Fixes its box, once all of its readers have been seen."""
        # What no reader needs, such as a piece that is sliced away, is computed for one element.
        needed = self._needed.get(tensor, whole((1,) * tensor.ndim))
        self.boxes[tensor] = tuple(map(self._inside, needed, tensor.shape))

    def _whole(self, stage: Stage) -> None:
        """A sort or a scan gives whole rows, from whole rows."""
        box, axis = self.boxes[stage.tensor], stage.body.attrs.get("axis", stage.body.ndim - 1)

        def rows(x: Term) -> Box:
            return (*box[:axis], Run(0, x.shape[axis]), *box[axis + 1 :])

        self.boxes[stage.tensor] = rows(stage.body)
        for x in stage.body.operands:
            self._need(x, rows(x))

    def _need(self, tensor: Term, box: Box) -> None:
        if tensor in self.boxes:  # an accumulator, which its own update reads
            if not all(map(_holds, self.boxes[tensor], box, tensor.shape)):
                raise Unbounded
        else:
            self._needed[tensor] = tuple(
                map(_hull, self._needed.get(tensor, box), box, tensor.shape)
            )

    def _inside(self, run: Run, size: Dim) -> Run:
        """A halo that would cross an edge is moved back, so that every tile has one shape."""
        start, length, inside = run
        if dims.at_most(size, length):
            return Run(0, size)
        if inside or (dims.at_most(0, start) and dims.at_most(start + length, size)):
            return Run(start, length)
        length = dims.minimum(length, size)
        moved = dims.minimum(dims.maximum(start, 0), size - length)
        if isinstance(moved, int):
            return Run(moved, length)
        start = dims.symbol(f"{self._name}.start{len(self.values)}", 0, size - length)
        self.values.update(dict.fromkeys(start.symbols, moved))
        return Run(start, length)


def _holds(outer: Run, inner: Run, size: Dim) -> bool:
    return outer.length == size or _hull(outer, inner, size)[:2] == outer[:2]


def lengths(box: Iterable[Run]) -> Shape:
    return tuple(run.length for run in box)
