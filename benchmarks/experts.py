"""Measure programs as people write them: pairs against an expert's form, streams against a matmul.

python -m benchmarks.experts [--file programs.py] [--programs NAME...] [--rounds 0]
"""

import argparse
import functools
import runpy
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

import eggfuse
from benchmarks import method, programs
from benchmarks.programs import Pair, Stream
from eggfuse.runtime import dims
from eggfuse.runtime.frame import stack_up
from eggfuse.runtime.program import Home, Program

MOST_TIME = 1.25  # of the written form, over the expert's
MOST_MEMORY = 0.1  # that a call adds, over the inner tensor
LEAST_SPEED = 0.5  # in multiply-adds a second, over a plain matmul's

Maker = Callable[[], Pair | Stream]


class WrongResult(Exception):
    pass


class Row(NamedTuple):
    cells: list[str]
    meets_goals: bool


def read(files: Sequence[Path]) -> tuple[dict[str, Maker], dict[str, Maker]]:
    """The pairs and the streams of these files, by name."""

    def seeded(kind: Any, make: Callable[[], Iterable[Any]]) -> Pair | Stream:
        torch.manual_seed(0)
        return kind(*make())

    modules = [runpy.run_path(str(file)) for file in files]
    pairs, streams = (
        {
            make.__name__: functools.partial(seeded, kind, make)
            for module in modules
            for make in module.get(listed, ())
        }
        for kind, listed in ((Pair, "PAIRS"), (Stream, "STREAMS"))
    )
    return pairs, streams


def add_file_option(parser: argparse.ArgumentParser) -> None:
    own = [Path(programs.__file__)]
    about = "files of programs, in the form of benchmarks/programs.py"
    parser.add_argument("--file", nargs="+", type=Path, default=own, help=about)


def check(got: Any, want: Any) -> None:
    """Indices may differ at a near tie, so their error is the share of them that do."""
    ours, theirs = ([x] if isinstance(x, torch.Tensor) else x for x in (got, want))
    for result, wanted in zip(ours, theirs, strict=True):
        if wanted.is_floating_point() or result.shape != wanted.shape:
            error = method.error(result, wanted)
        else:
            error = float((result != wanted).double().mean())
        if error > method.ERROR_LIMIT:
            raise WrongResult(f"the result is wrong by {error:.0e}")


def planned_bytes(program: Program) -> int:
    """What a call needs beyond its inputs and weights: the arena, scratch memory and results."""
    _, arena = stack_up(program, dims.example, lambda ends: max(ends, default=0))
    scratch = max(map(dims.example, program.scratch_bytes), default=0) * program.threads
    results = (program.buffers[place].type.bytes for place in program.at_home(Home.OUTPUT))
    return arena + scratch + sum(map(dims.example, results))


def _eager(program: Pair | Stream) -> Any:
    """The second call's result: MKL's first `sqrt` or `exp` on several threads can be inexact."""
    return [program.written(*program.inputs) for _ in range(2)][-1]


def _seconds(calls: dict[str, Any], fasts: dict[str, Any], rounds: int) -> dict[str, float]:
    """With no rounds, the predicted times."""
    if not rounds:
        return {name: fast.report.predicted_seconds for name, fast in fasts.items()}
    return method.median_seconds(calls, rounds, block_seconds=0.1)


def measure_pair(pair: Pair, threads: int | None, rounds: int) -> Row:
    want = _eager(pair)
    forms = {"written": pair.written, "expert": pair.expert}
    fasts = {name: eggfuse.optimize(x, pair.inputs, threads=threads) for name, x in forms.items()}
    calls = {name: functools.partial(fast, *pair.inputs) for name, fast in fasts.items()}
    for call in calls.values():
        check(call(), want)
    written, expert = _seconds(calls, fasts, rounds).values()
    predicted = fasts["written"].report.predicted_seconds / fasts["expert"].report.predicted_seconds
    ratios = (f"{each:.2f}" for each in (written / expert, predicted))
    cells = [f"{written * 1e3:.3f}", f"{expert * 1e3:.3f}", *ratios]
    return Row(cells, written <= MOST_TIME * expert)


def measure_stream(stream: Stream, threads: int | None, rounds: int) -> Row:
    want = _eager(stream)
    fast = eggfuse.optimize(stream.written, stream.inputs, threads=threads)
    # The first call, since a program keeps its working memory for the next.
    method.release_free_memory()
    with method.usage() as used:
        got = fast(*stream.inputs)
    check(got, want)
    planned = planned_bytes(fast._runner.executable.program)
    shares = [each / 1e6 / stream.megabytes for each in (used.peak_bytes, planned)]

    side = max(round(stream.multiply_adds ** (1 / 3) / 64), 1) * 64
    square = torch.randn(side, side), torch.randn(side, side)
    plain = eggfuse.optimize(lambda a, b: a @ b, square, threads=threads)
    check(plain(*square), torch.mm(*square))
    calls = {
        "written": functools.partial(fast, *stream.inputs),
        "plain": functools.partial(plain, *square),
        "eager": functools.partial(torch.mm, *square),
    }
    written, *matmuls = _seconds(calls, {"written": fast, "plain": plain}, rounds).values()
    matmul = min(matmuls) * stream.multiply_adds / side**3  # by whichever is faster at it
    predicted = fast.report.predicted_seconds
    cells = [f"{used.peak_bytes / 1e6:.1f}", *(f"{share:.3f}" for share in shares)]
    cells += [f"{each * 1e3:.1f}" for each in (written, predicted, matmul)]
    is_met = max(shares) < MOST_MEMORY and matmul >= LEAST_SPEED * written
    return Row([*cells, f"{matmul / written:.2f}"], is_met)


_PAIR_TITLES = ("Pair", "Written, ms", "Expert's, ms", "Ratio", "Predicted ratio")
_STREAM_TITLES = (
    *("Stream", "Added, MB", "Of the inner tensor", "As planned"),
    *("Time, ms", "Predicted, ms", "Matmul, ms", "Speed"),
)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_file_option(parser)
    parser.add_argument("--programs", nargs="+", help='names, "pairs" or "streams"')
    parser.add_argument("--rounds", type=int, default=5, help="with 0, times are predicted")
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args(argv)
    pairs, streams = read(arguments.file)
    wanted = set(arguments.programs or ("pairs", "streams"))
    if unknown := wanted - {*pairs, *streams, "pairs", "streams"}:
        parser.error(f"no program is called {', '.join(sorted(unknown))}")
    if arguments.threads:
        torch.set_num_threads(arguments.threads)
    print(method.processor() + "; all times are predicted" * (not arguments.rounds))
    wrong = []
    for kind, makers, measure, titles in (
        ("pairs", pairs, measure_pair, _PAIR_TITLES),
        ("streams", streams, measure_stream, _STREAM_TITLES),
    ):
        names = [name for name in makers if wanted & {name, kind}]
        if names:
            print("\n" + method.markdown([*titles, "Goals"], []))
        for name in names:
            try:
                with torch.no_grad():
                    cells, is_met = measure(makers[name](), arguments.threads, arguments.rounds)
                cells.append("met" if is_met else "missed")
            except WrongResult as error:
                cells = ["-"] * (len(titles) - 1) + [str(error)]
                wrong.append(name)
            print(f"| {' | '.join([name, *cells])} |", flush=True)
    if wrong:
        raise SystemExit(f"Wrong results: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
