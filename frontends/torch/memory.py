"""The memory under a tensor, as a term."""

from collections.abc import Sequence
from typing import NamedTuple

from eggfuse.egraph import ops
from eggfuse.egraph.operators import indexing
from eggfuse.egraph.ops.shapes import coordinate
from eggfuse.egraph.term import Term
from eggfuse.runtime.dims import Dim, Shape
from eggfuse.runtime.types import DType


class Memory(NamedTuple):
    """The elements of a tensor's storage, and where the tensor lies among them."""

    elements: Term
    strides: Shape
    offset: Dim

    def view(self, shape: Shape, strides: Sequence[Dim], offset: Dim) -> Term:
        if 0 in shape:
            return ops.full(shape, 0, dtype=self.elements.dtype)
        if all(isinstance(each, int) for each in (*shape, *strides, offset, *self.elements.shape)):
            steps = [(stride,) for stride in strides]
            return indexing.affine(self.elements, shape=shape, start=(offset,), steps=steps)
        return indexing.gather(self.elements, places(shape, strides, offset))


def places(shape: Shape, strides: Sequence[Dim], offset: Dim) -> Term:
    steps = (coordinate(shape, axis) * stride for axis, stride in enumerate(strides))
    return sum(steps, ops.to(offset, DType.int64))
