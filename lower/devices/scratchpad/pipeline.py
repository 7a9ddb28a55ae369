"""Writes a tiled kernel: the loop over a core's steps, with the transfers that run ahead of it.

While a step is computed, the next step's operands come into the core's other buffers, the step
after that comes into the shared memory, and the last result goes out.
"""

import math
from collections.abc import Iterator

from eggfuse.lower.devices.scratchpad.body import Body
from eggfuse.lower.devices.scratchpad.cluster import SHARED
from eggfuse.lower.devices.scratchpad.cost import Estimator
from eggfuse.lower.devices.scratchpad.direct import DeviceEvaluator
from eggfuse.lower.devices.scratchpad.staging import Stream
from eggfuse.lower.devices.scratchpad.tiling import Tiling
from eggfuse.lower.devices.scratchpad.transfers import Box, Mover, OnChip, here
from eggfuse.lower.ir.code import Value
from eggfuse.lower.schedule.addresses import Nest
from eggfuse.lower.schedule.signature import Signature
from eggfuse.runtime import dims
from eggfuse.runtime.dims import Dim
from eggfuse.runtime.types import DType

# Channels. Loads and stores have two each, which steps take in turn.
_LOADS, _STORES, _FETCHES, _HANDOUTS = 0, 2, 4, 5


def write(signature: Signature, tiling: Tiling, estimator: Estimator) -> None:
    _Pipeline(signature, tiling, estimator).write()


class _Pipeline:
    def __init__(self, signature: Signature, tiling: Tiling, estimator: Estimator) -> None:
        self._estimator = estimator
        self._signature, self._tiling, self._core = signature, tiling, signature.task
        self._builder = signature.builder
        arrangement, chip = tiling.arrangement, OnChip(signature.builder)
        self._mover = Mover(DeviceEvaluator(signature, arrangement.addresses), tiling, chip)
        self._result, streams = arrangement.result, arrangement.operands.values()
        self._words = {stream: tiling.words(stream) for stream in arrangement.streams}
        loaded = list(filter(tiling.is_loaded, streams))
        self._own = [each for each in loaded if not tiling.is_shared(each)]
        self._shared = {
            each: chip.take(DType.float32, self._words[each] * tiling.shared_copies(each), SHARED)
            for each in loaded
            if tiling.is_shared(each)
        }
        self._buffers = {
            each: chip.take(DType.float32, self._words[each] * tiling.copies(each), each.space)
            for each in (*loaded, self._result)
        }
        self._first = 0 if tiling.split else self._core * tiling.share
        self._count = dims.minimum(tiling.share, tiling.steps - self._first)

    def write(self) -> None:
        b, tiling = self._builder, self._tiling
        lead = 2 if self._shared else int(tiling.overlaps and tiling.share > 1)
        for turn in b.range(self._count + lead if lead or tiling.share > 1 else 1):
            for step in self._step(turn - lead + min(lead, 1)):
                for box in self._box(step):
                    self._load(step, box)
            if self._shared:
                self._wait(_HANDOUTS, _FETCHES)
                b.effect("barrier")
                for step in self._step(turn - 1):
                    self._hand_out(step)
                for step in self._step(turn):
                    self._fetch(step)
            for step in self._step(turn - lead):
                self._wait(_LOADS + step % 2)
                for box in self._box(step):
                    self._compute(step, box)
        self._wait(_STORES, _STORES + 1)

    def _step(self, taken: Dim) -> Iterator[Dim]:
        """A branch for a core that has such a step."""
        b = self._builder
        for _ in b.only_if(b.holds(taken)):
            for _ in b.only_if(b.holds(self._count - 1 - taken)):
                yield here(b, self._first + taken, self._tiling.steps)

    def _digits(self, step: Dim) -> dict[Nest, Dim]:
        radices = self._tiling.radices
        return dict(zip(radices, dims.unflatten(step, tuple(radices.values())), strict=True))

    def _box(self, step: Dim) -> Iterator[Box]:
        """A branch for a core that has a tile at this step."""
        b, tiling, digits = self._builder, self._tiling, self._digits(step)
        if not tiling.split:
            yield Box.of(tiling, digits)
            return
        tile, tiles = (
            digits[tiling.split] * tiling.cores + self._core,
            tiling.tiled[tiling.split].tiles,
        )
        for _ in b.only_if(b.holds(tiles - 1 - tile)):
            yield Box.of(tiling, {**digits, tiling.split: here(b, tile, tiles)})

    def _when_new(self, stream: Stream, step: Dim) -> Iterator[None]:
        """A branch for the steps at which a core needs another tile of the stream."""
        into = dims.minimum(step % self._tiling.period(stream), step - self._first)
        period_one = self._tiling.period(stream) == 1
        return self._builder.only_if(self._builder.holds(0 if period_one else -into))

    def _turn(self, stream: Stream, step: Dim) -> Dim:
        turn: Dim = step // self._tiling.period(stream) % self._tiling.copies(stream)
        return turn

    def _buffer(self, stream: Stream, step: Dim) -> Value:
        start = self._turn(stream, step) * self._words[stream]
        return self._builder.offset(self._buffers[stream], start)

    def _revisiting(self, stream: Stream) -> list[Nest]:
        """The digits that bring back tiles which the shared memory has kept, outermost first."""
        tiling = self._tiling
        moving = [axis for axis, radix in tiling.radices.items() if radix > 1 and tiling.keeps]
        return [
            axis
            for at, axis in enumerate(moving)
            if axis not in stream.axes and any(inner in stream.axes for inner in moving[at:])
        ]

    def _shared_buffer(self, stream: Stream, step: Dim) -> Value:
        tiling, digits = self._tiling, self._digits(step)
        number = step // tiling.period(stream)
        if back := self._revisiting(stream):
            axes = list(digits)
            counted = [
                a for at, a in enumerate(axes) if a in stream.axes or at < axes.index(back[0])
            ]
            number = dims.flatten(
                map(digits.__getitem__, counted), map(tiling.radices.__getitem__, counted)
            )
        start = number % tiling.shared_copies(stream) * self._words[stream]
        return self._builder.offset(self._shared[stream], start)

    def _wait(self, *channels: Dim) -> None:
        for channel in channels:
            self._builder.effect("wait", self._builder.index(channel))

    def _load(self, step: Dim, box: Box) -> None:
        for stream in self._own:
            for _ in self._when_new(stream, step):
                self._mover.move(stream, box, self._buffer(stream, step), _LOADS + step % 2)

    def _fetch(self, step: Dim) -> None:
        b, tiling, digits = self._builder, self._tiling, self._digits(step)
        for stream in self._shared:
            again = dims.total(digits[axis] for axis in self._revisiting(stream))
            box = Box.of(tiling, {a: tile for a, tile in digits.items() if a in stream.axes})
            for _ in self._when_new(stream, step):
                for _ in b.only_if(b.holds(-again)):
                    buffer = self._shared_buffer(stream, step)
                    self._mover.share(stream, box, buffer, _FETCHES, self._core)

    def _hand_out(self, step: Dim) -> None:
        for stream in self._shared:
            words = math.prod(self._tiling.tiled[axis].length for axis in stream.axes)
            for _ in self._when_new(stream, step):
                source, target = self._shared_buffer(stream, step), self._buffer(stream, step)
                self._mover.copy(source, target, words, _HANDOUTS)

    def _compute(self, step: Dim, box: Box) -> None:
        b, tiling, result = self._builder, self._tiling, self._result
        chunk, channel = step % tiling.chunks, _STORES + self._turn(result, step)
        buffers = {each: self._buffer(each, step) for each in self._buffers}
        buffers = {
            each: buffers[first] for each, (first, _) in tiling.arrangement.equals.items()
        } | buffers
        self._wait(channel)

        def store(row: Dim) -> None:
            strip, start = box, buffers[result]
            if tiling.strips > 1:
                (variable,) = rows = tiling.arrangement.rows
                span = (
                    box.start(variable) + row,
                    dims.minimum(tiling.registers.rows, box.positions(rows) - row),
                )
                strip = Box({**box.spans, variable: span})
                start = b.offset(start, row * tiling.pitches(result)[rows])
            self._mover.move(result, strip, start, channel)
            if not tiling.overlaps:
                self._wait(channel)

        Body(self._signature, tiling, self._estimator, box, buffers).write(chunk, store)
