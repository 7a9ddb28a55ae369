"""Measure what the search is worth: all rules, each family left out, and a greedy fixed order.

python -m benchmarks.ablation [--models NAME...] [--variants NAME...] [--file programs.py]
"""

import argparse
import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from benchmarks import experts, greedy, method, suite
from eggfuse.frontends.torch.boundary import Imported, import_program
from eggfuse.frontends.torch.capture import capture
from eggfuse.model.runner import Runner
from eggfuse.options import check_options
from eggfuse.pipeline import Compiled, compile_graph
from eggfuse.progress import Progress, rare_collections, with_roomy_stack
from eggfuse.rules import BUILTIN
from eggfuse.targets.cpu import Cpu

FAMILIES = ("algebra", "fusion", "layout", "merge", "im2col", "winograd")
ALL, GREEDY = "all", "greedy"
VARIANTS = (*FAMILIES, GREEDY)


@with_roomy_stack
def compile_variant(variant: str, imported: Imported, threads: int | None) -> Compiled:
    """By the stages below the disk cache and below `optimize`'s sharing of code.

    Nothing that is made here is kept anywhere, so no variant can be handed another's program.
    """
    options = check_options(threads=threads, disable=[variant] * (variant in FAMILIES))
    with rare_collections():
        if variant == GREEDY:
            rules = options.selection.rules
            costs = options.target.backend(imported.graph, options.threads)
            imported = replace(imported, graph=greedy.rewritten(imported.graph, rules, costs))
            selection = replace(options.selection, rules=tuple(greedy.placing(rules)))
            options = replace(options, selection=selection)
        return Compiled(imported, *compile_graph(imported, None, options, Progress()))


def is_same(a: Compiled, b: Compiled) -> bool:
    """Whether they run the same code in the same order."""
    ours, theirs = a.lowered.program, b.lowered.program
    return (ours.code, ours.steps) == (theirs.code, theirs.steps)


def measure(
    model: Any, inputs: tuple[Any, ...], variants: Sequence[str], threads: int | None, rounds: int
) -> list[str]:
    """The time with all rules; then each variant's over that, or "=" for the same program."""
    want, imported = model(*inputs), import_program(capture(model, inputs, {}))
    best = compile_variant(ALL, imported, threads)
    families = {rule.family for rule in (*BUILTIN, *Cpu.rules) if best.report.rules.get(rule.name)}
    programs = {ALL: best}
    for variant in (each for each in variants if each in families or each == GREEDY):
        if not is_same(compiled := compile_variant(variant, imported, threads), best):
            programs[variant] = compiled
    calls = {
        name: functools.partial(Runner(compiled, None, None), inputs, {})
        for name, compiled in programs.items()
    }
    for call in calls.values():
        experts.check(call(), want)
    seconds = {name: compiled.plan.seconds for name, compiled in programs.items()}
    if rounds:
        seconds = method.median_seconds(calls, rounds, block_seconds=0.1)
    ratios = [f"{seconds[each] / seconds[ALL]:.2f}" if each in calls else "=" for each in variants]
    return [f"{seconds[ALL] * 1e3:.3f}", *ratios]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    experts.add_file_option(parser)
    parser.add_argument("--models", nargs="+", help='names, "suite", "pairs" or "streams"')
    parser.add_argument("--variants", nargs="+", default=VARIANTS, choices=VARIANTS)
    parser.add_argument("--rounds", type=int, default=5, help="with 0, times are predicted")
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args(argv)
    pairs, streams = experts.read(arguments.file)
    groups = {"suite": suite.SUITE, "pairs": pairs, "streams": streams}
    names = [name for each in arguments.models or groups for name in groups.get(each, [each])]
    if unknown := set(names) - {*suite.MODELS, *pairs, *streams}:
        parser.error(f"no model is called {', '.join(sorted(unknown))}")
    titles = [f"No {each}" if each in FAMILIES else "Greedy" for each in arguments.variants]
    print(method.processor() + "; all times are predicted" * (not arguments.rounds))
    print(method.markdown(["Model", "All rules, ms", *titles], []))
    for name in names:
        if make := (pairs | streams).get(name):
            program = make()
            model, inputs = program.written, tuple(program.inputs)
        else:
            workload = suite.load(name)
            model, inputs = workload.model, workload.inputs(1)
        with torch.no_grad():
            cells = measure(model, inputs, arguments.variants, arguments.threads, arguments.rounds)
        print(f"| {' | '.join([name, *cells])} |", flush=True)


if __name__ == "__main__":
    main()
