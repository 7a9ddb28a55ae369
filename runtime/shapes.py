"""Finds a program's sizes from the shapes of a call's arguments."""

from collections.abc import Sequence
from typing import Any, TypeVar

from eggfuse.runtime import dims
from eggfuse.runtime.dims import Dim, Shape, Symbol

Extent = TypeVar("Extent", int, Dim)


def solve(expected: Sequence[Shape], shapes: Sequence[Sequence[Extent]]) -> dict[Symbol, Extent]:
    """Finds each symbol from the first extent that is linear in it, plain symbols first."""
    pairs = [
        pair for ours in zip(expected, shapes, strict=True) for pair in zip(*ours, strict=False)
    ]
    sizes: dict[Symbol, Extent] = {}
    for dim, extent in sorted(
        pairs, key=lambda pair: (len(dims.symbols(pair[0])), not dims.as_symbol(pair[0]))
    ):
        if len(unknown := dims.symbols(dim) - sizes.keys()) == 1:
            (size,) = unknown
            rest = dims.substitute(dim, sizes)
            if isinstance(step := dims.coefficient(rest, size), int) and step:
                start: Any = dims.substitute(rest, {size: 0})  # an int, if the extents are
                sizes[size] = (extent - start) // step
    return sizes
