"""Softmax and the norms, found where they are written by hand."""

from random import Random

from eggfuse.egraph.operators import reductions, sources
from eggfuse.egraph.ops.statistics import deviations
from eggfuse.egraph.patterns import Head
from eggfuse.egraph.term import Term
from eggfuse.rules.heads import Reduce
from eggfuse.rules.rewrite import Sides, in_range, rule
from eggfuse.rules.samples import given
from eggfuse.runtime import dims


def _some_rows(random: Random) -> tuple[Term, int]:
    return given("x", *(random.randint(2, 9) for _ in range(3))), random.randrange(3)


def _a_softmax(random: Random) -> list[Term]:
    x, axis = _some_rows(random)
    powers = (x - x.amax(axis, True)).exp()
    return [powers / powers.sum(axis, True), powers * powers.sum(axis, True).reciprocal()]


def _a_norm(random: Random) -> list[Term]:
    x, axis = _some_rows(random)
    centred = x - x.mean(axis, True)
    variances = centred.square().mean(axis, True), x.var(axis, correction=0, keepdim=True)
    spreads = [each + 1e-5 for each in variances]
    return [centred / spreads[0].sqrt(), *(centred * spread.rsqrt() for spread in spreads)]


def _along_one_axis(top: Head, total: Head, one: Term | None) -> bool:
    kinds = (top.kind, total.kind) == ("max", "sum") and top.keep and total.keep
    is_one = one is None or (one.op is sources.full and one.attrs["value"] == 1)
    return bool(kinds and is_one and top.axes == total.axes and len(top.axes) == 1)


# The sum is at least 1, so its reciprocal is in range.
@in_range
@rule(family="algebra", numerics="rounding", when=_along_one_axis, examples=_a_softmax)
def find_softmax(x: Term, top: Reduce, total: Reduce, one: Term | None = None) -> Sides:
    """Exponentials less their maximum, over their sum or times its reciprocal."""
    powers = (x - top(x)).exp()
    written = powers / total(powers) if one is None else powers * (one / total(powers))
    return written, lambda: x.softmax(top.axes[0])


# So is the reciprocal of any root.
@in_range
@rule(
    family="algebra", numerics="rounding", when=lambda total: total.kind == "sum", examples=_a_norm
)
def multiply_by_inverse_root(
    x: Term, squares: Term, count: Term, eps: Term, total: Reduce
) -> Sides:
    """A norm divides once for each row, and multiplies each element."""
    spread = total(squares) / count + eps
    return x / spread.sqrt(), x * spread.rsqrt()


def _is_mean(x: Term, count: float, total: Head) -> bool:
    whole = count == dims.product(x.shape[axis] for axis in total.axes)
    return bool(whole and total.kind == "sum" and total.keep)


@in_range
@rule(family="algebra", numerics="rounding", when=_is_mean, examples=_a_norm)
def find_normalize(x: Term, count: float, eps: float, total: Reduce) -> Sides:
    """Deviations from the mean, over the root of the mean of their squares."""
    centred = x - total(x) / count
    written = centred * (total(centred * centred) / count + eps).rsqrt()
    return written, lambda: reductions.normalize(x, axes=total.axes, eps=eps)


@in_range
@rule(family="algebra", numerics="rounding", when=_is_mean, examples=_a_norm)
def share_deviations(
    x: Term, count: float, shrink: float, divisor: float, eps: float, total: Reduce
) -> Sides:
    """A norm written with `var` needs only one mean."""
    centred = x - total(x) / count

    def normalised(gaps: Term) -> Term:
        return centred * (total(gaps * (gaps * shrink)) / divisor + eps).rsqrt()

    return normalised(deviations(x, None if x.is_pattern else total.axes)), normalised(centred)


RULES = (find_softmax, multiply_by_inverse_root, find_normalize, share_deviations)
