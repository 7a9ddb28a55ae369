"""The scales of a left factor that a task rounds to integers, a group of steps at a time."""

import functools
from collections.abc import Sequence

from eggfuse.egraph.operators.narrow import NIBBLE_ZERO
from eggfuse.lower.ir.code import Value
from eggfuse.lower.micro import vectors
from eggfuse.lower.schedule.evaluator import Evaluator, Point
from eggfuse.lower.schedule.products import Product
from eggfuse.runtime.dims import Dim
from eggfuse.runtime.types import DType


class RowScales:
    """In scratch memory, for a block of so many `rows` and steps."""

    def __init__(self, evaluator: Evaluator, product: Product, rows: int, depth: Dim) -> None:
        self._evaluator, self._product = evaluator, product
        self._size = product.steps[-1].extent
        self._groups = depth // self._size
        scratch = evaluator.signature.scratch
        self._scales = scratch(product.sum.dtype, rows * self._groups)
        # What the weights' zero point takes from each of a group's sums.
        self._offsets = scratch(DType.int32, rows * self._groups) if product.nibbles else None

    def keep(self, row: Dim, step: Dim, point: Point, integers: Sequence[Value]) -> None:
        """For the group that begins at that step and point, and was rounded to these."""
        b, at = self._evaluator.builder, self._place(row, step)
        assert self._product.left_scale
        b.store(self._scales, at, self._evaluator.value(self._product.left_scale, point))
        if self._offsets:
            add = functools.partial(b.op, "add")
            parts = (vectors.fold(b, b.convert(each, DType.int16), add) for each in integers)
            total = b.convert(functools.reduce(add, parts), DType.int32)
            b.store(self._offsets, at, b.op("mul", total, -NIBBLE_ZERO))

    def applied(self, row: Dim, step: Dim, sums: Sequence[Value]) -> list[Value]:
        """A row's integer sums over that group, as floats that lack only the weights' scales."""
        b, at = self._evaluator.builder, self._place(row, step)
        if self._offsets:
            offset = b.load(self._offsets, at)
            sums = [b.op("add", each, offset) for each in sums]
        scale = b.load(self._scales, at)
        return [b.op("mul", b.convert(each, scale.dtype), scale) for each in sums]

    def _place(self, row: Dim, step: Dim) -> Dim:
        return row * self._groups + step // self._size
