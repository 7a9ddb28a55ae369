"""Sums whose error does not grow with their length.

A float that is added to many times loses more of each term, and at 2^24 ones it stops growing. So
terms are added plainly only for a block of steps, and the blocks are added up by Kahan's
compensated summation. A sum that is certain to be short is a plain loop and nothing more.
"""

import math
from collections.abc import Iterator, Sequence

from eggfuse.lower.ir.builder import Builder, Variable
from eggfuse.lower.ir.code import Value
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


class Summation:
    """Several sums that take `steps` steps together, in loops whose innermost is a `range`."""

    def __init__(self, b: Builder, dtype: DType, steps: Dim, block: int = PRODUCT_BLOCK) -> None:
        self.builder, self._dtype, self._steps, self._block = b, dtype, steps, block
        self._accumulators: list[Variable] = []
        self._earlier: list[tuple[Variable, Variable]] = []  # the blocks' total, and what it lost
        # The steps in the accumulators. They are counted, as the loops around may be of any length.
        self._taken = b.variable(b.index(0)) if is_long(dtype, steps, block) else None

    def accumulators(self, lanes: Sequence[int], neutral: float = 0) -> list[Variable]:
        """For each step to add to. Ask once, before opening the loops."""
        b = self.builder
        starts = [b.constant(neutral, self._dtype, each) for each in lanes]
        for _ in self._if_in_blocks():
            self._earlier = [(b.variable(start), b.variable(start)) for start in starts]
        self._accumulators = list(map(b.variable, starts))
        return self._accumulators

    def range(self, count: Dim, steps_each: int = 1) -> Iterator[Dim]:
        """As the builder's, for a loop whose body takes `steps_each` steps."""
        b, size = self.builder, math.ceil(self._block / max(steps_each, 1))
        if not self._taken or dims.at_most(count, size):
            self._begin(count * steps_each)
            yield from b.range(count)
            return
        for block in b.range(dims.ceildiv(count, size)):
            start, stop = block * size, dims.minimum(block * size + size, count)
            self._begin((stop - start) * steps_each)
            with b.loop(start, stop, count - 1) as counter:
                yield counter

    def results(self) -> list[Value]:
        """Once the loops have closed."""
        b = self.builder
        for _ in self._if_in_blocks():
            for last, (total, lost) in zip(self._accumulators, self._earlier, strict=True):
                last.set(b.op("add", total.get(), b.op("add", last.get(), lost.get())))
        return [each.get() for each in self._accumulators]

    def _if_in_blocks(self) -> Iterator[None]:
        """A sum that turns out to be short never touches the totals, which lie on the stack."""
        if self._taken:
            yield from self.builder.only_if(self.builder.holds(self._steps - self._block))

    def _begin(self, steps: Dim) -> None:
        """Makes room for more steps: the accumulators are emptied if they hold a block."""
        b, taken = self.builder, self._taken
        if not taken:
            return
        for _ in b.only_if(b.op("le", self._block, taken.get())):
            for block, (total, lost) in zip(self._accumulators, self._earlier, strict=True):
                grown, rest = compensated_add(b, total.get(), lost.get(), block.get())
                total.set(grown)
                lost.set(rest)
                block.set(b.constant(0, self._dtype))
            taken.set(b.index(0))
        taken.set(b.op("add", taken.get(), b.index(steps)))
