"""The calling thread's floating-point modes: how it rounds, and whether it flushes subnormals."""

import contextlib
import ctypes
from collections.abc import Iterator

import numpy as np

_DEFAULT = ctypes.c_void_p(-1)  # FE_DFL_ENV, in glibc and in musl
_WORDS = 16  # more than any fenv_t takes


@contextlib.contextmanager
def default_modes() -> Iterator[None]:
    """For working out constants, which last longer than the modes that the caller has now."""
    libm, saved = ctypes.CDLL(None), (ctypes.c_uint64 * _WORDS)()
    libm.fegetenv(saved)
    try:
        libm.fesetenv(_DEFAULT)
        with np.errstate(all="warn", under="ignore"):  # NumPy's own defaults
            yield
    finally:
        libm.fesetenv(saved)
