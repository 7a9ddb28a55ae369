"""The options of a compile, checked before any work is done."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from eggfuse import targets
from eggfuse.lower.target import Target
from eggfuse.rules import BUILTIN
from eggfuse.rules.rule import Numerics, Rule, Selection, select
from eggfuse.runtime.abi import MAX_THREADS
from eggfuse.runtime.errors import OptionError


@dataclass(frozen=True)
class Options:
    target: Target
    selection: Selection
    threads: int
    strict: bool
    dynamic_shapes: Any


def check_options(
    *,
    target: str | Target = "cpu",
    rules: Iterable[Rule] = (),
    disable: Iterable[str] = (),
    numerics: str = "rounding",
    precision: str | None = None,
    calibration: Any = None,
    dynamic_shapes: Any = None,
    threads: int | None = None,
    strict: bool = False,
) -> Options:
    machine = target if isinstance(target, Target) else targets.get(target)
    if precision is not None or calibration is not None:
        raise OptionError(
            f"Unknown precision {precision!r}. Known: None, which keeps the model's own types"
            " and takes no calibration."
        )
    if threads is None:
        threads = min(torch.get_num_threads(), MAX_THREADS)
    if type(threads) is not int or not 1 <= threads <= MAX_THREADS:
        raise OptionError(
            f"threads must be a whole number from 1 to {MAX_THREADS}, not {threads!r}"
        )
    added = [rules] if isinstance(rules, Rule) else list(rules)
    names = [disable] if isinstance(disable, str) else disable
    selection = select([*BUILTIN, *machine.rules, *added], names, Numerics.named(numerics))
    return Options(machine, selection, threads, bool(strict), dynamic_shapes)
