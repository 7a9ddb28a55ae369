"""Compiles, ahead of saving, for sizes in range at which a model's graph is different."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from eggfuse.runner import Runner
from eggfuse.runtime.dims import Symbol
from eggfuse.runtime.errors import Error

if TYPE_CHECKING:
    from eggfuse.module import Optimized

_LOG = logging.getLogger("eggfuse")
_MOST_TRIES = 8
_MOST_CORNERS = 64
_LARGEST_POWER = 12


def runners(module: Optimized, seen: Sequence[Runner]) -> list[Runner]:
    """Its own, those for the calls that `seen` were compiled for, and those that probing finds."""
    found = [module._runner]
    for call in (each.examples() for each in seen):
        found.append(module._covering(*call)._current(*call))
    tries = 0
    for sizes in _probes(module._runner):
        shapes = module._runner.arguments.shapes_at(sizes)
        if not module._recaptures or any(each.arguments.covers(shapes) for each in found):
            continue
        if (tries := tries + 1) > _MOST_TRIES:
            _LOG.warning("The saved model will refuse some sizes in range, such as %s", shapes)
            break
        call = module._runner.examples(sizes)
        try:
            runner = module._covering(*call)._current(*call)
        except Error as error:  # as when an image is smaller than a convolution's window
            _LOG.info("The saved model will refuse the shapes %s: %s", shapes, error)
        else:
            found += [] if runner.compiled.report.fallbacks else [runner]
    return list(dict.fromkeys(found))


def _probes(runner: Runner) -> Iterator[dict[Symbol, int]]:
    """The low corners of the range, where models differ most, and then each size on its own."""
    imported = runner.compiled.imported
    values: dict[Symbol, list[int]] = {}
    for size in runner.arguments.symbols:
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
