"""Measure what the search is worth: all rules, each family left out, and a greedy fixed order."""

import argparse
import contextlib
import functools
import os
from collections.abc import Sequence
from typing import Any

import torch

import eggfuse
from benchmarks import experts, greedy, method, suite
from eggfuse.frontends.torch.capture import capture
from eggfuse.rules import BUILTIN
from eggfuse.targets.cpu import Cpu

FAMILIES = ("algebra", "fusion", "layout", "merge", "im2col", "winograd")
ALL, GREEDY = "all", "greedy"
VARIANTS = (*FAMILIES, GREEDY)


def _load(name: str) -> tuple[Any, tuple[torch.Tensor, ...]]:
    if name in suite.SUITE:
        workload = suite.load(name)
        return workload.model, workload.inputs(1)
    torch.manual_seed(0)
    pair = experts.PAIRS[name]()
    return pair.written, tuple(map(torch.randn, pair.shapes))


def _compile(variant: str, program: Any, threads: int | None) -> Any:
    with greedy.instead_of_search() if variant == GREEDY else contextlib.nullcontext():
        disable = [variant] if variant in FAMILIES else []
        return eggfuse.optimize(program, threads=threads, disable=disable)


def _plan(fast: Any) -> object:
    return [
        (k.operators, k.result, k.layout, k.operand_layouts, k.method) for k in fast.report.kernels
    ]


def measure(name: str, variants: Sequence[str], threads: int | None, rounds: int) -> list[str]:
    """The time with all rules; then each variant's over that, or "=" for the same kernels."""
    model, inputs = _load(name)
    want, program = model(*inputs), capture(model, inputs, {}).program
    best = _compile(ALL, program, threads)
    applied = {rule.family for rule in (*BUILTIN, *Cpu.rules) if best.report.rules.get(rule.name)}
    calls = {ALL: functools.partial(best, *inputs)}
    for variant in (each for each in variants if each in applied or each == GREEDY):
        fast = _compile(variant, program, threads)
        if method.error(fast(*inputs), want) > method.ERROR_LIMIT:
            raise SystemExit(f"{name}, {variant}: the result is wrong")
        if _plan(fast) != _plan(best):
            calls[variant] = functools.partial(fast, *inputs)
    seconds = method.median_seconds(calls, rounds, block_seconds=0.1)
    ratios = [f"{seconds[each] / seconds[ALL]:.2f}" if each in calls else "=" for each in variants]
    return [f"{seconds[ALL] * 1e3:.3f}", *ratios]


def main() -> None:
    names = [*suite.SUITE, *experts.PAIRS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", default=names, choices=names)
    parser.add_argument("--variants", nargs="*", default=VARIANTS, choices=VARIANTS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    os.environ["EGGFUSE_DISABLE_CACHE"] = "1"  # it cannot tell the greedy order from the search
    torch.set_grad_enabled(False)
    variants = arguments.variants
    titles = [f"No {each}" if each in FAMILIES else "Greedy" for each in variants]
    print(method.processor())
    print(method.markdown(["Model", "All rules, ms", *titles], []))
    for name in arguments.models:
        row = [name, *measure(name, variants, arguments.threads, arguments.rounds)]
        print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
