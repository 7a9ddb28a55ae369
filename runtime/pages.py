"""Advises the system on memory that something else has allocated."""

import ctypes
import mmap

_MADVISE = ctypes.CDLL(None).madvise
_MADVISE.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def advise(start: int, size: int, advice: int) -> None:
    """On the pages that lie wholly inside. The system is free to ignore it."""
    first, end = -(-start // mmap.PAGESIZE), (start + size) // mmap.PAGESIZE
    _MADVISE(first * mmap.PAGESIZE, max(end - first, 0) * mmap.PAGESIZE, advice)
