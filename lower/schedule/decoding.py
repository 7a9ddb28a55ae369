"""Attention for one query at a time, as in decoding, where a vector of queries would be empty.

The vectors run along each key's features, then along the keys, then along the values' channels.
"""

import functools
import math
from collections.abc import Iterator

from eggfuse.extract.plan import Kernel
from eggfuse.lower.ir.builder import lane
from eggfuse.lower.ir.code import Value
from eggfuse.lower.micro import microkernel, tiles, vectors
from eggfuse.lower.micro.summation import REDUCTION_BLOCK, Summation
from eggfuse.lower.schedule import attention, attention_tiling, outline
from eggfuse.lower.schedule.attention_tiling import SOFTMAX_CYCLES, Parts
from eggfuse.lower.schedule.evaluator import Evaluator, Point
from eggfuse.lower.schedule.schedule import Schedule, Setting, overlapped
from eggfuse.lower.schedule.signature import Signature
from eggfuse.runtime import dims
from eggfuse.runtime.dims import Dim

_CHANNEL_VECTORS = 8
_QUERY_CYCLES = 100


def propose(kernel: Kernel, setting: Setting) -> Schedule | None:
    if not attention.is_attention(kernel):
        return None
    parts = attention_tiling.parts_of(kernel, setting)
    lanes, features = setting.machine.lanes(parts.term.dtype), parts.features.extent
    is_static = isinstance(parts.channels.extent, int) and isinstance(features, int)
    if not is_static or features % lanes or lanes == 1:
        return None
    estimator, outer = parts.estimator, (parts.batch, parts.keys)
    cycles = estimator.cycles(parts.k, (*outer, parts.features), parts.features, lanes)
    cycles += estimator.cycles(parts.v, (*outer, parts.channels), parts.channels or None, lanes)
    each = (parts.features.size + parts.channels.size) / 4 + SOFTMAX_CYCLES + 2 * lanes
    cycles += parts.batch.size * (parts.keys.size * each / lanes + _QUERY_CYCLES)
    cycles *= parts.queries.size
    loops = (parts.batch, parts.queries, parts.keys)
    cycles += estimator.cycles(parts.score, loops, parts.keys or None, lanes, [parts.product])
    grid = parts.batch.extent, parts.queries.extent
    work, tasks = overlapped(cycles, parts.traffic(setting)), dims.product(grid)

    def emit(signature: Signature) -> None:
        _Writer(signature, parts, *dims.unflatten(signature.task, grid)).task()

    def nest() -> list[str]:
        batch, queries, channels = attention.result_variables(kernel, setting)
        keys = parts.keys.extent
        return outline.lines(
            outline.parallel(tasks, outline.span(batch), outline.span(queries)),
            [
                f"for key < {keys} in blocks of {lanes}:",
                f"for feature < {features} in vectors of {lanes}:",
                "sum the scores, which go to scratch",
            ],
            [f"for key < {keys} in vectors of {lanes}:", "softmax, in scratch"],
            outline.loop(channels, _CHANNEL_VECTORS * lanes, "panels"),
            f"for key < {keys}:",
            f"sum the weighted values, in vectors of {lanes}",
        )

    elapsed = setting.elapsed(work, dims.example(tasks))
    return Schedule(elapsed, "attention, one query at a time", tasks, emit, nest)


class _Writer:
    def __init__(self, signature: Signature, parts: Parts, batch: Dim, query: Dim) -> None:
        self.b, self.evaluator = signature.builder, Evaluator(signature, parts.estimator)
        self.parts, self.dtype = parts, parts.term.dtype
        self.lanes = parts.estimator.machine.lanes(self.dtype)
        self.point = {**parts.batch.at(batch), **parts.queries.at(query)}
        self.query = signature.scratch(self.dtype, parts.features.extent)
        self.scores = signature.scratch(self.dtype, parts.keys.extent)

    def task(self) -> None:
        b, parts = self.b, self.parts
        for at in vectors.sweep(b, parts.features.extent, [self.lanes]):
            b.store(self.query, at, self.evaluator.value(parts.q, self._at(features=at)))
        self._normalise(self._score())
        self._mix()

    def _at(self, **positions: Dim) -> Point:
        return self.parts.at(self.point, **positions)

    def _score(self) -> Value:
        """Stores the scores, and returns the largest. NaN is left for the sum to carry."""
        b, parts = self.b, self.parts

        def larger(x: Value, y: Value) -> Value:
            return b.select(b.op("lt", x, y), y, x)

        tops = []
        for run in vectors.runs(parts.keys.extent, [self.lanes]):
            top = b.variable(b.constant(-math.inf, self.dtype, run.lanes))
            for counter in b.range(run.trips):
                point = self._at(keys=run.at(counter))
                products = self._products(run.start + counter * run.lanes, run.lanes)
                self.evaluator.assume(parts.product, point, products)
                score = b.splat(self.evaluator.value(parts.score, point), run.lanes)
                b.store(self.scores, run.at(counter), score)
                top.set(larger(top.get(), score))
            tops.append(vectors.fold(b, top.get(), larger))
        return functools.reduce(larger, tops)

    def _products(self, first: Dim, count: int) -> Value:
        """Of the query with `count` keys, one in each lane."""
        b, parts, add = self.b, self.parts, functools.partial(self.b.op, "add")
        (run,) = vectors.runs(parts.features.extent, [self.lanes])
        summation = Summation(b, self.dtype, run.trips)

        def factors() -> Iterator[microkernel.Factors]:
            for at in map(run.at, summation.range(run.trips)):
                points = [self._at(keys=first + key, features=at) for key in range(count)]
                keys = (self.evaluator.value(parts.k, point) for point in points)
                yield (b.splat(key, self.lanes) for key in keys), [b.load(self.query, at)]

        sums = [
            total for (total,) in microkernel.multiply(summation, count, [self.lanes], factors())
        ]
        if count == self.lanes:
            return functools.reduce(add, vectors.transpose(b, sums))
        folded = [vectors.fold(b, each, add) for each in sums]
        return b.pack(folded) if count > 1 else folded[0]

    def _normalise(self, largest: Value) -> None:
        b, softmax = self.b, attention.Softmax(self.b, self.parts)
        add, largest = functools.partial(b.op, "add"), softmax.offset(largest)
        totals = []
        for run in vectors.runs(self.parts.keys.extent, [self.lanes]):
            summation = Summation(b, self.dtype, run.trips, REDUCTION_BLOCK)
            (total,) = summation.accumulators([run.lanes])
            for counter in summation.range(run.trips):
                power = softmax.power(b.load(self.scores, run.at(counter)), largest)
                b.store(self.scores, run.at(counter), power)
                total.set(add(total.get(), power))
            totals.append(vectors.fold(b, summation.results()[0], add))
        scale = softmax.scale(functools.reduce(add, totals))
        for at in vectors.sweep(b, self.parts.keys.extent, [self.lanes]):
            b.store(self.scores, at, softmax.weight(b.load(self.scores, at), scale))

    def _mix(self) -> None:
        b, parts, width = self.b, self.parts, _CHANNEL_VECTORS * self.lanes

        def factors(places: list[Dim], summation: Summation) -> Iterator[microkernel.Factors]:
            for key in summation.range(parts.keys.extent):
                values = [
                    self.evaluator.value(parts.v, self._at(keys=key, channels=x)) for x in places
                ]
                yield (
                    [b.load(self.scores, key)],
                    list(map(b.splat, values, map(b.lanes_of, places))),
                )

        for panel, count in tiles.cut(b, parts.channels.extent, width, 0, parts.channels.extent):
            widths = tiles.widths(dims.example(count), self.lanes)
            places = [panel * width + at * self.lanes + lane(n) for at, n in enumerate(widths)]
            summation = Summation(b, self.dtype, parts.keys.extent)
            (sums,) = microkernel.multiply(summation, 1, widths, factors(places, summation))
            for at, total in zip(places, sums, strict=True):
                self.evaluator.store(total, self._at(channels=at))
