"""Kernels for scans, sorting and scatter, which run along one axis of row-major operands."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from eggfuse.egraph.operators import ordering, reductions
from eggfuse.egraph.term import Term
from eggfuse.extract.plan import Kernel
from eggfuse.lower.ir import primitives
from eggfuse.lower.ir.builder import Builder
from eggfuse.lower.ir.code import MAIN, Type, Value
from eggfuse.lower.micro import vectors
from eggfuse.lower.schedule import outline
from eggfuse.lower.schedule.schedule import Schedule, Setting, overlapped
from eggfuse.lower.schedule.signature import Signature
from eggfuse.runtime import dims
from eggfuse.runtime.dims import Dim
from eggfuse.runtime.types import DType

_TASKS_A_THREAD = 4
_LEAST_TASK_CYCLES = 8000
_MOST_INSERTED = 128  # up to this many of a long row are selected without sorting the rest
_MERGE_CYCLES = 8
_SIEVED = 32  # elements that are tested together for one that belongs among the first


class _Share(NamedTuple):
    """One task's part of a tensor that is seen as `[outer, length, inner]`."""

    builder: Builder
    outer: Dim
    length: Dim
    inner: Dim
    lanes: int
    chunk: tuple[Dim, ...]  # of the outer axis and of the inner one
    chunks: tuple[int, int]

    def planes(self) -> Iterator[Dim]:
        return self._part(self.outer, 0)

    def columns(self, vectorised: bool = True) -> Iterator[Dim]:
        """A column belongs to the same task whether or not it is visited in a vector."""
        for run in vectors.runs(self.inner, (4 * self.lanes, self.lanes)):
            for counter in self._part(run.trips, 1):
                if vectorised:
                    yield run.at(counter)
                else:
                    for lane in self.builder.range(run.lanes):
                        yield run.start + counter * run.lanes + lane

    def at(self, plane: Dim, position: Dim, column: Dim) -> Dim:
        return (plane * self.length + position) * self.inner + column

    def _part(self, count: Dim, axis: int) -> Iterator[Dim]:
        first, stop = ((self.chunk[axis] + end) * count // self.chunks[axis] for end in (0, 1))
        with self.builder.loop(first, stop, count - 1) as counter:
            yield counter


def propose(kernel: Kernel, setting: Setting) -> Schedule | None:
    term = kernel.body
    if term.op not in _WRITERS or any(layout.order for layout in (kernel.layout, *kernel.layouts)):
        return None
    shape = term.operands[0].shape
    axis = term.attrs.get("axis", len(shape) - 1)
    outer, inner = dims.product(shape[:axis]), dims.product(shape[axis + 1 :])
    lanes = setting.machine.lanes(term.dtype)
    write, cycles_of = _WRITERS[term.op]
    moved = sum(dims.example(each.type.bytes) for each in (term, *term.operands))
    cycles = overlapped(cycles_of(term, min(lanes, dims.example(inner))), setting.traffic(moved, 0))
    wanted = min(int(cycles / _LEAST_TASK_CYCLES), _TASKS_A_THREAD * setting.threads)
    wanted = max(wanted, 1) if setting.threads > 1 else 1
    down = min(wanted, dims.example(outer)) or 1
    chunks = down, min(wanted // down, dims.example(inner) // (4 * lanes)) or 1

    def emit(signature: Signature) -> None:
        chunk = dims.unflatten(signature.task, chunks)
        share = _Share(signature.builder, outer, shape[axis], inner, lanes, chunk, chunks)
        write(signature, share, term)

    def nest() -> list[str]:
        across = f"in vectors of {lanes}" if term.op is ordering.scan else "in runs"
        work = term.op.name
        if term.op is ordering.argsort:
            work = f"keep the first {term.shape[-1]} in order" if _selects(term) else "merge sort"
        return outline.lines(
            outline.parallel(tasks, "shares of the axes before and after"),
            f"for each of {outer} places before axis {axis}:" * (outer != 1),
            f"for each of {inner} places after axis {axis}, {across}:" * (inner != 1),
            f"{work} along axis {axis}, of {shape[axis]}",
        )

    tasks = math.prod(chunks)
    return Schedule(setting.elapsed(cycles, tasks), term.op.name, tasks, emit, nest)


def _combine(b: Builder, kind: str, x: Value, y: Value) -> Value:
    return primitives.primitive(reductions.COMBINE[kind], x.dtype).emit(b, x, y)


def _scan_cycles(term: Term, lanes: int) -> float:
    return 4 * dims.example(term.type.elements) / lanes


def _scan(signature: Signature, share: _Share, term: Term) -> None:
    b, kind, x = signature.builder, term.attrs["kind"], signature.operand(term.operands[0])
    wide = DType.float64 if term.dtype.is_float and kind in ("sum", "prod") else term.dtype
    for plane in share.planes():
        for column in share.columns():
            total = b.variable(b.constant(reductions.neutral(kind, wide), wide, b.lanes_of(column)))
            for position in b.range(share.length):
                at = share.at(plane, position, column)
                total.set(_combine(b, kind, total.get(), b.convert(b.load(x, at), wide)))
                b.store(signature.result, at, b.convert(total.get(), term.dtype))


def _scatter_cycles(term: Term, lanes: int) -> float:
    x, index, updates = (dims.example(each.type.elements) for each in term.operands)
    return (x + updates) / lanes + 3 * index


def _scatter(signature: Signature, share: _Share, term: Term) -> None:
    b, result, kind = signature.builder, signature.result, term.attrs["kind"]
    x, index, updates = map(signature.operand, term.operands)
    count = term.operands[2].shape[term.attrs["axis"]]

    def update(place: Value, plane: Dim, position: Dim, columns: Iterator[Dim]) -> None:
        inside = b.op("and", b.op("le", 0, place), b.op("lt", place, b.index(share.length)))
        for _ in b.only_if(inside):
            row = b.name(place, 0, share.length - 1)
            for column in columns:
                at = share.at(plane, row, column)
                value = b.load(updates, (plane * count + position) * share.inner + column)
                if kind != "set":
                    value = _combine(b, kind, b.load(result, at), value)
                b.store(result, at, value)

    # The linker may give the result the memory of `x`.
    addresses = [b.pure("bitcast", Type(DType.int8, 1, MAIN), each) for each in (x, result)]
    for plane in share.planes():
        for _ in b.only_if(b.op("ne", *addresses)):
            whole = share._replace(length=1, inner=share.length * share.inner)
            copied = share if share.chunks[1] > 1 else whole
            for position in b.range(copied.length):
                for column in copied.columns():
                    at = copied.at(plane, position, column)
                    b.store(result, at, b.load(x, at))
        for position in b.range(count):
            if term.operands[1].ndim == 1:
                update(b.load(index, position), plane, position, share.columns())
                continue
            for column in share.columns(vectorised=False):
                place = b.load(index, (plane * count + position) * share.inner + column)
                update(place, plane, position, iter([column]))


def _selects(term: Term) -> bool:
    count, length = term.shape[-1], dims.example(term.operands[0].shape[-1])
    return isinstance(count, int) and count <= min(_MOST_INSERTED, length // 2)


def _sort_cycles(term: Term, lanes: int) -> float:
    (x,) = term.operands
    length, count = dims.example(x.shape[-1]), dims.example(term.shape[-1])
    passes = math.log2(length + 1)
    if _selects(term):  # about so many are inserted, each with a look at its whole block
        inserted = count * (1 + math.log(length / max(count, 1)))
        passes = 0.04 + 0.5 * min(inserted * _SIEVED / length, 1)
    return _MERGE_CYCLES * passes * dims.example(x.type.elements)


def _key(b: Builder, x: Value, descending: bool) -> Value:
    """An int64 that is ordered as `x` should be."""
    if x.dtype.is_float:
        integer = DType.int32 if x.dtype is DType.float32 else DType.int64
        sign = 8 * integer.size - 1
        bits = b.bits(b.op("add", x, 0.0), integer)  # the two zeros are equal
        flips = b.op("and", b.op("shift_right", bits, sign), 2**sign - 1)
        x = b.select(b.op("ne", x, x), 2**sign - 1, b.op("xor", bits, flips))
    key = b.convert(x, DType.int64)
    return b.op("xor", key, -1) if descending else key


def _sort(signature: Signature, share: _Share, term: Term) -> None:
    b, x, count = signature.builder, signature.operand(term.operands[0]), term.shape[-1]
    # Merging needs two halves, and reads one element past a run that has ended.
    room = count if _selects(term) else 2 * share.length + 1
    rows = _Rows(b, signature.scratch(DType.int64, room), signature.scratch(DType.int64, room))
    for plane in share.planes():

        def key_at(position: Dim, plane: Dim = plane) -> Value:
            return _key(b, b.load(x, share.at(plane, position, 0)), term.attrs["descending"])

        def may_beat(positions: Dim, place: Dim, plane: Dim = plane) -> Value:
            """Whether any is ahead of the element at that place. A NaN is always looked into."""
            pair = [b.load(x, share.at(plane, at, 0)) for at in (positions, place)]
            behind = b.op("le", *(pair if term.attrs["descending"] else pair[::-1]))
            return b.op("xor", vectors.fold(b, behind, functools.partial(b.op, "and")), True)

        first: Dim = 0
        if _selects(term):
            rows.select(key_at, may_beat, share.length, count)
        else:
            first = rows.merge_sort(key_at, share.length)
        for at in vectors.sweep(b, count, [share.lanes]):
            b.store(signature.result, plane * count + at, b.load(rows.places, first + at))


class _Rows(NamedTuple):
    """Keys, and the places they came from."""

    b: Builder
    keys: Value
    places: Value

    def select(
        self,
        key_at: Callable[[Dim], Value],
        may_beat: Callable[[Dim, Dim], Value],
        length: Dim,
        count: Dim,
    ) -> None:
        """Keeps the first `count` so far in order. Most blocks of a long row have none to add."""
        b = self.b
        b.store(self.places, count - 1, b.index(0))
        for run in vectors.runs(length, [_SIEVED]):
            for counter in b.range(run.trips):
                start, last = run.start + counter * run.lanes, b.load(self.places, count - 1)
                matters = may_beat(run.at(counter), self._named(last))
                for _ in b.only_if(b.select(b.holds(count - 1 - start), _true(b), matters)):
                    for offset in b.range(run.lanes):
                        self._insert(key_at(start + offset), start + offset, count)

    def _insert(self, key: Value, position: Dim, count: Dim) -> None:
        b = self.b
        beats = b.op("lt", key, b.load(self.keys, count - 1))
        for _ in b.only_if(b.select(b.holds(count - 1 - position), _true(b), beats)):
            gap = b.variable(b.index(dims.minimum(position, count - 1)))
            with b.repeat():
                at = self._named(gap.get())
                b.break_if(b.holds(-at))
                before = b.load(self.keys, at - 1)
                b.break_if(b.op("le", before, key))
                self._put(at, before, b.load(self.places, at - 1))
                gap.set(b.index(at - 1))
            self._put(self._named(gap.get()), key, b.index(position))

    def merge_sort(self, key_at: Callable[[Dim], Value], length: Dim) -> Dim:
        """Returns where its result starts."""
        b = self.b
        for position in b.range(length):
            self._put(position, key_at(position), b.index(position))
        half, width = b.variable(b.index(0)), b.variable(b.index(1))
        with b.repeat():
            source, run = self._named(half.get()), self._named(width.get())
            b.break_if(b.holds(run - length))
            done = b.variable(b.index(0))
            with b.repeat():
                start = self._named(done.get())
                b.break_if(b.holds(start - length))
                middle, end = (dims.minimum(start + runs * run, length) for runs in (1, 2))
                self._merge(source + start, source + middle, source + end, length - 2 * source)
                done.set(b.index(end))
            half.set(b.index(length - source))
            width.set(b.index(2 * run))
        return self._named(half.get())

    def _merge(self, start: Dim, middle: Dim, end: Dim, offset: Dim) -> None:
        """Without branches, which would be mispredicted half the time."""
        b = self.b
        cursors = b.variable(b.index(start)), b.variable(b.index(middle))
        with b.loop(start, end) as at:
            left, right = (cursor.get() for cursor in cursors)
            ours, theirs = (b.load(self.keys, self._named(each)) for each in (left, right))
            wins = b.op("and", b.op("lt", left, b.index(middle)), b.op("le", ours, theirs))
            wins = b.op("or", wins, b.op("le", b.index(end), right))
            place = b.load(self.places, self._named(b.select(wins, left, right)))
            self._put(at + offset, b.select(wins, ours, theirs), place)
            step = b.convert(wins, DType.int64)
            cursors[0].set(b.op("add", left, step))
            cursors[1].set(b.op("sub", b.op("add", right, 1), step))

    def _named(self, value: Value) -> Dim:
        return self.b.name(value, 0, None)

    def _put(self, at: Dim, key: Value, place: Value) -> None:
        self.b.store(self.keys, at, key)
        self.b.store(self.places, at, place)


def _true(b: Builder) -> Value:
    return b.constant(True, DType.bool)


_WRITERS = {
    ordering.scan: (_scan, _scan_cycles),
    ordering.scatter: (_scatter, _scatter_cycles),
    ordering.argsort: (_sort, _sort_cycles),
}
