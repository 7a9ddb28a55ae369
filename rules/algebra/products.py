"""Algebra of matrix products: they reassociate, distribute and factor.

A chain of n products has exponentially many groupings. Short chains get them all; a long one gets
only the steps that save multiplications.
"""

from random import Random
from typing import Any

from eggfuse.egraph.operators import contractions, elementwise, indexing
from eggfuse.egraph.patterns import Head
from eggfuse.egraph.term import Term
from eggfuse.rules.algebra.folding import is_ordinary, may_compose
from eggfuse.rules.conditions import pairs_do_not_cancel, size_by_row, survives_underflow
from eggfuse.rules.heads import Contraction, PlusOrMinus, Scale
from eggfuse.rules.rewrite import Definer, Sides, rule
from eggfuse.rules.samples import given
from eggfuse.runtime import dims

_SHORT_CHAIN = 5


def regrouping(**options: Any) -> Definer:
    return rule(family="algebra", numerics="rounding", **options)


def _multiplications(*products: Term) -> int:
    counts = (x.type.elements * x.operands[0].shape[-1] for x in products if not x.is_constant)
    return dims.example(dims.total(counts))


def _is_short(*factors: Term) -> bool:
    pending, count = list(factors), 0
    while pending and count + len(pending) <= _SHORT_CHAIN:
        x = pending.pop()
        if x.op is contractions.matmul and not x.is_constant:
            pending += x.operands
        else:
            count += 1
    return not pending


def _regrouped(old_first: Term, old: Term, first: Term, new: Term, outer: Term) -> Term | None:
    """`new`, if it is worth adding. Each grouping is given as its first product and its result."""
    if first.is_constant:
        shared, x = old_first.operands[:: 1 if old_first.operands[0].is_constant else -1]
        return new if may_compose(x, shared, outer) else None
    saves = _multiplications(first, new) < _multiplications(old_first, old)
    return new if saves or _is_short(*old_first.operands, outer) else None


@regrouping(condition=lambda a, b, c: survives_underflow(b @ c, a))
def associate_right(a: Term, b: Term, c: Term) -> Sides:
    """`(a @ b) @ c` is `a @ (b @ c)`. If `b` and `c` are weights, two layers become one."""
    return a @ b @ c, lambda: _regrouped(a @ b, a @ b @ c, b @ c, a @ (b @ c), c)


@regrouping(condition=lambda a, b, c: survives_underflow(a @ b, c))
def associate_left(a: Term, b: Term, c: Term) -> Sides:
    """`a @ (b @ c)` is `(a @ b) @ c`."""
    return a @ (b @ c), lambda: _regrouped(b @ c, a @ (b @ c), a @ b, a @ b @ c, a)


@rule(
    family="algebra",
    numerics="rounding",
    when=lambda b, s: not b.is_constant and not s.shape and is_ordinary(s),
    condition=lambda a, b, c, s, scale: survives_underflow(scale(a, s), b, c),
)
def associate_past_scale(a: Term, b: Term, c: Term, s: Term, scale: Scale) -> Sides:
    """A scale between two products moves into the first, as in linear attention."""
    return scale(a @ b, s) @ c, scale(a, s) @ b @ c


@rule(family="algebra", when=lambda a, b: not (a.is_constant and b.is_constant))
def transpose_first_product(a: Term, b: Term, c: Term) -> Sides:
    """`(a @ b).mT` is `b.mT @ a.mT`, which a chain can then regroup."""
    return (a @ b).mT @ c, lambda: b.mT @ a.mT @ c


@rule(family="algebra", when=lambda a, b: not (a.is_constant and b.is_constant))
def transpose_second_product(a: Term, b: Term, c: Term) -> Sides:
    """The same on the right."""
    return c @ (a @ b).mT, lambda: c @ (b.mT @ a.mT)


@rule(family="algebra", numerics="rounding", when=lambda a, b: not (a.is_constant or b.is_constant))
def factor_right(a: Term, b: Term, w: Term, contract: Contraction, join: PlusOrMinus) -> Sides:
    """`a @ w + b @ w` is `(a + b) @ w`."""

    def factored() -> Term | None:
        alike = contract.op is contractions.matmul or a.shape[1:] == b.shape[1:]
        return contract(join(a, b), w) if alike else None

    return join(contract(a, w), contract(b, w)), factored


def _unviewed(x: Term) -> Term:
    while x.op in (indexing.reshape, indexing.permute, indexing.broadcast):
        (x,) = x.operands
    return x


def _both_broadcast(a: Term, b: Term, join: Head) -> bool:
    if join.op is elementwise.sub and a.dtype.is_float and _unviewed(a) is _unviewed(b):
        return False  # each row meets itself, so the check would always fail
    if min(a.ndim, b.ndim) < 2 or a.shape[-1] != b.shape[-1]:
        return False
    return 2 * dims.example(a.type.elements + b.type.elements) <= dims.example(
        (a + b).type.elements
    )


def _all_pairs(random: Random) -> list[Term]:
    rows, columns, depth = (random.randint(4, 7) for _ in range(3))
    a, b = given("a", rows, 1, depth), given("b", columns, depth)
    return [random.choice([a + b, a - b]) @ given("w", depth, random.randint(1, 5))]


def _pairs_stay_apart(a: Term, b: Term, w: Term, join: Head) -> Term | None:
    return pairs_do_not_cancel(join(a, b), size_by_row(w)) if a.dtype.is_float else None


@regrouping(when=_both_broadcast, condition=_pairs_stay_apart, examples=_all_pairs)
def distribute_over_pairs(a: Term, b: Term, w: Term, join: PlusOrMinus) -> Sides:
    """`(a + b) @ w` is `a @ w + b @ w`, for a sum that pairs every row with every row."""
    return join(a, b) @ w, lambda: join(a @ w, b @ w)


def _if_cheaper(update: Term, *instead: Term) -> bool:
    return _multiplications(*instead) < _multiplications(update)


@regrouping(condition=lambda x, u, v: survives_underflow(x @ u, v))
def distribute_right_update(x: Term, w: Term, u: Term, v: Term, join: PlusOrMinus) -> Sides:
    """`x @ (w + u @ v)` is `x @ w + (x @ u) @ v`, for an update of low rank."""

    def distributed() -> Term | None:
        fits = w.shape[-2:] == (u @ v).shape[-2:] and _if_cheaper(u @ v, x @ u, x @ u @ v)
        return join(x @ w, x @ u @ v) if fits else None

    return x @ join(w, u @ v), distributed


@regrouping(condition=lambda x, u, v: survives_underflow(v @ x, u))
def distribute_left_update(x: Term, w: Term, u: Term, v: Term, join: PlusOrMinus) -> Sides:
    """`(w + u @ v) @ x` is `w @ x + u @ (v @ x)`, for an update of low rank."""

    def distributed() -> Term | None:
        fits = w.shape[-2:] == (u @ v).shape[-2:] and _if_cheaper(u @ v, v @ x, u @ (v @ x))
        return join(w @ x, u @ (v @ x)) if fits else None

    return join(w, u @ v) @ x, distributed


RULES = (
    associate_right,
    associate_left,
    associate_past_scale,
    transpose_first_product,
    transpose_second_product,
    factor_right,
    distribute_over_pairs,
    distribute_right_update,
    distribute_left_update,
)
