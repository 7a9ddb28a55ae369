"""Gives every tensor of a Plan a buffer, and lists the steps of its Program."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from eggfuse.egraph.graph import Check, measured_by
from eggfuse.egraph.operators import control, ordering, sources
from eggfuse.egraph.term import Role, Term, replace
from eggfuse.extract.plan import (
    PASSED,
    Guard,
    Kernel,
    Plan,
    Side,
    Step,
    Stored,
    copy_kernel,
    further_result,
)
from eggfuse.lower.link import arena
from eggfuse.lower.target import Lowered, StepNote
from eggfuse.runtime import abi, capacity, dims
from eggfuse.runtime.dims import Dim, Symbol
from eggfuse.runtime.features import Needs
from eggfuse.runtime.program import Buffer, Callback, Home, Launch, Program
from eggfuse.runtime.types import Array, DType, TensorType

CHECK = "eggfuse_check"  # a kernel that fails if its one buffer holds true
_TRUE = Stored(sources.full(value=True, dtype=DType.bool, shape=()), constant=True)


class Call(NamedTuple):
    """A kernel's function, and what it reads: operands as given, or terms made from weights."""

    function: str
    tasks: Dim
    sizes: tuple[Symbol, ...]
    reads: Sequence[Term]
    method: str
    nest: tuple[str, ...] = ()
    then: "Call | None" = None  # it follows, and shares any buffer that is no operand


# Takes a kernel, its operands, and whether its result goes to memory that it does not read.
Compile = Callable[[Kernel, Sequence[Term], bool], Call]


class Linked:
    def __init__(self, plan: Plan, compile: Compile) -> None:
        self._plan, self._compile = plan, compile
        self._buffers: list[Buffer] = []
        self._places: dict[Stored, int] = {}
        self._weights: dict[Term, int] = {}
        self._steps: list[Launch | Callback] = []
        self._notes: list[StepNote] = []
        graph = plan.graph
        for term in graph.inputs:
            self._places[plan.stored[term]] = self._buffer(Home.INPUT, term.type)
        outputs = [
            (plan.stored[term], self._buffer(Home.OUTPUT, term.type)) for term in graph.outputs
        ]
        for term in graph.given[len(graph.inputs) :]:
            self._places[plan.stored[term]] = self._buffer(Home.KEY, term.type)
        for stored, place in outputs:
            if not stored.constant:
                self._places.setdefault(stored, place)

        own = [(number, step) for number, step in enumerate(plan.steps) if not step.nested]
        self._last_read = {each: at for at, step in own for each in _reads(step)}
        self._last_read.update({plan.stored[root]: len(plan.steps) for root in graph.roots})
        changes = ((plan.stored[new], plan.stored[target]) for target, new in graph.updates)
        self._targets = {new: target for new, target in changes if new != target}
        self._held: dict[Stored, Stored] = {}  # what a target's memory holds, once it is written
        effects = list(graph.effects)
        done = {plan.stored[term] for term in graph.inputs}
        starts: dict[int, int] = {}
        for number, step in own:
            self._check(effects, done)
            starts[number] = len(self._steps)
            if step.guard:
                self._overwrite(number, step, may_fail=bool(effects))
                self._guarded(number, step, step.guard, starts[self._first_only_for(number)])
            elif size := measured_by(step.kernel.body):
                sizes, count = (size, capacity.capacity_of(size)), self._place(*step.operands)
                self._steps.append(Launch(abi.MEASURE, 1, (count,), sizes))
                self._notes.append(StepNote(number, "measure"))
            elif step.bodies:
                self._control(number, step, [x for _, x in own if x.operands == (step.result,)])
            elif not step.kernel.is_control:
                self._overwrite(number, step, may_fail=bool(effects))
                self._compute(number, step)
            done.update(step.results)
        self._check(effects, done)
        for stored, place in outputs:
            if self._place(stored) != place:
                self._copy(self._place(stored), place)
        self._update()

    def finish(
        self, code: bytes, scratch_bytes: tuple[Dim, ...], threads: int, needs: Needs | None = None
    ) -> Lowered:
        uses: dict[int, list[int]] = {}
        for number, step in enumerate(self._steps):
            for place in (
                step.buffers if isinstance(step, Launch) else (step.result, *step.operands)
            ):
                uses.setdefault(place, []).append(number)
        lifetimes = {
            place: arena.Lifetime(
                steps[0], steps[-1], dims.example(self._buffers[place].type.bytes)
            )
            for place, steps in uses.items()
            if self._buffers[place].home is Home.ARENA
        }
        stacked = arena.stack(lifetimes)
        buffers = tuple(
            dataclasses.replace(each, above=stacked.get(at, ()))
            for at, each in enumerate(self._buffers)
        )
        sizes = {
            size for each in buffers for extent in each.type.shape for size in dims.symbols(extent)
        }
        launches = [step for step in self._steps if isinstance(step, Launch)]
        measured = [step.sizes[0] for step in launches if step.function == abi.MEASURE]
        sizes.update(*[step.sizes for step in launches if step.function != abi.MEASURE])
        sizes.update(capacity.with_bounds(measured))
        program = Program(
            code,
            buffers,
            tuple(stacked),
            tuple(self._steps),
            tuple(sorted(sizes.difference(measured))),
            scratch_bytes,
            threads,
            needs,
            tuple(dict.fromkeys(measured)),
        )
        return Lowered(program, tuple(self._weights), tuple(self._notes))

    def _buffer(self, home: Home, type: TensorType) -> int:
        self._buffers.append(Buffer(Home.PYTHON if type.dtype is DType.object else home, type))
        return len(self._buffers) - 1

    def _place(self, stored: Stored) -> int:
        if stored.constant:
            if stored.term not in self._weights:
                self._weights[stored.term] = self._buffer(Home.WEIGHT, stored.term.type)
            return self._weights[stored.term]
        if stored not in self._places:
            self._places[stored] = self._buffer(Home.ARENA, stored.term.type)
        return self._places[stored]

    def _check(self, effects: list[Check | Term], done: set[Stored]) -> None:
        """Makes, in order, the checks whose conditions have been computed."""
        while effects:
            effect = effects[0]
            stored = self._plan.stored[effect.failed if isinstance(effect, Check) else effect]
            if not stored.constant and stored not in done:
                return
            if isinstance(effect, Check):
                self._steps.append(Launch(CHECK, 1, (self._place(stored),), failure=effect.failure))
                self._notes.append(StepNote(None, "check"))
            del effects[0]

    def _overwrite(self, number: int, step: Step, may_fail: bool) -> None:
        """Puts a result where its update is due, or over an operand that is needed no more."""
        if step.result in self._places or step.kernel.is_fallback:
            return
        kernel = step.kernel
        spare = [step.operands[kernel.parameters.index(each)] for each in kernel.overwritable]
        spare = [] if step.guard else spare  # the plain form may need its operands afterwards
        target = self._targets.get(step.result)
        if target and not may_fail:
            held = self._held.get(target, target)
            if self._last_read.get(held, -1) <= number - (held not in spare):
                self._places[step.result], self._held[target] = self._place(target), step.result
                return
        for old in (each for each in spare if self._last_read[each] == number):
            if self._buffers[self._place(old)].home is Home.ARENA:
                self._places[step.result] = self._place(old)
            elif kernel.body.op is ordering.scatter and not may_fail:
                # One of several in a row, into a tensor whose own update is still to come.
                for target in (x for x in self._targets.values() if self._held.get(x, x) == old):
                    self._places[step.result], self._held[target] = self._place(old), step.result

    def _compute(self, number: int, step: Step, passed: int | None = None) -> None:
        if step.kernel.is_fallback:
            given = dict(zip(step.kernel.parameters, step.operands, strict=True))
            operands = tuple(self._place(given[each]) for each in step.kernel.body.operands)
            self._steps.append(
                Callback(
                    step.kernel.body.attrs["call"].function, operands, self._place(step.result)
                )
            )
            self._notes.append(StepNote(number, "PyTorch"))
        else:
            pairs = list(zip(step.kernel.parameters, step.operands, strict=True))
            operands_ = [
                stored.term if stored.constant else parameter for parameter, stored in pairs
            ]
            places = {
                parameter: self._place(stored) for parameter, stored in pairs if not stored.constant
            }
            for at, each in enumerate(step.more, 1):
                places[further_result(at, each.term.dtype)] = self._place(each)
            places |= {} if passed is None else {PASSED: passed}
            self._launch(number, step.kernel, operands_, places, self._place(step.result))

    def _control(self, number: int, step: Step, parts: Sequence[Step]) -> None:
        """Writes a loop or a branch as jumps around its bodies, which fill the parts' buffers."""
        term, steps = step.kernel.body, self._steps
        given = dict(zip(step.kernel.parameters, step.operands, strict=True))
        operands = [given[each] for each in term.operands[1:]]
        condition = self._place(given[term.operands[0]])
        wanted = {part.kernel.body.attrs["place"]: part.result for part in parts}
        results = [
            self._place(wanted[at]) if at in wanted else self._buffer(Home.ARENA, type)
            for at, type in enumerate(term.attrs["types"])
        ]

        def jump(at: int, function: str, flag: int, distance: int, *kept: int) -> None:
            self._insert(
                at, [self._jump(function, flag, distance, *kept)], StepNote(number, "jump")
            )

        first, regions = number - sum(len(x.steps) for x in step.bodies), term.attrs["regions"]
        if term.op is control.loop:
            for initial, place in zip(operands, results, strict=False):
                self._copy(self._place(initial), place)
            top, older = len(steps), set(self._places.values())
            again = self._buffer(Home.ARENA, term.operands[0].type)
            passed: list[Stored | int] = [*results, *operands[len(results) :]]
            self._splice(step.bodies[0], regions[0].parameters, first, passed, [again])
            # What one turn hands to the next must keep its memory to the end of the turn.
            read = {at for each in steps[top:] if isinstance(each, Launch) for at in each.buffers}
            kept = sorted(read & {*older, *results})
            jump(len(steps), abi.JUMP_IF, again, top - len(steps), *kept)
            jump(top, abi.JUMP_UNLESS, condition, len(steps) + 1 - top)
        else:
            top = len(steps)
            self._splice(step.bodies[0], regions[0].parameters, first, operands, results)
            middle, first = len(steps), first + len(step.bodies[0].steps)
            self._splice(step.bodies[1], regions[1].parameters, first, operands, results)
            jump(middle, abi.JUMP_IF, condition, len(steps) + 1 - middle)
            jump(top, abi.JUMP_UNLESS, condition, middle + 2 - top)

    def _jump(self, function: str, flag: int, distance: int, *kept: int) -> Launch:
        status = sources.full(value=abi.JUMP + distance, dtype=DType.int64, shape=())
        return Launch(function, 1, (flag, self._place(Stored(status, constant=True)), *kept))

    def _insert(self, at: int, steps: Sequence[Launch | Callback], note: StepNote) -> None:
        self._steps[at:at] = steps
        self._notes[at:at] = [note] * len(steps)

    def _first_only_for(self, number: int) -> int:
        """The first of the steps just before this one that only it needs, and not its guard."""
        steps, guard, first = self._plan.steps, self._plan.steps[number].guard, number
        assert guard
        while first and not steps[number].kernel.is_fallback:
            step = steps[first - 1]
            if step.nested or step.guard or step.more or step.kernel.body.op.role >= Role.CONTROL:
                break
            if self._last_read.get(step.result, number + 1) > number or step.result in guard.reads:
                break
            first -= 1
        return first

    def _guarded(self, number: int, step: Step, guard: Guard, start: int) -> None:
        """Writes the conditions at `start`, and then the step and its plain form, between jumps."""
        passed, note = self._buffer(Home.ARENA, PASSED.type), StepNote(number, "check", True)
        top = len(self._steps)
        self._compute(number, step, passed)
        after = self._tests(guard.after, passed, 0)
        self._insert(len(self._steps), after, note)
        skipped = len(self._steps) - (start if guard.before else top)
        before = self._tests(guard.before, passed, skipped)
        if not guard.before and not guard.after:
            before = self._cut(lambda: self._copy(self._place(_TRUE), passed))
        self._insert(start if guard.before else top, before, note)
        plain, note = (
            self._side(guard.plain, self._place(step.result)),
            note._replace(method="plain"),
        )
        # A jump cannot cross a call to Python, so such a call tests the flag for itself.
        for native, group in itertools.groupby(plain, lambda each: isinstance(each, Launch)):
            run = list(group)
            if native:
                run.insert(0, self._jump(abi.JUMP_IF, passed, len(run) + 1))
            else:
                run = [_unless(passed, each, self._buffers) for each in run]
            self._insert(len(self._steps), run, note)

    def _tests(
        self, conditions: Sequence[Sequence[Side]], passed: int, skipped: int
    ) -> list[Launch | Callback]:
        """Steps that set the flag. If a condition fails, they skip so many of those that follow."""
        steps: list[Launch | Callback] = []
        for condition in reversed(conditions):
            if steps or skipped:
                steps.insert(0, self._jump(abi.JUMP_UNLESS, passed, len(steps) + skipped + 1))
            own: list[Launch | Callback] = []
            for test in reversed(condition):
                onward = [self._jump(abi.JUMP_IF, passed, len(own) + 1)] if own else []
                own = [*self._side(test, passed), *onward, *own]
            steps = own + steps
        return steps

    def _side(self, side: Side, output: int) -> list[Launch | Callback]:
        return self._cut(
            lambda: self._splice(side.plan, side.parameters, 0, side.operands, [output])
        )

    def _cut(self, write: Callable[[], None]) -> list[Launch | Callback]:
        """The steps that `write` adds, taken out again to be put elsewhere."""
        top = len(self._steps)
        write()
        written = self._steps[top:]
        del self._steps[top:], self._notes[top:]
        return written

    def _splice(
        self,
        body: Plan,
        parameters: Sequence[Term],
        first: int,
        operands: Sequence[Stored | int],
        outputs: Sequence[int],
    ) -> None:
        """Links a body, whose steps are numbered from `first`, over this plan's buffers."""
        inner = Linked(body, self._compile)
        given = dict(zip(parameters, operands, strict=True))
        weights = {x: each.term for x, each in given.items() if isinstance(each, Stored)}
        recipes = {place: replace(recipe, weights) for recipe, place in inner._weights.items()}
        inputs = map(given.__getitem__, body.graph.inputs)
        places = [*(x if isinstance(x, int) else self._place(x) for x in inputs), *outputs]
        for at, buffer in list(enumerate(inner._buffers))[len(places) :]:
            ahead = Stored(recipes[at], constant=True) if at in recipes else None
            places.append(self._place(ahead) if ahead else self._buffer(buffer.home, buffer.type))
        for launch, note in zip(inner._steps, inner._notes, strict=True):
            if isinstance(launch, Launch):
                buffers = tuple(places[at] for at in launch.buffers)
                self._steps.append(dataclasses.replace(launch, buffers=buffers))
            else:
                read = tuple(places[at] for at in launch.operands)
                self._steps.append(Callback(launch.function, read, places[launch.result]))
            planned = None if note.planned is None else first + note.planned
            self._notes.append(note._replace(planned=planned))

    def _copy(self, source: int, target: int) -> None:
        kernel = copy_kernel(self._buffers[source].type)
        self._launch(None, kernel, kernel.parameters, {kernel.body: source}, target)

    def _launch(
        self,
        number: int | None,
        kernel: Kernel,
        operands: Sequence[Term],
        places: dict[Term, int],
        result: int,
    ) -> None:
        if 0 in kernel.body.shape:
            return
        call: Call | None = self._compile(kernel, operands, result not in places.values())
        follows = False
        while call:
            for each in call.reads:
                if each.op is not sources.input_:
                    places[each] = self._place(Stored(each, constant=True))
                elif each not in places:
                    places[each] = self._buffer(Home.ARENA, each.type)
            buffers = (result, *map(places.__getitem__, call.reads))
            self._steps.append(Launch(call.function, call.tasks, buffers, call.sizes))
            self._notes.append(StepNote(number, call.method, follows, call.nest))
            call, follows = call.then, True

    def _update(self) -> None:
        writes = []
        for target, value in self._plan.graph.updates:
            source = self._place(self._plan.stored[value])
            if source == self._place(self._plan.stored[target]):
                continue
            if self._buffers[source].home is Home.INPUT:  # which another update may overwrite
                self._copy(source, source := self._buffer(Home.ARENA, value.type))
            writes.append((source, self._place(self._plan.stored[target])))
        for source, target_place in writes:
            self._copy(source, target_place)


def _reads(step: Step) -> list[Stored]:
    return [*step.operands, *(step.guard.reads if step.guard else ())]


def _unless(flag: int, call: Launch | Callback, buffers: Sequence[Buffer]) -> Callback:
    """The call, made only if the flag is false. Otherwise its result stays as it is."""
    assert isinstance(call, Callback)
    kept = flag if buffers[call.result].home is Home.PYTHON else call.result
    function = functools.partial(_call_unless, call.function)
    return Callback(function, (flag, kept, *call.operands), call.result)


def _call_unless(function: Callable[..., Any], flag: Array, kept: Array, *operands: Any) -> Any:
    return kept if flag else function(*operands)
