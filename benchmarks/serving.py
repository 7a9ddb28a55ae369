"""What a server pays: the overhead of a call, memory while running, and the time to start again."""

import argparse
import ctypes
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

import eggfuse
from benchmarks import method, peers, suite
from eggfuse.runtime.program import Home

CALLS = 5


def _running_bytes(call: Callable[[], object]) -> int:
    ctypes.CDLL(None).malloc_trim(0)  # or the calls would grow into what loading had freed
    with method.usage() as used:
        for _ in range(CALLS):
            call()
    return used.peak_bytes


def _ours(name: str, threads: int) -> dict[str, float]:
    workload = suite.load(name)
    args = workload.inputs(1)
    start = time.perf_counter()
    fast = eggfuse.optimize(workload.model, args, threads=threads)
    seconds = time.perf_counter() - start
    buffers = fast._runner.executable.program.buffers
    return {
        "seconds": seconds,
        "capture": fast.report.compile_seconds["capture"],
        "running": _running_bytes(lambda: fast(*args)),
        "weights": sum(each.nbytes for each in workload.model.parameters()),
        "packed": sum(each.type.bytes for each in buffers if each.home is Home.WEIGHT),
    }


def _onnx_runtime(name: str, threads: int, folder: Path) -> int:
    workload = suite.load(name)
    args = workload.inputs(1)
    subject = peers.Subject(workload.model, args, threads, folder / f"{name}-1.onnx")
    return _running_bytes(peers.onnx_runtime(subject)(args))


def _in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *args).result()


def overhead() -> float:
    x = torch.randn(8)
    fast = eggfuse.optimize(torch.nn.ReLU(), (x,))
    return method.median_seconds({"call": lambda: fast(x)})["call"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(suite.SUITE))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--onnx", type=Path, metavar="FOLDER", help="keeps exported models")
    options = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as empty:
        os.environ.update(EGGFUSE_CACHE_DIR=empty, ORT_DISABLE_TELEMETRY="1")
        for name in options.models:
            _, ours = (_in_new_process(_ours, name, options.threads) for _ in range(2))
            theirs = _in_new_process(
                _onnx_runtime, name, options.threads, options.onnx or Path(empty)
            )
            sizes = ours["running"], theirs, ours["weights"], ours["packed"]
            times = ours["capture"], ours["seconds"] - ours["capture"]
            rows.append(
                [name, *(f"{size / 1e6:.1f}" for size in sizes), *(f"{each:.1f}" for each in times)]
            )
        microseconds = overhead() * 1e6
    header = ["Model", "Running MB", "ONNX Runtime's", "Weights MB", "As prepared"]
    print(method.markdown([*header, "Cached: capture s", "and the rest"], rows))
    print(f"\nA call of a one-operator model: {microseconds:.1f} microseconds")


if __name__ == "__main__":
    main()
