"""Single kernels three ways: scalar code, eggfuse, and the best hand-tuned library here."""

import argparse
import ctypes
import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy.linalg import blas
from torch import nn

import eggfuse
from benchmarks import method, suite
from eggfuse.lower.machine import Technique
from eggfuse.targets.cpu import Cpu, limits

Call = Callable[[], object]

LONG = 1 << 24  # elements: well past any cache
ROWS, WIDTH = LONG // 1024, 1024


class Case(NamedTuple):
    model: Callable[..., torch.Tensor]
    args: tuple[torch.Tensor, ...]
    flops: float
    bytes: float  # that must cross to or from memory, if the data is too large for the caches
    libraries: dict[str, Call]  # besides PyTorch's own kernels, which are MKL's and oneDNN's


def _linear(rows: int, depth: int, columns: int) -> Case:
    layer, x = nn.Linear(depth, columns, bias=False), torch.randn(rows, depth)
    a, w = x.numpy(), layer.weight.detach().numpy()
    packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), rows)
    libraries = {
        "OpenBLAS": lambda: a @ w.T,
        "oneDNN": lambda: torch.ops.mkldnn._linear_pointwise(x, packed, None, "none", [], ""),
    }
    return Case(layer, (x,), 2 * rows * depth * columns, w.nbytes, libraries)


def _streaming(model: Callable[..., torch.Tensor], *shapes: tuple[int, ...]) -> Case:
    args = tuple(torch.randn(shape) for shape in shapes)
    return Case(model, args, 0, 4 * (sum(x.numel() for x in args) + model(*args).numel()), {})


def _dot() -> Case:
    case = _streaming(lambda x, y: torch.dot(x, y), (LONG,), (LONG,))
    x, y = (each.abs_().numpy() for each in case.args)
    return case._replace(libraries={"OpenBLAS": lambda: np.dot(x, y)})


def _axpby() -> Case:
    case = _streaming(lambda x, y: y.mul_(0.5).add_(x, alpha=0.25), (LONG,), (LONG,))
    x, y = (each.numpy() for each in case.args)
    return case._replace(libraries={"OpenBLAS": lambda: blas.saxpy(x, blas.sscal(0.5, y), a=0.25)})


def _scal() -> Case:
    case = _streaming(lambda x: x.mul_(-1.0), (LONG,))
    return case._replace(libraries={"OpenBLAS": lambda: blas.sscal(-1.0, case.args[0].numpy())})


def _whole(name: str, flops: float) -> Case:
    workload = suite.load(name)
    return Case(workload.model, workload.inputs(1), flops, 0, {})


CASES: dict[str, Callable[[], Case]] = {
    "GEMM": lambda: _linear(512, 1024, 1024),
    "GEMV": lambda: _linear(1, 4096, 8192),
    "dot": _dot,
    "axpby": _axpby,
    "scal": _scal,
    "softmax": lambda: _streaming(lambda x: x.softmax(-1), (ROWS, WIDTH)),
    "layer norm": lambda: _streaming(lambda x: F.layer_norm(x, (WIDTH,)), (ROWS, WIDTH)),
    "GELU": lambda: _streaming(lambda x: F.gelu(x), (LONG,)),
    "fused chain": lambda: _streaming(lambda x, y: (x * y + 1).relu() * 0.5 - y, (LONG,), (LONG,)),
    "broadcast add": lambda: _streaming(lambda x, b: x + b, (ROWS, WIDTH), (WIDTH,)),
    "lenet": lambda: _whole("lenet", 0.833e6),
    "encoder": lambda: _whole("encoder", 419e6),
}


def without(*techniques: Technique) -> Cpu:
    return Cpu(machine=dataclasses.replace(Cpu().machine, without=frozenset(techniques)))


def checked(case: Case, **options: object) -> Call:
    fast = eggfuse.optimize(case.model, case.args, strict=True, **options)
    got, want = (model(*(x.clone() for x in case.args)) for model in (fast, case.model))
    if (error := method.error(got, want)) > method.ERROR_LIMIT:
        raise SystemExit(f"The result is wrong by {error:.1e}")
    return lambda: fast(*case.args)


def row(name: str, threads: int, rounds: int) -> list[str]:
    case = CASES[name]()
    libraries = {"PyTorch": lambda: case.model(*case.args), **case.libraries}
    scalar = checked(case, target=without(*Technique), threads=1, disable=["fusion", "layout"])
    contenders = {"scalar": scalar, "eggfuse": checked(case, threads=threads), **libraries}
    seconds = method.median_seconds(contenders, rounds, 0.2)
    roofline = limits.measure(Cpu().machine, threads).seconds(case.flops, case.bytes)
    ours, best = seconds["eggfuse"], min(libraries, key=seconds.__getitem__)
    times = [f"{each * 1e3:.3g}" for each in (seconds["scalar"], ours)]
    ratios = (
        f"{seconds['scalar'] / ours:.1f}",
        f"{seconds[best] / ours:.0%}",
        f"{roofline / ours:.0%}",
    )
    return [name, *times, f"{seconds[best] * 1e3:.3g} ({best})", *ratios]


def _keep_freed_memory() -> None:
    """Or the libraries would be timed mapping fresh pages for each result, as eggfuse is not."""
    trim_threshold, most_mappings = -1, -4
    libc = ctypes.CDLL(None)
    libc.mallopt(most_mappings, 0)
    libc.mallopt(trim_threshold, 2**31 - 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(CASES), metavar="KERNEL")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    _keep_freed_memory()
    header = ["Kernel", "Scalar, ms", "eggfuse, ms", "Best library, ms"]
    header += ["Times scalar", "Of the library's speed", "Of the roofline"]
    with torch.no_grad():
        rows = [row(name, options.threads, options.rounds) for name in options.names]
    print(method.markdown(header, rows))


if __name__ == "__main__":
    main()
