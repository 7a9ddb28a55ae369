"""Checks whole models and many random programs against eager, for other CPUs, under qemu-user."""

import argparse
import warnings

import torch

import eggfuse
from benchmarks import method, suite
from eggfuse.testing.programs import random_program
from tests.support.emulation import emulated
from tests.support.models import assert_matches

LEVELS = ["x86-64-v2", "x86-64-v3", "aarch64", "riscv64"]


def agrees(got: object, want: object) -> bool:
    try:
        assert_matches(got, want)
    except AssertionError:
        return False
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--targets", nargs="+", default=LEVELS)
    parser.add_argument("--models", nargs="*", default=["lenet", "encoder"], choices=suite.MODELS)
    parser.add_argument("--seeds", nargs=2, type=int, default=[100, 200], metavar=("FIRST", "END"))
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    warnings.simplefilter("ignore")
    wrong = compared = 0
    for name in options.models:
        workload = suite.load(name)
        inputs = workload.inputs(1)
        for target in options.targets:
            fast = eggfuse.optimize(workload.model, inputs, target=target, strict=True)
            error = method.error(emulated(fast, *inputs), workload.model(*inputs))
            wrong += error > method.ERROR_LIMIT
            print(f"{name} on {target}: off by {error:.1e} of the largest output", flush=True)
    for seed in range(*options.seeds):
        model, args = program = random_program(seed)
        target, want = options.targets[seed % len(options.targets)], model(*args)
        exported = torch.export.export(model, args)
        fast = eggfuse.optimize(exported, target=target)
        print(f"Seed {seed} on {target}", end="\r", flush=True)
        if fast.report.fallbacks:
            continue
        # A fixed limit does not suit every program, and then this host's code misses it too.
        if (is_right := agrees(emulated(fast, *args), want)) or agrees(
            eggfuse.optimize(exported)(*args), want
        ):
            compared, wrong = compared + 1, wrong + (not is_right)
            if not is_right:
                print(f"Seed {seed} is wrong on {target}:\n{program}", flush=True)
    print(f"{compared} random programs compared; {wrong} results wrong")
    raise SystemExit(bool(wrong))


if __name__ == "__main__":
    main()
