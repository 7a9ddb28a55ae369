"""The attention kernel. It takes a few queries at a time, and only their scores are ever in memory.

Queries lie along the lanes of a vector. So the softmax needs no sum across lanes, and only the
queries are ever transposed.
"""

import math
from collections.abc import Callable, Iterator, Sequence

from eggfuse.egraph.operators import contractions, elementwise
from eggfuse.extract.plan import Kernel
from eggfuse.lower.ir import transcendental
from eggfuse.lower.ir.builder import Builder, lane
from eggfuse.lower.ir.code import Value
from eggfuse.lower.ir.primitives import cast, primitive
from eggfuse.lower.micro import microkernel, tiles, vectors
from eggfuse.lower.micro.summation import REDUCTION_BLOCK, Summation
from eggfuse.lower.schedule import attention_tiling, outline
from eggfuse.lower.schedule.attention_tiling import Parts, Tiling
from eggfuse.lower.schedule.evaluator import Evaluator, Point
from eggfuse.lower.schedule.schedule import Schedule, Setting
from eggfuse.lower.schedule.signature import Signature
from eggfuse.runtime import dims
from eggfuse.runtime.dims import Dim, Symbol
from eggfuse.runtime.types import DType


def is_attention(kernel: Kernel) -> bool:
    body = kernel.body
    return body.op is contractions.attention and all(0 not in x.shape for x in body.operands)


def propose(kernel: Kernel, setting: Setting) -> Schedule | None:
    if not is_attention(kernel):
        return None
    parts = attention_tiling.parts_of(kernel, setting)
    if not isinstance(parts.channels.extent, int):
        return None
    tiling = attention_tiling.best(parts, setting)
    grid = parts.batch.extent, dims.ceildiv(parts.queries.extent, tiling.queries * tiling.blocks)

    def emit(signature: Signature) -> None:
        batch, share = dims.unflatten(signature.task, grid)
        _Writer(signature, parts, tiling, batch).task(share)

    def nest() -> list[str]:
        batch, queries, channels = result_variables(kernel, setting)
        lanes, share = setting.machine.lanes(parts.term.dtype), tiling.queries * tiling.blocks
        keys = f"key < {parts.keys.extent}" + ", up to the diagonal," * parts.term.attrs["causal"]
        width = tiling.mixing.vectors * lanes
        return outline.lines(
            outline.parallel(dims.product(grid), outline.span(batch), outline.span(queries, share)),
            "pack the keys and values into scratch" * tiling.staged,
            outline.inner(queries, tiling.queries, "blocks"),
            f"pack the queries into scratch, along vectors of {lanes}",
            [
                f"for {keys} in tiles of {tiling.scoring.rows}:",
                f"for feature < {parts.features.extent}:",
                f"sum {tiling.scoring.rows}x{tiling.queries} scores, which go to scratch",
            ],
            [f"for {keys.rstrip(',')}:", "softmax, in scratch"],
            outline.loop(channels, width, "panels"),
            outline.inner(queries, tiling.mixing.rows, "tiles"),
            f"for {keys.rstrip(',')}:",
            f"accumulate {tiling.mixing.rows}x{width} weighted values in registers",
        )

    method = (
        f"attention, {tiling.queries} queries at a time"
        + ", keys and values staged" * tiling.staged
    )
    return Schedule(
        tiling.cycles, method, dims.product(grid), emit, nest, decisive=parts.queries.size >= 8
    )


def result_variables(kernel: Kernel, setting: Setting) -> tuple[Sequence[Symbol], ...]:
    """The formula's variables for the batch, the queries and the channels."""
    *batch, queries, channels = setting.formula(kernel).variables
    return [variable for axis in batch for variable in axis], queries, channels


def _within(extent: Dim, first: Dim, count: int) -> Callable[[Dim], Dim]:
    """Positions `first + offset`. Past the end, some are done twice rather than treated apart."""
    if dims.at_most(count, extent):
        return lambda offset: dims.minimum(first, extent - count) + offset
    return lambda offset: dims.minimum(first + offset, extent - 1)


class Softmax:
    """The steps from scores to weights, as the operator's attributes have them."""

    def __init__(self, b: Builder, parts: Parts) -> None:
        self._b, self._machine, self._attrs = b, parts.estimator.machine, parts.term.attrs

    def offset(self, largest: Value) -> Value:
        b = self._b
        empty = self._attrs["zero_empty"] and b.op("eq", largest, -math.inf)
        return b.select(empty, 0, largest) if empty else largest

    def power(self, score: Value, offset: Value) -> Value:
        gap = self._b.op("sub", score, offset)
        if gap.dtype is DType.float32:
            return transcendental.exp_of_negative(self._b, gap)
        return primitive(elementwise.exp, gap.dtype).emit(self._b, gap)

    def scale(self, total: Value) -> Value:
        b, scale = self._b, self._b.op("div", 1, total)
        return (
            b.select(b.op("eq", scale, math.inf), 0, scale) if self._attrs["zero_empty"] else scale
        )

    def weight(self, power: Value, scale: Value) -> Value:
        """Scaling the result instead would be cheaper, but large values could overflow first."""
        weight, narrowed = self._b.op("mul", power, scale), self._attrs["narrowed"]
        for dtype in (narrowed, weight.dtype) if narrowed else ():
            weight = cast(self._b, weight, dtype, self._machine)
        return weight


class _Writer:
    def __init__(self, signature: Signature, parts: Parts, tiling: Tiling, batch: Dim) -> None:
        self.b, self.evaluator = signature.builder, Evaluator(signature, parts.estimator)
        self.parts, self.tiling, self.dtype = parts, tiling, parts.term.dtype
        self.lanes = parts.estimator.machine.lanes(self.dtype)
        self.point = parts.batch.at(batch)
        self.widths = tiles.widths(tiling.queries, self.lanes)
        self.offsets = [at * self.lanes + lane(width) for at, width in enumerate(self.widths)]
        self.pitch = len(self.widths) * self.lanes
        self.width = tiling.mixing.vectors * self.lanes  # of a panel of values
        keys, features = parts.keys.extent, parts.features.extent
        self.packed = signature.scratch(self.dtype, features * self.pitch)
        self.scores = signature.scratch(self.dtype, keys * self.pitch)
        if tiling.staged:
            self.keys = signature.scratch(self.dtype, keys * features)
            panels = dims.ceildiv(parts.channels.extent, self.width)
            self.values = signature.scratch(self.dtype, panels * keys * self.width)

    def task(self, share: Dim) -> None:
        b, parts, tiling = self.b, self.parts, self.tiling

        def element(feature: Dim, offset: Dim) -> Value:
            return self.evaluator.value(
                parts.q, self._at(queries=self.query(offset), features=feature)
            )

        if tiling.staged:
            self._stage()
        first, blocks = share * tiling.blocks, dims.ceildiv(parts.queries.extent, tiling.queries)
        with b.loop(first, dims.minimum(first + tiling.blocks, blocks), blocks - 1) as block:
            self.query = _within(parts.queries.extent, block * tiling.queries, tiling.queries)
            self.seen = self._seen_by(tiling.queries - 1)
            features = parts.features.extent
            tiles.pack_panel(
                b, self.packed, self.pitch, features, tiling.queries, element, self.lanes, True
            )
            self._exponentiate(self._score())
            self._mix()

    def _seen_by(self, row: Dim) -> Dim:
        """How many keys one of the block's queries attends to."""
        keys = self.parts.keys.extent
        return dims.minimum(keys, self.query(row) + 1) if self.parts.term.attrs["causal"] else keys

    def _stage(self) -> None:
        b, parts, value = self.b, self.parts, self.evaluator.value
        for key in b.range(parts.keys.extent):
            for at in vectors.sweep(b, parts.features.extent, [4 * self.lanes, self.lanes]):
                b.store(
                    self.keys,
                    key * parts.features.extent + at,
                    value(parts.k, self._at(keys=key, features=at)),
                )
            for panel, channels in self._panels():
                for at in channels:
                    point = self._at(keys=key, channels=panel * self.width + at)
                    b.store(self.values, self._in_values(panel, key, at), value(parts.v, point))

    def _panels(self) -> Iterator[tuple[Dim, list[Dim]]]:
        """Loops over the panels of the values. Yields each, with the vectors across it."""
        extent = self.parts.channels.extent
        for panel, columns in tiles.cut(self.b, extent, self.width, 0, extent):
            widths = tiles.widths(dims.example(columns), self.lanes)
            yield panel, [at * self.lanes + lane(width) for at, width in enumerate(widths)]

    def _in_values(self, panel: Dim, key: Dim, column: Dim) -> Dim:
        return (panel * self.parts.keys.extent + key) * self.width + column

    def _key(self, key: Dim, feature: Dim) -> Value:
        if self.tiling.staged:
            return self.b.load(self.keys, key * self.parts.features.extent + feature)
        return self.evaluator.value(self.parts.k, self._at(keys=key, features=feature))

    def _value(self, key: Dim, panel: Dim, column: Dim) -> Value:
        if self.tiling.staged:
            return self.b.load(self.values, self._in_values(panel, key, column))
        point = self._at(keys=key, channels=panel * self.width + column)
        return self.b.splat(self.evaluator.value(self.parts.v, point), self.b.lanes_of(column))

    def _at(self, **positions: Dim) -> Point:
        return self.parts.at(self.point, **positions)

    def _score(self) -> list[Value]:
        """Stores the scores, and returns each query's largest. NaN is left for the sum to carry."""
        b, parts, evaluator, height = self.b, self.parts, self.evaluator, self.tiling.scoring.rows
        largest = [b.variable(b.constant(-math.inf, self.dtype, width)) for width in self.widths]
        features = parts.features.extent

        def factors(
            key: Callable[[Dim], Dim], summation: Summation
        ) -> Iterator[microkernel.Factors]:
            for feature, _ in microkernel.unrolled(summation, features, parts.estimator.machine):
                columns = [b.load(self.packed, feature * self.pitch + at) for at in self.offsets]
                yield (self._key(key(row), feature) for row in range(height)), columns

        with b.loop(0, dims.ceildiv(self.seen, height), (parts.keys.extent - 1) // height) as tile:
            key = _within(parts.keys.extent, tile * height, height)
            summation = Summation(b, self.dtype, features)
            for row, line in enumerate(
                microkernel.multiply(summation, height, self.widths, factors(key, summation))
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
        b, softmax = self.b, Softmax(self.b, self.parts)
        largest = list(map(softmax.offset, largest))
        summation = Summation(b, self.dtype, self.seen, REDUCTION_BLOCK)
        totals = summation.accumulators(self.widths)
        for key in summation.range(self.seen):
            for at, top, total in zip(self.offsets, largest, totals, strict=True):
                power = softmax.power(b.load(self.scores, key * self.pitch + at), top)
                b.store(self.scores, key * self.pitch + at, power)
                total.set(b.op("add", total.get(), power))
        scales = list(map(softmax.scale, summation.results()))
        for key in b.range(self.seen):
            for at, scale in zip(self.offsets, scales, strict=True):
                place = key * self.pitch + at
                b.store(self.scores, place, softmax.weight(b.load(self.scores, place), scale))

    def _mix(self) -> None:
        b, height = self.b, self.tiling.mixing.rows

        def factors(
            rows: Sequence[Dim], panel: Dim, columns: Sequence[Dim], summation: Summation
        ) -> Iterator[microkernel.Factors]:
            shared = self._seen_by(rows[0])
            for key, _ in microkernel.unrolled(summation, shared, self.parts.estimator.machine):
                values = [self._value(key, panel, at) for at in columns]
                yield (b.load(self.scores, key * self.pitch + row) for row in rows), values

        for panel, columns in self._panels():
            lanes = list(map(b.lanes_of, columns))
            for tile, count in tiles.cut(b, self.tiling.queries, height, 0, self.tiling.queries):
                rows = [tile * height + row for row in range(dims.example(count))]
                summation = Summation(b, self.dtype, self.seen)
                steps = factors(rows, panel, columns, summation)
                sums = microkernel.multiply(summation, len(rows), lanes, steps)
                if self.parts.term.attrs["causal"]:
                    sums = self._with_diagonal(sums, rows, panel, columns)
                for row, line in zip(rows, sums, strict=True):
                    for at, total in zip(columns, line, strict=True):
                        point = self._at(queries=self.query(row), channels=panel * self.width + at)
                        self.evaluator.store(total, point)

    def _with_diagonal(
        self, sums: list[list[Value]], rows: Sequence[Dim], panel: Dim, columns: Sequence[Dim]
    ) -> list[list[Value]]:
        """Adds the keys that only some rows see. A weight of 0 would let a later NaN through."""
        b, totals = self.b, [list(map(self.b.variable, line)) for line in sums]
        first, end = self._seen_by(rows[0]), self._seen_by(rows[-1])
        with b.loop(first, end, self.parts.keys.extent - 1) as key:
            values = [self._value(key, panel, at) for at in columns]
            for row, line in zip(rows[1:], totals[1:], strict=True):
                is_seen = b.op("le", b.index(key), b.index(self.query(row)))
                weight = b.load(self.scores, key * self.pitch + row)
                for total, value in zip(line, values, strict=True):
                    added = b.op("fmuladd", b.splat(weight, value.lanes), value, total.get())
                    total.set(b.select(is_seen, added, total.get()))
        return [[total.get() for total in line] for line in totals]
