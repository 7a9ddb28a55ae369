"""Compiles, ahead of saving, for sizes in range at which a model's graph is different."""

from collections.abc import Sequence

from eggfuse.deployment import gaps
from eggfuse.model.runner import Runner
from eggfuse.model.saving.source import Source
from eggfuse.runtime.errors import InputError
from eggfuse.runtime.signature import Shapes, Sizes


def runners(module: Source, seen: Sequence[Runner], probes: bool) -> list[Runner]:
    """Its own, those for the calls that `seen` were compiled for, and those that probing finds."""
    found = [module._runner]
    usual = module._runner.compiled.imported.argument_structure
    for each in seen:
        if each.compiled.imported.argument_structure == usual:
            found.append(
                module._covering(*each.arguments.examples(row_major=module._runner.is_row_major))
            )
    arguments = module._runner.arguments

    def cover(sizes: Sizes) -> None:
        runner = module._covering(*arguments.examples(sizes))
        if not (runner.compiled.report.fallbacks or runner.compiled.imported.needs_the_model):
            found.append(runner)

    if probes and module._recaptures:
        gaps.fill(arguments.signature, lambda x: any(_covers(each, x) for each in found), cover)
    return list(dict.fromkeys(found))


def _covers(runner: Runner, shapes: Shapes) -> bool:
    try:
        runner.arguments.sizes_at(shapes)
    except InputError:
        return False
    return True
