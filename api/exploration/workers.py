"""Runs calls on an executor, or on local processes, and outlives the death of a worker."""

import logging
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from concurrent.futures import Executor, Future, ProcessPoolExecutor
from typing import Any, NamedTuple

import torch

from eggfuse.runtime import cores

_LOG = logging.getLogger("eggfuse")


class Request(NamedTuple):
    """Its function returns its own errors, so whatever it raises is the worker's fault."""

    key: str
    function: Callable[..., Any]
    arguments: tuple[Any, ...]


class Lost(NamedTuple):
    reason: str


class Workers:
    """A pool fails as a whole, so each local process is a pool of its own."""

    def __init__(self, executor: Executor | None, count: int | None = None) -> None:
        self._executor, self._count = executor, count or cores.usable()
        self._idle: list[ProcessPoolExecutor] = []
        self._running: dict[Future[Any], tuple[Request, ProcessPoolExecutor | None]] = {}

    def run(self, calls: Iterable[Request]) -> Iterator[tuple[str, Any]]:
        """Each call's key and its result, or `Lost`, in the order that they end."""
        suspects = []
        for call, result in self._once(calls):
            if isinstance(result, Lost):
                suspects.append(call)
            else:
                yield call.key, result
        # A death takes innocent calls with it, or may have been chance. Each is tried again alone.
        while suspects and self._executor:
            for call, result in self._once([suspects.pop(0)]):
                yield call.key, result
        for call, result in self._once(suspects):
            yield call.key, result

    def close(self) -> None:
        for future, (_, pool) in self._running.items():
            future.cancel()
            if pool:
                for process in (pool._processes or {}).values():
                    process.kill()
                self._idle.append(pool)
        for pool in self._idle:
            pool.shutdown()
        self._idle, self._running = [], {}

    def _once(self, calls: Iterable[Request]) -> Iterator[tuple[Request, Any]]:
        waiting = deque(calls)
        while waiting or self._running:
            while waiting and self._start(waiting[0]):
                waiting.popleft()
            for future in futures.wait(self._running, return_when=futures.FIRST_COMPLETED).done:
                call, pool = self._running.pop(future)
                try:
                    result = future.result()
                except Exception as error:
                    result = Lost(f"its worker died: {_death(error, pool)}")
                else:
                    self._idle += [pool] if pool else []
                yield call, result

    def _start(self, call: Request) -> bool:
        if self._executor:
            try:
                self._running[self._executor.submit(call.function, *call.arguments)] = call, None
                return True
            except Exception as error:
                _LOG.warning("The executor takes no more work (%r); using local processes", error)
                self._executor = None
        while sum(pool is not None for _, pool in self._running.values()) < self._count:
            # A fork needs no guard around the user's script, and starts with everything imported.
            context = multiprocessing.get_context("fork")
            pool = self._idle.pop() if self._idle else ProcessPoolExecutor(1, context, _settle)
            try:
                with cores.unpinned():
                    self._running[pool.submit(call.function, *call.arguments)] = call, pool
                return True
            except futures.BrokenExecutor:  # it died while it was idle
                pool.shutdown()
        return False


def _death(error: Exception, pool: ProcessPoolExecutor | None) -> str:
    processes = list((pool._processes or {}).values()) if pool else []
    if pool:
        pool.shutdown()
    for code in filter(None, (each.exitcode for each in processes)):
        return f"exit status {code}" if code > 0 else f"{signal.strsignal(-code)}".lower()
    return f"{type(error).__name__}: {error}"


def _settle() -> None:
    """The parent deals with Ctrl-C, and a worker does not outlive it."""

    def follow_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent
        parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    torch.set_num_threads(1)  # a fork lacks the parent's OpenMP threads
    threading.Thread(target=follow_parent, daemon=True).start()
