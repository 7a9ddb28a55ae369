"""The attention kernel. A task takes a few queries, and only their scores are ever in memory.

Queries lie along the lanes of a vector. So keys and values are read where they are, the softmax
needs no sum across lanes, and only the task's own queries are transposed.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from eggfuse.egraph.operators import contractions, elementwise, sources
from eggfuse.egraph.term import Term
from eggfuse.extract.plan import Kernel
from eggfuse.lower import transcendental
from eggfuse.lower.builder import lane
from eggfuse.lower.ir import Value
from eggfuse.lower.kernels import tiles
from eggfuse.lower.kernels.addresses import Addresses, Nest
from eggfuse.lower.kernels.effort import Effort
from eggfuse.lower.kernels.elements import Elements
from eggfuse.lower.kernels.evaluator import Evaluator, Point
from eggfuse.lower.kernels.formula import Formula, Node
from eggfuse.lower.kernels.schedule import Schedule, Setting, overlapped
from eggfuse.lower.kernels.signature import Signature
from eggfuse.lower.kernels.tiles import Tile
from eggfuse.lower.primitives import primitive
from eggfuse.runtime import dims
from eggfuse.runtime.dims import Dim
from eggfuse.runtime.types import DType

_MOST_QUERY_VECTORS = 4
_SOFTMAX_CYCLES = 9  # for each vector of scores
_TILE_CYCLES = 20


@dataclass(frozen=True)
class _Parts:
    """Formulas for one element of each operand, and the loops that index them."""

    term: Term
    effort: Effort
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


@dataclass(frozen=True)
class _Tiling:
    cycles: float
    queries: int  # in a task
    scoring: Tile  # keys by queries
    mixing: Tile  # queries by channels


def propose(kernel: Kernel, setting: Setting) -> Schedule | None:
    if kernel.body.op is not contractions.attention or any(
        0 in x.shape for x in kernel.body.operands
    ):
        return None
    parts = _parts(kernel, setting)
    if not isinstance(parts.channels.extent, int):
        return None
    lanes = setting.machine.lanes(kernel.body.dtype)
    counts = range(1, min(_MOST_QUERY_VECTORS, math.ceil(parts.queries.size / lanes)) + 1)
    tiling = min((_tiling(parts, setting, count) for count in counts), key=lambda each: each.cycles)
    grid = parts.batch.extent, dims.ceildiv(parts.queries.extent, tiling.queries)

    def emit(signature: Signature) -> None:
        _Writer(signature, parts, tiling, *dims.unflatten(signature.task, grid)).task()

    return Schedule(
        tiling.cycles, f"attention, {tiling.queries} queries a task", dims.product(grid), emit
    )


def _parts(kernel: Kernel, setting: Setting) -> _Parts:
    term, elements = kernel.body, Elements()
    q, k, v, *mask = term.operands
    sizes = (*term.shape[:-1], k.shape[-2], k.shape[-1], v.shape[-1])
    axes = [elements.axis((term, axis), size) for axis, size in enumerate(sizes)]
    *batch, query, key, feature, channel = (index for index, _ in axes)
    *outer, queries, keys, features, channels = (Nest(variables) for _, variables in axes)
    products = sources.input_(name="products", dtype=term.dtype, shape=sizes[:-2])
    scores = contractions.masked_scores(
        products, mask, term.attrs["scale"], term.attrs["causal"], term.attrs["fill"]
    )
    nodes = [
        elements.at(q, (*batch, query, feature)),
        elements.at(k, (*batch, key, feature)),
        elements.at(v, (*batch, key, channel)),
        elements.at(products, (*batch, query, key)),
        elements.at(scores, (*batch, query, key)),
    ]
    formula = Formula(
        Node(term.dtype, tuple(nodes)), (*batch, query, channel), (), elements.lookups
    )
    batches = Nest(variable for nest in outer for variable in nest)
    addresses = Addresses(formula, kernel, (*batches, *keys, *queries, *features, *channels))
    return _Parts(
        term, Effort(addresses, setting.machine), *nodes, batches, queries, keys, features, channels
    )


def _tiling(parts: _Parts, setting: Setting, vectors: int) -> _Tiling:
    machine, effort = setting.machine, parts.effort
    batch, queries, keys, features, channels = (
        parts.batch,
        parts.queries,
        parts.keys,
        parts.features,
        parts.channels,
    )
    lanes = machine.lanes(parts.term.dtype)
    block = (
        min(vectors * lanes, queries.size) if isinstance(queries.extent, int) else vectors * lanes
    )
    blocks = math.ceil(queries.size / block)
    fitting = min((machine.registers - vectors - 1) // vectors, tiles.MOST_ROWS, keys.size)
    scoring = min(
        (Tile(rows, vectors) for rows in range(fitting, 0, -1)),
        key=lambda tile: math.ceil(keys.size / tile.rows) * tile.step_cycles(machine),
    )
    step, mixing = tiles.tiles_for(machine, block, math.ceil(channels.size / lanes))[0]
    key_tiles = math.ceil(keys.size / scoring.rows)
    task = key_tiles * (features.size * scoring.step_cycles(machine) + _TILE_CYCLES) + keys.size * (
        step + vectors * _SOFTMAX_CYCLES
    )
    tasks = batch.size * blocks
    plain = 1 / machine.rates.loads
    per_key = (
        effort.cycles(parts.k, (batch, keys, features), None, 1)
        - batch.size * keys.size * features.size * plain
    )
    per_value = effort.cycles(parts.v, (batch, keys, channels), channels or None, lanes)
    per_value -= batch.size * keys.size * math.ceil(channels.size / lanes) * plain
    cycles = tasks * task + blocks * (
        max(per_key, 0) + max(per_value, 0) * math.ceil(block / mixing.rows)
    )
    cycles += effort.cycles(
        parts.score, (batch, keys, queries), queries or None, lanes, [parts.product]
    )
    cycles += effort.cycles(parts.q, (batch, queries, features), features or None, lanes)
    cycles += tiles.transposing_cycles(tasks * block * features.size, lanes)
    cycles += (
        tasks
        * block
        * math.ceil(channels.size / lanes)
        * (1 + effort.moving(effort.addresses.result, channels or None, lanes))
    )
    activations, weights = effort.bytes_read(
        [node for node in effort.formula.nodes if node is not parts.product]
    )
    traffic = setting.traffic(activations + dims.example(parts.term.type.bytes), weights)
    return _Tiling(setting.elapsed(overlapped(cycles, traffic), tasks), block, scoring, mixing)


def _within(extent: Dim, first: Dim, count: int) -> Callable[[Dim], Dim]:
    """Positions `first + offset`. Past the end, some are done twice rather than treated apart."""
    if dims.at_most(count, extent):
        return lambda offset: dims.minimum(first, extent - count) + offset
    return lambda offset: dims.minimum(first + offset, extent - 1)


class _Writer:
    def __init__(
        self, signature: Signature, parts: _Parts, tiling: _Tiling, batch: Dim, block: Dim
    ) -> None:
        self.b, self.evaluator = signature.builder, Evaluator(signature, parts.effort)
        self.parts, self.tiling, self.dtype = parts, tiling, parts.term.dtype
        self.lanes = parts.effort.machine.lanes(self.dtype)
        self.point = parts.batch.at(batch)
        self.query = _within(parts.queries.extent, block * tiling.queries, tiling.queries)
        self.widths = tiles.widths(tiling.queries, self.lanes)
        self.offsets = [at * self.lanes + lane(width) for at, width in enumerate(self.widths)]
        self.pitch = len(self.widths) * self.lanes
        self.seen = parts.keys.extent
        if parts.term.attrs["causal"]:
            self.seen = dims.minimum(self.seen, self.query(tiling.queries - 1) + 1)
        self.packed = signature.scratch(self.dtype, parts.features.extent * self.pitch)
        self.scores = signature.scratch(self.dtype, parts.keys.extent * self.pitch)
        self.scales = signature.scratch(self.dtype, self.pitch)

    def task(self) -> None:
        parts = self.parts

        def element(feature: Dim, offset: Dim) -> Value:
            return self.evaluator.value(
                parts.q, self._at(queries=self.query(offset), features=feature)
            )

        tiles.pack_panel(
            self.b,
            self.packed,
            self.pitch,
            parts.features.extent,
            self.tiling.queries,
            element,
            self.lanes,
            True,
        )
        self._exponentiate(self._score())
        self._mix()

    def _at(self, **positions: Dim) -> Point:
        point = dict(self.point)
        for name, position in positions.items():
            point.update(getattr(self.parts, name).at(position))
        return point

    def _score(self) -> list[Value]:
        """Stores the scores, and returns each query's largest. NaN is left for the sum to carry."""
        b, parts, evaluator, height = self.b, self.parts, self.evaluator, self.tiling.scoring.rows
        largest = [b.variable(b.constant(-math.inf, self.dtype, width)) for width in self.widths]

        def factors(key: Callable[[Dim], Dim]) -> Iterator[tiles.Factors]:
            for feature, _ in tiles.unrolled(b, parts.features.extent):
                points = [self._at(keys=key(row), features=feature) for row in range(height)]
                columns = [b.load(self.packed, feature * self.pitch + at) for at in self.offsets]
                yield (lambda row, points=points: evaluator.value(parts.k, points[row])), columns  # type: ignore[misc]

        with b.loop(0, dims.ceildiv(self.seen, height), (parts.keys.extent - 1) // height) as tile:
            key = _within(parts.keys.extent, tile * height, height)
            for row, line in enumerate(
                tiles.multiply(b, self.dtype, height, self.widths, factors(key))
            ):
                for at, product, top in zip(self.offsets, line, largest, strict=True):
                    point = self._at(keys=key(row), queries=self.query(at))
                    evaluator.assume(parts.product, point, product)
                    score = b.splat(evaluator.value(parts.score, point), product.lanes)
                    b.store(self.scores, key(row) * self.pitch + at, score)
                    so_far = top.get()
                    top.set(b.select(b.op("lt", so_far, score), score, so_far))
        return [top.get() for top in largest]

    def _exponentiate(self, largest: list[Value]) -> None:
        b = self.b
        exp = (
            transcendental.exp_of_negative
            if self.dtype is DType.float32
            else primitive(elementwise.exp, self.dtype).emit
        )
        zero_empty = self.parts.term.attrs["zero_empty"]
        if zero_empty:
            largest = [b.select(b.op("eq", top, -math.inf), 0, top) for top in largest]
        totals = [b.variable(b.constant(0, self.dtype, width)) for width in self.widths]
        for key in b.range(self.seen):
            for at, top, total in zip(self.offsets, largest, totals, strict=True):
                power = exp(b, b.op("sub", b.load(self.scores, key * self.pitch + at), top))
                b.store(self.scores, key * self.pitch + at, power)
                total.set(b.op("add", total.get(), power))
        for at, total in zip(self.offsets, totals, strict=True):
            scale = b.op("div", 1, total.get())
            b.store(
                self.scales,
                at,
                b.select(b.op("eq", total.get(), 0), 0, scale) if zero_empty else scale,
            )

    def _mix(self) -> None:
        b, parts, evaluator = self.b, self.parts, self.evaluator
        height, width = self.tiling.mixing.rows, self.tiling.mixing.vectors * self.lanes

        def factors(first: Dim, channels: list[Dim]) -> Iterator[tiles.Factors]:
            for key, _ in tiles.unrolled(b, self.seen):
                columns = [
                    b.splat(
                        evaluator.value(parts.v, self._at(keys=key, channels=at)), b.lanes_of(at)
                    )
                    for at in channels
                ]
                yield (
                    (lambda row, key=key: b.load(self.scores, key * self.pitch + first + row)),
                    columns,
                )  # type: ignore[misc]

        for panel, columns in tiles.cut(b, parts.channels.extent, width, 0, parts.channels.extent):
            lanes = tiles.widths(dims.example(columns), self.lanes)
            channels = [
                panel * width + at * self.lanes + lane(each) for at, each in enumerate(lanes)
            ]
            for tile, rows in tiles.cut(b, self.tiling.queries, height, 0, self.tiling.queries):
                first = tile * height
                sums = tiles.multiply(
                    b, self.dtype, dims.example(rows), lanes, factors(first, channels)
                )
                for row, line in enumerate(sums):
                    scale = b.load(self.scales, first + row)
                    for at, total in zip(channels, line, strict=True):
                        evaluator.store(
                            b.op("mul", total, scale),
                            self._at(queries=self.query(first + row), channels=at),
                        )
