"""The stages of a compile, in order."""

import contextlib
import gc
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from eggfuse.egraph.boundary import Imported, import_program
from eggfuse.egraph.capture import capture
from eggfuse.extract.choose import extract
from eggfuse.lower.target import Lowered
from eggfuse.options import Options
from eggfuse.progress import Progress
from eggfuse.report import Fallback, Report, fallbacks_in, make_report
from eggfuse.rules.saturate import saturate
from eggfuse.runtime.errors import UnsupportedError


@dataclass(frozen=True)
class Compiled:
    imported: Imported
    lowered: Lowered
    report: Report


def compile_model(
    model: Any,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    options: Options,
    progress: Progress,
) -> Compiled:
    with _rare_collections():
        with progress.stage("capture"):
            program = capture(model, args, kwargs, options.dynamic_shapes)
        with progress.stage("import"):
            imported = import_program(program)
            _announce(fallbacks_in(imported.graph), options.strict)
        with progress.stage("saturate"):
            saturation = saturate(imported.graph, options.selection.rules)
        backend = options.target.backend(imported.graph, options.threads)
        with progress.stage("extract"):
            plan = extract(saturation.alternatives, backend)
        with progress.stage("lower"):
            lowered = backend.lower(plan)
    return Compiled(
        imported, lowered, make_report(options, saturation, plan, lowered, progress.seconds)
    )


@contextlib.contextmanager
def _rare_collections() -> Iterator[None]:
    """A compile makes millions of small objects, and each full collection walks all of torch's."""
    thresholds = gc.get_threshold()
    gc.set_threshold(max(thresholds[0], 200_000) if thresholds[0] else 0, *thresholds[1:])
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def _announce(fallbacks: tuple[Fallback, ...], strict: bool) -> None:
    if not fallbacks:
        return
    if strict:
        raise UnsupportedError(
            f"Cannot compile {fallbacks[0]}. Pass strict=False to let PyTorch run it."
        )
    names = ", ".join(dict.fromkeys(each.operator for each in fallbacks))
    message = f"PyTorch will run {names}, which eggfuse cannot compile. See report.fallbacks."
    warnings.warn(message, stacklevel=6)  # the caller of optimize
