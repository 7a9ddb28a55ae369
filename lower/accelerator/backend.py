"""Prices kernels on a device and its host, and lowers a plan to native code and launches."""

from __future__ import annotations

import copy
import dataclasses
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Self

from eggfuse.egraph.operators import contractions, elementwise
from eggfuse.egraph.term import Role, Term, subterms
from eggfuse.extract.overlap import HOST
from eggfuse.extract.plan import Kernel, Plan, Step
from eggfuse.lower.accelerator import lowering, timeline
from eggfuse.lower.accelerator.activity import Activity, Placed
from eggfuse.lower.accelerator.concurrency import Concurrent
from eggfuse.lower.accelerator.host import multiply_adds
from eggfuse.lower.target import Backend, Lowered
from eggfuse.lower.usage import Usage
from eggfuse.runtime.program import Callback
from eggfuse.runtime.types import Array

if TYPE_CHECKING:
    from eggfuse.lower.accelerator.target import Hosted

# The host's kernels run as native code, whose speed breaks ties between equal prices.
_NATIVE_WEIGHT = 1e-4


class AcceleratorBackend:
    def __init__(self, target: Hosted, native: Backend) -> None:
        self.target, self._native = target, native
        self._host_prices: dict[Kernel, float] = {}

    def for_target(self, target: Hosted) -> Self:
        """One that keeps what this has worked out about the host's kernels."""
        made = type(self)(target, self._native)
        if target.host == self.target.host:
            made._host_prices = self._host_prices
        return made

    def price(self, kernel: Kernel) -> float:
        host = self.target.host
        if launch := self.target.launch_in(kernel):
            return (host.launch + launch.tiling.cycles) / host.hertz
        if kernel not in self._host_prices:
            native = self._native.price(kernel)
            price = host.price(kernel) + native * _NATIVE_WEIGHT if native < math.inf else native
            self._host_prices[kernel] = price
        return self._host_prices[kernel]

    def forecast(self, plan: Plan) -> Usage:
        activity = Activity(self.target)
        for step in plan.steps:
            self._enrol(activity, step)
        return activity.usage(simulated=False)

    def lower(self, plan: Plan) -> Lowered:
        return self._with_launches(self._native.lower(plan), plan, Activity(self.target))

    def _with_launches(self, lowered: Lowered, plan: Plan, activity: Activity) -> Lowered:
        steps, notes = list(lowered.program.steps), list(lowered.notes)
        for place, (step, note) in enumerate(zip(steps, notes, strict=True)):
            if note.planned is None:
                continue
            if function := self._enrol(activity, plan.steps[note.planned]):
                assert isinstance(step, Callback)
                steps[place], last = (
                    dataclasses.replace(step, function=function),
                    activity.layers[-1],
                )
                notes[place] = note._replace(method=f"{last.device}: {last.tiling}")
        program = dataclasses.replace(lowered.program, steps=tuple(steps))
        return dataclasses.replace(lowered, program=program, notes=tuple(notes), device=activity)

    def _enrol(self, activity: Activity, step: Step) -> Callable[..., Array] | None:
        """Lists the step, and gives what runs it if it is a launch."""
        module = next((each.module for each in reversed(step.origins) if each.module), "")
        if launch := self.target.launch_in(step.kernel):
            # Equal layers differ in their scales, so each keeps a stream of its own.
            return activity.enrol(module, copy.copy(launch))
        if not _is_empty(step.kernel):
            terms, cycles = subterms([step.kernel.body]), self.target.host.cycles(step.kernel)
            reason, work = self._reason(step, terms), sum(map(multiply_adds, terms))
            placed = Placed(module, step.kernel.operators, reason, round(cycles), work)
            activity.on_host.append(placed)
        return None

    def _reason(self, step: Step, terms: list[Term]) -> str:
        """Why the kernel is the host's."""
        name = self.target.name
        tiles = [each.operations.product for each in self.target.devices.values()]
        kinds = dict.fromkeys((tile.operand_dtype, tile.sum_dtype) for tile in tiles)
        if step.kernel.is_fallback:
            return "PyTorch runs it"
        for term in terms:
            if term.op is contractions.attention or term.op.role is Role.CONTRACTION:
                given = {_unwidened(each).dtype for each in term.operands[:2]}
                if (*given, term.dtype) not in kinds:
                    found = " and ".join(sorted(map(str, given)))
                    able = " or ".join(f"{operand} into {total}" for operand, total in kinds)
                    return f"it multiplies {found} into {term.dtype}, and {name} multiplies {able}"
                return lowering.unsuitable(term) or (
                    "the host is predicted to be faster, or no rule offers a launch that fits"
                )
        work = [term for term in terms if term.operands and term.op.role is not Role.VIEW]
        if all(term.op.name in ("pad", "concat") for term in work):
            return "it only lays data out"
        names = ", ".join(dict.fromkeys(term.op.name for term in work))
        return (
            f"no tile operation of {name} does {names} here, or the host is predicted to be faster"
        )


class SystemBackend(AcceleratorBackend):
    """Its `unit` tells extraction that kernels may overlap."""

    def unit(self, kernel: Kernel) -> str:
        launch = self.target.launch_in(kernel)
        return launch.target.name if launch else HOST

    def forecast(self, plan: Plan) -> Usage:
        activity = self._activity(plan, timeline.actions(plan, self.unit))
        for kind, step in activity.program:
            if kind != "wait":
                self._enrol(activity, plan.steps[step])
        return activity.usage(simulated=False)

    def lower(self, plan: Plan) -> Lowered:
        """The simulators end each launch as they start it, so the waits only reserve memory."""
        actions = timeline.actions(plan, self.unit)
        lowered = self._native.lower(timeline.with_waits(plan, actions))
        steps, notes = [], []
        for step, note in zip(lowered.program.steps, lowered.notes, strict=True):
            kind, planned = ("run", None) if note.planned is None else actions[note.planned]
            if kind != "wait":
                steps.append(step)
                notes.append(note._replace(planned=planned))
        program = dataclasses.replace(lowered.program, steps=tuple(steps))
        lowered = dataclasses.replace(lowered, program=program, notes=tuple(notes))
        return self._with_launches(lowered, plan, self._activity(plan, actions))

    def _activity(self, plan: Plan, actions: list[timeline.Action]) -> Concurrent:
        done = [each for each in actions if not _is_empty(plan.steps[each.step].kernel)]
        return Concurrent(self.target, done)


def _is_empty(kernel: Kernel) -> bool:
    return 0 in kernel.body.shape and not kernel.is_fallback


def _unwidened(term: Term) -> Term:
    while term.operands and term.op.role is Role.VIEW:
        (term,) = term.operands
    return term.operands[0] if term.op is elementwise.cast else term
