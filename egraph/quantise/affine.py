"""Values that are sums of terms times constants, so that one scaling can join the next."""

from typing import NamedTuple

from eggfuse.egraph import ops
from eggfuse.egraph.operators import elementwise
from eggfuse.egraph.term import Term
from eggfuse.runtime.types import DType

LEVELS = 255


class Affine(NamedTuple):
    """`sum(term * scale) + shift`, then a ReLU if `rectified`, and at most `ceiling`."""

    parts: tuple[tuple[Term, Term | None], ...]
    shift: Term | None = None
    rectified: bool = False
    ceiling: float | None = None

    @staticmethod
    def of(x: Term) -> "Affine":
        return Affine(((x, None),))

    @property
    def is_plain(self) -> bool:
        return self.shift is None and all(scale is None for _, scale in self.parts)

    @property
    def term(self) -> Term:
        first, *rest = (
            x if scale is None else ops.to(x, DType.float32) * scale for x, scale in self.parts
        )
        total = sum(rest, first)
        total = total if self.shift is None else total + self.shift
        total = ops.relu(total) if self.rectified else total
        return total if self.ceiling is None else ops.clamp(total, None, self.ceiling)

    def plus(self, other: "Affine") -> "Affine":
        a, b = (Affine.of(each.term) if each.rectified else each for each in (self, other))
        return Affine(a.parts + b.parts, b.shift).shifted(a.shift)

    def shifted(self, constant: Term | None) -> "Affine":
        if constant is None:
            return self
        if self.rectified:
            return Affine.of(self.term).shifted(constant)
        return self._replace(shift=constant if self.shift is None else self.shift + constant)

    def rounded(self, scale: Term, zero: int, dtype: DType) -> Term:
        """As the integers `q` of that type for which it is about `(q - zero) * scale`."""
        inverse = ops.reciprocal(scale)
        parts = tuple((x, inverse if own is None else own * inverse) for x, own in self.parts)
        shift = None if self.shift is None else self.shift * inverse
        if zero:
            shift = ops.to(zero, DType.float32) if shift is None else shift + zero
        high: Term | int = least(dtype) + LEVELS
        if self.ceiling is not None:
            high = ops.clamp(inverse * self.ceiling + zero, None, high)
        return to_integers(Affine(parts, shift).term, dtype, zero if self.rectified else None, high)


def least(dtype: DType) -> int:
    return -128 if dtype.is_signed else 0


def to_integers(
    x: Term, dtype: DType, low: int | None = None, high: Term | int | None = None
) -> Term:
    """Rounds ties to even, and saturates."""
    low = least(dtype) if low is None else low
    high = least(dtype) + LEVELS if high is None else high
    return ops.to(elementwise.round_(ops.minimum(ops.clamp(x, low), ops.to(high, x.dtype))), dtype)
