"""A sweep over Gemmini variants: `python -m benchmarks.exploration [--model NAME] [--variants N]`.

It reports each stage's time, and how far the predictions are from the simulator.
"""

import argparse
import itertools
import os
import random
from pathlib import Path
from typing import Any

import torch

import eggfuse
from benchmarks import suite

_SPACE = {
    "dim": (8, 16, 32),
    "scratchpad_kib": (64, 128, 256, 512),
    "accumulator_kib": (32, 64, 128, 256),
    "bus_bytes": (8, 16, 32),
}


def variants(count: int) -> list[tuple[str, dict[str, int]]]:
    """A seeded sample of the space, in its order."""
    points = list(itertools.product(*_SPACE.values()))
    picked = sorted(random.Random(0).sample(points, min(count, len(points))))
    return [("gemmini", dict(zip(_SPACE, point, strict=True))) for point in picked]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="resnet50")
    parser.add_argument("--variants", type=int, default=100)
    parser.add_argument("--simulate", default="front", choices=("front", "all", "none"))
    parser.add_argument("--workers", type=int)
    parser.add_argument("--record", type=Path, help="keep results here, and resume from them")
    parser.add_argument("--output", type=Path, help="a folder for the CSV file and the plot")
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    workload = suite.load(arguments.model)
    calibration: Any = [workload.inputs(1) for _ in range(8)]
    before = os.times()
    result = eggfuse.explore(
        workload.model,
        calibration[0],
        variants(arguments.variants),
        precision="int8",
        calibration=calibration,
        simulate=arguments.simulate,
        workers=arguments.workers,
        record=arguments.record,
        progress=True,
    )
    print(result)
    print("Seconds:", ", ".join(f"{stage} {each:.1f}" for stage, each in result.seconds.items()))
    predicting = sum(each for stage, each in result.seconds.items() if stage != "simulate")
    print(f"{len(result.rows)} variants predicted in {predicting:.0f} s")
    own, workers = sum(os.times()[:2]) - sum(before[:2]), sum(x.cpu_seconds for x in result.rows)
    print(f"CPU seconds: {own:.0f} in this process, {workers:.0f} in the workers")
    checked = [row for row in result.rows if row.simulated_cycles]
    for name in ("cycles", "traffic_bytes") if checked else ():
        errors = [getattr(x, name) / getattr(x, f"simulated_{name}") - 1 for x in checked]
        print(f"{name}, error over {len(checked)} rows: {min(errors):+.1%} to {max(errors):+.1%}")
    if arguments.output:
        arguments.output.mkdir(parents=True, exist_ok=True)
        result.to_csv(arguments.output / "exploration.csv")
        result.plot(arguments.output / "exploration.svg")


if __name__ == "__main__":
    main()
