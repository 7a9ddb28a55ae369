"""What a compile did, as data and as text."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from eggfuse.egraph.graph import Graph
from eggfuse.egraph.quantise import LayerError
from eggfuse.egraph.term import Role, subterms
from eggfuse.extract.plan import Plan
from eggfuse.lower.accelerator.activity import Activity, Launched
from eggfuse.lower.target import Lowered
from eggfuse.options import Options
from eggfuse.rules.saturate import Saturation
from eggfuse.runtime.program import Launch


@dataclass(frozen=True)
class KernelEntry:
    """One kernel launch."""

    name: str  # launches of equal kernels share their code, and its name
    operators: tuple[str, ...]  # what it fused, in the tensor language
    sources: tuple[str, ...]  # the model's operators that those came from
    module: str
    result: str
    layout: str
    operand_layouts: tuple[str, ...]
    method: str
    rules: tuple[str, ...]
    predicted_seconds: float


@dataclass(frozen=True)
class Fallback:
    """One operator that PyTorch runs."""

    operator: str
    reason: str
    line: str

    def __str__(self) -> str:
        return f"{self.operator} at {self.line or 'an unknown line'}: {self.reason}"


@dataclass(frozen=True)
class Report:
    target: str
    threads: int
    kernels: tuple[KernelEntry, ...]
    fallbacks: tuple[Fallback, ...]
    rules: Mapping[str, int]  # times applied in the e-graph, whether or not the plan uses it
    left_out: Mapping[str, str]  # rules that took no part, and why
    over_budget: tuple[str, ...]  # rules that were stopped before they were done
    predicted_seconds: float
    compile_seconds: Mapping[str, float]  # by stage
    device: Activity | None = None
    quantised: tuple[LayerError, ...] = ()

    @property
    def offloaded(self) -> float:
        """The share of the multiply-adds that an accelerator does."""
        return self.device.offloaded if self.device else 0.0

    @property
    def cycles(self) -> int:
        """The accelerator's simulated cycles in the last call."""
        return self.device.cycles if self.device else 0

    @property
    def host_cycles(self) -> int:
        """An estimate of the cycles of the accelerator's own host."""
        return self.device.host_cycles if self.device else 0

    @property
    def layers(self) -> tuple[Launched, ...]:
        """The accelerator's launches, with their cycles, stalls and bytes in the last call."""
        return tuple(self.device.layers) if self.device else ()

    def __str__(self) -> str:
        lines = [
            f"{len(self.kernels)} kernels and {len(self.fallbacks)} fallbacks for {self.target}, threads={self.threads};"
            f" predicted {self.predicted_seconds * 1e3:.3f} ms",
            "",
        ]
        for number, kernel in enumerate(self.kernels):
            where = f" in {kernel.module}" if kernel.module else ""
            lines += [
                f"{number:4} {kernel.predicted_seconds * 1e6:9.1f} us  {kernel.result} = {_counted(kernel.operators) or 'copy'}{where}",
                f"{'':19}({', '.join(kernel.operand_layouts)}) -> {kernel.layout}; {kernel.method}",
            ]
            lines += [f"{'':19}by {', '.join(kernel.rules)}"] * bool(kernel.rules)
        used = Counter(rule for kernel in self.kernels for rule in kernel.rules)
        applied = [
            f"{name}: applied {count} times; named by {used[name]} kernels"
            for name, count in self.rules.items()
            if count
        ]
        sections = {
            "Accelerator": str(self.device).splitlines() if self.device else [],
            "Error of each int8 layer on the calibration data": list(map(str, self.quantised)),
            "Fallbacks, run by PyTorch": list(map(str, self.fallbacks)),
            "Rules": applied,
            "Rules left out": [f"{name}: {why}" for name, why in self.left_out.items()],
            "Rules stopped by the budget": list(self.over_budget),
        }
        for title, entries in sections.items():
            lines += ["", f"{title}:", *(f"  {entry}" for entry in entries)] * bool(entries)
        return "\n".join(lines)


def _counted(names: Sequence[str]) -> str:
    return " + ".join(
        name if count == 1 else f"{count} {name}" for name, count in Counter(names).items()
    )


def fallbacks_in(graph: Graph) -> tuple[Fallback, ...]:
    """Plumbing is left out, unless it is all that there is to report."""
    calls = [term for term in subterms(graph.roots) if term.op.role is Role.OPAQUE]
    return tuple(
        Fallback(
            call.operator,
            call.reason or "it is a Python function",
            origin.line if (origin := graph.origins.get(term)) else "",
        )
        for term in [each for each in calls if each.attrs["call"].reason] or calls
        for call in [term.attrs["call"]]
    )


def make_report(
    options: Options,
    saturation: Saturation,
    plan: Plan,
    lowered: Lowered,
    seconds: Mapping[str, float],
) -> Report:
    kernels = []
    for launch, (planned, method) in zip(lowered.program.steps, lowered.notes, strict=True):
        if not isinstance(launch, Launch) or launch.failure:
            continue
        if planned is None:
            result = str(lowered.program.buffers[launch.buffers[0]].type)
            kernels.append(
                KernelEntry(
                    launch.function,
                    (),
                    (),
                    "",
                    result,
                    "row-major",
                    ("row-major",),
                    method,
                    (),
                    0.0,
                )
            )
            continue
        step = plan.steps[planned]
        kernel = step.kernel
        kernels.append(
            KernelEntry(
                name=launch.function,
                operators=kernel.operators,
                sources=tuple(origin.operator for origin in step.origins),
                module=_common_module([origin.module for origin in step.origins]),
                result=str(kernel.body.type),
                layout=str(kernel.layout),
                operand_layouts=tuple(map(str, kernel.layouts)),
                method=method,
                rules=step.rules,
                predicted_seconds=step.seconds,
            )
        )
    return Report(
        target=options.target.name,
        threads=options.threads,
        kernels=tuple(kernels),
        fallbacks=fallbacks_in(plan.graph),
        rules=saturation.applied,
        left_out=options.selection.left_out,
        over_budget=saturation.over_budget,
        predicted_seconds=plan.seconds,
        compile_seconds=seconds,
    )


def _common_module(paths: Sequence[str]) -> str:
    common = []
    for parts in zip(*[path.split(".") for path in paths], strict=False):
        if len(set(parts)) > 1:
            break
        common.append(parts[0])
    return ".".join(common)
