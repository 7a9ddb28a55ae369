"""Gives the logits after any sequence, reading only the tokens whose keys are not yet cached."""

from collections.abc import Callable
from typing import NamedTuple

import torch


class Reuse(NamedTuple):
    """When cached keys and values hold for a longer sequence."""

    length: int  # the longest sequence
    turns: tuple[int, ...] = ()  # the lengths on reaching which they must be computed again
    uncached: int | None = None  # a token after which they never hold


class Reader:
    def __init__(self, step: Callable[..., torch.Tensor], reuse: Reuse) -> None:
        self._step, self._reuse = step, reuse
        self._places = torch.zeros(reuse.length, dtype=torch.int64)
        self._cached: list[int] = []

    def forget(self) -> None:
        self._cached = []

    def logits(self, tokens: list[int]) -> torch.Tensor:
        (_, turns, uncached), start, end = self._reuse, len(self._cached), len(tokens)
        if (
            start >= end
            or tokens[:start] != self._cached
            or any(start < turn <= end for turn in turns)
            or (uncached is not None and uncached in self._cached)
        ):
            start, self._cached = 0, []
        logits = self._step(torch.tensor(tokens[start:]), self._places[:end])
        self._cached = tokens[:]
        return logits
