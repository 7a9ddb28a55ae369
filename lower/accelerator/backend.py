"""Prices kernels on a device and its host, and lowers a plan to native code and launches."""

from __future__ import annotations

import copy
import dataclasses
import math
from typing import TYPE_CHECKING

from eggfuse.egraph.operators import contractions, elementwise
from eggfuse.egraph.term import Role, Term, subterms
from eggfuse.extract.plan import Kernel, Plan, Step
from eggfuse.lower.accelerator import lowering
from eggfuse.lower.accelerator.activity import Activity, Placed
from eggfuse.lower.accelerator.host import multiply_adds
from eggfuse.lower.accelerator.launch import Launch, Offload
from eggfuse.lower.target import Backend, Lowered
from eggfuse.runtime.program import Callback

if TYPE_CHECKING:
    from eggfuse.lower.accelerator.target import Accelerator

# The host's kernels run as native code, whose speed breaks ties between equal prices.
_NATIVE_WEIGHT = 1e-4


def _launch_in(kernel: Kernel) -> Launch | None:
    call = kernel.body.attrs.get("call")
    return call.launch if isinstance(call, Offload) else None


class AcceleratorBackend:
    def __init__(self, target: Accelerator, native: Backend) -> None:
        self._target, self._native = target, native

    def price(self, kernel: Kernel) -> float:
        host = self._target.host
        if launch := _launch_in(kernel):
            return (host.launch + launch.tiling.cycles) / host.hertz
        native = self._native.price(kernel)
        return host.price(kernel) + native * _NATIVE_WEIGHT if native < math.inf else native

    def lower(self, plan: Plan) -> Lowered:
        lowered, host = self._native.lower(plan), self._target.host
        steps, notes = list(lowered.program.steps), list(lowered.notes)
        activity = Activity(self._target)
        for place, (step, note) in enumerate(zip(steps, notes, strict=True)):
            if note.planned is None:
                continue
            planned = plan.steps[note.planned]
            module = next((each.module for each in reversed(planned.origins) if each.module), "")
            if launch := _launch_in(planned.kernel):
                assert isinstance(step, Callback)
                # Equal layers differ in their scales, so each keeps a stream of its own.
                function = activity.enrol(module, copy.copy(launch))
                steps[place] = dataclasses.replace(step, function=function)
                notes[place] = note._replace(method=f"{self._target.name}: {launch.tiling}")
            else:
                terms = subterms([planned.kernel.body])
                activity.on_host.append(
                    Placed(
                        module,
                        planned.kernel.operators,
                        self._reason(planned, terms),
                        round(host.cycles(planned.kernel)),
                        sum(map(multiply_adds, terms)),
                    )
                )
        program = dataclasses.replace(lowered.program, steps=tuple(steps))
        return dataclasses.replace(lowered, program=program, notes=tuple(notes), device=activity)

    def _reason(self, step: Step, terms: list[Term]) -> str:
        """Why the kernel is the host's."""
        name, tile = self._target.name, self._target.operations.product
        if step.kernel.is_fallback:
            return "PyTorch runs it"
        for term in terms:
            if term.op is contractions.attention or term.op.role is Role.CONTRACTION:
                given = {_unwidened(each).dtype for each in term.operands[:2]}
                if given != {tile.operand_dtype} or term.dtype is not tile.sum_dtype:
                    found = " and ".join(sorted(map(str, given)))
                    return (
                        f"it multiplies {found} into {term.dtype}, and {name} multiplies"
                        f" {tile.operand_dtype} into {tile.sum_dtype}"
                    )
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


def _unwidened(term: Term) -> Term:
    while term.operands and term.op.role is Role.VIEW:
        (term,) = term.operands
    return term.operands[0] if term.op is elementwise.cast else term
