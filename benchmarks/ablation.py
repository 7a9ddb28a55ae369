"""Measure what the search is worth: all rules, each family left out, and a greedy fixed order."""

import argparse
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch

import eggfuse
from benchmarks import experts, greedy, method, suite

FAMILIES = ("algebra", "fusion", "layout", "merge", "im2col", "winograd")
ALL = "All rules"


def _load(name: str) -> tuple[Any, tuple[torch.Tensor, ...]]:
    if name in suite.SUITE:
        workload = suite.load(name)
        return workload.model, workload.inputs(1)
    torch.manual_seed(0)
    pair = experts.PAIRS[name]()
    return pair.written, tuple(map(torch.randn, pair.shapes))


def _variants(compile: Callable[..., Any]) -> Iterator[tuple[str, Any]]:
    yield ALL, compile()
    for family in FAMILIES:
        yield f"No {family}", compile(disable=[family])
    with greedy.instead_of_search():
        yield "Greedy", compile()


def _plan(fast: Any) -> object:
    return [
        (k.operators, k.result, k.layout, k.operand_layouts, k.method) for k in fast.report.kernels
    ]


def measure(name: str, threads: int | None, rounds: int) -> dict[str, str]:
    """Each variant's time over that of all rules, or "=" where the two run the same kernels."""
    model, inputs = _load(name)
    want = model(*inputs)
    variants = _variants(functools.partial(eggfuse.optimize, model, inputs, threads=threads))
    _, best = next(variants)
    row, times = {}, []
    for title, fast in variants:
        if method.error(fast(*inputs), want) > method.ERROR_LIMIT:
            raise SystemExit(f"{name}, {title}: the result is wrong")
        row[title] = "="
        if _plan(fast) != _plan(best):
            calls = {ALL: functools.partial(best, *inputs), title: functools.partial(fast, *inputs)}
            seconds = method.median_seconds(calls, rounds, block_seconds=0.1)
            row[title] = f"{seconds[title] / seconds[ALL]:.2f}"
            times.append(seconds[ALL])
    return {f"{ALL}, ms": f"{min(times) * 1e3:.3f}" if times else "", **row}


def main() -> None:
    names = [*suite.SUITE, *experts.PAIRS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", default=names, choices=names)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    os.environ["EGGFUSE_CACHE"] = "off"  # it cannot tell the greedy order from the search
    torch.set_grad_enabled(False)
    rows = {name: measure(name, arguments.threads, arguments.rounds) for name in arguments.models}
    header = ["Model", *next(iter(rows.values()))]
    print(method.processor())
    print(method.markdown(header, [[name, *row.values()] for name, row in rows.items()]))


if __name__ == "__main__":
    main()
