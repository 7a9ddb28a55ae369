"""Places temporary buffers in one arena, so that those never live together share memory."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from eggfuse.runtime.memory import aligned


class Lifetime(NamedTuple):
    first: int  # the steps that write it and last read it
    last: int
    size: int  # in bytes, at the example's sizes


def stack(lifetimes: Mapping[int, Lifetime]) -> dict[int, tuple[int, ...]]:
    """For each buffer, from the bottom up, the buffers that it lies on at some step of its life.

    Offsets follow from that at any sizes.
    """
    starts = _starts(lifetimes)
    topmost = np.full(1 + max((life.last for life in lifetimes.values()), default=0), -1)
    stacked: dict[int, tuple[int, ...]] = {}
    for buffer in sorted(starts, key=lambda buffer: (starts[buffer], lifetimes[buffer].size)):
        during = topmost[lifetimes[buffer].first : lifetimes[buffer].last + 1]
        stacked[buffer] = tuple(np.unique(during[during >= 0]).tolist())
        during[:] = buffer
    return stacked


def _starts(lifetimes: Mapping[int, Lifetime]) -> dict[int, int]:
    """The largest are placed first, each in the lowest gap among those that it lives with."""
    order = sorted(lifetimes, key=lambda buffer: -lifetimes[buffer].size)
    firsts, lasts, starts, ends = np.zeros((4, len(order)), np.int64)
    for at, (first, last, size) in enumerate(map(lifetimes.__getitem__, order)):
        (clashing,) = np.nonzero((firsts[:at] <= last) & (lasts[:at] >= first))
        clashing = clashing[np.argsort(starts[clashing], kind="stable")]
        floors = np.maximum.accumulate(np.append(0, ends[clashing]))
        start = floors[np.argmax(np.append(floors[:-1] + size <= starts[clashing], True))]
        firsts[at], lasts[at], starts[at], ends[at] = first, last, start, start + aligned(size)
    return dict(zip(order, starts.tolist(), strict=True))
