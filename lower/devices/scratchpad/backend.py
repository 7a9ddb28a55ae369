"""Prices kernels on a cluster and its host, and links their programs to the simulator.

A kernel that the device can run is the device's. Each launch is a native function that calls the
simulator, so the Program holds no Python.
"""

import dataclasses
import math
from collections.abc import Iterable

from eggfuse.egraph.operators import sources
from eggfuse.egraph.term import Term, replace
from eggfuse.egraph.work import multiply_adds
from eggfuse.extract.plan import Kernel, Plan, further_result
from eggfuse.lower.activity import Launched, Placed
from eggfuse.lower.devices.scratchpad.activity import COUNTERS, ClusterActivity
from eggfuse.lower.devices.scratchpad.allocation import Crowded
from eggfuse.lower.devices.scratchpad.generator import setting_of
from eggfuse.lower.devices.scratchpad.hosted import HostedCluster
from eggfuse.lower.devices.scratchpad.kernel import DeviceKernel, compile_kernel, propose
from eggfuse.lower.devices.scratchpad.simulator import write_launch
from eggfuse.lower.devices.scratchpad.state import counter_count
from eggfuse.lower.ir.builder import Builder
from eggfuse.lower.ir.code import INDEX, MAIN, Function, Type, Value
from eggfuse.lower.link import linker
from eggfuse.lower.machine import Technique
from eggfuse.lower.native import NativeBackend
from eggfuse.lower.schedule.nests.search import has_stages
from eggfuse.lower.schedule.schedule import Schedule, Setting
from eggfuse.lower.schedule.signature import Signature
from eggfuse.lower.target import Lowered
from eggfuse.lower.usage import Usage
from eggfuse.runtime import dims
from eggfuse.runtime.errors import Error
from eggfuse.runtime.program import Failure, Launch
from eggfuse.runtime.types import DType


class ClusterBackend(NativeBackend):
    def __init__(self, target: HostedCluster, setting: Setting) -> None:
        super().__init__(setting)
        self._target, self._device = target, setting_of(target.cluster, target.without)
        self.room = self._device.room
        self._proposals: dict[Kernel, Schedule | str] = {}
        self._kernels: dict[Kernel, DeviceKernel] = {}

    def price(self, kernel: Kernel) -> float:
        host = self._target.host
        if kernel.is_control or (0 in kernel.body.shape and not kernel.is_fallback):
            return 0
        if kernel.watches:
            return math.inf
        if isinstance(proposal := self._proposal(kernel), Schedule):
            return (host.launch + proposal.cycles) / self._target.hertz
        return host.price(kernel) if self._suits_the_host(kernel) else math.inf

    def _suits_the_host(self, kernel: Kernel) -> bool:
        """It has no cache to stream through."""
        return not has_stages(kernel) and super().price(kernel) < math.inf

    def forecast(self, plan: Plan) -> Usage:
        activity = ClusterActivity(self._target)
        for step in plan.steps:
            if 0 not in step.kernel.body.shape:
                self._enrol(activity, step.kernel, "")
        return activity.usage(simulated=False)

    def lower(self, plan: Plan) -> Lowered:
        lowered, activity = super().lower(plan), ClusterActivity(self._target)
        activity.kernels += self._kernels.values()
        numbers = {each.name: number for number, each in enumerate(activity.kernels)}
        steps, hosted = list(lowered.program.steps), set()
        for place, (step, note) in enumerate(zip(steps, lowered.notes, strict=True)):
            planned = None if note.planned is None else plan.steps[note.planned]
            origins = planned.origins if planned else ()
            module = next((each.module for each in reversed(origins) if each.module), "")
            if isinstance(step, Launch) and step.function in numbers:
                activity.launches.append(numbers[step.function])
                self._enrol(activity, activity.kernels[numbers[step.function]].kernel, module)
                message = f"The simulator rejected {step.function}, which is a fault in eggfuse"
                steps[place] = dataclasses.replace(step, failure=Failure(Error, message))
            elif planned and note.planned not in hosted:  # a branch or a loop has many steps
                hosted.add(note.planned)
                self._enrol(activity, planned.kernel, module)
        scratch = (*lowered.program.scratch_bytes, *map(self._scratch_bytes, activity.kernels))
        program = dataclasses.replace(
            lowered.program, steps=tuple(steps), scratch_bytes=tuple(dict.fromkeys(scratch))
        )
        return dataclasses.replace(lowered, program=program, device=activity, loaded=activity.watch)

    def functions(self) -> list[Function]:
        if not self._kernels:
            return super().functions()
        b = Builder(COUNTERS)
        b.effect("return", b.pure("bitcast", INDEX, self._counters(b, 0)))
        launches = [self._launcher(*each) for each in enumerate(self._kernels.values())]
        return [*super().functions(), *launches, b.function(), self._target.simulator.function]

    def _proposal(self, kernel: Kernel) -> Schedule | str:
        if kernel not in self._proposals:
            self._proposals[kernel] = propose(self._target.cluster, kernel, self._device)
        return self._proposals[kernel]

    def _launch(self, kernel: Kernel, operands: Iterable[Term], apart: bool) -> linker.Call:
        target, proposal = self._target, self._proposal(kernel)
        if not isinstance(proposal, Schedule):
            return super()._launch(kernel, operands, apart)
        if kernel not in self._kernels:
            self._kernels[kernel] = self._compile(kernel, proposal)
        compiled, actual = (
            self._kernels[kernel],
            dict(zip(kernel.parameters, operands, strict=True)),
        )
        reads = [replace(recipe, actual) for recipe in compiled.reads]
        method = f"{target.name}: {compiled.method}"
        return linker.Call(compiled.name, 1, (), reads, method, compiled.nest)

    def _compile(self, kernel: Kernel, proposal: Schedule) -> DeviceKernel:
        cluster, without = self._target.cluster, self._target.without
        name = f"device{len(self._kernels)}"
        try:
            return compile_kernel(cluster, name, kernel, proposal, without)
        except Crowded:  # one vector at a time, a kernel has fewer values than there are slots
            without |= {Technique.REGISTER_BLOCKING, Technique.UNROLLING}
        plain = self._proposals[kernel] = propose(cluster, kernel, setting_of(cluster, without))
        assert isinstance(plain, Schedule)
        return compile_kernel(cluster, name, kernel, plain, without)

    def _enrol(self, activity: ClusterActivity, kernel: Kernel, module: str) -> None:
        proposal, work = self._proposal(kernel), sum(map(multiply_adds, kernel.terms))
        if isinstance(proposal, Schedule):
            names = " + ".join(dict.fromkeys(kernel.operators)) or "copy"
            described = module, f"{kernel.body.type} = {names}", proposal.method, work
            traffic, device = round(proposal.traffic), self._target.name
            layer = Launched(
                *described, round(proposal.cycles), predicted_bytes=traffic, device=device
            )
            if compiled := self._kernels.get(kernel):
                layer = dataclasses.replace(layer, formula=compiled.formula, nest=compiled.nest)
            activity.layers.append(layer)
        else:
            cycles = round(self._target.host.cycles(kernel))
            activity.on_host.append(Placed(module, kernel.operators, proposal, cycles, work))

    def _scratch_bytes(self, compiled: DeviceKernel) -> int:
        written = (size for size, is_written in _windows(compiled) if is_written)
        return self._target.simulator.scratch_bytes(compiled.footprint[-1], *written)

    def _counters(self, b: Builder, number: int) -> Value:
        row = counter_count(self._target.cluster)
        zeros = bytes(8 * row * len(self._kernels))
        table = b.pure("data", Type(DType.int64, 1, MAIN), detail=(f"{COUNTERS}.rows", zeros))
        return b.offset(table, number * row)

    def _launcher(self, number: int, compiled: DeviceKernel) -> Function:
        signature = Signature(compiled.name, DType.float32, 1, ())
        pointers = [signature.result, *map(signature.operand, compiled.reads)]
        write_launch(
            signature,
            compiled.words,
            compiled.footprint,
            [(at, *window) for at, window in zip(pointers, _windows(compiled), strict=True)],
            self._scratch_bytes(compiled),
            self._counters(signature.builder, number),
        )
        return signature.builder.function()


def _windows(compiled: DeviceKernel) -> list[tuple[int, bool]]:
    """The bytes of each buffer, and whether the kernel writes it."""
    kernel = compiled.kernel
    more = {further_result(at, x.dtype): x for at, (x, _) in enumerate(kernel.more, 1)}
    written = {x for x in compiled.reads if x.op is sources.input_} - {*kernel.parameters}
    others = [(more.get(x, x), x in written) for x in compiled.reads]
    return [(dims.example(x.type.bytes), flag) for x, flag in [(kernel.body, True), *others]]
