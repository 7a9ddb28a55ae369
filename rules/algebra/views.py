"""Algebra of views: chains of them collapse."""

from eggfuse.egraph import ops
from eggfuse.egraph.term import Term
from eggfuse.rules.heads import Binary, Broadcast, Permute, Reshape, Slice
from eggfuse.rules.rewrite import Sides, rule

algebra = rule(family="algebra")


@algebra
def merge_reshapes(x: Term, inner: Reshape, outer: Reshape) -> Sides:
    """Only the last shape matters."""
    return outer(inner(x)), lambda: ops.reshape(x, outer.shape)


@algebra
def merge_permutes(x: Term, inner: Permute, outer: Permute) -> Sides:
    """Two permutations are one, or none."""
    return outer(inner(x)), lambda: ops.permute(x, [inner.order[axis] for axis in outer.order])


@algebra
def merge_slices(x: Term, inner: Slice, outer: Slice) -> Sides:
    """A slice of a slice along one axis is one slice."""

    def merged() -> Term | None:
        if inner.axis != outer.axis:
            return None
        return outer(x, start=inner.start + outer.start * inner.step, step=inner.step * outer.step)

    return outer(inner(x)), merged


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


RULES = (merge_reshapes, merge_permutes, merge_slices, permute_to_reshape, implicit_broadcast)
