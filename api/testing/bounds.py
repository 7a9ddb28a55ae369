"""Encloses every result that a correct evaluation of a term may give.

Each operator is computed in float64 on the ends of its operands' intervals, then widened by the
rounding that it is allowed: a few units in the last place, or for a sum, an amount that follows
the size and number of its terms. Two terms agree where their intervals meet.
"""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from eggfuse.egraph.operators import contractions, elementwise, indexing
from eggfuse.egraph.term import Role, Stage, Term, in_order
from eggfuse.runtime.types import Array, DType, Kind

_SELECTING = {"neg", "abs", "maximum", "minimum", "floor", "ceil", "trunc", "round", "fmod"}
_SELECTING |= {"where", "cast", "copysign"}
_CORRECTLY_ROUNDED = {"add", "sub", "mul", "div", "sqrt", "cast"}
_CONTINUING = (elementwise.add, elementwise.sub, elementwise.cast)  # a half product ends in a cast
_FUNCTION_ULPS = 8
_FLOAT_INFO: Any = ml_dtypes.finfo
LIMITS = {dtype: _FLOAT_INFO(dtype.numpy) for dtype in DType if dtype.is_float}


class Bounds(NamedTuple):
    """Floats are held as float64. NaN at both ends is NaN; at the high end alone, anything."""

    low: Array
    high: Array

    @staticmethod
    def at(value: Any) -> "Bounds":
        if isinstance(value, np.ndarray | np.generic):
            value = np.asarray(value, np.float64 if value.dtype.kind in "fV" else None)
        return Bounds(value, value)

    @property
    def is_point(self) -> bool:
        return self.low is self.high

    @property
    def free(self) -> Array:
        """Where nothing is promised."""
        if self.low.dtype.kind == "f":
            return np.asarray(np.isnan(self.high) & ~np.isnan(self.low))
        return np.asarray(self.low != self.high)

    @property
    def size(self) -> Array:
        return np.asarray(np.maximum(np.abs(self.low), np.abs(self.high)))

    def widened(self, slack: Any) -> "Bounds":
        if self.low.dtype.kind != "f":
            return self
        slack = np.where(np.isfinite(slack), slack, 0)
        return Bounds(self.low - slack, np.where(slack > 0, self.high + slack, self.high))

    def rounded(self, dtype: DType) -> "Bounds":
        with np.errstate(all="ignore"):
            if self.is_point:
                return Bounds.at(self.low.astype(dtype.numpy))
            low, high = (np.asarray(end).astype(dtype.numpy).astype(np.float64) for end in self)
        return Bounds(low, high).freed((low != high) & (np.isinf(low) | np.isinf(high)))

    def freed(self, where: Any) -> "Bounds":
        if not np.any(where):
            return self
        dtype = self.low.dtype
        ends: Any = (0, math.nan) if dtype.kind == "f" else (False, True)
        if dtype.kind in "iu":
            ends = np.iinfo(dtype).min, np.iinfo(dtype).max
        return Bounds(*(np.where(where, end, old) for end, old in zip(ends, self, strict=True)))


@dataclass(frozen=True)
class Leeway:
    """What an evaluation may do. Without `rounds`, it may only reorder the terms of a sum."""

    rounds: bool = True
    assumes_finite: bool = False
    loose_casts: frozenset[DType] = frozenset()  # casts to these are rounding, like any other
    splits_a_sum: bool = False  # sums and additions are parts of one sum, which rounds at its end
    regroups: bool = False  # any run of arithmetic may be regrouped, as a contraction's terms may
    multiple: int = 1  # of the rounding that each operator is usually allowed


def enclose(
    roots: Iterable[Term], given: Mapping[Term, Bounds], leeway: Leeway
) -> dict[Term, Bounds]:
    """The bounds of `roots`, and of all that they are computed from."""
    spelled: dict[Term, Term] = {}

    def needs(term: Term) -> Sequence[Term]:
        if term in given:
            return ()
        # Spelled as sums of products, contractions are the same to the bit however written.
        by_products = term.op.role is Role.CONTRACTION and not leeway.rounds
        if term.op.definition and (by_products or not term.op.meaning):
            return (spelled.setdefault(term, term.defined()),)
        return term.operands

    known, order = dict(given), in_order(roots, needs)
    parts = _parts_of_contractions(order) if leeway.rounds else set()
    if leeway.regroups:
        parts |= {x for x in regrouped(order) if x.op.role is Role.ELEMENTWISE}
    halves = _half_products(order) if leeway.regroups else {}
    with np.errstate(all="ignore"):
        for term in order:
            if term in spelled:
                known[term] = known[spelled[term]]
            elif term not in known:
                operands = [known[each] for each in term.operands]
                known[term] = found = _apply(term, operands, leeway)
                if term in halves:
                    sizes = _on_floats(term, operands, lambda x: x.size)
                    known[term] = found.widened(float(LIMITS[halves[term]].eps) * sizes)
                if term in parts:  # inside one sum, this overflow could cancel
                    was_finite = np.isfinite(sum(each.size / 2 for each in operands))
                    if term.op is elementwise.div:  # a pole is no overflow
                        was_finite = was_finite & (operands[1].size > 0)
                    known[term] = found = found.freed(np.isinf(found.low) & was_finite)
                if leeway.regroups and _adds_products(term):
                    known[term] = _with_either_zero(found)
    return known


def _parts_of_contractions(order: Sequence[Term]) -> set[Term]:
    """The sums and constant scalings that regrouping may move inside a contraction."""
    products = {x for x in order if x.op.role is Role.CONTRACTION and x.dtype.is_float}
    inputs, parts = {x.operands[0] for x in products}, set(products)
    for term in order:
        if term.op is elementwise.mul:
            pairs = itertools.permutations(term.operands)
            if any(by.is_constant and (x in parts or x in inputs) for x, by in pairs):
                parts.add(term)
        elif term.op in _CONTINUING and term.dtype.is_float and parts.intersection(term.operands):
            parts.add(term)
    return parts - products


def _half_products(order: Sequence[Term]) -> dict[Term, DType]:
    """The contractions of a half type, which accumulate in float32. Each term may still round."""
    found = {}
    for term in order:
        if term.op is elementwise.cast and term.dtype.is_half:
            for x in in_order(term.operands, lambda x: x.operands * (x.op is elementwise.add)):
                source = _down_to_value(x)[-1]
                if source.op.role is Role.CONTRACTION:
                    paths = map(_down_to_value, source.operands)
                    if all(any(x.dtype is term.dtype for x in path) for path in paths):
                        found[source] = term.dtype
    return found


def is_product(term: Term) -> bool:
    return term.op in (elementwise.mul, elementwise.div) or term.op.role is Role.CONTRACTION


def regrouped(order: Sequence[Term]) -> set[Term]:
    """The floating-point arithmetic that reads, or is read by, more. Casts between are included."""
    found = set()
    for term in filter(_is_arithmetic, order):
        for operand in term.operands:
            *between, source = _down_to_value(operand)
            if _is_arithmetic(source):
                found |= {term, source, *(x for x in between if x.op is elementwise.cast)}
    return found


def _is_arithmetic(term: Term) -> bool:
    adds = term.op in (elementwise.add, elementwise.sub) or is_sum(term)
    return term.dtype.is_float and (adds or is_product(term))


def _down_to_value(term: Term) -> list[Term]:
    """Through what only moves a float, or changes its sign or its width."""
    path = [term]
    while term.operands and term.operands[0].dtype.is_float:
        if term.op.role is not Role.VIEW and term.op not in (elementwise.cast, elementwise.neg):
            break
        path.append(term := term.operands[0])
    return path


def _adds_products(term: Term) -> bool:
    """As a contraction does, in which the sign of a zero depends on the order."""
    if term.op not in (elementwise.add, elementwise.sub) or not term.dtype.is_float:
        return False
    sides = [_down_to_value(each)[-1] for each in term.operands]
    return any(map(is_product, sides)) and all(x.stage > Stage.LITERAL for x in sides)


def _with_either_zero(bounds: Bounds) -> Bounds:
    low, high = bounds
    return Bounds(np.where(low == 0, -0.0, low), np.where(high == 0, 0.0, high))


def apart(a: Bounds, b: Bounds, signed_zeros: bool = True) -> Array:
    """Where no value lies within both."""
    if a.low.dtype.kind != "f":
        return np.asarray((a.low != b.low) & ~a.free & ~b.free)
    order = _ranks if signed_zeros else np.asarray
    disjoint = (order(a.low) > order(b.high)) | (order(b.low) > order(a.high))
    nan_a, nan_b = np.isnan(a.low), np.isnan(b.low)
    return np.asarray(np.where(nan_a | nan_b, nan_a != nan_b, disjoint) & ~a.free & ~b.free)


def telling(bounds: Bounds) -> Array:
    """Where the interval is narrow enough that agreeing with it shows something."""
    if bounds.low.dtype.kind != "f":
        return ~bounds.free
    with np.errstate(all="ignore"):
        return np.asarray(bounds.high - bounds.low <= 0.05 * bounds.size + 1e-6)


def is_sum(term: Term) -> bool:
    return term.op.role is Role.CONTRACTION or term.attrs.get("kind") == "sum"


def _ranks(values: Array) -> Array:
    """Integers in the order of the floats, with -0.0 below 0.0. It is its own inverse."""
    bits = np.asarray(values).view(np.int64)
    return np.asarray(bits ^ ((bits >> 63) & (2**63 - 1)))


def _hull(samples: Sequence[Any]) -> Bounds:
    if len(samples) == 1:
        return Bounds.at(np.asarray(samples[0]))
    stack = Bounds.at(np.stack(samples)).low
    if stack.dtype.kind != "f":
        return Bounds.at(stack[0]).freed((stack != stack[0]).any(0))
    ranks, nans = _ranks(stack), np.isnan(stack)
    low, high = (_ranks(end).view(np.float64) for end in (ranks.min(0), ranks.max(0)))
    return Bounds(low, high).freed(nans.any(0) & ~nans.all(0))


def _apply(term: Term, operands: Sequence[Bounds], leeway: Leeway) -> Bounds:
    if term.op.role >= Role.CONTROL:
        return _foreign(term, operands)
    if term.op.role is Role.ELEMENTWISE:
        found = _elementwise(term, operands, leeway)
    elif not term.dtype.is_float:
        found = _discrete(term, operands)
    elif term.op.role is Role.CONTRACTION or "matrix" in term.attrs or _multiplies(term):
        found = _multilinear(term, operands, leeway)
    else:
        found = _monotone(term, operands, leeway)
    moves = term.op.role in (Role.VIEW, Role.MOVE) and term.operands
    partial = leeway.splits_a_sum and (is_sum(term) or term.op is elementwise.add)
    if not term.dtype.is_float or partial or moves:
        return found
    found = found.rounded(term.dtype)
    if not leeway.assumes_finite:
        return found
    # An infinity that the program writes, as a mask does, is no overflow.
    is_written = not operands or any(np.isinf(x.low).any() for x in operands)
    return found.freed(np.isnan(found.low) if is_written else ~np.isfinite(found.low))


def _meaning(term: Term, operands: Iterable[Array]) -> Array:
    assert term.op.meaning, f"No value was given for {term}"
    return np.asarray(term.op.meaning(*operands, **term.attrs))


def _probes(bounds: Bounds) -> list[Array]:
    """The ends, and the zeros if they lie between them, since functions turn or jump there."""
    if bounds.is_point:
        return [bounds.low]
    crosses = (bounds.low <= 0) & (bounds.high >= 0) & (bounds.low < bounds.high)
    if bounds.low.dtype.kind != "f" or not crosses.any():
        return list(bounds)
    return [*bounds, *(np.where(crosses, zero, bounds.low) for zero in (-0.0, 0.0))]


def _elementwise(term: Term, operands: Sequence[Bounds], leeway: Leeway) -> Bounds:
    name = term.op.name
    if name in ("eq", "ne") and term.operands[0] is term.operands[1]:  # a test for NaN
        return Bounds.at(_meaning(term, [each.low for each in operands])).freed(operands[0].free)
    found = _hull([_meaning(term, each) for each in itertools.product(*map(_probes, operands))])
    wide = [each for each in operands if not each.is_point]
    if term.op is elementwise.where:
        found = found.freed(operands[0].free)
    else:
        for each in wide:
            found = found.freed(each.free | (name == "fmod" and each.low < each.high))
    if wide and name in ("eq", "ne"):
        a, b = operands
        inexact = (a.low < a.high) | (b.low < b.high)
        found = found.freed(inexact & (a.low <= b.high) & (b.low <= a.high))
    if name == "cast" and term.operands[0].dtype.is_float and term.dtype.kind is Kind.INTEGER:
        whole, (x,) = np.iinfo(term.dtype.numpy), operands
        found = found.freed(~((x.low > whole.min - 1.0) & (x.high < whole.max + 1.0)))
    if wide and name in ("sin", "cos"):
        found = found.widened(wide[0].high - wide[0].low)
    narrows = name == "cast" and term.dtype.size < term.operands[0].dtype.size
    rounds = name not in _SELECTING or (narrows and term.dtype in leeway.loose_casts)
    if not (leeway.rounds and rounds and term.dtype.is_float):
        return found
    limits, size = LIMITS[term.dtype], found.size
    if narrows or _centres(term):  # what a cast has flushed to zero was rounded too
        size = np.maximum(size, operands[0].size)
    if name in _CORRECTLY_ROUNDED:
        ulps, least = 1, float(limits.smallest_subnormal)
    else:
        ulps, least = _FUNCTION_ULPS, float(limits.eps if name in ("sin", "cos") else limits.tiny)
    return found.widened(leeway.multiple * (ulps * float(limits.eps) * size + least * (size > 0)))


def _centres(term: Term) -> bool:
    """As `var` begins here. The model wrote no such shift, and may round its mean as it is."""
    if term.op is not elementwise.sub:
        return False
    x, first = term.operands
    return first.op is indexing.affine and first.operands[0] is x


def _discrete(term: Term, operands: Sequence[Bounds]) -> Bounds:
    """Integers and truth values are known exactly or not at all."""
    found = Bounds.at(_meaning(term, [each.low for each in operands]))
    if not any(np.any((x.low != x.high) & (x.low == x.low)) for x in operands if not x.is_point):
        return found
    moves = term.op.role is Role.VIEW or term.op in (indexing.pad, indexing.concat)
    if moves or (len(operands) == 1 and term.attrs.get("kind") in ("max", "min", "any", "all")):
        return _hull([found.low, _meaning(term, [each.high for each in operands])])
    return found.freed(np.ones(found.low.shape, bool))


def _on_floats(term: Term, operands: Sequence[Bounds], view: Any) -> Array:
    """The operator on a view of each floating-point operand. Indices stay as they are."""
    return _meaning(term, [view(x) if x.low.dtype.kind == "f" else x.low for x in operands])


def _unsure_indices(operands: Sequence[Bounds]) -> bool:
    return any(x.free.any() for x in operands if x.low.dtype.kind != "f" and not x.is_point)


def _monotone(term: Term, operands: Sequence[Bounds], leeway: Leeway) -> Bounds:
    """Moves, sums, extremes and sorts: no result falls when an operand rises."""
    found = Bounds.at(_on_floats(term, operands, lambda x: x.low))
    if not all(each.is_point for each in operands):
        found = _hull([found.low, _on_floats(term, operands, lambda x: x.high)])
    if term.attrs.get("kind") == "sum":
        sizes = _on_floats(term, operands, lambda x: np.where(np.isfinite(x.size), x.size, 0))
        contracts = leeway.rounds and term.operands[0].op in (elementwise.mul, elementwise.div)
        found = _summed(term, found, sizes, operands, leeway)
        found = found.freed(contracts and ~np.isfinite(found.low))
    elif term.op.role not in (Role.VIEW, Role.MOVE):  # which of two zeros wins depends on order
        found = _with_either_zero(found)
    return found.freed(_unsure_indices(operands) and np.ones(found.low.shape, bool))


def _multiplies(term: Term) -> bool:
    return bool(term.attrs.get("kind") == "prod")


def _multilinear(term: Term, operands: Sequence[Bounds], leeway: Leeway) -> Bounds:
    found = Bounds.at(_on_floats(term, operands, lambda x: (x.low + x.high) / 2))
    if "matrix" in term.attrs:
        matrix = tuple(tuple(map(abs, row)) for row in term.attrs["matrix"])
        term = term.op(*term.operands, **{**term.attrs, "matrix": matrix})
    sizes = _on_floats(term, operands, lambda x: x.size)
    if not all(each.is_point for each in operands):
        found = found.widened(sizes - _on_floats(term, operands, lambda x: abs(x.low + x.high) / 2))
    found = _summed(term, found, sizes, operands, leeway)
    if _multiplies(term):  # part of a product may overflow or vanish
        largest = _on_floats(term, operands, lambda x: np.maximum(x.size, 1))
        least = _on_floats(term, operands, lambda x: np.where(x.size == 0, 1, x.size.clip(max=1)))
        limits = LIMITS[term.dtype]
        found = found.freed((largest > float(limits.max)) | (least < float(limits.tiny)))
    return found.freed(~np.isfinite(sizes) | _unsure_indices(operands))


def _summed(
    term: Term, found: Bounds, sizes: Array, operands: Sequence[Bounds], leeway: Leeway
) -> Bounds:
    """Allows for any order of accumulation, given the sum of the terms' magnitudes."""
    first = operands[0].low
    if term.op is contractions.matmul:
        count = first.shape[-1]
    elif term.op is contractions.conv:
        count = math.prod(operands[1].low.shape[1:])
    elif "axes" in term.attrs:
        count = math.prod(first.shape[axis] for axis in term.attrs["axes"])
    else:
        count = max(each.low.size for each in operands)
    limits = LIMITS[term.dtype if leeway.rounds else DType.float64]
    slack = (2 + math.sqrt(count)) * float(limits.eps) * sizes
    slack = leeway.multiple * (slack + (count + 1) * float(limits.smallest_subnormal))
    return found.widened(slack).freed(sizes + slack > float(LIMITS[term.dtype].max))


def _foreign(term: Term, operands: Sequence[Bounds]) -> Bounds:
    """PyTorch's call is a black box, so its operands' widths are carried over by trial."""
    assert term.op.meaning
    results = []
    for end in range(1 if all(each.is_point for each in operands) else 2):
        values = [
            bounds[end] if x.dtype is DType.object else np.asarray(bounds[end], x.dtype.numpy)
            for x, bounds in zip(term.operands, operands, strict=True)
        ]
        results.append(term.op.meaning(*values, **term.attrs))
    if term.dtype is DType.object:
        return Bounds(results[0], results[-1])
    found = _hull(results)
    if not term.dtype.is_float:
        return found
    spread = np.where(np.isfinite(found.size), found.high - found.low, 0).max(initial=0)
    return found.widened(8 * spread + _FUNCTION_ULPS * float(LIMITS[term.dtype].eps) * found.size)
