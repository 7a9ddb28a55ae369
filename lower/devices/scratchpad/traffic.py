"""Predicts a tiling's cycles, from what each step computes and what must arrive meanwhile."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from eggfuse.lower.devices.scratchpad.cluster import WORD, Cluster
from eggfuse.lower.devices.scratchpad.staging import Stream
from eggfuse.lower.devices.scratchpad.tiling import Sizes, Tiling, ceil, where
from eggfuse.runtime.dims import Symbol

_STEP = 70  # cycles to work out a step's digits and wait for its channels
_DESCRIBING = 20  # and to work out and start one transfer


class Moving(NamedTuple):
    """The cycles that one tile of a stream takes."""

    port: Sizes  # of the memory that its tensor lies in
    engine: Sizes
    describing: Sizes
    bytes: Sizes


def moving(cluster: Cluster, tiling: Tiling, stream: Stream) -> Moving:
    extents: dict[Symbol, Sizes] = {}
    for axis in stream.axes:
        extents |= zip(axis, tiling.tiled[axis].extents, strict=True)

    def run_along(variables: list[Symbol]) -> Sizes:
        """The longest run of neighbouring elements that these variables make, innermost first."""
        run, going = 1, True
        for variable in variables:
            going = going & ((stream.strides.get(variable, 0) == run) | (extents[variable] == 1))
            run = where(going, run * extents[variable], run)
        return run

    tiled = [tiling.tiled[axis] for axis in stream.axes]
    words = math.prod(a.size / cut.tiles for a, cut in zip(stream.axes, tiled, strict=True))
    port = cluster.shared_port if stream.is_near else cluster.main_port
    engine, strided = cluster.engine, stream.in_far_order
    burst, run = port.burst // stream.element_bytes, run_along(strided)
    ragged = stream.guards or any(n % burst for n in stream.strides.values() if n > burst)
    aligned = (not ragged) & (run % burst == 0)
    bursts = words / run * where(aligned, run, run + burst - 1) / burst
    if strided and 0 < (step := abs(stream.strides[strided[0]])) < burst:
        bursts = np.minimum(bursts, words * step / burst + words / extents[strided[0]])
    dense = run_along(stream.variables[::-1])
    # The port serves all the tiles, but the engine of the core with the largest is the last to end.
    depth = tiling.arrangement.depth
    largest = math.prod(
        a.size / c.tiles if a == depth else c.length
        for a, c in zip(stream.axes, tiled, strict=True)
    )
    beats = largest / dense * ceil(dense * WORD, engine.burst)
    loops = math.prod(extents[v] for v in extents if v not in stream.strides)
    return Moving(
        bursts * port.burst / port.bytes_a_cycle,
        beats * engine.burst / engine.bytes_a_cycle,
        loops * _DESCRIBING * (1 + len(stream.guards) / 2),
        words * WORD,
    )


class _Load(NamedTuple):
    """The cycles that some transfers take of each thing that they queue for."""

    main: Sizes = 0
    shared: Sizes = 0
    engine: Sizes = 0

    def plus(self, other: "_Load", times: Sizes) -> "_Load":
        return _Load(*(mine + theirs * times for mine, theirs in zip(self, other, strict=True)))

    @property
    def longest(self) -> Sizes:
        return np.maximum(np.maximum(self.main, self.shared), self.engine)


def predict(
    cluster: Cluster, tiling: Tiling, moves: Mapping[Stream, Moving], computing: Sizes
) -> tuple[Sizes, Sizes]:
    """The cycles, and the bytes of main memory. `computing` is for an average step."""
    share, split = tiling.share, tiling.split
    latency = max((cluster.shared_port if x.is_near else cluster.main_port).latency for x in moves)
    cores = tiling.tiled[split].tiles / tiling.radices[split] if split else tiling.steps / share
    step = computing + _STEP + bool(split) * (cluster.barrier_cycles + _STEP)
    loads, fetches, counts = {}, {}, {}
    fetching, traffic, head = 1, 0, _Load()  # the first is the share of steps that fetch
    for stream, move in moves.items():
        counts[stream] = count = tiling.is_loaded(stream) * ceil(share, tiling.period(stream))
        step = step + move.describing * count / share
        if tiling.is_shared(stream):
            often = 1 / where(tiling.keeps, tiling.visits(stream), 1)
            port = move.bytes / cluster.shared_port.bytes_a_cycle
            loads[stream] = _Load(0, port * tiling.cores, move.bytes / cluster.engine.bytes_a_cycle)
            fetches[stream] = _Load(move.port, port, move.engine / tiling.cores), often
            fetching = np.minimum(fetching, often)
            traffic = traffic + move.bytes * count * often
        elif stream.is_near:
            loads[stream] = _Load(0, move.port * cores, move.engine)
        else:
            loads[stream] = _Load(move.port * cores, 0, move.engine)
            traffic = traffic + move.bytes * count * cores
    result, strips = tiling.arrangement.result, tiling.strips
    if not tiling.overlaps:
        for stream, load in loads.items():
            head = head.plus(load, counts[stream])
        return share * (step + latency) + head.longest + counts[result] * latency, traffic

    def steady(is_fetching: bool) -> Sizes:
        """All steps but one. Only one step's time can hide a transfer, so rare ones may stall."""
        each, every = dict(loads), _Load()
        for stream, (fetch, often) in fetches.items():
            each[stream] = each[stream].plus(fetch, 1 if is_fetching else often > fetching)
        for stream, load in each.items():
            every = every.plus(load, counts[stream] == share)
        # Cores that do not go in step start a load before they await the last.
        delay = latency if split else 0
        usual = np.maximum(
            np.maximum(step, every.longest + delay), (step + latency + every.longest / cores) / 2
        )
        total = (share - 1) * usual
        for stream, load in each.items():
            # Strips start to leave during the step before.
            load = _Load().plus(load, (1 + 1 / strips) / 2) if stream is result else load
            again = np.maximum(counts[stream] - 1, 0) * (counts[stream] < share)
            total = total + again * np.maximum(every.plus(load, 1).longest + delay - usual, 0)
        return total

    handing = _Load()
    for stream in (each for each in loads if each is not result):
        first = fetches[stream][0] if stream in fetches else loads[stream]
        head = head.plus(first, counts[stream] > 0)
        handing = handing.plus(loads[stream], (stream in fetches) & (counts[stream] > 0))
    middle = steady(True)
    if np.any(fetching < 1):
        middle = middle * fetching + steady(False) * (1 - fetching)
    last = loads[result].longest
    hidden = np.minimum(last, step) * (1 - 1 / strips)
    ends = head.longest + last - hidden + 2 * latency + _STEP
    if split:
        ends = ends + handing.longest + cluster.shared_port.latency + 2 * _STEP
    else:  # the cores are served in turn, so some compute while others still load or store
        ends = ends - np.minimum(step - hidden, np.minimum(head.main, last - hidden)) * (
            1 - 1 / cores
        )
    busiest = _Load()
    for stream, load in loads.items():
        busiest = busiest.plus(load, counts[stream])
    return np.maximum(ends + middle + step, busiest.longest + 2 * latency + _STEP), traffic
