"""Places temporary buffers in one arena, so that those never live together share memory."""

from collections.abc import Mapping
from typing import NamedTuple

from eggfuse.runtime.memory import aligned


class Lifetime(NamedTuple):
    first: int  # the steps that write it and last read it
    last: int
    size: int  # in bytes, at the example's sizes


def stack(lifetimes: Mapping[int, Lifetime]) -> dict[int, tuple[int, ...]]:
    """For each buffer, from the bottom up, the buffers below it that it must not overlap.

    Offsets follow from that at any sizes. The largest are placed first, each in the lowest gap.
    """
    clashes: dict[int, list[int]] = {buffer: [] for buffer in lifetimes}
    live: list[int] = []
    for buffer in sorted(lifetimes, key=lifetimes.__getitem__):
        live = [other for other in live if lifetimes[other].last >= lifetimes[buffer].first]
        for other in live:
            clashes[other].append(buffer)
        clashes[buffer] += live
        live.append(buffer)
    starts: dict[int, int] = {}
    for buffer in sorted(lifetimes, key=lambda buffer: -lifetimes[buffer].size):
        start = 0
        for other in sorted(
            (each for each in clashes[buffer] if each in starts), key=starts.__getitem__
        ):
            if start + lifetimes[buffer].size <= starts[other]:
                break
            start = max(start, starts[other] + aligned(lifetimes[other].size))
        starts[buffer] = start
    stacked: dict[int, tuple[int, ...]] = {}
    for buffer in sorted(starts, key=lambda buffer: (starts[buffer], lifetimes[buffer].size)):
        stacked[buffer] = tuple(other for other in clashes[buffer] if other in stacked)
    return stacked
