"""One task's part of a tensor that a scan, a sort or a scatter runs along."""

from collections.abc import Iterator
from typing import NamedTuple

from eggfuse.lower.ir.builder import Builder
from eggfuse.lower.micro import vectors
from eggfuse.runtime.dims import Dim


class Share(NamedTuple):
    """The tensor is seen as `[outer, length, inner]`."""

    builder: Builder
    outer: Dim
    length: Dim
    inner: Dim
    lanes: int
    chunk: tuple[Dim, ...]  # of the outer axis and of the inner one
    chunks: tuple[int, int]

    def planes(self) -> Iterator[Dim]:
        return self._part(self.outer, 0)

    def columns(self, vectorised: bool = True) -> Iterator[Dim]:
        """A column belongs to the same task whether or not it is visited in a vector."""
        for run in vectors.runs(self.inner, (4 * self.lanes, self.lanes)):
            for counter in self._part(run.trips, 1):
                if vectorised:
                    yield run.at(counter)
                else:
                    for lane in self.builder.range(run.lanes):
                        yield run.start + counter * run.lanes + lane

    def at(self, plane: Dim, position: Dim, column: Dim) -> Dim:
        return (plane * self.length + position) * self.inner + column

    def _part(self, count: Dim, axis: int) -> Iterator[Dim]:
        first, stop = ((self.chunk[axis] + end) * count // self.chunks[axis] for end in (0, 1))
        with self.builder.loop(first, stop, count - 1) as counter:
            yield counter
