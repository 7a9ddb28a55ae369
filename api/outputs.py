"""Memory for large results, which is used again once the caller has let go of it.

The system clears and maps fresh memory a page at a time, which takes several times as long as
computing a result into it.
"""

import math
import weakref

import torch

from eggfuse.runtime import memory
from eggfuse.runtime.types import Array

LARGE_BYTES = 16 << 20  # below this, malloc keeps freed memory itself
_SPARES = 2


class Recycler:
    def __init__(self) -> None:
        self._spares: list[Array] = []

    def empty(
        self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
    ) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        try:
            block = self._spares.pop()
        except IndexError:
            block = memory.allocate(size)
        if block.size < size or block.size > 2 * size:
            block = memory.allocate(size)
        lent = block[:size]  # which the tensor's storage holds for as long as it lives
        weakref.finalize(lent, _give_back, weakref.ref(self), block).atexit = False
        storage = torch.from_numpy(lent).untyped_storage()
        return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape, strides)


def _give_back(owner: "weakref.ref[Recycler]", block: Array) -> None:
    if (recycler := owner()) and len(recycler._spares) < _SPARES:
        recycler._spares.append(block)
