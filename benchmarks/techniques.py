"""What each technique adds, one after another, starting from scalar loops."""

import argparse
from pathlib import Path

import torch

from benchmarks import method
from benchmarks.kernels import CASES, checked, without
from eggfuse.lower.machine import Technique

# Each step turns on a technique of the kernel generators, a rule or family, or the threads.
STEPS: dict[str, object] = {
    "scalar": None,
    "tiling": Technique.TILING,
    "packing": "layout",
    "vectors": Technique.VECTORS,
    "register blocking": Technique.REGISTER_BLOCKING,
    "unrolling": Technique.UNROLLING,
    "fusion": "fusion",
    "threads": None,
}


def speedups(name: str, threads: int, rounds: int) -> list[float]:
    case, contenders = CASES[name](), {}
    for place, step in enumerate(STEPS):
        later = list(STEPS.values())[place + 1 :]
        contenders[step] = checked(
            case,
            target=without(*(each for each in later if isinstance(each, Technique))),
            disable=[each for each in later if isinstance(each, str)],
            threads=1 if later else threads,
        )
    seconds = method.median_seconds(contenders, rounds, 0.1)
    return [seconds["scalar"] / each for each in seconds.values()]


def plot(results: dict[str, list[float]], path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(8, 4), layout="constrained")
    for name, gains in results.items():
        axes.plot([step.replace(" ", "\n") for step in STEPS], gains, marker="o", label=name)
    axes.set(yscale="log", ylabel="times the speed of scalar code")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    shown = ["GEMM", "softmax", "fused chain", "lenet", "encoder"]
    parser.add_argument("names", nargs="*", default=shown, metavar="KERNEL")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--plot", type=Path, help="an SVG file to draw")
    options = parser.parse_args()
    with torch.no_grad():
        results = {name: speedups(name, options.threads, options.rounds) for name in options.names}
    rows = [[name, *(f"{gain:.1f}" for gain in gains)] for name, gains in results.items()]
    print(method.markdown(["Times scalar", *STEPS], rows))
    if options.plot:
        plot(results, options.plot)


if __name__ == "__main__":
    main()
