"""How well the cost model predicts the suite, and how near its matmuls come to the roofline."""

import argparse

import torch
from scipy import stats

import eggfuse
from benchmarks import method, suite

LEAST_FLOPS = 10e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(suite.SUITE))
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    rows, kernels = [], []
    for name in options.models:
        workload = suite.load(name)
        args = workload.inputs(1)
        with torch.no_grad():
            profile = eggfuse.optimize(workload.model, args, threads=options.threads).profile(*args)
        steps = [step for step in profile.steps if step.predicted_seconds]
        kernels += [(step.predicted_seconds, step.seconds) for step in steps]
        predicted = sum(step.predicted_seconds for step in steps)
        large = [s for s in steps if s.flops > LEAST_FLOPS and "attention" not in s.name]
        shares = ["", ""]
        if large:
            together = sum(s.roofline * s.seconds for s in large) / sum(s.seconds for s in large)
            shares = [f"{together:.0%}", f"{min(step.roofline for step in large):.0%}"]
        times = [f"{seconds * 1e3:.3g}" for seconds in (profile.seconds, predicted)]
        rows.append([name, *times, f"{predicted / profile.seconds - 1:+.0%}", *shares])
    header = ["Model", "Measured, ms", "Predicted, ms", "Off by"]
    print(method.markdown([*header, "Matmuls, of the roofline", "The worst one"], rows))
    correlation = stats.spearmanr(*zip(*kernels, strict=True)).statistic
    print(f"\nRank correlation over {len(kernels)} kernels: {correlation:.3f}")


if __name__ == "__main__":
    main()
