"""Compiles functions in batches, on another thread, while later ones are still being written."""

from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from types import TracebackType
from typing import Self

from eggfuse.lower.ir import llvm
from eggfuse.lower.ir.code import Function
from eggfuse.lower.ir.llvm_text import module_text
from eggfuse.lower.link import objects
from eggfuse.lower.machine import Machine
from eggfuse.runtime import cores, elf

_BATCH = 3  # functions. A count, so that the code does not depend on timing


class Batches:
    """One thread, because llvmlite lets only one into LLVM at a time."""

    def __init__(self, machine: Machine) -> None:
        self._machine, self._thread = machine, ThreadPoolExecutor(1, "eggfuse-llvm")
        self._names: set[str] = set()
        self._waiting: list[Function] = []
        self._parts: list[Future[bytes]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: type[BaseException] | BaseException | TracebackType | None) -> None:
        self._thread.shutdown(cancel_futures=True)

    def add(self, functions: Iterable[Function]) -> None:
        """Those that it has already are skipped."""
        self._waiting += [each for each in functions if each.name not in self._names]
        self._names.update(each.name for each in self._waiting)
        if len(self._waiting) >= _BATCH:
            self._submit()

    def code(self) -> bytes:
        """One object file."""
        if self._waiting:
            self._submit()
        parts = [elf.parse(each.result()) for each in self._parts]
        return b"".join(objects.encoded(objects.joined(parts, self._names, ())))

    def _submit(self) -> None:
        text, self._waiting = module_text(self._waiting, self._machine), []
        with cores.unpinned():
            self._parts.append(self._thread.submit(llvm.compiled, text, self._machine))
