"""The conditions on values that the built-in checked rewrites state."""

import functools
import math
from collections.abc import Container, Sequence

import numpy as np

from eggfuse.egraph.alternatives import Condition
from eggfuse.egraph.contraction import Network, Step
from eggfuse.egraph.sum_product import Factor, Kind, Product, unviewed
from eggfuse.egraph.term import Stage, Term
from eggfuse.runtime import dims

# The most that a rewrite may multiply a sum of magnitudes, and so the rounding error.
GROWTH = 36

_LARGEST_FACTOR = 2.0**24
_FEW_ELEMENTS = 2048  # to read, rather than have a product stored for its test
_NEAR_TERMS, _CORNER = 32, 8


def is_finite(x: Term) -> Term:
    return (x.abs() < math.inf).all()


def _least_normal(x: Term) -> float:
    return float(np.finfo(x.dtype.numpy).tiny)


def _least(x: Term) -> Term:
    """The least magnitude that is not zero."""
    return x.abs().where(x.ne(0), math.inf).amin()


def products_stay_normal(a: Term, b: Term, divides: bool = False) -> Term | None:
    """No product, or quotient, of an element of each underflows."""
    if not a.dtype.is_float:
        return None
    return (_least(a) / b.abs().amax() if divides else _least(a) * _least(b)) >= _least_normal(a)


def survives_underflow(
    steps: Sequence[Step], found: Network, written: Container[frozenset[Factor]]
) -> list[Condition]:
    """The new products lose nothing to underflow, or what follows cannot magnify the loss.

    Of those two tests, the one that reads less goes first.
    """
    inner = steps if found.scalars else steps[:-1]
    new = [x for x in inner if x.result.factors not in written and found.dtype.is_float]
    ahead = [x for x in new if x.result.tensor.term.is_constant]
    tests = (products_stay_normal(x.a.tensor.term, x.b.tensor.term) for x in ahead)
    conditions = [Condition((test,)) for test in tests if test]
    if len(found.scalars) > 1 and found.dtype.is_float:
        conditions += [Condition((x.abs() >= _least_normal(x),), True) for x in found.scales]
    if not (made := [x.result for x in new if x not in ahead]):
        return conditions
    products = [x.tensor.term for x in made]
    later = [x.tensor.term for x in found.operands if any(not x.factors <= y.factors for y in made)]
    later += [x.term.reciprocal() if x.kind is Kind.DIVISOR else x.term for x in found.scalars]
    normal = functools.reduce(Term.__and__, [x.abs().amin() >= _least_normal(x) for x in products])
    peaks = [x.abs().amax().clamp(min=1) for x in sorted(later, key=lambda x: x.stage)]
    modest = functools.reduce(Term.__mul__, peaks) <= _LARGEST_FACTOR

    def read(terms: Sequence[Term]) -> int:
        return sum(dims.example(x.type.elements) for x in terms if not x.is_constant)

    both = (modest, normal) if read(later) < read(products) + _FEW_ELEMENTS else (normal, modest)
    return [*conditions, Condition(both, is_of_range=True)]


def was_rounded(ours: Sequence[Product], theirs: Sequence[Product]) -> list[Condition] | None:
    """One side of a sum is a product that was rounded, so that its parts can lose nothing more.

    That takes two factors which are no masks or counts, and one of them must be the side's own:
    `s - s * mask` cancels exactly. None if there cannot be two such.
    """

    def tensors(product: Product) -> list[Term]:
        factors = (x for x in product.factors if x.kind in (Kind.TENSOR, Kind.DIVISOR))
        terms = (unviewed(x.term) for x in factors if x.term.stage > Stage.LITERAL)
        terms = (x for x in terms if x.dtype.is_float and dims.example(x.type.elements) > 1)
        return sorted(terms, key=lambda x: (x.stage, dims.example(x.type.elements)))

    for side, other in ((ours, theirs), (theirs, ours)):
        near = [x.term for product in other for x in product.factors]
        for term in near:
            near += term.operands if len(near) < _NEAR_TERMS else ()
        for terms in map(tensors, side):
            if len(terms) > 1 and (own := next((x for x in terms if x not in near), None)):
                terms.remove(own)
                return [_has_fractions(x) for x in (own, terms[0])]
    return None


def _has_fractions(x: Term) -> Condition:
    """Or it is all zeros. A corner mostly shows that."""
    corner = x
    for axis, extent in enumerate(x.shape):
        corner = corner.narrow(axis, 0, dims.minimum(extent, _CORNER))
    whole = x.ne(x.floor()).any() | x.eq(0).all()
    return Condition((whole,) if x.is_constant else (corner.ne(corner.floor()).any(), whole))


def parts_do_not_cancel(
    parts: Sequence[Term], negated: Sequence[bool], additions: Sequence[Term]
) -> list[Condition] | None:
    """In any row or column. None if those are so short that they would by chance.

    That need not be tested if the additions are of constants, and do not cancel themselves.
    """
    *batch, columns = parts[0].shape or (1,)
    if min(dims.example(dims.product(batch)), dims.example(columns)) < _CORNER:
        return None
    # Scaled first, or this would be the sum under test, which a condition computes as written.
    grown = (x * (-GROWTH if minus else GROWTH) for x, minus in zip(parts, negated, strict=True))
    total = functools.reduce(Term.__add__, grown).abs()
    margin = functools.reduce(Term.__sub__, [x.abs() for x in parts], total)
    by_row, by_column = margin.sum(-1), margin.sum(list(range(margin.ndim - 1)))
    tests = [(by_row.amin() >= 0) & (by_column.amin() >= 0)]
    if all(each.is_constant for each in additions):
        apart = (GROWTH * x.abs() >= x.operands[0].abs() + x.operands[1].abs() for x in additions)
        tests.insert(0, functools.reduce(Term.__and__, [each.all() for each in apart]))
    return [Condition(tuple(tests))]


def relative_sizes(w: Term, outputs: int) -> Term:
    """Each weight's magnitude, as a multiple of the mean among those of its output."""
    others = [axis for axis in range(w.ndim) if axis != outputs % w.ndim]
    return w.abs() / w.abs().mean(others, True).clamp(min=_least_normal(w))


def does_not_cancel(total: Term, b: Term, w: Term) -> Term:
    """No element of `total @ w` is much smaller, by magnitudes, than its two parts would be.

    `total` is `a + b` or `a - b`. Where a channel of it is under a quarter of `b`, the shortfall
    counts at the largest share that the channel has in any column. If those come to at most 3/4 of
    the least of `|b| @ |w|`, then `|b| @ |w|` is at most 16 times `|total| @ |w|` everywhere, and
    both parts are at most 33 times.
    """
    peaks = w.abs().amax(-2, True)
    scaled = w.abs() / peaks.where(peaks > 0, 1)
    shares = scaled / scaled.sum(-2, True).clamp(min=1)
    least = (b.abs() @ shares).where(peaks > 0, math.inf).amin(-1)
    shortfall = (b.abs() - 4 * total.abs()).clamp(min=0)
    return (0.75 * least - (shortfall * shares.amax(-1).unsqueeze(-2)).sum(-1)).amin() >= 0
