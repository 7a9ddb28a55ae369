"""Applies one operator to small arrays whose elements may be symbolic sizes."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from eggfuse.egraph.operators import indexing, reductions, sources
from eggfuse.egraph.term import Role, Term, flat
from eggfuse.runtime import dims
from eggfuse.runtime.dims import Dim, Expr, Undecided
from eggfuse.runtime.types import Array, DType

AtMost = Callable[[Dim, Dim], bool]

_FINEST_FRACTION = 2**10
_LARGEST_EXACT = 2**24  # of the integers in float32
_MOVES = (
    indexing.broadcast,
    indexing.concat,
    indexing.pad,
    indexing.permute,
    indexing.reshape,
    indexing.slice_,
)


@dataclass(frozen=True)
class _Fraction:
    """A float that is made from sizes, as in `floor(float(height) * 1.5)`."""

    above: Dim
    below: int = 1


def has_fractions(values: Array) -> bool:
    return values.dtype == object and any(isinstance(each, _Fraction) for each in values.flat)


def exact_ratio(number: float) -> tuple[int, int]:
    """Raises Undecided unless it is so short that its product with a size is not rounded."""
    if not abs(number) < _LARGEST_EXACT or number * _FINEST_FRACTION % 1:
        raise Undecided(f"a size times {number} is rounded")
    return float(number).as_integer_ratio()


def apply(term: Term, operands: Sequence[Array], at_most: AtMost) -> Array:
    """`at_most` settles comparisons. Raises Undecided if the result has no symbolic form."""
    values = [x.astype(object) for x in operands]
    result: Any
    if term.op is sources.full:
        size = term.attrs["value"]
        result = np.full(_static_shape(term), _cast(size, term.dtype, at_most), object)
    elif any(isinstance(each, Expr) for each in flat(term.attrs.values())):
        raise Undecided("an attribute is symbolic")
    elif term.op in _MOVES and term.op.meaning:
        result = term.op.meaning(*values, **term.attrs)
    elif term.op is indexing.gather and all(x.dtype != object for x in operands[1:]):
        assert term.op.meaning
        result = term.op.meaning(values[0], *operands[1:])
    elif term.op is reductions.reduce:
        combine = _elementwise(reductions.COMBINE[term.attrs["kind"]].name, term.dtype, at_most)
        result = values[0]
        for axis in term.attrs["axes"]:
            result = np.frompyfunc(combine, 2, 1).reduce(result, axis, keepdims=True)
    elif term.op.role is Role.ELEMENTWISE:
        compute = _elementwise(term.op.name, term.dtype, at_most)
        result = np.frompyfunc(compute, len(values), 1)(*values)
    else:
        raise Undecided(f"{term.op.name} of a size")
    array = np.asarray(result, object).reshape(_static_shape(term))
    if any(isinstance(each, Expr | _Fraction) for each in array.flat):
        return array
    try:
        return array.astype(term.dtype.numpy)
    except OverflowError:
        raise Undecided("a size overflows") from None


def _static_shape(term: Term) -> tuple[int, ...]:
    return tuple(map(int, term.shape))


def _elementwise(name: str, dtype: DType, at_most: AtMost) -> Callable[..., Any]:
    def compute(*scalars: Any) -> Any:
        if name == "where":
            return scalars[1] if scalars[0] else scalars[2]
        if name == "cast":
            return _cast(scalars[0], dtype, at_most)
        if any(isinstance(each, float | _Fraction) for each in scalars):
            return _on_fractions(name, at_most, *map(_fraction, scalars))
        return _on_integers(name, at_most, *scalars)

    return compute


def _on_integers(name: str, at_most: AtMost, a: Dim, b: Dim = 0) -> Any:
    match name:
        case "add" | "sub" | "mul":
            return getattr(operator, name)(a, b)
        case "neg" | "abs":
            return a if name == "abs" and at_most(0, a) else -a
        case "quotient" | "fmod" if at_most(0, a) and at_most(1, b):
            return a // b if name == "quotient" else a % b
        case "minimum" | "maximum":
            low, high = (b, a) if dims.at_most(b, a) or not at_most(a, b) else (a, b)
            return low if name == "minimum" else high
        case "le" | "lt":
            return at_most(a + (name == "lt"), b)
        case "eq" | "ne":
            differ = dims.at_most(a + 1, b) or dims.at_most(b + 1, a)
            return (not differ and at_most(a, b) and at_most(b, a)) == (name == "eq")
    raise Undecided(f"{name} of a size")


def _fraction(number: float | _Fraction) -> _Fraction:
    return number if isinstance(number, _Fraction) else _Fraction(*exact_ratio(number))


def _on_fractions(name: str, at_most: AtMost, a: _Fraction, b: _Fraction | None = None) -> Any:
    """Only a last division may round, and it never rounds across an integer."""
    if b is None and name in ("floor", "ceil"):
        return _Fraction((dims.floordiv if name == "floor" else dims.ceildiv)(a.above, a.below))
    if b is None or _FINEST_FRACTION % a.below or _FINEST_FRACTION % b.below:
        raise Undecided(f"{name} of a rounded size")
    match name:
        case "add" | "sub":
            above = getattr(operator, name)(a.above * b.below, b.above * a.below)
            result = _Fraction(above, a.below * b.below)
        case "mul":
            result = _Fraction(a.above * b.above, a.below * b.below)
        case "div" if isinstance(b.above, int) and b.above > 0:
            result = _Fraction(a.above * b.below, a.below * b.above)
        case _:
            raise Undecided(f"{name} of a size")
    if not (at_most(result.above, _LARGEST_EXACT) and at_most(-_LARGEST_EXACT, result.above)):
        raise Undecided("a float is too large to be exact")
    return result.above / result.below if isinstance(result.above, int) else result


def _cast(value: Any, dtype: DType, at_most: AtMost) -> Any:
    if not isinstance(value, Expr | _Fraction):
        return np.asarray(value).astype(dtype.numpy).item()
    if dtype in (DType.float32, DType.float64):
        return value if isinstance(value, _Fraction) else _Fraction(value)
    if isinstance(value, Expr) and dtype is DType.bool:
        return _on_integers("ne", at_most, value, 0)
    if dtype in (DType.int32, DType.int64):
        if isinstance(value, Expr):
            return value
        if at_most(0, value.above):
            return value.above // value.below
    raise Undecided(f"a size as {dtype}")
