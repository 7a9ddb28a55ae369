"""What formulas mean in z3: bit vectors that wrap, and floats as IEEE has them or as reals.

An operator that has no meaning here is an unknown function, so what is proved holds whatever it is.
"""

import functools
import math
import operator
import struct
from collections.abc import Callable
from typing import Any

import z3

from eggfuse.runtime.types import DType
from eggfuse.testing.proofs.formulas import FLOAT, INT, TRUTH, Formula, fraction_for

Table = dict[str, Callable[..., Any]]

# The bits of the exponent, and of the significand with its hidden one.
_FORMATS = {
    DType.float16: (5, 11),
    DType.bfloat16: (8, 8),
    DType.float32: (8, 24),
    DType.float64: (11, 53),
}
# Python's operations on floats are the tensor language's on float64.
_PYTHON = {"+": "add", "-": "sub", "*": "mul", "/": "div", "negated": "neg", "magnitude": "abs"}
_PYTHON |= {"<": "lt", "<=": "le", "==": "eq"}

_RING: Table = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "neg": operator.neg}
_EQUALITY: Table = {"eq": operator.eq, "ne": operator.ne}
_ORDER: Table = {
    "lt": operator.lt,
    "le": operator.le,
    "maximum": lambda a, b: z3.If(a < b, b, a),
    "minimum": lambda a, b: z3.If(b < a, b, a),
    "abs": lambda x: z3.If(x < 0, -x, x),
}
_BOOLS: Table = _EQUALITY | {
    "bitwise_and": z3.And,
    "bitwise_or": z3.Or,
    "bitwise_xor": z3.Xor,
    "bitwise_not": z3.Not,
    "lt": lambda a, b: z3.And(z3.Not(a), b),
    "le": z3.Implies,
}
_SIGNED: Table = _RING | _EQUALITY | _ORDER
_SIGNED |= {
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_not": operator.invert,
    "quotient": lambda a, b: z3.If(b == 0, b, a / b),
    "fmod": lambda a, b: z3.If(b == 0, b, z3.SRem(a, b)),
    "shift_left": lambda x, count: x << (count & (x.size() - 1)),
    "shift_right": lambda x, count: x >> (count & (x.size() - 1)),
}
_UNSIGNED: Table = _SIGNED | {
    "lt": z3.ULT,
    "le": z3.ULE,
    "maximum": lambda a, b: z3.If(z3.ULT(a, b), b, a),
    "minimum": lambda a, b: z3.If(z3.ULT(b, a), b, a),
    "abs": lambda x: x,
    "quotient": lambda a, b: z3.If(b == 0, b, z3.UDiv(a, b)),
    "fmod": lambda a, b: z3.If(b == 0, b, z3.URem(a, b)),
    "shift_right": lambda x, count: z3.LShR(x, count & (x.size() - 1)),
}
_REALS: Table = _RING | _EQUALITY | _ORDER
_REALS |= {
    "div": operator.truediv,
    "floor": lambda x: z3.ToReal(z3.ToInt(x)),
    "ceil": lambda x: -z3.ToReal(z3.ToInt(-x)),
}


def _rounded(compute: Callable[..., Any], mode: Callable[..., Any] = z3.RNE) -> Callable[..., Any]:
    return lambda *each: compute(mode(each[0].ctx), *each, ctx=each[0].ctx)


def _unrounded(compute: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *each: compute(*each, ctx=each[0].ctx)


_is_nan, _less, _same = map(_unrounded, (z3.fpIsNaN, z3.fpLT, z3.fpEQ))
_IEEE: Table = {
    "add": _rounded(z3.fpAdd),
    "sub": _rounded(z3.fpSub),
    "mul": _rounded(z3.fpMul),
    "div": _rounded(z3.fpDiv),
    "sqrt": _rounded(z3.fpSqrt),
    "floor": _rounded(z3.fpRoundToIntegral, z3.RTN),
    "ceil": _rounded(z3.fpRoundToIntegral, z3.RTP),
    "trunc": _rounded(z3.fpRoundToIntegral, z3.RTZ),
    "round": _rounded(z3.fpRoundToIntegral),
    "neg": _unrounded(z3.fpNeg),
    "abs": _unrounded(z3.fpAbs),
    "lt": _less,
    "le": _unrounded(z3.fpLEQ),
    "eq": _same,
    "ne": lambda a, b: z3.Not(_same(a, b)),
    "maximum": lambda a, b: z3.If(z3.Or(_less(a, b), _is_nan(b)), b, a),
    "minimum": lambda a, b: z3.If(z3.Or(_less(b, a), _is_nan(b)), b, a),
}


class Theory:
    """Translates formulas. All NaNs are one value, and the two zeros are two."""

    def __init__(self, context: Any, reals: bool) -> None:
        self._context, self._reals = context, reals
        self._made: dict[tuple[Formula, Any], Any] = {}

    def __call__(self, x: Any) -> Any:
        if not isinstance(x, Formula):
            if isinstance(x, float):
                return self._literal(x, DType.float64)
            return (z3.BoolVal if isinstance(x, bool) else z3.IntVal)(x, self._context)
        if (x, x.sort) not in self._made:
            self._made[x, x.sort] = self._translated(x)
        return self._made[x, x.sort]

    def number(self, found: Any, sort: Any) -> Any:
        """One of z3's values, as Python has it."""
        if z3.is_bool(found):
            return z3.is_true(found)
        if z3.is_bv(found):
            return found.as_signed_long() if sort.is_signed else found.as_long()
        if z3.is_int(found):
            return found.as_long()
        if z3.is_real(found):
            return float((found.approx() if z3.is_algebraic_value(found) else found).as_fraction())
        if found.isNaN():
            return math.nan
        bits = z3.fpToIEEEBV(self._resized(found, DType.float64), self._context)
        return struct.unpack("d", struct.pack("Q", z3.simplify(bits).as_long()))[0]

    def _sort(self, sort: Any) -> Any:
        if sort == INT:
            return z3.IntSort(self._context)
        if sort == TRUTH or sort is DType.bool:
            return z3.BoolSort(self._context)
        dtype = DType.float64 if sort == FLOAT else sort
        if not dtype.is_float:
            return z3.BitVecSort(8 * dtype.size, self._context)
        if self._reals:
            return z3.RealSort(self._context)
        return z3.FPSort(*_FORMATS[dtype], self._context)

    def _translated(self, x: Formula) -> Any:
        if not x.args:
            return z3.Const(str(x), self._sort(x.sort))
        match x.op:
            case "polynomial":
                return self._polynomial(x, self)
            case "literal":
                return self._literal(x.args[0], x.sort)
            case "scalar":
                return self._scalar(x.args[0], x.sort)
            case "float":
                return self._scalar(x.args[0], DType.float64)
            case "index":
                return self._index(x.args[0])
        operands = list(map(self, x.args))
        match x.op:
            case "floor_divide":
                return operands[0] / operands[1]
            case "zero":
                return operands[0] == 0
            case "natural":
                return operands[0] >= 0
            case "not":
                return z3.Not(*operands)
            case "and":
                return z3.And(*operands)
            case "select" | "where":
                return z3.If(*operands)
            case "retyped":  # over the reals, a cast between floats
                return operands[0]
            case "cast":
                return self._cast(operands[0], x.args[0].sort, x.sort)
        name = _PYTHON.get(x.op, x.op)
        dtype = DType.float64 if x.op in _PYTHON else x.args[0].sort
        if meaning := self._table(dtype).get(name):
            return meaning(*operands)
        if name == "copysign":  # it reads a NaN's sign, which z3 does not keep
            return self._unknown(f"copysign of {x.args[1]}", operands, x.sort)
        return self._unknown(f"{name}.{dtype}", operands, x.sort)

    def _table(self, dtype: DType) -> Table:
        if dtype.is_float:
            return _REALS if self._reals else _IEEE
        return _BOOLS if dtype is DType.bool else _SIGNED if dtype.is_signed else _UNSIGNED

    def _unknown(self, name: str, operands: list[Any], sort: Any) -> Any:
        return z3.Function(name, *[x.sort() for x in operands], self._sort(sort))(*operands)

    def _polynomial(self, x: Formula, leaf: Callable[[Any], Any]) -> Any:
        products = (
            functools.reduce(operator.mul, map(leaf, atoms if c == 1 and atoms else (c, *atoms)))
            for atoms, c in x.args
        )
        return functools.reduce(operator.add, products)

    def _index(self, element: Any) -> Any:
        """An element that is used as an index. Of that, only congruence is known."""
        if not isinstance(element, Formula) or element.sort in (INT, TRUTH):
            return self(element)
        if element.op == "literal" and element.sort is DType.int64:
            return self(element.args[0])
        if element.op in ("literal", "reduce") or not element.args or element.sort == FLOAT:
            return z3.Int(f"index {element}", self._context)
        if element.op == "read":
            return self._unknown(f"at {element.args[0]}", list(map(self, element.args[1:])), INT)
        operands = list(map(self._index, element.args))
        if element.op == "select":
            return z3.If(*operands)
        return self._unknown(f"index {element.partition('(')[0]}", operands, INT)

    def _literal(self, value: Any, dtype: DType) -> Any:
        if dtype is DType.bool:
            return z3.BoolVal(value, self._context)
        if not dtype.is_float:
            return z3.BitVecVal(value, 8 * dtype.size, self._context)
        if not self._reals:
            bits = z3.BitVecVal(struct.unpack("Q", struct.pack("d", value))[0], 64, self._context)
            wide = z3.fpBVToFP(bits, self._sort(DType.float64), self._context)
            return z3.simplify(self._resized(wide, dtype))
        if math.isfinite(value):
            return z3.RealVal(str(fraction_for(value, dtype)), self._context)
        return z3.Real(str(value), self._context)

    def _scalar(self, number: Any, dtype: DType) -> Any:
        if number.sort == FLOAT and dtype.is_float and self._reals:
            return self(number)
        if number.sort == FLOAT:
            return self._cast(self(number), DType.float64, dtype)
        if dtype is DType.bool:
            return self(number) != 0
        if dtype.is_float and self._reals:
            return z3.ToReal(self(number))
        if dtype.is_float:
            return self._cast(self._scalar(number, DType.int64), DType.int64, dtype)
        if number.op == "polynomial":  # wrapping commutes with sums and products
            return self._polynomial(
                number,
                lambda x: (self._scalar if isinstance(x, Formula) else self._literal)(x, dtype),
            )
        return z3.Int2BV(self(number), 8 * dtype.size)

    def _resized(self, x: Any, dtype: DType) -> Any:
        sort = z3.FPSort(*_FORMATS[dtype], self._context)
        return x if x.sort() == sort else z3.fpFPToFP(z3.RNE(self._context), x, sort, self._context)

    def _cast(self, x: Any, source: DType, dtype: DType) -> Any:
        context = self._context
        if source is dtype:
            return x
        if dtype is DType.bool:
            return self._table(source)["ne"](x, self._literal(0, source))
        if source is DType.bool:
            return z3.If(x, self._literal(1, dtype), self._literal(0, dtype))
        if not source.is_float and not dtype.is_float:
            more = 8 * (dtype.size - source.size)
            if more <= 0:
                return z3.Extract(8 * dtype.size - 1, 0, x)
            return (z3.SignExt if source.is_signed else z3.ZeroExt)(more, x)
        if self._reals:
            if source.is_float and dtype.is_float and dtype.size > source.size:
                return x
            return self._unknown(f"{source} to {dtype}", [x], dtype)
        if dtype.is_half and source is not DType.float32:
            return self._resized(self._cast(x, source, DType.float32), dtype)
        if not source.is_float:
            convert = z3.fpSignedToFP if source.is_signed else z3.fpUnsignedToFP
            return convert(z3.RNE(context), x, self._sort(dtype), context)
        if dtype.is_float:
            return self._resized(x, dtype)
        # Out of range, the result is the machine's affair, and z3 assumes nothing of it.
        through = DType.int64 if dtype.size == 8 else DType.int32
        whole = z3.fpToSBV(z3.RTZ(context), x, self._sort(through), context)
        return self._cast(whole, through, dtype)
