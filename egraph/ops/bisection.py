"""Finds places in sorted rows."""

from eggfuse.egraph import ops
from eggfuse.egraph.operators import indexing
from eggfuse.egraph.term import Term


def bisected(rows: Term, x: Term, right: bool, longest: int) -> Term:
    """PyTorch's `searchsorted`, step for step, so that even unsorted rows give its result."""
    leading = [ops.coordinate(x.shape, axis) for axis in range(rows.ndim - 1)]
    low, high = ops.full(x.shape, 0), ops.full(x.shape, rows.shape[-1])
    for _ in range(longest.bit_length()):
        middle = (low + high).bitwise_right_shift(1)
        probe = indexing.gather(rows, *leading, middle)
        below = (probe > x if right else probe >= x) | (low >= high)
        low, high = low.where(below, middle + 1), middle.where(below, high)
    return low
