"""Operators whose elements are made in turn, not each by a formula: scans, sorting and scatter."""

from typing import Any

import numpy as np

from eggfuse.egraph.operators.declare import (
    Typed,
    axis_of,
    common_dtype,
    computable,
    operator,
    require,
    with_extent,
)
from eggfuse.egraph.operators.reductions import COMBINE
from eggfuse.egraph.term import Role
from eggfuse.runtime import capacity, dims
from eggfuse.runtime.dims import Dim
from eggfuse.runtime.types import Array, DType, TensorType

_UFUNCS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "any": np.logical_or,
    "all": np.logical_and,
}


def _require_kind(kind: str, *operands: TensorType) -> None:
    require(kind in COMBINE, f"no reduction {kind!r}")
    dtype = computable(*operands)
    require((dtype is DType.bool) == (kind in ("any", "all")), f"{kind} is not defined on {dtype}")


def _scan(x: Array, kind: str, axis: int) -> Array:
    wide = np.float64 if x.dtype.kind == "f" else x.dtype
    return _UFUNCS[kind].accumulate(x, axis, wide).astype(x.dtype)


@operator(Role.WHOLE, 1, meaning=_scan)
def scan(x: TensorType, *, kind: str, axis: int) -> Typed:
    """The reduction of every prefix. Floats accumulate in float64, as in PyTorch."""
    _require_kind(kind, x)
    return x, {"kind": kind, "axis": axis_of(axis, len(x.shape))}


def _argsort(x: Array, descending: bool, count: int) -> Array:
    if descending:  # sorted backwards and read backwards, ties keep their order
        order = x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")[..., ::-1]
    else:
        order = np.argsort(x, kind="stable")
    return np.asarray(order[..., :count], np.int64)


@operator(Role.WHOLE, 1, meaning=_argsort)
def argsort(x: TensorType, *, descending: bool, count: Dim) -> Typed:
    """Where the first `count` of each row come from, in a stable sort in which NaN is largest."""
    computable(x)
    require(len(x.shape) > 0, "needs an axis")
    is_checked = capacity.measured_in(count, x.shape[-1])  # in each call: its example is made up
    in_range = is_checked or 0 <= dims.example(count) <= dims.example(x.shape[-1])
    require(bool(in_range), "the count is out of range")
    result = TensorType(DType.int64, (*x.shape[:-1], count))
    return result, {"descending": bool(descending), "count": count}


def _scatter(x: Array, index: Array, updates: Array, kind: str, axis: int) -> Array:
    places: list[Any] = list(np.indices(updates.shape))
    places[axis] = index[places[axis]] if index.ndim == 1 else index
    inside = (places[axis] >= 0) & (places[axis] < x.shape[axis])
    result, chosen = np.array(x), tuple(each[inside] for each in places)
    if kind == "set":
        result[chosen] = updates[inside]
    else:
        _UFUNCS[kind].at(result, chosen, updates[inside])
    return result


@operator(Role.WHOLE, 3, meaning=_scatter)
def scatter(
    x: TensorType, index: TensorType, updates: TensorType, *, kind: str, axis: int
) -> Typed:
    """`x`, with each update in turn set at, or reduced into, the place along `axis` in `index`.

    There is an index for each update, or one for each of their slices along `axis`. An update
    whose index is out of range is dropped: the graph's checks raise errors. A sum of float32 may be
    kept in float64.
    """
    axis = axis_of(axis, len(x.shape))
    if (kind, x.dtype, updates.dtype) != ("sum", DType.float64, DType.float32):
        common_dtype(x, updates)
    if kind != "set":
        _require_kind(kind, x)
    require(len(updates.shape) == len(x.shape), "the ranks differ")
    require(updates.shape == with_extent(x.shape, axis, updates.shape[axis]), "the shapes differ")
    require(index.dtype is DType.int64, "indices must be int64")
    require(index.shape in (updates.shape, (updates.shape[axis],)), "the index does not fit")
    return x, {"kind": kind, "axis": axis}
