"""Writes, as loop IR, what the Python runtime does for a program: lay out memory, and run a job."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from eggfuse.lower.ir.builder import Builder
from eggfuse.lower.ir.code import INDEX, Function, Value
from eggfuse.lower.link.export import keys, workers
from eggfuse.lower.link.export.interface import LARGEST_EXTENT, EntryPoint, Interface, Status
from eggfuse.lower.link.export.linkage import Constants, call, cast, symbol
from eggfuse.lower.link.thread_pool import BYTES, WORDS, libc
from eggfuse.runtime import abi, capacity, dims, frame
from eggfuse.runtime.dims import Dim, Shape
from eggfuse.runtime.program import Home, Launch
from eggfuse.runtime.saved.records import Routine
from eggfuse.runtime.signature import Result, View
from eggfuse.runtime.types import DType

MEASURE, SHAPE, RUN = "measure", "shape", "run"


def _aligned(size: Dim) -> Dim:
    return dims.ceildiv(capacity.room(size), abi.CACHE_LINE) * abi.CACHE_LINE


class _Layout(NamedTuple):
    """Where things start in the workspace."""

    parts: dict[abi.Job, Dim]
    staging: Dim
    scratch_bytes: Dim
    buffers: dict[int, Dim]
    size: Dim


class RoutineWriter:
    """Every function's first parameter points to the entry point's extents."""

    def __init__(
        self, interface: Interface, entry: EntryPoint, routine: Routine, prefix: str
    ) -> None:
        self._interface, self._entry, self.routine, self.prefix = interface, entry, routine, prefix
        self._program = routine.program
        self._launches = [step for step in routine.program.steps if isinstance(step, Launch)]
        self._row = dims.ceildiv(len(self._launches), abi.WORDS_PER_LINE) * abi.WORDS_PER_LINE
        self._results = list(enumerate(entry.results(routine), len(routine.tensors)))
        # An output is computed in the memory of the first result that is all of it.
        self._direct = {
            result.buffer: place
            for place, result in reversed(self._results)
            if isinstance(result, Result) and not result.view
            if self._program.buffers[result.buffer].home is Home.OUTPUT
        }

    @property
    def workspace_bytes(self) -> int:
        """If its shapes are static."""
        return dims.example(self._layout(self._begin(MEASURE)).size)

    def functions(self, constants: Constants) -> list[Function]:
        return [self._measure(), self._shape(), self._run(constants)]

    def _begin(self, name: str) -> Builder:
        b = Builder(self.prefix + name)
        self._extents = b.parameter(WORDS)
        self._bind(b)
        return b

    def _bind(self, b: Builder) -> None:
        for place, extent in enumerate(self._entry.symbols):
            b.bind(extent, b.load(self._extents, place))
        for size, value in self._entry.sizes(self.routine).items():
            b.bind(size, b.index(value))
        for size in self._program.measured:
            assert self._entry.capacity is not None
            b.bind(
                capacity.capacity_of(size), b.index(capacity.limited(size, self._entry.capacity))
            )

    def _measure(self) -> Function:
        """The bytes of workspace, or -1 unless the routine covers these extents."""
        b = self._begin(MEASURE)
        fails = b.variable(b.constant(False, DType.bool))
        for place in range(len(self._entry.symbols)):
            extent = b.load(self._extents, place)
            beyond = b.op("lt", extent, -LARGEST_EXTENT), b.op("lt", LARGEST_EXTENT, extent)
            fails.set(functools.reduce(functools.partial(b.op, "or"), beyond, fails.get()))
        # Each block loads the extents anew, so that no division is hoisted above its guard.
        for margin in dict.fromkeys(self._margins()):
            for _ in b.only_if(b.op("xor", fails.get(), True)):
                self._bind(b)
                fails.set(b.op("xor", b.holds(margin), True))
        for _ in b.only_if(b.op("xor", fails.get(), True)):
            self._bind(b)
            b.effect("return", b.index(self._layout(b).size))
        b.effect("return", b.index(-1))
        return b.function()

    def _margins(self) -> Iterator[Dim]:
        """None may be negative. Each makes sense once those before it have passed."""
        given, own = self._entry.shapes, self.routine.signature
        conditions = self._entry.first.signature.in_range(given), own.in_range(given)
        return (each.margin for each in itertools.chain(*conditions, own.covered(given)))

    def _shape(self) -> Function:
        b = self._begin(SHAPE)
        wanted, shape = b.parameter(INDEX), b.parameter(WORDS)
        for number, (_, result) in enumerate(self._results):
            extents = self.routine.shape_of(result) if isinstance(result, Result) else ()
            for _ in b.only_if(b.op("eq", wanted, number)):
                for axis, extent in enumerate(extents):
                    b.store(shape, axis, b.index(capacity.room(extent)))
                b.effect("return", b.index(len(extents)))
        b.effect("return", b.index(-1))
        return b.function()

    def _layout(self, b: Builder) -> _Layout:
        program, largest = self._program, functools.partial(_largest, b)
        starts, arena_bytes = frame.stack_up(program, _aligned, largest)
        scratch = _aligned(largest(map(capacity.room, program.scratch_bytes)))
        views = [each for each in self.routine.outputs if each.view and each.view.base_strides]
        hidden = [at for at in program.at_home(Home.OUTPUT) if at not in self._direct]
        sizes = [
            8 * len(abi.Job),
            8 * len(abi.StepField) * len(self._launches),
            8 * (len(program.buffers) + len(program.size_slots)),
            8 * self._row * (program.threads + 1),
            scratch * program.threads,
            largest(capacity.room(program.buffers[each.buffer].type.bytes) for each in views),
            arena_bytes,
            *(program.buffers[at].type.bytes for at in hidden),
        ]
        _, steps, slots, counters, threads, staging, arena, *others, end = itertools.accumulate(
            map(_aligned, sizes), initial=0
        )
        parts: dict[abi.Job, Dim] = {
            abi.Job.STEPS: steps,
            abi.Job.SLOTS: slots,
            abi.Job.COUNTERS: counters,
            abi.Job.SCRATCH: threads,
        }
        buffers = {at: arena + start for at, start in starts.items()}
        buffers.update(zip(hidden, others, strict=True))
        return _Layout(parts, staging, scratch, buffers, end + abi.CACHE_LINE)

    def _run(self, constants: Constants) -> Function:
        """Takes the pointers, the state and the workspace, and gives a status."""
        b, program, routine = self._begin(RUN), self._program, self.routine
        pointers, state, given = b.parameter(WORDS), b.parameter(BYTES), b.parameter(INDEX)
        rounded = b.op("and", b.op("add", given, abi.CACHE_LINE - 1), -abi.CACHE_LINE)
        workspace, layout = cast(b, rounded, BYTES), self._layout(b)
        theirs = [cast(b, b.load(pointers, at), BYTES) for at in range(len(self._entry.pointers))]
        for at, value in routine.pinned:
            compared = theirs[at], constants.address(b, value), b.index(value.nbytes)
            for _ in b.only_if(b.op("ne", libc(b, "memcmp", *compared), 0)):
                b.effect("return", b.index(int(Status.BAD_SIZES)))
        states = [b.offset(state, self._interface.state_starts[n]) for n in routine.state]
        buffers = dict(enumerate([*theirs[: len(routine.tensors)], *states]))
        buffers.update({at: theirs[place] for at, place in self._direct.items()})
        buffers.update({at: b.offset(workspace, start) for at, start in layout.buffers.items()})
        for at, weight in zip(program.at_home(Home.WEIGHT), routine.weights, strict=True):
            assert isinstance(weight, np.ndarray)
            buffers[at] = constants.address(b, weight)
        buffers.update({at: keys.take(b) for at in program.at_home(Home.KEY)})
        parts = {field: b.offset(workspace, start) for field, start in layout.parts.items()}
        slots, steps = (cast(b, parts[field], WORDS) for field in (abi.Job.SLOTS, abi.Job.STEPS))
        for at, address in buffers.items():
            b.store(slots, at, cast(b, address))
        for size, at in program.size_slots.items():
            b.store(slots, at, b.index(0 if size in program.measured else dims.of(size)))
        self._write_steps(b, steps, constants)

        tasks = (program.threads if x.tasks == abi.ASK else x.tasks for x in self._launches)
        most = dims.minimum(_largest(b, [1, *tasks]), program.threads)
        threads = workers.start(b, b.index(most), self.prefix + abi.WORKER)
        fields = {field: cast(b, address) for field, address in parts.items()} | {
            abi.Job.COUNT: b.index(len(self._launches)),
            abi.Job.COUNTER_ROW: b.index(self._row),
            abi.Job.SCRATCH_BYTES: b.index(layout.scratch_bytes),
            abi.Job.THREADS: threads,
            abi.Job.CLOCK: b.index(0),
        }
        for field in abi.Job:
            b.store(cast(b, workspace, WORDS), int(field), fields[field])
        failed = call(b, self.prefix + abi.RUN, rounded, symbol(b, workers.POOL))
        for number, step in enumerate(self._launches):
            if step.failure:
                for _ in b.only_if(b.op("eq", failed, number)):
                    b.effect(
                        "return", b.index(self._interface.messages.index(step.failure.message))
                    )
        for _ in b.only_if(b.op("le", 0, failed)) if program.measured else ():
            b.effect("return", b.index(int(Status.OVER_CAPACITY)))
        self._write_shapes(b, slots, theirs[len(theirs) - len(self._entry.measured) :])
        for place, result in self._results:
            if not isinstance(result, Result):
                value = np.array(result.value, self._entry.pointers[place].dtype)
                call(b, "memcpy", theirs[place], constants.address(b, value), value.nbytes)
            elif self._direct.get(result.buffer) != place:
                staging = b.offset(workspace, layout.staging)
                self._copy_out(b, result, buffers[result.buffer], staging, theirs[place])
        b.effect("return", b.index(int(Status.OK)))
        return b.function()

    def _write_shapes(self, b: Builder, slots: Value, pointers: Sequence[Value]) -> None:
        """Of the results whose sizes the run has measured. It names those sizes too."""
        for size, at in self._program.size_slots.items():
            if size in self._program.measured:
                b.bind(size, b.load(slots, at))
        for at, pointer in zip(self._entry.measured, pointers, strict=True):
            result = self._results[at][1]
            assert isinstance(result, Result)
            for axis, extent in enumerate(self.routine.shape_of(result)):
                b.store(cast(b, pointer, WORDS), axis, b.index(extent))

    def _write_steps(self, b: Builder, steps: Value, constants: Constants) -> None:
        lists = frame.arguments_of(self._program, self._launches)
        table = constants.address(b, np.fromiter(itertools.chain(*lists), np.int64), WORDS)
        starts = itertools.accumulate(map(len, lists), initial=0)
        for number, (step, start) in enumerate(zip(self._launches, starts, strict=False)):
            fields = {
                abi.StepField.FUNCTION: cast(b, symbol(b, self.prefix + step.function)),
                abi.StepField.TASKS: b.index(step.tasks),
                abi.StepField.ARGUMENTS: cast(b, b.offset(table, start)),
            }
            for field in abi.StepField:
                b.store(steps, number * len(abi.StepField) + field, fields[field])

    def _copy_out(self, b: Builder, result: Result, base: Value, staging: Value, to: Value) -> None:
        """C has no views, so a result that shares memory with another is a copy."""
        type, view = self._program.buffers[result.buffer].type, result.view
        if view is None:
            call(b, "memcpy", to, base, b.index(type.bytes))
            return
        if view.base_strides:
            laid_out = View(type.dtype.name, type.shape, view.base_strides)
            for dense, strided, size in _elements(b, laid_out):
                call(b, "memcpy", b.offset(staging, strided), b.offset(base, dense), size)
            base = staging
        for dense, strided, size in _elements(b, view):
            call(b, "memcpy", b.offset(to, dense), b.offset(base, strided), size)


def _elements(b: Builder, view: View) -> Iterator[tuple[Dim, Dim, Value]]:
    """Loops over runs of elements. Yields where each lies if dense and if not, and its bytes."""
    axes = list(zip(view.shape, view.strides, strict=True))
    run: Dim = view.numpy.itemsize
    while axes and (axes[-1][0] == 1 or axes[-1][1] == run):
        run *= axes.pop()[0]

    def nest(index: Shape) -> Iterator[Shape]:
        if len(index) == len(axes):
            yield index
        else:
            for counter in b.range(axes[len(index)][0]):
                yield from nest((*index, counter))

    for index in nest(()):
        steps = (counter * stride for counter, (_, stride) in zip(index, axes, strict=True))
        dense = dims.flatten(index, [extent for extent, _ in axes]) * run
        yield dense, view.offset + dims.total(steps), b.index(run)


def _largest(b: Builder, sizes: Iterable[Dim]) -> Dim:
    """Named as a new symbol, since nested maxima would make expressions of exponential size."""
    distinct = list(dict.fromkeys(sizes))
    best = b.index(fixed := max([each for each in distinct if isinstance(each, int)], default=0))
    for size in (varying := [b.index(each) for each in distinct if not isinstance(each, int)]):
        best = b.select(b.op("lt", best, size), size, best)
    return b.name(best, fixed, None) if varying else fixed
