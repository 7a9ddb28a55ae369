"""Finds, ahead of saving, sizes in range at which a model's graph is different."""

import itertools
import logging
from collections.abc import Callable, Iterator

from eggfuse.runtime import dims
from eggfuse.runtime.dims import Symbol
from eggfuse.runtime.errors import Error
from eggfuse.runtime.signature import Shapes, Signature, Sizes

_LOG = logging.getLogger("eggfuse")
_MOST_TRIES = 8
_MOST_CORNERS = 64
_LARGEST_POWER = 12


def fill(
    signature: Signature, is_covered: Callable[[Shapes], bool], cover: Callable[[Sizes], None]
) -> None:
    tries = 0
    for sizes in _probes(signature):
        shapes = tuple(tuple(dims.evaluate(x, sizes) for x in s) for _, s in signature.shapes)
        if is_covered(shapes):
            continue
        if (tries := tries + 1) > _MOST_TRIES:
            _LOG.warning("The saved model will refuse some sizes in range, such as %s", shapes)
            break
        try:
            cover(sizes)
        except Error as error:  # as when an image is smaller than a convolution's window
            _LOG.info("The saved model will refuse the shapes %s: %s", shapes, error)


def _probes(signature: Signature) -> Iterator[dict[Symbol, int]]:
    """The low corners of the range, where models differ most, and then each size on its own."""
    values: dict[Symbol, list[int]] = {}
    for size in signature.symbols:
        low, high = signature.ranges.get(size.name, (size.low, size.high))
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
