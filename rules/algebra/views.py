"""Algebra of views: chains of them collapse."""

from random import Random

from eggfuse.egraph import ops
from eggfuse.egraph.operators import indexing
from eggfuse.egraph.term import Term
from eggfuse.rules.algebra.axes import along
from eggfuse.rules.heads import Binary, Broadcast, Permute, Reduce, Reshape, Softmax, View
from eggfuse.rules.rewrite import Sides, rule
from eggfuse.rules.samples import given

algebra = rule(family="algebra")


def _unsqueezed(random: Random) -> list[Term]:
    x, axis = given("x", *(random.randint(1, 5) for _ in range(3))), random.randrange(3)
    return [random.choice((ops.sum, ops.amax))(x, axis).unsqueeze(axis)]


@rule(family="algebra", when=lambda inner, outer: inner.op is outer.op)
def merge_views(x: Term, inner: View, outer: View) -> Sides:
    """Two reshapes are one. So are two permutations, and two slices along one axis."""

    def merged() -> Term | None:
        if outer.op is indexing.reshape:
            return ops.reshape(x, outer.shape)
        if outer.op is indexing.permute:
            return ops.permute(x, [inner.order[axis] for axis in outer.order])
        start, step = inner.start + outer.start * inner.step, inner.step * outer.step
        return outer(x, start=start, step=step) if inner.axis == outer.axis else None

    return outer(inner(x)), merged


@rule(family="algebra", when=lambda reduce: not reduce.keep, examples=_unsqueezed)
def keep_reduced_axes(x: Term, reduce: Reduce, reshape: Reshape) -> Sides:
    """Putting back the axes that a reduction dropped is `keepdim`."""
    return reshape(reduce(x)), lambda: reduce(x, keep=True)


def _flattened_softmax(random: Random) -> list[Term]:
    x = given("x", *(random.randint(1, 4) for _ in range(3)))
    return [
        x.flatten(*random.choice([(0, 1), (1, 2)])).softmax(random.randrange(2)).reshape(x.shape)
    ]


@rule(family="algebra", examples=_flattened_softmax)
def unflatten_softmax(x: Term, inner: Reshape, softmax: Softmax, outer: Reshape) -> Sides:
    """A softmax between two reshapes that leave its axis alone needs only one of them."""
    written = outer(softmax(inner(x)))

    def unflattened() -> Term | None:
        axes = (at for at in range(written.ndim) if along(written, at) == (softmax.axis,))
        return next((x.reshape(outer.shape).softmax(axis) for axis in axes), None)

    return written, unflattened


@algebra
def permute_to_reshape(x: Term, permute: Permute) -> Sides:
    """Moving only axes of extent 1 moves no element."""

    def reshaped() -> Term | None:
        long = [axis for axis in permute.order if x.shape[axis] != 1]
        return ops.reshape(x, permute(x).shape) if long == sorted(long) else None

    return permute(x), reshaped


@algebra
def implicit_broadcast(x: Term, y: Term, f: Binary, expand: Broadcast) -> Sides:
    """Elementwise operators broadcast by themselves."""
    return f(x, expand(y)), lambda: f(x, y).expand(f(x, expand(y)).shape)


RULES = (merge_views, keep_reduced_axes, unflatten_softmax, permute_to_reshape, implicit_broadcast)
