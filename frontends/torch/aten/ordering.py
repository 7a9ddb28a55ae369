"""ATen's scans, sorts and searches."""

import functools
import math
from typing import Any

from eggfuse.egraph import ops
from eggfuse.egraph.operators import indexing, ordering
from eggfuse.egraph.ops.bisection import bisected
from eggfuse.egraph.ops.promotion import arithmetic_dtype, promoted, result_dtype
from eggfuse.egraph.ops.shapes import coordinate
from eggfuse.egraph.term import Term
from eggfuse.frontends.torch.aten.table import AtenCall, as_in_ops, same_as, translates
from eggfuse.runtime import capacity, dims
from eggfuse.runtime.dims import Dim
from eggfuse.runtime.types import DType

as_in_ops("cumprod cumsum")


def _running_extreme(kind: str, x: Term, dim: int) -> tuple[Term, Term]:
    """Of equal elements, and of NaNs, the latest is the one whose place is given."""
    if not x.shape:
        return x, ops.full((), 0)
    values = promoted(lambda x: ordering.scan(x, kind=kind, axis=dim), x)
    places = ops.where(x.eq(values) | x.isnan(), coordinate(x.shape, dim), 0)
    return values, ordering.scan(places, kind="max", axis=dim)


same_as(functools.partial(_running_extreme, "max"), "cummax")
same_as(functools.partial(_running_extreme, "min"), "cummin")


def _sorted(
    x: Term, dim: int = -1, descending: bool = False, count: Dim | None = None, **_: Any
) -> tuple[Term, Term]:
    """The first `count` values and their places. Always stable, which PyTorch always allows."""
    if not x.shape:
        return x, ops.full((), 0)
    rows = x.to(arithmetic_dtype(x.dtype)).movedim(dim, -1)
    count = x.shape[dim] if count is None else count
    places = ordering.argsort(rows, descending=descending, count=count).movedim(-1, dim)
    return x.gather(dim, places), places


same_as(_sorted, "sort.default", "sort.stable")
same_as(lambda x, k, dim, largest, _: _sorted(x, dim, largest, k), "topk")


def _ranked(call: AtenCall, x: Term, dim: int, rank: Term) -> list[Term]:
    """The value and the place of the element that has `rank` others before it in its row."""
    pair = _sorted(x, dim)
    if x.shape:
        wanted = rank.expand([1 if a == dim % x.ndim else n for a, n in enumerate(x.shape)])
        pair = pair[0].gather(dim, wanted), pair[1].gather(dim, wanted)
    return [each.reshape(call.result.shape) for each in pair]


@translates("kthvalue")
def _kthvalue(call: AtenCall, x: Term, k: int, dim: int, _: bool) -> list[Term]:
    return _ranked(call, x, dim, ops.full((), k - 1))


def _median(skips_nan: bool, call: AtenCall, x: Term, dim: int | None = None, *_: Any) -> Any:
    """The lower of two middle elements; or else the first NaN, which sorts after the numbers."""
    if dim is None:
        if 0 in x.shape:
            raise NotImplementedError("it is empty")
        middle = _median(skips_nan, call, x.reshape(x.type.elements), 0)[0]
        if not capacity.measured_in(count := x.type.elements):
            return middle
        least = -(2 ** (8 * x.dtype.size - 1)) * (x.dtype.size > 2)  # what eager makes of NaN
        nothing = math.nan if x.dtype.is_float else least
        return middle.where(ops.to(count, DType.int64) > 0, nothing)
    numbers = x.eq(x).sum(dim, True)
    middle = (numbers - 1).maximum(0) // 2
    length = x.shape[dim] if x.shape else 1
    return _ranked(call, x, dim, middle if skips_nan else middle.where(numbers.eq(length), numbers))


translates("median")(functools.partial(_median, False))
translates("nanmedian")(functools.partial(_median, True))


@translates("searchsorted")
def _searchsorted(
    call: AtenCall,
    rows: Term,
    x: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Term | None = None,
) -> Term:
    length = rows.shape[-1]
    x = ops.to(x, result_dtype(rows, x))
    if sorter is not None:
        call.raises(RuntimeError, "sorter index out of range", (sorter < 0) | (sorter >= length))
        rows = rows.gather(-1, sorter)
    most = dims.interval(length)[1]
    if math.isinf(most):
        raise NotImplementedError("the length of its rows has no upper bound")
    places = bisected(rows, x, right or side == "right", int(most))
    return ops.to(places, DType.int32 if out_int32 else DType.int64)


@translates("bucketize")
def _bucketize(call: AtenCall, x: Any, boundaries: Term, **options: Any) -> Term:
    return _searchsorted(call, boundaries, x, **options)


@translates("isin")
def _isin(call: AtenCall, x: Any, among: Any, *, invert: bool = False, **_: Any) -> Term:
    dtype = result_dtype(x, among)
    x, among = ops.to(x, dtype), ops.to(among, dtype)
    among = among.reshape(among.type.elements)
    if dims.example(among.shape[0]) <= 64:
        found = x.unsqueeze(-1).eq(among).any(-1).to(DType.bool)
    else:
        # NaN matches nothing, and would mislead the bisection.
        rows, _places = _sorted(among)
        ceiling = rows.masked_fill(rows.isnan(), math.inf) if dtype.is_float else rows
        found = indexing.gather(rows, _searchsorted(call, ceiling, x)).eq(x)
    return ops.logical_not(found) if invert else found
