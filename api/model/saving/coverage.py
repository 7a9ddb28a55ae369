"""Compiles, ahead of saving, for sizes in range at which a model's graph is different."""

import itertools
import logging
from collections.abc import Iterator, Sequence

from eggfuse.model.runner import Runner
from eggfuse.model.saving.source import Source
from eggfuse.runtime import dims
from eggfuse.runtime.dims import Symbol
from eggfuse.runtime.errors import Error, InputError
from eggfuse.runtime.signature import Shapes

_LOG = logging.getLogger("eggfuse")
_MOST_TRIES = 8
_MOST_CORNERS = 64
_LARGEST_POWER = 12


def runners(module: Source, seen: Sequence[Runner]) -> list[Runner]:
    """Its own, those for the calls that `seen` were compiled for, and those that probing finds."""
    found = [module._runner]
    usual = module._runner.compiled.imported.argument_structure
    for each in seen:
        if each.compiled.imported.argument_structure == usual:
            found.append(
                module._covering(*each.arguments.examples(row_major=module._runner.is_row_major))
            )
    tries, arguments = 0, module._runner.arguments
    for sizes in _probes(module._runner):
        shapes = tuple(
            tuple(dims.evaluate(x, sizes) for x in s) for _, s in arguments.signature.shapes
        )
        if not module._recaptures or any(_covers(each, shapes) for each in found):
            continue
        if (tries := tries + 1) > _MOST_TRIES:
            _LOG.warning("The saved model will refuse some sizes in range, such as %s", shapes)
            break
        try:
            runner = module._covering(*arguments.examples(sizes))
        except Error as error:  # as when an image is smaller than a convolution's window
            _LOG.info("The saved model will refuse the shapes %s: %s", shapes, error)
        else:
            compiled = runner.compiled
            found += (
                [] if compiled.report.fallbacks or compiled.imported.needs_the_model else [runner]
            )
    return list(dict.fromkeys(found))


def _covers(runner: Runner, shapes: Shapes) -> bool:
    try:
        runner.arguments.sizes_at(shapes)
    except InputError:
        return False
    return True


def _probes(runner: Runner) -> Iterator[dict[Symbol, int]]:
    """The low corners of the range, where models differ most, and then each size on its own."""
    imported = runner.compiled.imported
    values: dict[Symbol, list[int]] = {}
    for size in runner.arguments.signature.symbols:
        low, high = imported.ranges.get(size.name, (size.low, size.high))
        low, high = int(max(low, 1)), int(min(high, 2**_LARGEST_POWER))
        powers = (2**power for power in range(_LARGEST_POWER))
        usual = (high, low + 1, low + 2, size.example + 1, *powers)
        values[size] = [low, *(each for each in usual if low <= each <= high)]
    corners = itertools.product(*[(size.example, some[0]) for size, some in values.items()])
    for corner in itertools.islice(corners, _MOST_CORNERS):
        yield dict(zip(values, corner, strict=True))
    for size, some in values.items():
        for value in some:
            yield {other: other.example for other in values} | {size: value}
