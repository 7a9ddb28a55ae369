"""The program of a host that drives several devices: what it starts, runs and awaits, and when."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from eggfuse.egraph.operators import sources
from eggfuse.extract import overlap
from eggfuse.extract.overlap import HOST, Job
from eggfuse.extract.plan import Kernel, Plan, Step, Stored, parameter
from eggfuse.runtime.types import DType


class Action(NamedTuple):
    """The host runs a kernel, starts a launch, or waits for a launch to end."""

    kind: Literal["run", "start", "wait"]
    step: int  # its place in the Plan


class Span(NamedTuple):
    start: float
    end: float


class Load(NamedTuple):
    """What a step takes when it has the memory to itself."""

    cycles: float
    bytes: float = 0


def actions(plan: Plan, unit: Callable[[Kernel], str]) -> list[Action]:
    """Each launch starts as early as it can, and is awaited only when something needs it."""
    own = [number for number, step in enumerate(plan.steps) if not step.nested]
    # The bodies of a loop or a branch are listed just before it, and stay there.
    steps = [range(before + 1, number + 1) for before, number in itertools.pairwise([-1, *own])]
    makers = {plan.steps[number].result: job for job, number in enumerate(own)}
    jobs = []
    for job, step in enumerate(map(plan.steps.__getitem__, own)):
        needs: Iterable[int] = (makers[each] for each in step.operands if each in makers)
        if step.bodies or (step.kernel.is_fallback and unit(step.kernel) == HOST):
            needs = range(job)  # it may have effects, which keep their order
        seconds = sum(plan.steps[number].seconds for number in steps[job])
        jobs.append(Job(unit(step.kernel), seconds, tuple(needs)))
    program: list[Action] = []
    running: dict[str, int] = {}
    for job in overlap.schedule(jobs)[0]:
        where, _, needs = jobs[job]
        for device, launch in list(running.items()):
            if device == where or launch in needs:
                program.append(Action("wait", own[running.pop(device)]))
        program += [Action("run" if where == HOST else "start", number) for number in steps[job]]
        if where != HOST:
            running[where] = job
    return program + [Action("wait", own[launch]) for launch in running.values()]


def with_waits(plan: Plan, program: Sequence[Action]) -> Plan:
    """A plan with a step for each action.

    A wait reads all that its launch uses, so none of that memory is given to anything else while
    the device may be at work.
    """

    def waiting(launch: Step) -> Step:
        held = (launch.result, *(each for each in launch.operands if not each.constant))
        given = tuple(parameter(place, each.term.type, False) for place, each in enumerate(held))
        call = sources.Foreign("wait", "", lambda *_: None)
        body = sources.opaque(*given, call=call, dtype=DType.int8, shape=(0,))
        kernel = Kernel(body, given, tuple(each.layout for each in held), Stored(body).layout)
        return Step(kernel, held, Stored(body), 0.0, (), ())

    steps = [waiting(plan.steps[at]) if kind == "wait" else plan.steps[at] for kind, at in program]
    return dataclasses.replace(plan, steps=tuple(steps))


def play(
    program: Sequence[Action], loads: Mapping[int, Load], starting: float, bus_bytes: int | None
) -> tuple[dict[int, Span], float]:
    """When each step runs, and when the program ends. Starting a launch takes `starting` cycles.

    Launches that together ask more of the memory than `bus_bytes` a cycle all slow down alike.
    """
    spans: dict[int, Span] = {}
    left: dict[int, float] = {}  # of each running launch's cycles
    now = 0.0

    def advance(most: float) -> float:
        """Goes on until a launch ends, or for `most` cycles, and says for how long."""
        nonlocal now
        rates = (loads[step].bytes / (loads[step].cycles or 1) for step in left)
        stretch = max(sum(min(rate / bus_bytes, 1) for rate in rates), 1) if bus_bytes else 1
        work = min([most / stretch, *left.values()])
        taken = most if work == most / stretch else work * stretch
        now += taken
        for step in list(left):
            left[step] -= work
            if left[step] <= 0:
                spans[step] = spans[step]._replace(end=now)
                del left[step]
        return taken

    for kind, step in program:
        if kind == "wait":
            while step in left:
                advance(float("inf"))
            continue
        begun, busy = now, starting if kind == "start" else loads[step].cycles
        while busy > 0:
            busy -= advance(busy)
        spans[step] = Span(now if kind == "start" else begun, now)
        if kind == "start":
            left[step] = loads[step].cycles
    return spans, now


def covered(spans: Iterable[Span]) -> float:
    """The time that lies in at least one of the spans."""
    total = reached = 0.0
    for start, end in sorted(spans):
        total, reached = total + max(end - max(start, reached), 0), max(end, reached)
    return total
