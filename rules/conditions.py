"""The conditions on values that the built-in checked rewrites state."""

import functools
import math

import numpy as np

from eggfuse.egraph.alternatives import Condition
from eggfuse.egraph.operators import contractions, elementwise
from eggfuse.egraph.term import Role, Term, in_order
from eggfuse.runtime import dims

# The most that a rewrite may multiply a sum of magnitudes, and so the rounding error.
GROWTH = 36

_LARGEST_FACTOR = 2.0**24
_SHARE_OF_CHANNELS, _FEWEST_CHANNELS = 8, 24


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


def survives_underflow(product: Term, *outer: Term) -> Condition | Term | None:
    """A new product loses nothing to underflow, or `outer` is too small to magnify the loss.

    The second test is on the factors of `outer`, which may never be computed itself.
    """
    a, b = product.operands
    if product.is_constant or not product.dtype.is_float:
        return products_stay_normal(a, b, divides=product.op is elementwise.div)

    def parts(x: Term) -> tuple[Term, ...]:
        is_chain = x.op is contractions.matmul or x.op.role is Role.VIEW
        return x.operands if is_chain and not x.is_constant else ()

    factors = [x for x in in_order(outer, parts) if not parts(x)]
    modest = functools.reduce(Term.__and__, [x.abs().amax() <= _LARGEST_FACTOR for x in factors])
    return Condition((product.abs().amin() >= _least_normal(product), modest), about=product)


def relative_sizes(w: Term, outputs: int) -> Term:
    """Each weight's magnitude, as a multiple of the mean among those of its output."""
    others = [axis for axis in range(w.ndim) if axis != outputs % w.ndim]
    return w.abs() / w.abs().mean(others, True).clamp(min=_least_normal(w))


def size_by_row(w: Term) -> Term:
    """How much each row of a product's right factor counts."""
    return w.abs().sum([axis for axis in range(w.ndim) if axis != w.ndim - 2])


def does_not_cancel(total: Term, weights: Term, axis: int) -> Term:
    """The sum or difference `total` is not much smaller than its two operands.

    `weights` says how much each channel, along `axis`, counts. It must hold of each position over
    all its channels, and of each channel over all its positions, as an output may read only one.
    """
    margin = _margin(total)
    return ((margin * weights).sum(axis).amin() >= 0) & _in_each_channel(margin, axis)


def pairs_do_not_cancel(total: Term, weights: Term) -> Term:
    """The same of all pairs of two sets of rows, in much less time than it takes to form them.

    Some of a pair's channels bound its size from below, and the channels are tested on the pairs
    that hold the first row of one set.
    """
    a, b = total.operands
    some = total.shape[-1]
    some = dims.minimum(some, dims.maximum(some // _SHARE_OF_CHANNELS, _FEWEST_CHANNELS))
    a_part, b_part, counted = (each.narrow(-1, 0, some) for each in (a, b, weights))
    kept = (total.op(a_part, b_part).abs() * counted).sum(-1)
    whole = (a * weights).abs().sum(-1) + (b * weights).abs().sum(-1)
    first = a
    for axis in range(a.ndim - 1):
        first = first.narrow(axis, 0, dims.minimum(a.shape[axis], 1))
    by_channel = _in_each_channel(_margin(total.op(first, b)), -1)
    return ((GROWTH * kept - whole).amin() >= 0) & by_channel


def _margin(total: Term) -> Term:
    a, b = total.operands
    return GROWTH * total.abs() - a.abs() - b.abs()


def _in_each_channel(margin: Term, axis: int) -> Term:
    positions = [each for each in range(margin.ndim) if each != axis % margin.ndim]
    return margin.sum(positions).amin() >= 0
