"""Imports the runs that capture made for each outcome of a Python branch, as one native branch."""

import builtins
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from eggfuse.egraph import ops, regions
from eggfuse.egraph.graph import Check, Origin, measured_by
from eggfuse.egraph.operators.sources import iota
from eggfuse.egraph.term import Term
from eggfuse.frontends.torch.data_sizes import DataSizes, Effects
from eggfuse.runtime import capacity, dims
from eggfuse.runtime.dims import Dim, Symbol
from eggfuse.runtime.program import Failure
from eggfuse.runtime.types import DType


@dataclass
class Fork:
    """A branch whose ways are being read."""

    condition: Term | bool
    outer: set[Term]  # what was computed before it
    effects: Effects  # the importer's own list
    sizes: DataSizes
    _ways: list[Effects] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._first, self._mark = len(self.effects), self.sizes.mark()

    def fail(self, error: str, message: str) -> None:
        failure = Failure(getattr(builtins, error), message)
        self.effects.append(Check(ops.to(True, DType.bool), failure))

    def end_way(self) -> None:
        """Takes its effects out of the graph, but for those that it only repeats."""
        done = set(self.effects[: self._first])
        self._ways.append([each for each in self.effects[self._first :] if each not in done])
        del self.effects[self._first :]
        self.sizes.forget(self._mark)

    def join(
        self, then: Sequence[Term], otherwise: Sequence[Term], origins: Mapping[Term, Origin]
    ) -> list[Term]:
        """A branch's results have one size. So each way pads its own, and says how much counts."""
        self.end_way()
        steps = (each for way in self._ways for each in way if isinstance(each, Term))
        inner = {size for each in steps if (size := measured_by(each))}
        shapes = [
            list(zip(a.shape, b.shape, strict=True)) for a, b in zip(then, otherwise, strict=True)
        ]
        rooms = {
            (a, b): dims.maximum(_most(a, inner), _most(b, inner))
            for shape in shapes
            for a, b in shape
            if a != b
        }
        bodies = []
        for way, results in enumerate((then, otherwise)):
            padded = [
                _padded(x, [rooms.get(pair, pair[0]) for pair in shape])
                for x, shape in zip(results, shapes, strict=True)
            ]
            counts = [ops.to(pair[way], DType.int64) for pair in rooms]
            bodies.append(regions.Body([*padded, *counts], self._ways[way]))
        truth = ops.to(self.condition, DType.bool)
        made, effects = regions.branch(truth, bodies[0], bodies[1], self.outer, origins)
        self.effects += effects
        extents = {
            pair: self.sizes.measurer.size(count, room, self.effects)
            for (pair, room), count in zip(rooms.items(), made[len(then) :], strict=True)
        }
        return [
            _padded(x, [extents.get(pair, pair[0]) for pair in shape])
            for x, shape in zip(made, shapes, strict=False)
        ]


def _most(extent: Dim, inner: set[Symbol]) -> Dim:
    """A bound that names none of these sizes."""

    def span(size: Symbol) -> tuple[Dim, Dim]:
        if size not in inner:
            return dims.of(size), dims.of(size)
        if size.last is None:
            raise NotImplementedError("nothing bounds the size of a result")
        return int(size.low), _most(size.last, inner)

    return capacity.extremes(extent, span)[1]


def _padded(x: Term, shape: Sequence[Dim]) -> Term:
    """Cut, or grown by elements that mean nothing."""
    if 0 in x.shape or 0 in shape:
        return ops.full(tuple(shape), 0, dtype=x.dtype)
    changed = (axis for axis, extent in enumerate(shape) if extent != x.shape[axis])
    return functools.reduce(lambda y, at: y.index_select(at, iota(length=shape[at])), changed, x)
