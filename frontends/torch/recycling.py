"""Memory for large results, which is used again once the caller has let go of it.

The system clears and maps fresh memory a page at a time, which takes several times as long as
computing a result into it.
"""

import collections
import mmap
import sys

import torch

from eggfuse.frontends.torch import internals
from eggfuse.runtime import pages

LARGE_BYTES = 16 << 20  # below this, malloc keeps freed memory itself
_SPARES = 2


class Recycler:
    """The memory is PyTorch's own, so that a result can be resized or shared like any other."""

    def __init__(self) -> None:
        self._lent: collections.deque[torch.UntypedStorage] = collections.deque(maxlen=_SPARES)
        alone = torch.UntypedStorage(0)
        self._references = sys.getrefcount(alone)

    def __reduce__(self) -> tuple[type["Recycler"], tuple[()]]:
        return Recycler, ()

    def empty(
        self, size: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
    ) -> torch.Tensor:
        """The tensor spans `size` bytes."""
        x = torch.empty(0, dtype=dtype, device="cpu")
        if (storage := self._spare(size)) is None:
            storage = _allocate(size)
        x.set_(storage, 0, shape, strides)
        self._lent.append(storage)
        return x

    def _spare(self, size: int) -> torch.UntypedStorage | None:
        for _ in range(_SPARES):
            try:
                storage = self._lent.popleft()
            except IndexError:
                break
            if internals.users(storage) or sys.getrefcount(storage) > self._references:
                self._lent.append(storage)
            elif size <= storage.nbytes() <= 2 * size and _is_as_new(storage):
                return storage
        return None


def _is_as_new(storage: torch.UntypedStorage) -> bool:
    return storage.resizable() and not storage.is_shared()


def _allocate(size: int) -> torch.UntypedStorage:
    storage = torch.UntypedStorage(size, device="cpu")
    pages.advise(storage.data_ptr(), size, mmap.MADV_HUGEPAGE)
    return storage
