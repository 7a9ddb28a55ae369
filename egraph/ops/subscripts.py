"""`x[...]`, as PyTorch reads it."""

from collections.abc import Mapping
from typing import Any

from eggfuse.egraph.operators import indexing
from eggfuse.egraph.operators.declare import axis_of, require
from eggfuse.egraph.ops.pointwise import where
from eggfuse.egraph.ops.promotion import to
from eggfuse.egraph.ops.shapes import select, slice_axis, stack, unsqueeze
from eggfuse.egraph.patterns import is_variable
from eggfuse.egraph.term import Term
from eggfuse.runtime.dims import Dim
from eggfuse.runtime.types import DType


def getitem(x: Term, key: Any) -> Term:
    """Integers, slices, `None` and an ellipsis apply first; then lists and tensors of integers."""
    parts = key if isinstance(key, tuple) else (key,)
    ellipses = sum(part is Ellipsis for part in parts)
    require(ellipses <= 1, "an index can have only one ellipsis")
    if not x.is_pattern:
        taken = sum(part is not None for part in parts) - ellipses
        require(taken <= x.ndim, f"too many indices for {x.type}")
    axis, positions = 0, dict[int, Term]()
    for place, part in enumerate(parts):
        if part is Ellipsis:
            axis = -sum(later is not None for later in parts[place + 1 :])
        elif part is None:
            from_end = any(earlier is Ellipsis for earlier in parts[:place])
            x, axis = (unsqueeze(x, axis - 1), axis) if from_end else (unsqueeze(x, axis), axis + 1)
        elif isinstance(part, slice):
            step = 1 if part.step is None else part.step
            require(not isinstance(step, int) or step > 0, "a slice's step must be positive")
            if part != slice(None):
                x = slice_axis(x, axis, part.start, part.stop, step)
            axis += 1
        elif isinstance(part, list | tuple | bool | Term) and not is_variable(part):
            positions[axis_of(axis, x.ndim)] = _positions(part, x.shape[axis])
            axis += 1
        else:
            x, axis = select(x, axis, part), axis + (axis < 0)
    return picked(x, positions) if positions else x


def _positions(part: Any, extent: Dim) -> Term:
    if isinstance(part, list | tuple) and part:
        return stack([_positions(each, extent) for each in part])
    if type(part) is int:
        require(not isinstance(extent, int) or -extent <= part < extent, f"no element {part}")
        return to(part + extent if part < 0 else part, DType.int64)
    require(
        isinstance(part, Term) and part.dtype in (DType.int32, DType.int64),
        "an index must hold int32 or int64. A mask would make a size depend on values:"
        " write ops.where",
    )
    return from_the_front(to(part, DType.int64), extent)


def from_the_front(index: Term, extent: Dim) -> Term:
    return where(index < 0, index + extent, index)


def picked(x: Term, positions: Mapping[int, Term]) -> Term:
    """The elements at these int64 positions, by axis."""
    axes = list(positions)
    others = [axis for axis in range(x.ndim) if axis not in positions]
    found = indexing.gather(x.permute([*axes, *others]), *positions.values())
    if axes != list(range(axes[0], axes[-1] + 1)):
        return found
    # Adjacent indices leave their axes where they stood; separated ones put them first.
    rank, first = found.ndim - len(others), axes[0]
    order = [*range(rank, rank + first), *range(rank), *range(rank + first, found.ndim)]
    return found.permute(order)
