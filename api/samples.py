"""The calls that a compile may run a graph on: the example, and the calibration data."""

import contextlib
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from eggfuse.egraph.graph import Graph
from eggfuse.egraph.term import Term
from eggfuse.runtime.errors import InputError
from eggfuse.runtime.types import Array

Values = dict[Term, Array]  # of the graph's inputs


class Samples(NamedTuple):
    """Most compiles need neither, so each is made when it is asked for."""

    example: Callable[[], Values]
    calibration: Callable[[], list[Values]]


def pieces_in(shapes: Sequence[Sequence[int]], graph: Graph) -> int:
    """A batch that holds a multiple of the example's rows is cut into batches like the example."""
    ratios = {
        shape[0] / rows if shape and isinstance(rows, int) and rows else 1
        for shape, term in zip(shapes, graph.inputs, strict=False)
        for rows in term.shape[:1] or [0]
    }
    count = ratios.pop() if len(ratios) == 1 else 1
    return 1 if count <= 1 or count % 1 else int(count)


def calibration_batch(graph: Graph, number: int, arrays: Sequence[Array]) -> Values:
    """A mask may hold minus infinity; ranges that it reaches are refused when they are seen."""
    values = dict(zip(graph.inputs, arrays, strict=True))
    with np.errstate(invalid="ignore"):
        if any(term.dtype.is_float and not (x < np.inf).all() for term, x in values.items()):
            raise InputError(f"calibration[{number}] is not finite")
    return values


def draws_undone() -> contextlib.AbstractContextManager[Any]:
    """A fallback may draw random numbers, which the user's own calls must not miss."""
    torch = sys.modules.get("torch")
    return torch.random.fork_rng([]) if torch else contextlib.nullcontext()
