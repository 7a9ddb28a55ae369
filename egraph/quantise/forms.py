"""How quantised arithmetic is spelled, and what a target may ask of the quantiser."""

from dataclasses import dataclass

from eggfuse.egraph import ops
from eggfuse.egraph.operators import elementwise
from eggfuse.egraph.term import Term
from eggfuse.runtime.types import DType

LARGEST = 127


@dataclass(frozen=True)
class Scheme:
    """How a target turns int32 sums back into int8."""

    channels_per_scale: int = 1
    shifts: bool = False  # it can only shift, so scales are powers of two
    wide: bool = True  # it can also hand the sums over as they are
    quick_shift: int | None = None  # a longer shift takes more steps, so it is used only at need


def saturate(x: Term) -> Term:
    return ops.to(ops.clamp(x, -LARGEST - 1, LARGEST), DType.int8)


def rescale(x: Term, scale: Term) -> Term:
    """Multiplies in float32, rounds ties to even, and saturates to int8."""
    return saturate(elementwise.round_(elementwise.mul(ops.to(x, DType.float32), scale)))


def shift(x: Term, bits: Term) -> Term:
    """Shifts right, which rounds down, and saturates to int8."""
    return saturate(elementwise.shift_right(x, bits))


def widen(x: Term) -> Term:
    return ops.to(x, DType.int32)
