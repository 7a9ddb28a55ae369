"""Estimates of the cycles and the commands that Gemmini's tile operations take."""

from typing import Any

import numpy as np

from eggfuse.targets.gemmini.instructions import (
    READ_AND_WRITE_LATENCY,
    REQUEST_BYTES,
    REQUESTS_IN_FLIGHT,
    SHORTEST_TILE,
    STORE_SCALE_LATENCY,
    Gemmini,
)

_POOLED_READS = 2  # of each sum, between windows that do not overlap and 3 x 3 ones two apart


def _spanned(size: Any, unit: int) -> Any:
    """How many aligned units a row touches on average, if rows of this size follow one another."""
    size = np.ceil(size).astype(np.int64)
    return (size + unit - np.gcd(size, unit)) / unit


def _loads(g: Gemmini, rows: Any, each_row: Any) -> tuple[Any, Any]:
    """An mvin takes up to `dim` rows, and only a few are in flight."""
    moves, busy = np.ceil(rows / g.p.dim), rows * each_row
    in_flight = g.mvin[0].unit.in_flight if g.mvin[0].unit else 1
    return np.maximum(busy, (busy + moves * g.p.memory_latency) / in_flight), moves


def moving_in(g: Gemmini, lines: Any, rows: Any, blocks: Any) -> tuple[Any, Any]:
    p, pieces = g.p, np.ceil(blocks * g.p.dim / g.widest)
    size = blocks * p.dim
    requests = _spanned(size, REQUEST_BYTES) * p.memory_latency / REQUESTS_IN_FLIGHT
    each_row = np.maximum(np.maximum(_spanned(size, p.bus_bytes), np.ceil(blocks)), requests)
    cycles, moves = _loads(g, rows, each_row / pieces)
    return lines * pieces * cycles, lines * pieces * moves + 1


def adding_bias(g: Gemmini, _: Any, rows: Any, blocks: Any) -> tuple[Any, Any]:
    reading = np.ceil(rows / g.p.dim) * _spanned(4 * g.p.dim, g.p.bus_bytes)
    cycles, moves = _loads(g, rows, np.maximum(reading / rows, 1))
    return blocks * cycles, blocks * moves


def multiplying(g: Gemmini, lines: Any, rows: Any, tiles: Any) -> tuple[Any, Any]:
    """New weights take `dim` cycles to shift in, behind the last product with the old ones."""
    dim, pairs = g.p.dim, lines * np.ceil(rows / g.p.dim)
    streaming = lines * ((rows - 1) // dim * dim + np.maximum((rows - 1) % dim + 1, SHORTEST_TILE))
    shifting = np.maximum(dim - np.maximum(rows, SHORTEST_TILE), 0)
    in_flight = g.compute.unit.in_flight / 2 if g.compute.unit else 1
    waiting = (streaming + pairs * (2 * dim + READ_AND_WRITE_LATENCY)) / in_flight
    return tiles * np.maximum(streaming + shifting, waiting + shifting / 2), tiles * pairs * 2


def moving_out(g: Gemmini, lines: Any, rows: Any, blocks: Any, size: int = 1) -> tuple[Any, Any]:
    """Each mvout waits for the one before it to end."""
    p, whole = g.p, np.ceil(blocks)
    moves = lines * whole * np.ceil(rows / p.dim)
    beats = lines * rows * whole * _spanned(blocks / whole * p.dim * size, p.bus_bytes)
    return beats + moves * (p.memory_latency + STORE_SCALE_LATENCY * (size == 1)), moves + whole


def pooling(g: Gemmini, lines: Any, rows: Any, blocks: Any) -> tuple[Any, Any]:
    latency = g.p.memory_latency + STORE_SCALE_LATENCY
    return np.ceil(blocks) * (_POOLED_READS * lines * rows + latency), 2 * np.ceil(blocks)


def latency(g: Gemmini) -> int:
    """The first load's, the first weights' and the array's."""
    return g.p.memory_latency + 3 * g.p.dim + READ_AND_WRITE_LATENCY
