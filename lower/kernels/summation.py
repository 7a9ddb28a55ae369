"""Sums whose error does not grow with their length.

A float that is added to many times loses more of each term, and at 2^24 ones it stops growing. So
terms are added plainly only for a block of steps, and the blocks are added up by Kahan's
compensated summation. A sum that is certain to be short is a plain loop and nothing more.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from eggfuse.lower.builder import Builder, Variable
from eggfuse.lower.ir import Value
from eggfuse.runtime import dims
from eggfuse.runtime.dims import Dim
from eggfuse.runtime.types import DType

# Steps in a block. PyTorch's are of this order too, in its reductions and in its matrix products.
REDUCTION_BLOCK = 64
PRODUCT_BLOCK = 1024


def is_long(dtype: DType, steps: Dim, block: int) -> bool:
    """Whether a sum may be, at any size that the program accepts."""
    return dtype.is_float and dims.interval(steps)[1] > 2 * block


def compensated_add(b: Builder, total: Value, lost: Value, term: Value) -> tuple[Value, Value]:
    """The new total, and what rounding has kept out of it."""
    term = b.op("add", term, lost)
    grown = b.op("add", total, term)
    lost = b.op("sub", term, b.op("sub", grown, total))
    # An infinite total would otherwise turn into NaN.
    return grown, b.select(b.op("lt", b.op("fabs", lost), math.inf), lost, 0)


class _Sum(NamedTuple):
    block: Variable
    total: Variable  # of the blocks before
    lost: Variable


class Summation:
    """Several sums that take `steps` steps together, in loops whose innermost is a `range`."""

    def __init__(self, b: Builder, dtype: DType, steps: Dim, block: int = PRODUCT_BLOCK) -> None:
        self.builder, self._dtype, self._block = b, dtype, block
        self._sums: dict[Variable, _Sum] = {}
        # The steps in the accumulators. They are counted, as the loops around may be of any length.
        self._taken = b.variable(b.index(0)) if is_long(dtype, steps, block) else None

    def accumulator(self, lanes: int, neutral: float = 0) -> Variable:
        """Each step adds to it. Ask for all of them before opening the loops."""
        start = self.builder.constant(neutral, self._dtype, lanes)
        block = self.builder.variable(start)
        if self._taken:
            self._sums[block] = _Sum(
                block, self.builder.variable(start), self.builder.variable(start)
            )
        return block

    def range(self, count: Dim, steps_each: int = 1) -> Iterator[Dim]:
        """As the builder's, for a loop whose body takes `steps_each` steps."""
        b = self.builder
        if not self._taken:
            yield from b.range(count)
            return
        size = max(self._block // max(steps_each, 1), 1)
        if dims.at_most(count, size):
            self._begin(self._taken, count * steps_each)
            yield from b.range(count)
            return
        for block in b.range(dims.ceildiv(count, size)):
            start, stop = block * size, dims.minimum(block * size + size, count)
            self._begin(self._taken, (stop - start) * steps_each)
            with b.loop(start, stop, count - 1) as counter:
                yield counter

    def result(self, accumulator: Variable) -> Value:
        """Once the loops have closed."""
        if not self._taken:
            return accumulator.get()
        b, each = self.builder, self._sums[accumulator]
        return b.op("add", each.total.get(), b.op("add", each.block.get(), each.lost.get()))

    def _begin(self, taken: Variable, steps: Dim) -> None:
        """Empties the accumulators, if they hold a block."""
        b = self.builder
        for _ in b.only_if(b.op("le", self._block // 2 + 1, taken.get())):
            for block, total, lost in self._sums.values():
                grown, rest = compensated_add(b, total.get(), lost.get(), block.get())
                total.set(grown)
                lost.set(rest)
                block.set(b.constant(0, self._dtype))
            taken.set(b.index(0))
        taken.set(b.op("add", taken.get(), b.index(steps)))
