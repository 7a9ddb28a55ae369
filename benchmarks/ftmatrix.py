"""Simulated cycles on ftmatrix: kernels against their limits and against hand-scheduled assembly,
the ablation, stages that share tiles, whole models, and the compile of Qwen3-0.6B. Every result is
checked.

    python -m benchmarks.ftmatrix [kernels] [ablation] [streams] [models] [qwen]
"""

import argparse
import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

import eggfuse
from benchmarks import ftmatrix_assembly as by_hand
from benchmarks import suite
from eggfuse.model.compiling import compile_model
from eggfuse.options import check_options
from eggfuse.progress import Progress
from eggfuse.rules import BUILTIN

ERROR_LIMIT = 1e-4  # of the largest result
A, B = 1.5, -0.75


class Work(NamedTuple):
    function: Callable[..., torch.Tensor]
    reference: Callable[..., Any]  # in NumPy, on float64
    shapes: Sequence[tuple[int, ...]]
    small: Sequence[tuple[int, ...]]  # for the ablation, where scalar code is slow to simulate
    assembly: Callable[[int], str] | None = None  # for a number of cores


def _softmax(x: Any) -> Any:
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def _layer_norm(x: Any, scale: Any, shift: Any) -> Any:
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(
        x.var(-1, keepdims=True) + 1e-5
    ) * scale + shift


def _axpby(x: Any, y: Any) -> Any:
    return A * x + B * y


_LONG, _SHORT, _MATRIX, _SMALL = (1 << 22,), (1 << 18,), (2048, 1024), (256, 1024)
KERNELS = {
    "GEMM": Work(torch.matmul, np.matmul, [(1024, 1024)] * 2, [(256, 256)] * 2, by_hand.gemm),
    "GEMV": Work(
        *(torch.mv, np.matmul, [(1024, 4096), (4096,)], [_SMALL, (1024,)]),
        lambda cores: by_hand.gemv(1024, cores),
    ),
    "dot": Work(torch.dot, np.dot, [_LONG] * 2, [_SHORT] * 2, lambda n: by_hand.dot(*_LONG, n)),
    "axpby": Work(
        _axpby, _axpby, [_LONG] * 2, [_SHORT] * 2, lambda n: by_hand.axpby(*_LONG, A, B, n)
    ),
    "scal": Work(
        lambda x: A * x, lambda x: A * x, [_LONG], [_SHORT], lambda n: by_hand.scal(*_LONG, A, n)
    ),
    "broadcast add": Work(
        *(torch.add, np.add, [_MATRIX, (1024,)], [_SMALL, (1024,)]),
        lambda cores: by_hand.broadcast_add(*_MATRIX, cores),
    ),
    "softmax": Work(lambda x: x.softmax(-1), _softmax, [_MATRIX], [_SMALL]),
    "layer norm": Work(
        lambda x, scale, shift: F.layer_norm(x, scale.shape, scale, shift),
        *(_layer_norm, [_MATRIX, (1024,), (1024,)], [_SMALL, (1024,), (1024,)]),
    ),
    "GELU": Work(
        F.gelu, lambda x: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2, [_MATRIX], [_SMALL]
    ),
    "fused chain": Work(
        lambda x, y, bias: torch.tanh(x * y + bias).relu() * x - y,
        lambda x, y, bias: np.maximum(np.tanh(x * y + bias), 0) * x - y,
        *([_MATRIX, _MATRIX, (1024,)], [_SMALL, _SMALL, (1024,)]),
    ),
}

STREAMS = {
    "gated MLP": (
        lambda x, gate, up, down: (F.silu(x @ gate) * (x @ up)) @ down,
        [(2048, 64), (64, 512), (64, 512), (512, 64)],
    ),
    "attention with ReLU": (lambda q, k, v: (q @ k.T).relu() @ v, [(1024, 64)] * 3),
    "logsumexp of a product": (lambda x, y: (x @ y.T).logsumexp(-1), [(1024, 64), (2048, 64)]),
}

# Each step adds to those before it. Attention must be split into kernels to run at all.
_NO_REWRITES = [
    rule.name for rule in BUILTIN if not rule.name.endswith("_attention") or rule.family == "fusion"
]
_TECHNIQUES = ["tiling", "overlap", "vectors", "register_blocking", "unrolling", "scheduling"]
STEPS = {
    "scalar": (_NO_REWRITES, _TECHNIQUES),
    "graph rewrites": ([], _TECHNIQUES),
    "memory tiling": ([], _TECHNIQUES[1:]),
    "DMA overlap": ([], _TECHNIQUES[2:]),
    "vectors": ([], _TECHNIQUES[3:]),
    "register blocking": ([], _TECHNIQUES[4:]),
    "unrolling": ([], _TECHNIQUES[5:]),
    "everything": ([], []),
}
_TARGETS: dict[object, Any] = {}


def target_for(cores: int, without: Sequence[str] = ()) -> Any:
    key = cores, tuple(without)
    if key not in _TARGETS:
        _TARGETS[key] = eggfuse.targets.get("ftmatrix", cores=cores, without=without)
    return _TARGETS[key]


def check(name: str, got: Any, want: Any) -> float:
    error = float(np.abs(np.asarray(got) - np.asarray(want)).max() / np.abs(np.asarray(want)).max())
    if not error <= ERROR_LIMIT or np.shape(got) != np.shape(want):
        raise SystemExit(f"{name} is wrong by {error:.2g}")
    return error


def on_device(model: Any, inputs: Any, cores: int, step: str = "everything") -> tuple[Any, Any]:
    """The results and the report of a call that the device made alone."""
    disable, without = STEPS[step]
    fast = eggfuse.optimize(model, inputs, target=target_for(cores, without), disable=disable)
    # Unfused, a mask is a tensor of its own, which the host makes. The baseline gets that free.
    if fast.report.device.on_host and step != "scalar":
        raise SystemExit(f"Not everything is on the device:\n{fast.report.device}")
    return fast(*inputs), fast.report


class Function(torch.nn.Module):
    def __init__(self, function: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.function(*inputs)


class Problems(torch.nn.Module):
    """Kernels as the modules of one model, so that the simulator is compiled once for all."""

    def __init__(self, shapes: Mapping[str, Sequence[tuple[int, ...]]]) -> None:
        super().__init__()
        self.names = list(shapes)
        self.parts = torch.nn.ModuleList(Function(KERNELS[name].function) for name in shapes)
        # The mean is not zero, so that a dot product does not cancel.
        self.inputs = tuple([torch.randn(x) + 0.25 for x in each] for each in shapes.values())
        self.wanted = [
            KERNELS[name].reference(*(x.double().numpy() for x in own))
            for name, own in zip(shapes, self.inputs, strict=True)
        ]

    def forward(self, *inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return [part(*own) for part, own in zip(self.parts, inputs, strict=True)]

    def launches(self, cores: int, step: str = "everything") -> list[list[Any]]:
        """Each kernel's, from a call whose results agree with NumPy's."""
        results, report = on_device(self, self.inputs, cores, step)
        for name, got, want in zip(self.names, results, self.wanted, strict=True):
            check(f"{name}, {step}", got, want)
        found: dict[str, list[Any]] = {f"parts.{at}": [] for at in range(len(self.names))}
        for layer in report.layers:
            found[layer.module].append(layer)
        return list(found.values())


def total(launches: Iterable[Any], figure: str = "cycles") -> int:
    return sum(getattr(each, figure) for each in launches)


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def heading(*cells: str) -> None:
    print()
    row(*cells)
    row(*["---"] * len(cells))


def kernels(names: Sequence[str]) -> None:
    heading(
        "Kernel",
        "Cores",
        "Cycles",
        "Predicted",
        "Of its limit",
        "Assembly's cycles",
        "Of its speed",
    )
    problems = Problems({name: KERNELS[name].shapes for name in names})
    for cores in (1, 8):
        target = target_for(cores)
        solved = zip(names, problems.inputs, problems.wanted, problems.launches(cores), strict=True)
        for name, inputs, want, launches in solved:
            cycles, moved = total(launches), 4 * (np.size(want) + sum(x.numel() for x in inputs))
            limits = {"memory": moved / target.cluster.main_port.bytes_a_cycle}
            limits["peak"] = total(launches, "multiply_adds") / target.peak
            kind, rival = max(limits, key=limits.__getitem__), ["", ""]
            if assembly := KERNELS[name].assembly:
                result = np.full(np.shape(want), np.nan, np.float32)
                run = target.simulate(assembly(cores), result, *(x.numpy() for x in inputs))
                check(f"The assembly for {name}", run.buffers[0], want)
                rival = [f"{run.cycles:,}", f"{run.cycles / cycles:.1%}"]
            figures = f"{cycles:,}", f"{total(launches, 'predicted_cycles'):,}"
            row(name, cores, *figures, f"{limits[kind] / cycles:.1%} of {kind}", *rival)


def ablation(names: Sequence[str]) -> None:
    """The cycles of scalar code, and how many times faster each later step is."""
    heading("One core", *STEPS, "on 8 cores")
    problems = Problems({name: KERNELS[name].small for name in names})
    steps = [*(problems.launches(1, step) for step in STEPS), problems.launches(8)]
    for name, scalar, *later in zip(names, *steps, strict=True):
        row(name, f"{total(scalar):,}", *(f"{total(scalar) / total(x):.1f}" for x in later))


def streams(_: object) -> None:
    heading("Program", "Cycles, stage by stage", "Sharing tiles", "Gain")
    for name, (function, shapes) in STREAMS.items():
        inputs, cycles = [torch.randn(shape) / 2 for shape in shapes], []
        for disable in ("stream_stages", ()):
            fast = eggfuse.optimize(function, inputs, target=target_for(8), disable=disable)
            check(name, fast(*inputs), function(*inputs))
            cycles.append(fast.report.cycles)
        row(name, *(f"{each:,}" for each in cycles), f"{cycles[0] / cycles[1]:.1f}")


def models(_: object) -> None:
    heading("Model", "Cores", "Launches", "Cycles", "Predicted", "Error", "Scalar cycles", "Gain")
    for name in ("lenet", "encoder"):
        workload = suite.load(name)
        inputs = workload.inputs(1)
        want = workload.model(*inputs)
        for cores in (1, 8):
            got, scalar = on_device(workload.model, inputs, cores, "scalar")
            check(f"{name}, scalar", got, want)
            got, report = on_device(workload.model, inputs, cores)
            figures = f"{report.cycles:,}", f"{total(report.layers, 'predicted_cycles'):,}"
            gain = f"{scalar.cycles:,}", f"{scalar.cycles / report.cycles:.0f}"
            row(name, cores, len(report.layers), *figures, f"{check(name, got, want):.0e}", *gain)


def qwen(_: object, tokens: int = 32) -> None:
    import transformers

    def config(layers: int) -> Any:
        sizes = {
            "vocab_size": 151936,
            "hidden_size": 1024,
            "intermediate_size": 3072,
            "head_dim": 128,
        }
        heads = {"num_attention_heads": 16, "num_key_value_heads": 8}
        return transformers.Qwen3Config(
            **sizes, **heads, num_hidden_layers=layers, tie_word_embeddings=True
        )

    # A compile never reads the weights, so the whole model's can stay untouched pages.
    with torch.device("meta"):
        whole = transformers.Qwen3ForCausalLM(config(28))
    whole.to_empty(device="cpu").tie_weights()
    model = suite.Output(whole, "logits", "input_ids", use_cache=False).eval()
    start, options = time.process_time(), check_options(target="ftmatrix", strict=True)
    report = compile_model(
        model, (torch.randint(151936, (1, tokens)),), {}, options, Progress()
    ).report
    device: Any = report.device
    lines, predicted = device.assembly().count("\n"), device.usage(simulated=False).cycles
    seconds = time.process_time() - start
    print(
        f"\nQwen3-0.6B, {tokens} tokens: assembly in {seconds:.0f} s of one core;"
        f" {len(device.layers)} launches of {len(device.kernels)} kernels, {lines:,} lines;"
        f" {device.offloaded:.1%} of the multiply-adds; {predicted:,} cycles predicted"
    )
    for each in device.on_host:
        print(f"  on the host: {each.title}: {each.reason}")

    small = config(1)
    small.vocab_size = 1
    layer = suite.Output(
        transformers.Qwen3Model(small), "last_hidden_state", "inputs_embeds", use_cache=False
    ).eval()
    inputs = (torch.randn(1, tokens, 1024),)
    fast = eggfuse.optimize(layer, inputs, target="ftmatrix", strict=True)
    error, device = check("A layer of Qwen3", fast(*inputs), layer(*inputs)), fast.report.device
    print(
        f"One layer: {device.cycles:,} simulated cycles, {device.usage(False).cycles:,} predicted;"
        f" error {error:.0e}; {len(device.on_host)} kernels on the host"
    )


PARTS = {part.__name__: part for part in (kernels, ablation, streams, models, qwen)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all")
    parser.add_argument("--kernels", nargs="+", choices=KERNELS, default=list(KERNELS))
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"no part is named {unknown.pop()}")
    torch.set_grad_enabled(False)
    for name in arguments.parts or PARTS:
        torch.manual_seed(0)
        PARTS[name](arguments.kernels)


if __name__ == "__main__":
    main()
