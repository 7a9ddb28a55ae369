"""What it costs to hold a tensor in memory, beyond the time that writing and reading it take."""

from eggfuse.egraph.term import Role, Term
from eggfuse.extract.plan import Kernel
from eggfuse.runtime import dims
from eggfuse.runtime.dims import Dim

BULGE = 8  # a tensor is held for nothing up to so many times the size of what it is made from
_SECONDS_A_BYTE = 0.5e-9  # about what the system takes to supply fresh pages, and take them back
_LARGE_SIZE = 1 << 16
_LEAST_BYTES = 1 << 16  # or a tiny example would trade it all for a launch


def at_large(size: Dim) -> int:
    """Its value in a large call. The example may be small, and memory must last for any."""
    symbols = dims.symbols(size)
    return dims.evaluate(size, {x: int(min(x.high, max(x.example, _LARGE_SIZE))) for x in symbols})


def holding(kernel: Kernel, cheap_bytes: int) -> float:
    """In seconds at the example's sizes, for the share of its result that a large call pays for."""
    if kernel.body.op.role >= Role.CONTROL:
        return 0
    size = kernel.body.type.bytes
    if (large := at_large(size)) <= cheap_bytes:
        return 0
    made_from = (x for x in kernel.parameters if not (x.is_constant or _is_mask(x, kernel.body)))
    operands = [at_large(x.type.bytes) for x in made_from]
    free = max(cheap_bytes, BULGE * sum(operands))
    return _SECONDS_A_BYTE * max(dims.example(size), _LEAST_BYTES) * max(1 - free / large, 0)


def _is_mask(x: Term, result: Term) -> bool:
    """It has every pair of two varying sizes too, so being a few times its size excuses nothing."""
    face = result.shape[-2:]
    is_pairs = len(face) == 2 and all(map(dims.symbols, face)) and x.shape[-2:] == face
    return is_pairs and at_large(x.type.elements) < at_large(result.type.elements)
