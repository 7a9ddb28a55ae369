"""The process's worker threads, which every program shares."""

import ctypes
import functools
import os
import threading

import numpy as np

from eggfuse.runtime import abi, cores, memory
from eggfuse.runtime.native import Library


class Pool:
    """Owns the pool's record. The threads run native code only, and sleep when idle."""

    def __init__(self) -> None:
        self._words = memory.allocate(8 * abi.POOL_WORDS).view(np.int64)
        self.address = memory.address(self._words)
        self._reset()
        os.register_at_fork(after_in_child=self._reset)
        # Workers outlive the interpreter's clean-up, and so must their code and record.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def _reset(self) -> None:
        self._words[:] = 0
        self._lock = threading.Lock()
        self._library: Library | None = None
        self.threads = 1

    def grow(self, threads: int, code: bytes) -> None:
        """Starts workers, which run `code`, until there are `threads` with the caller."""
        libc = ctypes.CDLL(None)
        with self._lock, cores.unpinned():
            self._library = self._library or Library(code)
            start = ctypes.c_void_p(self._library.address(abi.WORKER))
            for thread in range(self.threads, threads):
                record = self._words[abi.Pool.WORKERS + thread * abi.WORKER_WORDS :]
                record[abi.Worker.POOL], record[abi.Worker.THREAD] = self.address, thread
                libc.sem_init(ctypes.c_void_p(memory.address(record[abi.Worker.SEMAPHORE :])), 0, 0)
                # If the system refuses a thread, the others take over its tasks.
                argument = ctypes.c_void_p(memory.address(record))
                libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, start, argument)
            self.threads = max(self.threads, threads)


@functools.cache
def shared() -> Pool:
    return Pool()
