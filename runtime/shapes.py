"""Finds a program's sizes from the shapes of a call's arguments, and checks them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from eggfuse.runtime import dims
from eggfuse.runtime.dims import Dim, Shape, Symbol
from eggfuse.runtime.errors import InputError

MOST_REMEMBERED = 4096  # of the shapes that have passed the checks

Shapes = tuple[tuple[int, ...], ...]
Named = Sequence[tuple[str, Shape]]  # each argument's name and expected shape
Extent = TypeVar("Extent", int, Dim)


class Uncovered(InputError):
    """The sizes are in range, but the model does something else at them than what was captured."""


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


def sizes_of(
    expected: Named, shapes: Shapes, ranges: Mapping[str, tuple[float, float]]
) -> dict[Symbol, int]:
    """Raises unless the shapes agree, and each size is in the range that was asked for."""
    sizes = solve([shape for _, shape in expected], shapes)
    for (name, symbolic), shape in zip(expected, shapes, strict=True):
        wanted = tuple(dims.substitute(dim, sizes) for dim in symbolic)
        if tuple(shape) != wanted:
            raise InputError(
                f"Argument {name} has the wrong shape: expected {wanted}, got {tuple(shape)}"
            )
        for axis, dim in enumerate(symbolic):
            for size in dims.symbols(dim):
                low, high = ranges.get(size.name, (size.low, size.high))
                if not low <= sizes[size] <= high:
                    first = dims.evaluate(dim, {**sizes, size: int(max(low, 0))})
                    span = f"at least {first}"
                    if math.isfinite(high):
                        span = f"from {first} to {dims.evaluate(dim, {**sizes, size: int(high)})}"
                    raise InputError(
                        f"Argument {name} has shape {tuple(shape)}, which is out of range:"
                        f" dimension {axis} must be {span}"
                    )
    return sizes


def beyond_bounds(sizes: Mapping[Symbol, int]) -> list[str]:
    """The bounds of symbols that these sizes break, as assumptions."""
    return [f"{size.name} != {n}" for size, n in sizes.items() if not size.low <= n <= size.high]


def uncovered(expected: Named, sizes: Mapping[Symbol, int], assumption: str) -> Uncovered:
    shapes = ", ".join(f"{name}: [{', '.join(map(str, shape))}]" for name, shape in expected)
    values = ", ".join(f"{size.name} = {n}" for size, n in sizes.items())
    return Uncovered(
        f"The graph of ({shapes}) assumes that {assumption}, but this call has {values}"
    )
