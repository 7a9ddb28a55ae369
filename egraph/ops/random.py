"""Random tensors, for PyTorch's operators and ONNX's alike. They are pure functions of `KEY`."""

import contextlib
import itertools
import math
from collections.abc import Iterator

from eggfuse.egraph import ops
from eggfuse.egraph.operators.random import threefry
from eggfuse.egraph.operators.sources import KEY, iota
from eggfuse.egraph.ops.bisection import bisected
from eggfuse.egraph.ops.promotion import Operand, arithmetic_dtype
from eggfuse.egraph.term import Term
from eggfuse.runtime import dims
from eggfuse.runtime.dims import Shape
from eggfuse.runtime.types import DType

DIGITS = {DType.bfloat16: 8, DType.float16: 11, DType.float32: 24, DType.float64: 53}
_MOST_CATEGORIES = 2**36  # whose totals would take half a terabyte


class Generator:
    """One graph's draws. Each has a stream of its own, so no two are equal terms."""

    def __init__(self) -> None:
        self._seed, self._turns, self._streams = KEY[0], [KEY[1]], itertools.count()

    @contextlib.contextmanager
    def in_turn(self, turn: Term) -> Iterator[None]:
        """Around the building of a loop's body, whose draws must differ with this int64."""
        self._turns.append(turn)
        try:
            yield
        finally:
            self._turns.pop()

    def seeded(self, seed: int | None) -> "Generator":
        """For one operator that may have a seed of its own, in place of the program's."""
        if seed is None:
            return self
        own = Generator()
        own._seed, own._turns = ops.to((seed + 2**63) % 2**64 - 2**63, DType.int64), self._turns
        return own

    def bits(self, shape: Shape) -> Term:
        """Any int64."""
        key = self._seed
        for part in (*self._turns, ops.to(next(self._streams), DType.int64)):
            key = threefry(key, part)
        return threefry(key, iota(length=dims.product(shape)).reshape(shape))

    def uniform(self, shape: Shape, dtype: DType, low: Operand = 0, high: Operand = 1) -> Term:
        """From `low` up to, but not including, `high`."""
        digits, wide = DIGITS[dtype], arithmetic_dtype(dtype)
        whole: Term = (
            self.bits(shape).to(DType.int32 if digits < 32 else DType.int64) & 2**digits - 1
        )
        share: Term = whole.to(wide) * 2.0**-digits
        if (low, high) == (0, 1):
            return share.to(dtype)
        low, high = ops.to(low, wide), ops.to(high, wide)
        x = (share * (high - low) + low).to(dtype)
        return x.masked_fill(x.eq(high.to(dtype)), low)

    def normal(self, shape: Shape, dtype: DType, mean: Operand = 0, std: Operand = 1) -> Term:
        """By Box and Muller's method."""
        wide = arithmetic_dtype(dtype)
        if wide is DType.float64:
            first, second = self.bits(shape), self.bits(shape)
        else:
            bits = self.bits(shape)
            first, second = bits.to(DType.int32), (bits >> 32).to(DType.int32)
        radius = (_share(first, wide).log() * -2).sqrt()
        x = radius * (_share(second, wide) * (2 * math.pi)).cos()
        return (x * ops.to(std, wide) + ops.to(mean, wide)).to(dtype)

    def open_unit(self, shape: Shape, dtype: DType) -> Term:
        """Neither 0 nor 1, and finer than `uniform` near 0. It is in float32 for a half type."""
        wide = arithmetic_dtype(dtype)
        bits = self.bits(shape).to(DType.int64 if wide is DType.float64 else DType.int32)
        return _share(bits, wide).minimum(1 - 2.0 ** -DIGITS[wide])

    def exponential(self, shape: Shape, dtype: DType) -> Term:
        """Of mean 1, and never 0. It is in float32 for a half type."""
        return -(-self.open_unit(shape, dtype)).log1p()

    def bernoulli(self, shape: Shape, p: Operand) -> Term:
        """True with probability `p`, which is resolved to 2**-31 unless it is a float64 tensor."""
        is_double = isinstance(p, Term) and p.dtype is DType.float64
        dtype = DType.float64 if is_double else DType.float32
        return self.open_unit(shape, dtype) < ops.to(p, dtype)

    def integers(self, shape: Shape, low: Operand, high: Operand) -> Term:
        """In int64, from `low` up to `high`. The bias is at most their distance over 2**64."""
        bits, span = self.bits(shape), ops.to(high, DType.int64) - low
        # The bits and the span are unsigned numbers. Halving the bits makes them signed.
        half = (bits >> 1 & 2**63 - 1).div(span, rounding_mode="trunc") * (span > 0)
        rest = bits - (half * span << 1)
        return rest.where((rest ^ -(2**63)) < (span ^ -(2**63)), rest - span) + low

    def categorical(self, weights: Term, count: dims.Dim) -> Term:
        """`[..., count]` places along the last axis, each as likely as its share of the weights."""
        totals = weights.to(DType.float64).cumsum(-1)
        marks = self.uniform((*weights.shape[:-1], count), DType.float64) * totals[..., -1:]
        longest = int(min(dims.interval(weights.shape[-1])[1], _MOST_CATEGORIES))
        return bisected(totals, marks, True, longest).minimum(weights.shape[-1] - 1)


def _share(bits: Term, dtype: DType) -> Term:
    """Above 0, and at most 1, from all but the sign of an integer."""
    digits = 8 * bits.dtype.size - 1
    share: Term = ((bits & 2**digits - 1).to(dtype) + 0.5) * 2.0**-digits
    return share
