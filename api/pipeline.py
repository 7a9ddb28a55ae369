"""The stages of a compile, in order."""

import hashlib
import itertools
import sys
import traceback
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from eggfuse.cache import cached
from eggfuse.custom_costs import with_custom_costs
from eggfuse.extract.plan import Plan
from eggfuse.frontends.torch.boundary import Imported, import_program
from eggfuse.frontends.torch.capture import capture
from eggfuse.frontends.torch.tensors import to_array
from eggfuse.lower.target import Lowered
from eggfuse.options import Options
from eggfuse.precision.narrowing import narrow
from eggfuse.precision.quantising import (
    InPrecision,
    example_values,
    fix_zero_points,
    lower_precision,
)
from eggfuse.progress import Progress, rare_collections, with_roomy_stack
from eggfuse.report.summary import Report, fallbacks_in, make_report, with_settling
from eggfuse.runtime.errors import UnsupportedError
from eggfuse.runtime.modes import default_modes
from eggfuse.search import cheapest, saturations


@dataclass(frozen=True)
class Compiled:
    imported: Imported
    plan: Plan
    lowered: Lowered
    report: Report
    is_baked: bool = False  # the program depends on the weights' values
    source: object = None  # stands for the graph that was imported, and for its weights


@with_roomy_stack
def compile_model(
    model: Any,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    options: Options,
    progress: Progress,
    known: Iterable[Compiled] = (),
) -> Compiled:
    """If one that is `known` has the same graph on the same tensors, its code is used again."""
    with rare_collections(), default_modes():
        imported, example = import_model(model, args, kwargs, options, progress)
        source = _identity(imported) if imported.guards else None
        for each in known:
            if source and each.source == source:
                made = {x: getattr(each.imported, x) for x in ("graph", "weights", "followed")}
                return replace(each, imported=replace(imported, **made))
        imported, is_baked = fix_zero_points(imported)
        imported, quantised, settling = in_precision(model, imported, example, options, progress)
        # What is left to do is the same at any precision.
        rest = replace(options, precision=None)
        plan, lowered, report = cached(
            imported.graph, rest, progress, lambda: compile_graph(imported, example, rest, progress)
        )
    announce_fallbacks(plan, options.strict)
    report = replace(
        report, compile_seconds=progress.seconds, device=lowered.device, quantised=quantised
    )
    report = with_settling(report, settling, options.selection.rules)
    is_baked |= settling.read_weights or (bool(quantised) and options.calibration is not None)
    return Compiled(imported, plan, lowered, report, is_baked, source)


def import_model(
    model: Any,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    options: Options,
    progress: Progress,
) -> tuple[Imported, Any]:
    """The model, and its example's arguments and keywords."""
    if isinstance(model, Imported):  # as an ONNX model already is
        return model, (args, kwargs)
    with progress.stage("capture"):
        captured = capture(model, args, kwargs, options.dynamic_shapes)
    with progress.stage("import"):
        imported = import_program(captured, options.state, options.runs_alone)
    return imported, (args, kwargs) if args or kwargs else captured.example_inputs


def _identity(imported: Imported) -> object:
    """A constant that the model makes as it runs is a new tensor in every capture."""
    followed = imported.followed
    weights = [
        (
            term,
            x.stride(),
            id(followed[term])
            if term in followed
            else hashlib.sha256(to_array(x).tobytes()).digest(),
        )
        for term, x in imported.weights.items()
    ]
    return replace(imported.graph, origins={}), weights


def in_precision(
    model: Any, imported: Imported, example: Any, options: Options, progress: Progress
) -> InPrecision:
    if options.target.int8:
        with progress.stage("quantise"):
            return lower_precision(model, imported, options)
    if options.precision:
        return narrow(model, imported, example, options, progress)
    return InPrecision(imported)


def compile_graph(
    imported: Imported, example: Any, options: Options, progress: Progress
) -> tuple[Plan, Lowered, Report]:
    """The stages that the disk cache can stand in for."""
    rules, target = options.selection.rules, options.target
    with progress.stage("saturate"):
        searches = saturations(imported.graph, rules, target)
    backend = target.backend(imported.graph, options.threads)
    with progress.stage("extract"):
        saturation, plan = cheapest(searches, with_custom_costs(backend, rules))
    if options.tuning_seconds:
        # A fallback may draw random numbers, which the user's own calls must not miss.
        with progress.stage("tune"), torch.random.fork_rng([]):
            plan, lowered = target.tune(
                saturation.alternatives,
                options.threads,
                example_values(imported, example),
                options.tuning_seconds,
                progress.advance,
            )
    else:
        with progress.stage("lower"):
            lowered = backend.lower(plan)
    return plan, lowered, make_report(options, saturation, plan, lowered, progress.seconds)


def announce_fallbacks(plan: Plan, strict: bool) -> None:
    # A rule may have removed one of the model's; one that a rule brought in was asked for.
    kept = {s.kernel.body.attrs["call"].operator for s in plan.steps if s.kernel.is_fallback}
    fallbacks = [each for each in fallbacks_in(plan.graph) if each.operator in kept]
    if not fallbacks:
        return
    if strict:
        raise UnsupportedError(
            f"Cannot compile {fallbacks[0]}. Pass strict=False to let PyTorch run it."
        )
    names = ", ".join(dict.fromkeys(each.operator for each in fallbacks))
    message = f"PyTorch will run {names}, which eggfuse cannot compile. See report.fallbacks."
    callers = (
        each.f_globals.get("__name__", "") for each, _ in traceback.walk_stack(sys._getframe())
    )
    ours = itertools.takewhile(lambda name: name.startswith("eggfuse."), callers)
    warnings.warn(message, stacklevel=len(list(ours)) + 1)
