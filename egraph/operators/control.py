"""Loops and branches, which hold graphs that are optimized on their own; and measured sizes."""

from collections.abc import Sequence

import numpy as np

from eggfuse.egraph import interpreter
from eggfuse.egraph.graph import Region
from eggfuse.egraph.operators.declare import Typed, operator, require
from eggfuse.egraph.term import Role, Stage
from eggfuse.runtime import dims
from eggfuse.runtime.dims import Dim, Shape
from eggfuse.runtime.types import Array, DType, TensorType

_TRUTH = TensorType(DType.bool, ())
_SEVERAL = TensorType(DType.object, ())


def _run(region: Region, values: Sequence[Array], sizes: Sequence[int]) -> list[Array]:
    given = dict(zip(region.parameters, values, strict=True))
    return interpreter.run(region.graph, given, dict(zip(region.symbols, sizes, strict=True)))


def _loop(
    go: Array,
    *values: Array,
    regions: tuple[Region],
    types: Sequence[object],
    sizes: Sequence[int],
) -> list[Array]:
    carried = [np.array(each) for each in values[: len(types)]]
    while go:
        (go,) = _run(regions[0], [*carried, *values[len(types) :]], sizes)
    return carried


def _branch(
    condition: Array, *values: Array, regions: Sequence[Region], sizes: Sequence[int], **_: object
) -> list[Array]:
    return _run(regions[0 if condition else 1], values, sizes)


def _typed(
    condition: TensorType,
    operands: Sequence[TensorType],
    regions: Sequence[Region],
    types: Sequence[TensorType],
    sizes: Shape,
) -> Typed:
    require(condition == _TRUTH, "the condition must be one bool")
    for region in regions:
        require([x.type for x in region.parameters] == list(operands), "a body takes other types")
    return _SEVERAL, {"regions": tuple(regions), "types": tuple(types), "sizes": tuple(sizes)}


@operator(Role.CONTROL, None, meaning=_loop, stage=Stage.CALL)
def loop(
    go: TensorType,
    *operands: TensorType,
    regions: tuple[Region],
    types: Sequence[TensorType],
    sizes: Shape,
) -> Typed:
    """While `go`, runs a graph that updates the first operands, of `types`, and returns `go`."""
    require([x.type for x in regions[0].graph.outputs] == [_TRUTH], "a body must return one bool")
    for target, value in regions[0].graph.updates:
        require(target.type == value.type, f"a {target.type} becomes a {value.type}")
    return _typed(go, operands, regions, types, sizes)


@operator(Role.CONTROL, None, meaning=_branch, stage=Stage.CALL)
def branch(
    condition: TensorType,
    *operands: TensorType,
    regions: tuple[Region, Region],
    types: Sequence[TensorType],
    sizes: Shape,
) -> Typed:
    """The outputs, of `types`, of the first graph if the condition holds, or else the second's."""
    for region in regions:
        require([x.type for x in region.graph.outputs] == list(types), "the branches' types differ")
    return _typed(condition, operands, regions, types, sizes)


@operator(Role.CONTROL, 1, meaning=lambda several, place, **_: several[place], stage=Stage.CALL)
def result(several: TensorType, *, place: int, dtype: DType, shape: Shape) -> Typed:
    """One of the tensors that a loop or a branch gives."""
    require(several == _SEVERAL, "needs a loop or a branch")
    return TensorType(dtype, tuple(shape)), {"place": place, "dtype": dtype, "shape": tuple(shape)}


@operator(Role.CONTROL, 1, meaning=lambda count, size: None, stage=Stage.CALL)
def measure(count: TensorType, *, size: Dim) -> Typed:
    """An effect: `size`, a symbol, is `count` from here on. That must be in the symbol's range."""
    require(count == TensorType(DType.int64, ()), "the count must be one int64")
    require(dims.as_symbol(size) is not None, "the size must be a symbol")
    return _SEVERAL, {"size": size}
