"""Sampling from a seed, alike for a live generator and a loaded one."""

from typing import Any

import numpy as np

from eggfuse.runtime.errors import OptionError
from eggfuse.runtime.types import Array


class Draws:
    def __init__(self, seed: Any) -> None:
        if seed is not None and (not isinstance(seed, int | np.integer) or seed < 0):
            raise OptionError(f"seed must be a whole number from 0 up, not {seed!r}")
        self._random = np.random.default_rng(seed)

    def among(self, weights: Array, count: int) -> Array:
        """For each row, `count` different places, drawn in proportion to its weights."""
        if not (np.isfinite(weights).all() and weights.any(-1).all()):
            raise RuntimeError("Cannot sample: the probabilities hold NaN, or are all zero")
        if count == 1:
            sums = weights.cumsum(-1, np.float64)
            marks = self._random.random((len(sums), 1)) * sums[:, -1:]
            return np.asarray((sums > marks).argmax(-1, keepdims=True))
        # Each place waits for an exponential time at its own rate, and the earliest win.
        return largest(weights / self._random.standard_exponential(weights.shape), count)


def largest(scores: Array, count: int) -> Array:
    """The places of each row's largest, in descending order."""
    count = min(count, scores.shape[-1])
    places = np.sort(np.argpartition(-scores, count - 1, -1)[:, :count], -1)
    order = np.argsort(-np.take_along_axis(scores, places, -1), -1, stable=True)
    return np.take_along_axis(places, order, -1)
