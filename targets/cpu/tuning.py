"""Measures the plans and tilings that would be best if the cost model were somewhat wrong.

Each "doubt" misstates the machine in one way, and so gives a plan, and a schedule for each kernel.
Those are raced against the undoubted ones in the whole program, and the winners are recorded.
"""

import dataclasses
import hashlib
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from eggfuse.egraph.alternatives import Alternatives
from eggfuse.egraph.graph import Graph
from eggfuse.egraph.term import Term
from eggfuse.extract.choose import extract
from eggfuse.extract.plan import Kernel, Plan
from eggfuse.lower.link.stopwatch import Stopwatch
from eggfuse.lower.machine import Machine
from eggfuse.lower.native import NativeBackend
from eggfuse.lower.schedule.schedule import Schedule, Setting
from eggfuse.lower.target import Lowered
from eggfuse.runtime import store
from eggfuse.runtime.types import Array

_VERSION = 1
_MARGIN = 0.97  # a challenger must win by more than noise
_ROUNDS, _BLOCK_SECONDS = 5, 0.05
_MOST_ENTRIES = 20_000

# Factors on the machine's rates and sizes. Their names are kept in records.
_DOUBTS: dict[str, dict[str, float]] = {
    "none": {},
    "slow memory": {"memory": 0.4, "l3": 0.4, "handover": 0.3},
    "fast memory": {"memory": 3, "l3": 2, "handover": 10},
    "dear threads": {"barrier": 4, "task": 8},
    "cheap threads": {"barrier": 0.25, "task": 0.1},
    "small cache": {"l2_bytes": 0.35},
    "large cache": {"l2_bytes": 3},
    "slow loads": {"loads": 0.6},
    "fast loads": {"loads": 2, "latency": 0.75},
}
_ABOUT_PLANS = ("slow memory", "fast memory", "dear threads")


class Tuner:
    def __init__(
        self, alternatives: Alternatives, setting: Setting, values: Mapping[Term, Array]
    ) -> None:
        self._alternatives, self._setting, self._values = alternatives, setting, values
        self._backends = {
            name: NativeBackend(
                dataclasses.replace(setting, machine=_doubted(setting.machine, factors))
            )
            for name, factors in _DOUBTS.items()
        }
        self._file = f"tuning-{setting.machine.identity}-{setting.threads}.json"

    def run(self, seconds: float, report: Callable[[float], None]) -> tuple[Plan, Lowered]:
        start = time.perf_counter()

        def within(share: float) -> bool:
            spent = (time.perf_counter() - start) / seconds
            report(min(spent, 1))
            return spent < share

        usual = self._plan("none")
        model = _digest(*(_key(step.kernel) for step in usual.steps))
        plans, kernels = self._recorded()
        if model in plans:
            plan = usual if plans[model] == "none" else self._plan(plans[model])
        else:
            doubt, plan = self._best_plan(usual, lambda: within(0.4))
            winners, finished = self._best_schedules(plan, lambda: within(0.9))
            plans, kernels = self._recorded()  # another process may have added to it
            kernels.update({_key(kernel): name for kernel, name in winners.items()})
            plans.update({model: doubt} if finished else {})
            latest = {"plans": plans, "kernels": kernels}
            store.write_record(
                self._file,
                _VERSION,
                {k: dict(list(v.items())[-_MOST_ENTRIES:]) for k, v in latest.items()},
            )
        return plan, self._lower(
            plan, {step.kernel: kernels.get(_key(step.kernel), "none") for step in plan.steps}
        )

    def _recorded(self) -> tuple[dict[str, str], dict[str, str]]:
        record = store.read_record(self._file, _VERSION)

        def sound(table: Any) -> dict[str, str]:
            entries = table.items() if isinstance(table, dict) else ()
            return {key: name for key, name in entries if isinstance(name, str) and name in _DOUBTS}

        return sound(record.get("plans")), sound(record.get("kernels"))

    def _plan(self, doubt: str) -> Plan:
        plan, price = (
            extract(self._alternatives, self._backends[doubt]),
            self._backends["none"].price,
        )
        steps = tuple(dataclasses.replace(step, seconds=price(step.kernel)) for step in plan.steps)
        return dataclasses.replace(plan, steps=steps)

    def _schedule(self, kernel: Kernel, doubt: str) -> Schedule | None:
        return (
            None
            if kernel.is_fallback or 0 in kernel.body.shape
            else self._backends[doubt].schedule(kernel)
        )

    def _lower(self, plan: Plan, doubts: Mapping[Kernel, str]) -> Lowered:
        schedules = {kernel: self._schedule(kernel, doubt) for kernel, doubt in doubts.items()}
        return NativeBackend(self._setting, schedules).lower(plan)

    def _stopwatch(self, plan: Plan, doubt: str = "none") -> Stopwatch:
        lowered = self._lower(plan, {step.kernel: doubt for step in plan.steps})
        return Stopwatch(plan.graph, lowered, self._values)

    def _best_plan(self, usual: Plan, has_time: Callable[[], bool]) -> tuple[str, Plan]:
        best, tried = ("none", usual), [[step.kernel for step in usual.steps]]
        for doubt in _ABOUT_PLANS:
            if not has_time():
                break
            plan = self._plan(doubt)
            if (kernels := [step.kernel for step in plan.steps]) not in tried:
                tried.append(kernels)
                holder, challenger = _race(self._stopwatch(best[1]), self._stopwatch(plan))
                if sum(challenger.values()) < _MARGIN * sum(holder.values()):
                    best = doubt, plan
        return best

    def _best_schedules(
        self, plan: Plan, has_time: Callable[[], bool]
    ) -> tuple[dict[Kernel, str], bool]:
        """The doubt that wins for each kernel, and whether there was time to try them all."""
        usual = self._stopwatch(plan)
        best = {step.kernel: (_MARGIN, "none") for step in plan.steps}
        tried: set[object] = set()
        finished = True
        for doubt in _DOUBTS:
            ways = {
                kernel: (kernel, schedule.method, schedule.tasks)
                for kernel in best
                if (schedule := self._schedule(kernel, doubt))
            }
            fresh = [kernel for kernel, way in ways.items() if way not in tried]
            tried.update(ways.values())
            if doubt == "none" or not fresh:
                continue
            if not (finished := has_time()):
                break
            before, after = (
                _by_kernel(plan, times) for times in _race(usual, self._stopwatch(plan, doubt))
            )
            for kernel in fresh:
                best[kernel] = min(best[kernel], (after[kernel] / max(before[kernel], 1e-9), doubt))
        return {kernel: doubt for kernel, (_, doubt) in best.items()}, finished


def _doubted(machine: Machine, factors: Mapping[str, float]) -> Machine:
    def scaled(owner: Any) -> dict[str, Any]:
        values = {
            name: getattr(owner, name) * by for name, by in factors.items() if hasattr(owner, name)
        }
        return {
            name: int(value) if name.endswith("bytes") else value for name, value in values.items()
        }

    rates = dataclasses.replace(machine.rates, **scaled(machine.rates))
    return dataclasses.replace(machine, rates=rates, **scaled(machine))


def _race(*stopwatches: Stopwatch) -> list[dict[int, float]]:
    for stopwatch in stopwatches:
        stopwatch.reset()
    for _ in range(_ROUNDS):
        for stopwatch in stopwatches:
            stopwatch.run(_BLOCK_SECONDS)
    return [stopwatch.medians() for stopwatch in stopwatches]


def _by_kernel(plan: Plan, times: Mapping[int, float]) -> dict[Kernel, float]:
    totals: dict[Kernel, float] = defaultdict(float)
    for place, seconds in times.items():
        totals[plan.steps[place].kernel] += seconds
    return totals


def _key(kernel: Kernel) -> str:
    bodies, layouts = zip(*kernel.results, strict=True)
    return _digest(str(Graph(kernel.parameters, bodies)), repr((kernel.layouts, *layouts)))


def _digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:20]
