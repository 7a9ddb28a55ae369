"""A counter-based generator: random bits that are a pure function of a key and a position."""

from eggfuse.egraph.operators import elementwise, sources
from eggfuse.egraph.operators.declare import Typed, broadcast_shapes, operator, require
from eggfuse.egraph.term import Role, Term
from eggfuse.runtime.types import DType, TensorType

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA
_INJECTIONS = 5  # of the key, each after four rounds


def _shifted(x: Term, count: int) -> Term:
    shift = elementwise.shift_left if count > 0 else elementwise.shift_right
    return shift(x, sources.full(value=abs(count), dtype=x.dtype, shape=()))


def _halves(x: Term) -> tuple[Term, Term]:
    return x.to(DType.int32), _shifted(x, -32).to(DType.int32)


def _threefry(key: Term, counter: Term) -> Term:
    keys = [*_halves(key)]
    keys.append(keys[0] ^ keys[1] ^ _PARITY)
    a, b = (half + part for half, part in zip(_halves(counter), keys, strict=False))
    for number in range(1, _INJECTIONS + 1):
        for bits in _ROTATIONS[1 - number % 2]:
            a = a + b
            b = (_shifted(b, bits) | _shifted(b, bits - 32) & (1 << bits) - 1) ^ a
        a, b = a + keys[number % 3], b + (keys[(number + 1) % 3] + number)
    return _shifted(b.to(DType.int64), 32) | a.to(DType.int64) & 0xFFFFFFFF


@operator(Role.ELEMENTWISE, 2, definition=_threefry)
def threefry(key: TensorType, counter: TensorType) -> Typed:
    """Threefry-2x32 with 20 rounds, with each pair of words held low first in an int64.

    It multiplies nothing, and so vectorises on any CPU.
    """
    require(key.dtype is counter.dtype is DType.int64, "needs int64 operands")
    return TensorType(DType.int64, broadcast_shapes(key.shape, counter.shape)), {}
