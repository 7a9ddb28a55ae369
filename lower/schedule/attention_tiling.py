"""Splits attention into formulas for its operands, and chooses its tiles and tasks by cost."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from eggfuse.egraph.elements import Elements
from eggfuse.egraph.formula import Formula, Node
from eggfuse.egraph.operators import contractions, sources
from eggfuse.egraph.term import Term
from eggfuse.extract.plan import Kernel
from eggfuse.lower.machine import Technique
from eggfuse.lower.micro import tiles
from eggfuse.lower.micro.tiles import Tile
from eggfuse.lower.schedule.addresses import Addresses, Nest
from eggfuse.lower.schedule.cost import Estimator
from eggfuse.lower.schedule.evaluator import Point
from eggfuse.lower.schedule.schedule import Setting, overlapped
from eggfuse.runtime import dims
from eggfuse.runtime.dims import Dim

_MOST_QUERY_VECTORS = 4
SOFTMAX_CYCLES = 12  # for each vector of scores
_TILE_CYCLES = 20
_REFETCH_CYCLES = 2


@dataclass(frozen=True)
class Parts:
    """Formulas for one element of each operand, and the loops that index them."""

    term: Term
    estimator: Estimator
    q: Node
    k: Node
    v: Node
    product: Node  # stands for q . k in `score`
    score: Node
    batch: Nest
    queries: Nest
    keys: Nest
    features: Nest
    channels: Nest

    def at(self, outer: Point, **positions: Dim) -> Point:
        """`outer`, with a position in each loop that is named."""
        point = dict(outer)
        for name, position in positions.items():
            point.update(getattr(self, name).at(position))
        return point

    def traffic(self, setting: Setting) -> float:
        read = [node for node in self.estimator.formula.nodes if node is not self.product]
        return setting.traffic(*self.estimator.bytes_read(read), dims.example(self.term.type.bytes))


@dataclass(frozen=True)
class Tiling:
    cycles: float
    queries: int  # in a block
    scoring: Tile  # keys by queries
    mixing: Tile  # queries by channels
    blocks: int  # in a task
    staged: bool  # whether a task first copies its keys and values together


def parts_of(kernel: Kernel, setting: Setting) -> Parts:
    term, elements = kernel.body, Elements()
    q, k, v, *mask = term.operands
    sizes = (*term.shape[:-1], k.shape[-2], k.shape[-1], v.shape[-1])
    axes = [elements.axis((term, axis), size) for axis, size in enumerate(sizes)]
    *batch, query, key, feature, channel = (index for index, _ in axes)
    *outer, queries, keys, features, channels = (Nest(variables) for _, variables in axes)
    products = sources.input_(name="products", dtype=term.dtype, shape=sizes[:-2])
    form = (term.attrs[name] for name in ("scale", "causal", "fill", "steps"))
    scores = contractions.masked_scores(products, mask, *form)
    nodes = (
        elements.at(q, (*batch, query, feature)),
        elements.at(k, (*batch, key, feature)),
        elements.at(v, (*batch, key, channel)),
        elements.at(products, (*batch, query, key)),
        elements.at(scores, (*batch, query, key)),
    )
    formula = Formula(Node(term.dtype, nodes), (*batch, query, channel), (), elements.lookups)
    batches = Nest(variable for nest in outer for variable in nest)
    addresses = Addresses(formula, kernel, (*batches, *keys, *queries, *features, *channels))
    estimator, loops = (
        Estimator(addresses, setting.machine),
        (batches, queries, keys, features, channels),
    )
    return Parts(term, estimator, *nodes, *loops)


def best(parts: Parts, setting: Setting) -> Tiling:
    lanes = setting.machine.lanes(parts.term.dtype)
    most = _MOST_QUERY_VECTORS if setting.machine.uses(Technique.REGISTER_BLOCKING) else 1
    counts = range(1, min(most, math.ceil(parts.queries.size / lanes)) + 1)
    found = [each for vectors in counts for each in _tilings(parts, setting, vectors)]
    return min(found, key=lambda each: each.cycles)


def _tilings(parts: Parts, setting: Setting, vectors: int) -> Iterator[Tiling]:
    machine, estimator = setting.machine, parts.estimator
    batch, queries, keys = parts.batch, parts.queries, parts.keys
    features, channels = parts.features, parts.channels
    lanes = machine.lanes(parts.term.dtype)
    block = (
        min(vectors * lanes, queries.size) if isinstance(queries.extent, int) else vectors * lanes
    )
    blocks, across = math.ceil(queries.size / block), math.ceil(channels.size / lanes)
    fitting = min(tiles.rows_that_fit(machine, vectors), tiles.MOST_ROWS, keys.size)
    fitting = fitting if machine.uses(Technique.REGISTER_BLOCKING) else 1
    scoring_cycles, scoring = min(
        (
            math.ceil(keys.size / rows)
            * (features.size * tile.step_cycles(machine) + _TILE_CYCLES),
            tile,
        )
        for rows in range(1, fitting + 1)
        for tile in [Tile(rows, vectors)]
    )
    step, mixing = tiles.tiles_for(machine, block, across)[0]
    each = scoring_cycles + keys.size * (step + vectors * SOFTMAX_CYCLES)
    scores = keys.size * vectors * machine.vector_bytes
    held = scores + keys.size * (features.size + channels.size) * parts.term.dtype.size
    if held > machine.l2_bytes and blocks > 1:  # then each block's passes go out to a further cache
        each += (1 - machine.l2_bytes / held) * (held + 5 * scores) / setting.bandwidth(held)
    each *= 0.6 if parts.term.attrs["causal"] and blocks > 2 else 1
    each += tiles.transposing_cycles(block * features.size, lanes)
    each += (
        block * across * (1 + estimator.moving(estimator.addresses.result, channels or None, lanes))
    )
    cycles = batch.size * blocks * each
    cycles += estimator.cycles(
        parts.score, (batch, keys, queries), queries or None, lanes, [parts.product]
    )
    cycles += estimator.cycles(parts.q, (batch, queries, features), features or None, lanes)
    traffic = parts.traffic(setting)

    rows, load = batch.size * keys.size, 1 / machine.rates.loads
    reading_values = estimator.cycles(parts.v, (batch, keys, channels), channels or None, lanes)
    in_place = max(
        estimator.cycles(parts.k, (batch, keys, features), None, 1) - rows * features.size * load, 0
    )
    in_place += max(reading_values - rows * across * load, 0) * math.ceil(block / mixing.rows)
    vectors_read = rows * (across + math.ceil(features.size / lanes))
    # Rows that lie far apart crowd into a few cache sets, and so are fetched for every block.
    spread = vectors_read * _REFETCH_CYCLES * (blocks - 1)
    work = overlapped(cycles + blocks * in_place + spread, traffic)
    yield Tiling(
        setting.elapsed(work, batch.size * blocks), block, scoring, mixing, 1, staged=False
    )
    staging = reading_values + vectors_read
    staging += estimator.cycles(parts.k, (batch, keys, features), features or None, lanes)
    for cuts in (1, setting.threads, 2 * setting.threads):
        together = math.ceil(blocks / cuts)
        tasks = math.ceil(blocks / together)
        work = overlapped(cycles + tasks * staging, traffic) * tasks * together / blocks
        yield Tiling(
            setting.elapsed(work, batch.size * tasks), block, scoring, mixing, together, staged=True
        )
