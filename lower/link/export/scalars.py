"""Loop IR values with Python's operators, and arithmetic in pairs of floats for extra precision."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from fractions import Fraction

from eggfuse.lower.ir.builder import Builder
from eggfuse.lower.ir.code import Value
from eggfuse.runtime.types import DType


def _operator(opcode: str, reflected: bool = False) -> Callable[[Scalar, Scalar | float], Scalar]:
    def apply(x: Scalar, y: Scalar | float) -> Scalar:
        return x.like(y).op(opcode, x) if reflected else x.op(opcode, y)

    return apply


@dataclass(frozen=True, eq=False)
class Scalar:
    b: Builder
    value: Value

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("mul")
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", reflected=True)
    __le__, __ge__ = _operator("le"), _operator("le", reflected=True)
    __and__, __or__ = _operator("and"), _operator("or")
    __lshift__, __rshift__ = _operator("shift_left"), _operator("shift_right")
    equals, differs, with_sign_of = _operator("eq"), _operator("ne"), _operator("copysign")

    def __neg__(self) -> Scalar:
        return self.op("negate")

    def __abs__(self) -> Scalar:
        return self.op("fabs")

    def op(self, opcode: str, *others: Scalar | float) -> Scalar:
        return Scalar(self.b, self.b.op(opcode, self.value, *(self.like(x).value for x in others)))

    def like(self, number: Scalar | float) -> Scalar:
        if isinstance(number, Scalar):
            return number
        return Scalar(self.b, self.b.constant(number, self.value.dtype))

    def unless(self, condition: Scalar, other: Scalar | float) -> Scalar:
        return Scalar(self.b, self.b.select(condition.value, self.like(other).value, self.value))

    def clamped(self, low: float, high: float) -> Scalar:
        """NaN stays."""
        return self.unless(self < low, low).unless(self > high, high)

    def to(self, dtype: DType) -> Scalar:
        return Scalar(self.b, self.b.convert(self.value, dtype))

    def bits(self, dtype: DType = DType.int64) -> Scalar:
        return Scalar(self.b, self.b.bits(self.value, dtype))

    def polynomial(self, coefficients: Iterable[float]) -> Scalar:
        """The constant comes first. Odd and even terms are summed apart, which halves the wait."""
        found, square, halves = list(coefficients), self * self, []
        for *others, last in (found[::2], found[1::2]):
            halves.append(self.like(last))
            for coefficient in reversed(others):
                halves[-1] = halves[-1] * square + coefficient
        return halves[0] + halves[1] * self


Pair = tuple[Scalar, Scalar]  # their sum, of which the second is what rounding the first lost


def pair(like: Scalar, number: Fraction) -> Pair:
    return like.like(float(number)), like.like(float(number - Fraction(float(number))))


def exact_sum(x: Scalar, y: Scalar) -> Pair:
    total = x + y
    part = total - x
    return total, (x - (total - part)) + (y - part)


def exact_product(x: Scalar, y: Scalar) -> Pair:
    """Dekker's, since the CPU may have no fused multiply-add."""

    def halves(whole: Scalar) -> Pair:
        scaled = whole * (2.0**27 + 1)
        high = scaled - (scaled - whole)
        return high, whole - high

    (a, b), (c, d), product = halves(x), halves(y), x * y
    return product, (((a * c - product) + a * d) + b * c) + b * d


def add(x: Pair, y: Pair) -> Pair:
    total, lost = exact_sum(x[0], y[0])
    return exact_sum(total, lost + x[1] + y[1])


def multiply(x: Pair, y: Pair) -> Pair:
    product, lost = exact_product(x[0], y[0])
    return product, lost + (x[0] * y[1] + x[1] * y[0])
