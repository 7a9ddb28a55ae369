"""Writes the transfers that move one tile of a stream between main memory and the chip.

Where guards pad a read, the inside is copied and only the border is filled.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from eggfuse.egraph.formula import extent
from eggfuse.lower.devices.scratchpad.cluster import SCALAR, TRANSFER_RANK, WORD
from eggfuse.lower.devices.scratchpad.staging import Stream
from eggfuse.lower.devices.scratchpad.tiling import Tiling
from eggfuse.lower.ir.builder import Builder
from eggfuse.lower.ir.code import INDEX, Type, Value
from eggfuse.lower.schedule.addresses import Nest
from eggfuse.lower.schedule.evaluator import Evaluator
from eggfuse.runtime import dims
from eggfuse.runtime.dims import Dim, Symbol
from eggfuse.runtime.memory import aligned
from eggfuse.runtime.types import DType

LONGEST_LIST = 128  # offsets; tilings leave room for them in the scalar memory


class Box(NamedTuple):
    """The start and the count of each variable that is cut."""

    spans: Mapping[Symbol, tuple[Dim, Dim]]

    @staticmethod
    def of(tiling: Tiling, tiles: Mapping[Nest, Dim]) -> "Box":
        spans = {}
        for axis, tile in tiles.items():
            places = dims.unflatten(tile, tiling.tiled[axis].grid)
            for variable, at, size in zip(axis, places, tiling.tiled[axis].extents, strict=True):
                spans[variable] = at * size, dims.minimum(size, extent(variable) - at * size)
        return Box(spans)

    def start(self, variable: Symbol) -> Dim:
        return self.spans[variable][0] if variable in self.spans else 0

    def positions(self, variables: Iterable[Symbol]) -> Dim:
        """Within an axis, these are its first positions."""
        return dims.product(self.spans[v][1] if v in self.spans else extent(v) for v in variables)


class OnChip:
    """Hands out each memory from its start. Stages run in turn, so each has all of it."""

    def __init__(self, builder: Builder) -> None:
        self._builder, self._used = builder, Counter[str]()

    def take(self, dtype: DType, count: int, space: str) -> Value:
        start = self._used[space]
        self._used[space] += aligned(count * dtype.size)
        return self._builder.pure("place", Type(dtype, 1, space), detail=(start, self._used[space]))


class _Dimension(NamedTuple):
    length: Dim
    far: int  # strides, in elements
    near: int


class Mover:
    def __init__(self, evaluator: Evaluator, tiling: Tiling, chip: OnChip) -> None:
        self._evaluator, self._tiling, self._builder = evaluator, tiling, evaluator.builder
        self._chip = chip
        self._list: Value | None = None

    def move(self, stream: Stream, box: Box, buffer: Value, channel: Dim) -> None:
        """An operand's tile into `buffer`, or the result's out of it."""
        sizes, near = self._layout(stream)
        strided = [v for v in stream.in_far_order if sizes[v] > 1]
        clipped = {symbol for guard in stream.guards for symbol in dims.symbols(guard)}
        while len(self._joined(stream, box, strided, near, clipped)) > TRANSFER_RANK:
            strided.remove(min(strided[1:], key=sizes.__getitem__))
        looped = [v for v in stream.variables if sizes[v] > 1 and v not in strided]
        gathers = (
            bool(looped)
            and stream.element_bytes == WORD
            and not stream.guards
            and sizes[looped[-1]] <= LONGEST_LIST
            and stream.recipe is not None
            and dims.example(stream.recipe.type.bytes) < 2**31
            and len(self._joined(stream, box, strided, near, clipped)) < TRANSFER_RANK
        )
        b, signature = self._builder, self._evaluator.signature
        tensor = signature.operand(stream.recipe) if stream.recipe else signature.result

        def loops(variables: Sequence[Symbol], point: dict[Symbol, Dim], at: Value) -> None:
            if not variables:
                self._padded(stream, box, strided, near, point, (tensor, at), channel)
                return
            variable, lists = variables[0], gathers and len(variables) == 1
            count = box.positions([variable])
            # A nest holds only a box of the tensor, so its start may be no address at all.
            first = self._evaluator.index(stream.address, point) if lists and stream.is_near else 0
            with b.loop(0, count, sizes[variable] - 1) as counter:
                moved = {**point, variable: point[variable] + counter}
                if lists:
                    offset = b.index((self._evaluator.index(stream.address, moved) - first) * WORD)
                    b.store(self._offsets(), counter, b.convert(offset, DType.int32))
                else:
                    loops(variables[1:], moved, b.offset(at, counter * near[variable]))
            if lists:
                shape = self._shape(self._joined(stream, box, strided, near, set()), WORD, WORD)
                shape += [b.index(count), self._offsets(), b.index(near[variable] * WORD)]
                b.effect("gather", b.offset(tensor, first), at, b.index(channel), *shape)

        loops(looped, {variable: box.start(variable) for variable in stream.variables}, buffer)

    def share(self, stream: Stream, box: Box, buffer: Value, channel: Dim, core: Dim) -> None:
        """This core's part of a tile that all the cores fetch together."""
        b, cores, (sizes, near) = self._builder, self._tiling.cores, self._layout(stream)
        if not sizes:
            for _ in b.only_if(b.holds(-core)):
                self.move(stream, box, buffer, channel)
            return
        outermost = [*(v for v in sizes if v not in stream.strides), *stream.in_far_order[::-1]]
        variable = max(outermost, key=lambda v: min(sizes[v], cores))
        part = -(-sizes[variable] // cores)
        count = dims.minimum(part, box.positions([variable]) - core * part)
        for _ in b.only_if(b.holds(count - 1)):
            own = here(b, core, cores)
            span = (
                box.start(variable) + own * part,
                dims.minimum(part, box.positions([variable]) - own * part),
            )
            start = b.offset(buffer, own * part * near[variable])
            self.move(stream, Box({**box.spans, variable: span}), start, channel)

    def copy(self, source: Value, target: Value, words: int, channel: Dim) -> None:
        shape = self._shape([_Dimension(words, 1, 1)], WORD, WORD)
        self._builder.effect("copy", source, target, self._builder.index(channel), *shape)

    def _offsets(self) -> Value:
        """An engine reads a list as the transfer starts, so one list serves them all."""
        self._list = self._list or self._chip.take(DType.int32, LONGEST_LIST, SCALAR)
        return self._list

    def _layout(self, stream: Stream) -> tuple[dict[Symbol, int], dict[Symbol, int]]:
        """Each variable's extent in a whole tile, and its stride on the chip."""
        sizes: dict[Symbol, int] = {}
        near: dict[Symbol, int] = {}
        for axis, pitch in self._tiling.pitches(stream).items():
            extents = self._tiling.tiled[axis].extents
            sizes |= zip(axis, extents, strict=True)
            near |= {v: pitch * math.prod(extents[at + 1 :]) for at, v in enumerate(axis)}
        return sizes, near

    def _joined(
        self,
        stream: Stream,
        box: Box,
        strided: Sequence[Symbol],
        near: Mapping[Symbol, int],
        apart: set[Symbol],
    ) -> list[_Dimension]:
        """Innermost first. Neighbours that run on from one another on both sides are one."""
        found: list[_Dimension] = []
        for at, variable in enumerate(strided):
            new = _Dimension(box.positions([variable]), stream.strides[variable], near[variable])
            old = found[-1] if at and strided[at - 1] not in apart else None
            if old and (new.far, new.near) == (old.length * old.far, old.length * old.near):
                new = found.pop()._replace(length=old.length * new.length)
            found.append(new)
        return found or [_Dimension(1, 1, 1)]

    def _shape(self, dimensions: Sequence[_Dimension], far: int, near: int) -> list[Value]:
        """`far` and `near` are the bytes of an element on each side."""
        rows = [(each.length, each.far * far, each.near * near) for each in dimensions]
        return [self._builder.index(number) for row in rows for number in row]

    def _padded(
        self,
        stream: Stream,
        box: Box,
        strided: Sequence[Symbol],
        near: Mapping[Symbol, int],
        point: dict[Symbol, Dim],
        ends: tuple[Value, Value],
        channel: Dim,
    ) -> None:
        b, index = self._builder, self._evaluator.index
        tensor, buffer = ends
        clipped = {symbol for guard in stream.guards for symbol in dims.symbols(guard)}
        spans: dict[Symbol, tuple[Dim, Dim]] = {v: (0, box.positions([v])) for v in strided}

        def region(spans: Mapping[Symbol, tuple[Dim, Dim]]) -> tuple[Value, list[_Dimension]]:
            start = b.offset(buffer, dims.total(low * near[v] for v, (low, _) in spans.items()))
            return start, self._joined(stream, Box(spans), strided, near, clipped)

        def fill(spans: Mapping[Symbol, tuple[Dim, Dim]]) -> None:
            start, dimensions = region(spans)
            b.effect("fill", b.index(0), start, b.index(channel), *self._shape(dimensions, 0, WORD))

        fixed = [guard for guard in stream.guards if dims.symbols(guard).isdisjoint(strided)]
        inside = self._evaluator.condition(fixed, point)
        for _ in b.only_if(_negated(b, inside)):
            fill(spans)
        for _ in b.only_if(inside):
            for variable in (each for each in strided[::-1] if each in clipped):
                count, (low, high) = (
                    spans[variable][1],
                    self._inside(stream, variable, point, spans),
                )
                for span in (0, low), (high, count - high):
                    for _ in b.only_if(b.holds(span[1] - 1)):
                        fill({**spans, variable: span})
                spans[variable] = low, high - low
            moved = {**point, **{v: point[v] + low for v, (low, _) in spans.items()}}
            far, (start, dimensions) = b.offset(tensor, index(stream.address, moved)), region(spans)
            if stream.recipe is None:
                swapped = [each._replace(far=each.near, near=each.far) for each in dimensions]
                b.effect("copy", start, far, b.index(channel), *self._shape(swapped, WORD, WORD))
            else:
                mode = "copy" if stream.element_bytes == WORD else "widen"
                shape = self._shape(dimensions, stream.element_bytes, WORD)
                b.effect(mode, far, start, b.index(channel), *shape)

    def _inside(
        self,
        stream: Stream,
        variable: Symbol,
        point: Mapping[Symbol, Dim],
        spans: Mapping[Symbol, tuple[Dim, Dim]],
    ) -> tuple[Dim, Dim]:
        """From where to where along `variable` the guards hold."""
        b, count = self._builder, spans[variable][1]
        low: Dim = 0
        high = count
        for guard in stream.guards:
            step, first = dims.coefficient(guard, variable), self._evaluator.index(guard, point)
            assert isinstance(step, int)
            if step > 0:
                low = dims.maximum(low, -(first // step))
            elif step < 0:
                high = dims.minimum(high, first // -step + 1)
        most = int(dims.interval(count)[1])
        low = _named(b, dims.minimum(low, count), most)
        return low, count if high == count else _named(b, dims.maximum(high, low), most)


def here(b: Builder, index: Dim, count: int) -> Dim:
    """`index`, which this block knows to be in `range(count)`. What uses it stays in the block."""
    if isinstance(index, int):
        return index
    return b.name(b.ordered("add", INDEX, b.index(index), b.index(0)), 0, count - 1)


def _named(b: Builder, index: Dim, last: int) -> Dim:
    return index if isinstance(index, int) else here(b, index, last + 1)


def _negated(b: Builder, condition: Value) -> Value:
    if condition.literal is None:
        return b.op("xor", condition, True)
    return b.constant(not condition.literal, DType.bool)
