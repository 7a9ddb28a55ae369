"""Weights that a file does not hold, because they are others' elements in another order."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from eggfuse.runtime import memory
from eggfuse.runtime.types import Array


@dataclass(frozen=True)
class Places:
    """Of some elements among all of a buffer's."""

    offset: int
    strides: tuple[int, ...]


@dataclass(frozen=True)
class Derived:
    """Stands for one of its variant's `derived` weights."""

    number: int


@dataclass(frozen=True)
class Copy:
    source: Array | Derived | Rearranged
    shape: tuple[int, ...]
    read: Places
    written: Places


@dataclass(frozen=True)
class Rearranged:
    """Zeros, over which some copies are made in turn."""

    elements: int
    element_bytes: int
    copies: tuple[Copy, ...]

    def __post_init__(self) -> None:
        if self.element_bytes not in (1, 2, 4, 8):
            raise ValueError(f"no element has {self.element_bytes} bytes")

    @property
    def nbytes(self) -> int:
        return self.elements * self.element_bytes


Source = Array | Derived | Rearranged


class Weights:
    """Makes each derived weight when it is first needed, and forgets what it was made from."""

    def __init__(self, derived: Sequence[Rearranged] = ()) -> None:
        self._derived: list[Array | Rearranged] = list(derived)
        self._making = threading.Lock()

    def of(self, weights: Sequence[Array | Derived]) -> list[Array]:
        """Those that must be made lie in one block, in this order, for the prefetcher's sake."""
        with self._making:
            named = {x.number: self._derived[x.number] for x in weights if isinstance(x, Derived)}
            wanted = {number: x for number, x in named.items() if isinstance(x, Rearranged)}
            spans = [memory.aligned(each.nbytes) for each in wanted.values()]
            block, starts = memory.allocate(sum(spans)), itertools.accumulate(spans, initial=0)
            for (number, each), start in zip(wanted.items(), starts, strict=False):
                self._derived[number] = self._filled(block[start : start + each.nbytes], each)
            return list(map(self.value, weights))

    def value(self, source: Source) -> Array:
        """Its bytes. They are not kept."""
        found = self._derived[source.number] if isinstance(source, Derived) else source
        if isinstance(found, Rearranged):
            return self._filled(memory.allocate(found.nbytes), found)
        return found

    def _filled(self, zeros: Array, how: Rearranged) -> Array:
        def view(raw: Array, shape: tuple[int, ...], places: Places) -> Array:
            """NumPy refuses one that leaves its buffer."""
            size = how.element_bytes
            strides = [stride * size for stride in places.strides]
            return np.ndarray(shape, f"u{size}", raw.data, places.offset * size, strides)

        for each in how.copies:
            source = view(self.value(each.source), each.shape, each.read)
            view(zeros, each.shape, each.written)[...] = source
        return zeros
