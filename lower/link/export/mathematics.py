"""The functions of libm that kernels call, so that an exported model links with libc alone.

Each reduces its argument and sums a Taylor series, in float64. The float32 ones round that result.
"""

import dataclasses
import decimal
import inspect
import math
from collections.abc import Callable, Collection
from fractions import Fraction
from math import factorial, inf, nan

import numpy as np

from eggfuse.lower.ir.builder import Builder
from eggfuse.lower.ir.code import Function, Type
from eggfuse.lower.link.export import scalars
from eggfuse.lower.link.export.linkage import Constants
from eggfuse.lower.link.export.scalars import Pair, Scalar, exact_product, exact_sum, multiply, pair
from eggfuse.lower.link.thread_pool import WORDS
from eggfuse.runtime.types import DType

_LN2, _LN10 = (Fraction(decimal.Context(50).ln(base)) for base in (2, 10))
_LN2_HEAD = math.floor(_LN2 * 2**32) / 2**32  # so that its product with an exponent is exact
_LN2_TAIL = float(_LN2 - Fraction(_LN2_HEAD))
_ROUNDER = 1.5 * 2.0**52  # adding it leaves the nearest integer in the low bits
_BIAS, _FRACTION_BITS = 1023, 52
_LIMB, _LIMBS, _PADDING = 28, 7, 2  # 2/pi is read in limbs of so many bits, after some of zeros
_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)


def functions(wanted: Collection[str], constants: Constants) -> list[Function]:
    """Those among the names that are libm's."""
    found = []
    for name in sorted(wanted):
        dtype, stem = (DType.float64, name) if name in NAMES else (DType.float32, name[:-1])
        if name in NAMES or (stem in NAMES and name.endswith("f")):
            b = Builder(name)
            write: Callable[..., Scalar] = getattr(_Library(b, constants, dtype), stem)
            given = [
                Scalar(b, b.parameter(Type(dtype))) for _ in inspect.signature(write).parameters
            ]
            b.effect("return", write(*(x.to(DType.float64) for x in given)).to(dtype).value)
            found.append(dataclasses.replace(b.function(), returns=Type(dtype)))
    return found


class _Library:
    """Each public method is the function of that name, for results of one type."""

    def __init__(self, b: Builder, constants: Constants, dtype: DType) -> None:
        self._b, self._constants, self._dtype = b, constants, dtype

    def exp(self, x: Scalar) -> Scalar:
        return _exp((x, x.like(0)))

    def exp2(self, x: Scalar) -> Scalar:
        return _exp(multiply((x.clamped(-1100, 1100), x.like(0)), pair(x, _LN2)))

    def expm1(self, x: Scalar) -> Scalar:
        exponent, linear, rest = _exp_reduced((x.clamped(-40, 40), x.like(0)))
        scale = _two_to(exponent)
        near = (scale - 1 + scale * linear) + scale * rest
        return near.unless(x > 40, self.exp(x)).unless(x.equals(0), x)

    def log(self, x: Scalar) -> Scalar:
        exponent, rest = _log_reduced(x)
        return _or_log_limit(exponent * _LN2_HEAD + (rest + exponent * _LN2_TAIL), x)

    def log2(self, x: Scalar) -> Scalar:
        exponent, rest = _log_reduced(x)
        return _or_log_limit(exponent + rest * float(1 / _LN2), x)

    def log10(self, x: Scalar) -> Scalar:
        high, low = multiply(_log_pair(x), pair(x, 1 / _LN10))
        return _or_log_limit(high + low, x)

    def log1p(self, x: Scalar) -> Scalar:
        whole, lost = exact_sum(x, x.like(1))
        correction = (lost / whole).unless(whole.equals(0) | whole.equals(inf), 0)
        return (self.log(whole) + correction).unless(whole.equals(1), x)

    def pow(self, x: Scalar, y: Scalar) -> Scalar:
        size = abs(x)
        power = self.log(size) * y, x.like(0)
        if self._dtype is DType.float64:
            high, low = multiply(_log_pair(size), (y, x.like(0)))
            is_finite = abs(power[0]) < 1000
            power = power[0].unless(is_finite, high), power[1].unless(is_finite, low)
        whole = y.clamped(-(2.0**53), 2.0**53)
        integer = whole.unless(y.differs(y), 0).to(DType.int64)
        is_fraction = integer.to(DType.float64).differs(whole)
        result = _exp(power).unless(size.equals(1) & y.equals(y), 1)
        result = result.unless((integer & 1).equals(1), result.with_sign_of(x))
        result = result.unless(is_fraction & size.equals(inf), abs(result))
        result = result.unless(is_fraction & size.equals(0), abs(result))
        result = result.unless(is_fraction & (x < 0) & (x > -inf), nan)
        return result.unless(y.equals(0) | x.equals(1), 1)

    def sinh(self, x: Scalar) -> Scalar:
        grown = self.expm1(abs(x))
        return ((grown + grown / (grown + 1)) / 2).unless(abs(x) > 30, self.cosh(x)).with_sign_of(x)

    def cosh(self, x: Scalar) -> Scalar:
        high, low = exact_sum(abs(x).clamped(0, 1000), x.like(-_LN2_HEAD))
        half = _exp(exact_sum(high, low - _LN2_TAIL))  # which is finite for longer than exp is
        return half + 0.25 / half

    def tanh(self, x: Scalar) -> Scalar:
        grown = self.expm1(2 * abs(x).clamped(0, 20))
        return (grown / (grown + 2)).with_sign_of(x)

    def asinh(self, x: Scalar) -> Scalar:
        near = self.log1p(abs(x) + x * x / (1 + (1 + x * x).op("sqrt")))
        return near.unless(abs(x) > 2.0**28, self.log(abs(x)) + float(_LN2)).with_sign_of(x)

    def acosh(self, x: Scalar) -> Scalar:
        near = self.log1p((x - 1) + ((x - 1) * (x + 1)).op("sqrt"))
        return near.unless(x > 2.0**28, self.log(x) + float(_LN2)).unless(x < 1, nan)

    def atanh(self, x: Scalar) -> Scalar:
        return (self.log1p(2 * abs(x) / (1 - abs(x))) / 2).with_sign_of(x).unless(abs(x) > 1, nan)

    def sin(self, x: Scalar) -> Scalar:
        return _turned(*self._quadrant(abs(x))) * x.like(1).with_sign_of(x)

    def cos(self, x: Scalar) -> Scalar:
        quadrant, rest = self._quadrant(abs(x))
        return _turned(quadrant + 1, rest)

    def tan(self, x: Scalar) -> Scalar:
        quadrant, rest = self._quadrant(abs(x))
        return _turned(quadrant, rest) / _turned(quadrant + 1, rest) * x.like(1).with_sign_of(x)

    def atan2(self, y: Scalar, x: Scalar) -> Scalar:
        is_steep = abs(y) > abs(x)
        slope = abs(y.unless(is_steep, x) / x.unless(is_steep, y))
        slope = slope.unless(abs(x).equals(abs(y)), x.like(1).unless(x.equals(0), 0))
        is_far = slope > 0.5
        small = slope.unless(is_far, (slope - 1) / (slope + 1))
        series = (small * small).polynomial((-1) ** n / (2 * n + 1) for n in range(1, 27))
        angle = small + small * small * small * series
        angle = angle.unless(is_far, angle + math.pi / 4)
        angle = angle.unless(is_steep, math.pi / 2 - angle)
        return angle.unless(x.bits() < 0, math.pi - angle).with_sign_of(y)

    def atan(self, x: Scalar) -> Scalar:
        return self.atan2(x, x.like(1))

    def asin(self, x: Scalar) -> Scalar:
        return self.atan2(x, ((1 - x) * (1 + x)).op("sqrt"))

    def acos(self, x: Scalar) -> Scalar:
        return self.atan2(((1 - x) * (1 + x)).op("sqrt"), x)

    def hypot(self, x: Scalar, y: Scalar) -> Scalar:
        rough = abs(x) + abs(y)
        scale = x.like(1).unless(rough > 2.0**500, 2.0**-600).unless(rough < 2.0**-400, 2.0**600)
        root = ((x * scale) * (x * scale) + (y * scale) * (y * scale)).op("sqrt")
        return (root / scale).unless(abs(x).equals(inf) | abs(y).equals(inf), inf)

    def erf(self, x: Scalar) -> Scalar:
        return _erf_series(x).unless(abs(x) > 1, (1 - self._erfc_tail(abs(x))).with_sign_of(x))

    def erfc(self, x: Scalar) -> Scalar:
        tail = self._erfc_tail(abs(x))
        return (1 - _erf_series(x)).unless(x > 1, tail).unless(x < -1, 2 - tail)

    def lgamma(self, x: Scalar) -> Scalar:
        size = abs(x)
        whole = (size + 2.0**52) - 2.0**52
        sine = _turned(x.bits().like(0), math.pi * (size - whole) / 2)
        sine = 2 * sine * _turned(x.bits().like(1), math.pi * (size - whole) / 2)
        positive = self._lgamma_positive(size)
        reflected = self.log(math.pi / abs(sine)) - self.log(size) - positive
        result = positive.unless(x < -(2.0**-60), reflected)
        return result.unless((x <= -(2.0**52)) | size.equals(inf), inf)

    def fmod(self, x: Scalar, y: Scalar) -> Scalar:
        """Long division, in which every step is exact."""
        b, is_defined = self._b, (abs(x) < inf) & (abs(y) > 0)
        rest, step = b.variable(abs(x).value), b.variable(abs(y).value)
        for _ in b.only_if(is_defined.value):
            with b.repeat():
                doubled = 2 * Scalar(b, step.get())
                b.break_if((doubled > abs(x)).value)
                step.set(doubled.value)
            with b.repeat():
                left, part = Scalar(b, rest.get()), Scalar(b, step.get())
                rest.set(left.unless(part <= left, left - part).value)
                b.break_if(part.equals(abs(y)).value)
                step.set((part / 2).value)
        return x.like(nan).unless(is_defined, Scalar(b, rest.get()).with_sign_of(x))

    def nextafter(self, x: Scalar, y: Scalar) -> Scalar:
        integer = DType.int64 if self._dtype is DType.float64 else DType.int32
        bits = x.to(self._dtype).bits(integer)
        outwards = ((x > 0) & (y > x)) | ((x < 0) & (y < x)) | x.equals(0)
        moved = (bits - 1).unless(outwards, bits + 1).bits(self._dtype).to(DType.float64)
        moved = moved.with_sign_of(x.unless(x.equals(0), y))
        return moved.unless(x.equals(y), y).unless(x.differs(x) | y.differs(y), nan)

    def _quadrant(self, x: Scalar) -> tuple[Scalar, Scalar]:
        """Payne and Hanek's reduction: the significand times those bits of 2/pi that matter."""
        b, mask = self._b, (1 << _LIMB) - 1
        table, bits = self._constants.address(b, _two_over_pi(), WORDS), x.unless(x < 0.5, 1).bits()
        significand = bits & (1 << _FRACTION_BITS) - 1 | 1 << _FRACTION_BITS
        first = (bits >> _FRACTION_BITS & 0x7FF) + (_PADDING * _LIMB - _BIAS - _FRACTION_BITS - 2)
        start, shift = b.name(first.op("udiv", _LIMB).value, 0, None), first.op("rest", _LIMB)
        window = [
            Scalar(b, b.load(table, start + n)) >> _LIMB - shift & mask for n in range(_LIMBS)
        ]
        carry, limbs = bits.like(0), list[Scalar]()
        for limb, after in zip(reversed(window), [carry, *reversed(window)], strict=False):
            column = (significand & mask) * limb + (significand >> _LIMB) * after + carry
            carry = column >> _LIMB
            limbs.insert(0, column & mask)
        quadrant = (limbs[0] + (1 << _LIMB - 3)) >> _LIMB - 2
        turns = (limbs[0] - (quadrant << _LIMB - 2)).to(DType.float64)
        for place, limb in enumerate(limbs[1:], 1):
            turns += limb.to(DType.float64) * 2.0 ** (-_LIMB * place)
        rest = turns * (math.pi / 2 ** (_LIMB - 1)) + (x - x)  # NaN, unless x is finite
        return quadrant.unless(x < 0.5, 0), rest.unless(x < 0.5, x)

    def _erfc_tail(self, x: Scalar) -> Scalar:
        """Laplace's continued fraction, from 1 up. It needs fewer terms the larger x is."""
        b, x = self._b, x.clamped(1, 30)
        depth = (12 + 220 / (x * x)).unless(x.differs(x), 0).to(DType.int64)
        count, below = b.name(depth.value, 0, None), b.variable(x.value)
        for step in b.range(count):
            above = Scalar(b, b.index(count - step)).to(DType.float64) / 2
            below.set((x + above / Scalar(b, below.get())).value)
        return _exp(exact_product(-x, x)) / (math.sqrt(math.pi) * Scalar(b, below.get()))

    def _lgamma_positive(self, x: Scalar) -> Scalar:
        """A series about 2, which smaller arguments are stepped to; Stirling's for the rest."""
        steps = (x + _ROUNDER) - _ROUNDER
        offset, product = x - steps, x.like(1)
        for factor in range(2, 13):
            product = product.unless(steps > factor, product * (offset + factor))
        coefficients = [(-1) ** n * _zeta_less_one(n) / n for n in range(2, 30)]
        near = offset * offset.polynomial([1 - np.euler_gamma, *coefficients])
        near -= self.log1p(offset).unless(steps > 1, -self.log(product))
        near -= self.log(x).unless(steps > 0, 0)
        tail = (1 / (x * x)).polynomial(_STIRLING) / x + (math.log(2 * math.pi) - 1) / 2
        return near.unless(x > 13, (x - 0.5) * (self.log(x) - 1) + tail)


NAMES = frozenset(name for name in vars(_Library) if not name.startswith("_"))


def _two_to(exponent: Scalar) -> Scalar:
    return (exponent + _BIAS << _FRACTION_BITS).bits(DType.float64)


def _exp_reduced(x: Pair) -> tuple[Scalar, Scalar, Scalar]:
    """`exp(x)` is `2**exponent * (1 + linear + rest)`."""
    shifted = x[0] * float(1 / _LN2) + _ROUNDER
    whole = shifted - _ROUNDER
    linear, lost = exact_sum(x[0] - whole * _LN2_HEAD, x[1] - whole * _LN2_TAIL)
    rest = linear * linear * linear.polynomial(1 / factorial(n) for n in range(2, 15))
    return shifted.bits() - shifted.like(_ROUNDER).bits(), linear, rest + lost * (1 + linear)


def _exp(x: Pair) -> Scalar:
    exponent, linear, rest = _exp_reduced((x[0].clamped(-750, 750), x[1]))
    high, low = exact_sum(linear.like(1), linear)
    return (high + (low + rest)) * _two_to(exponent >> 1) * _two_to(exponent - (exponent >> 1))


def _split(x: Scalar) -> tuple[Scalar, Scalar]:
    """An exponent, and a significand within a factor of root 2 of 1."""
    is_tiny = x < 2.0**-1000
    bits = x.unless(is_tiny, x * 2.0**64).bits()
    exponent = bits - x.like(math.sqrt(0.5)).bits() >> _FRACTION_BITS
    significand = (bits - (exponent << _FRACTION_BITS)).bits(DType.float64)
    return exponent.unless(is_tiny, exponent - 64).to(DType.float64), significand


def _log_reduced(x: Scalar) -> tuple[Scalar, Scalar]:
    """The exponent, and the significand's logarithm, which is `2 * atanh(ratio)`."""
    exponent, significand = _split(x)
    excess = significand - 1
    ratio = excess / (significand + 1)
    series = ratio * ratio * (ratio * ratio).polynomial(2 / n for n in range(3, 25, 2))
    return exponent, excess - ratio * (excess - series)


def _log_pair(x: Scalar) -> Pair:
    exponent, significand = _split(x)
    below = exact_sum(significand, x.like(1))
    high = (significand - 1) / below[0]
    back = multiply((high, x.like(0)), below)
    ratio = high, (significand - 1 - back[0] - back[1]) / below[0]
    square = multiply(ratio, ratio)
    series = square[0] * square[0].polynomial(2 / n for n in range(5, 29, 2)), x.like(0)
    series = multiply(square, scalars.add(pair(x, Fraction(2, 3)), series))
    rest = multiply(ratio, scalars.add(pair(x, Fraction(2)), series))
    return scalars.add((exponent * _LN2_HEAD, exponent * _LN2_TAIL), rest)


def _or_log_limit(result: Scalar, x: Scalar) -> Scalar:
    return x.unless(x < inf, result).unless(x.equals(0), -inf).unless(x < 0, nan)


def _turned(quadrant: Scalar, x: Scalar) -> Scalar:
    """The sine of x and that many right angles."""
    square = x * x
    odd = square.polynomial((-1) ** n / factorial(2 * n + 1) for n in range(1, 9))
    even = square.polynomial((-1) ** n / factorial(2 * n) for n in range(1, 10))
    size = (x + x * square * odd).unless((quadrant & 1).equals(1), 1 + square * even)
    return size.unless((quadrant & 2).equals(2), -size)


def _erf_series(x: Scalar) -> Scalar:
    terms = ((-1) ** n / factorial(n) / (2 * n + 1) * 2 / math.sqrt(math.pi) for n in range(19))
    return x * (x * x).polynomial(terms)


def _zeta_less_one(n: int, last: int = 200) -> float:
    """By Euler and Maclaurin's sum."""
    tail = last / (n - 1) + 1 / 2 + n / 12 / last - n * (n + 1) * (n + 2) / 720 / last**3
    return math.fsum([*(k**-n for k in range(2, last)), tail * last**-n])


def _two_over_pi() -> np.typing.NDArray[np.int64]:
    """Each word holds a limb and the next. Pi is from Machin's formula, in fixed point."""
    count = (_BIAS + 1) // _LIMB + _LIMBS + _PADDING + 1
    one = 1 << _LIMB * (count + 2)

    def arctangent(of: int) -> int:
        terms = range(1, _LIMB * count // 2, 2)
        return sum((-1) ** (n // 2) * (one // of**n // n) for n in terms)

    fraction = (2 * one << _LIMB * (count - _PADDING)) // (16 * arctangent(5) - 4 * arctangent(239))
    shifts = (_LIMB * (count - 2 - word) for word in range(count - 1))
    return np.array([fraction >> shift & (1 << 2 * _LIMB) - 1 for shift in shifts], np.int64)
