"""Kernels for scans, sorting and scatter, which run along one axis of row-major operands."""

import math
from collections.abc import Iterator

from eggfuse.egraph.operators import ordering, reductions
from eggfuse.egraph.term import Term
from eggfuse.extract.plan import Kernel
from eggfuse.lower.ir import primitives
from eggfuse.lower.ir.builder import Builder
from eggfuse.lower.ir.code import MAIN, Type, Value
from eggfuse.lower.schedule import outline, sorting
from eggfuse.lower.schedule.schedule import Schedule, Setting, overlapped
from eggfuse.lower.schedule.shares import Share
from eggfuse.lower.schedule.signature import Signature
from eggfuse.runtime import dims
from eggfuse.runtime.dims import Dim
from eggfuse.runtime.types import DType

_TASKS_A_THREAD = 4
_LEAST_TASK_CYCLES = 8000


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
        share = Share(signature.builder, outer, shape[axis], inner, lanes, chunk, chunks)
        write(signature, share, term)

    def nest() -> list[str]:
        across = f"in vectors of {lanes}" if term.op is ordering.scan else "in runs"
        work = term.op.name
        if term.op is ordering.argsort:
            work = (
                f"keep the first {term.shape[-1]} in order"
                if sorting.selects(term)
                else "merge sort"
            )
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


def _scan(signature: Signature, share: Share, term: Term) -> None:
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


def _scatter(signature: Signature, share: Share, term: Term) -> None:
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
                    value = _combine(b, kind, b.load(result, at), b.convert(value, term.dtype))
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


_WRITERS = {
    ordering.scan: (_scan, _scan_cycles),
    ordering.scatter: (_scatter, _scatter_cycles),
    ordering.argsort: (sorting.sort, sorting.sort_cycles),
    sorting.first_few: (sorting.keep_first, sorting.keeping_cycles),
}
