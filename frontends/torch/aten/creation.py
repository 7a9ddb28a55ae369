"""ATen operators that make tensors from nothing."""

from typing import Any

from eggfuse.egraph import ops
from eggfuse.egraph.operators.sources import iota
from eggfuse.egraph.ops.shapes import coordinate
from eggfuse.egraph.term import Term
from eggfuse.frontends.torch.aten.table import AtenCall, translates
from eggfuse.runtime.types import DType


def _filled(call: AtenCall, value: Any) -> Term:
    return ops.full(call.result.shape, value, dtype=call.result.dtype)


@translates("zeros", "zeros_like", "new_zeros", "zero", "empty", "empty_like", "new_empty")
@translates("empty_permuted", "empty_strided", "new_empty_strided")
def _zeros(call: AtenCall, *_: Any, **__: Any) -> Term:
    return _filled(call, 0)


@translates("ones", "ones_like", "new_ones")
def _ones(call: AtenCall, *_: Any, **__: Any) -> Term:
    return _filled(call, 1)


@translates("full", "full_like", "new_full", "scalar_tensor")
def _full(call: AtenCall, *arguments: Any, **_: Any) -> Term:
    if isinstance(value := arguments[-1], Term):
        return value.to(call.result.dtype).expand(call.result.shape)
    return _filled(call, value)


@translates("block_diag")
def _block_diag(call: AtenCall, blocks: list[Term]) -> Term:
    """Equal blocks are picked by an identity matrix, which a product can be reordered through."""
    is_alike = all(isinstance(x, Term) and x.type == blocks[0].type for x in blocks)
    if len(blocks) < 2 or not is_alike or blocks[0].ndim != 2:
        raise NotImplementedError
    count, (rows, columns) = len(blocks), blocks[0].shape
    shape = count, rows, count, columns
    is_own = ops.coordinate(shape, 0).eq(ops.coordinate(shape, 2))
    stacked = ops.cat(blocks, 0).reshape((count, rows, 1, columns))
    picked = stacked.where(is_own, ops.full((), 0, dtype=stacked.dtype))
    return picked.reshape((count * rows, count * columns))


@translates("eye")
def _eye(call: AtenCall, *_: Any, **__: Any) -> Term:
    dtype, shape = call.result
    return coordinate(shape, 0).eq(coordinate(shape, 1)).to(dtype)


@translates("arange")
def _arange(call: AtenCall, *bounds: Any, **_: Any) -> Term:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    values = iota(length=call.result.shape[0])
    if call.result.dtype.is_float:
        values = values.to(DType.float64)
    elif isinstance(start, float) or isinstance(step, float):
        raise NotImplementedError("an integer range with fractional bounds")
    values = values * step if isinstance(step, Term) or step != 1 else values
    return (values + start if isinstance(start, Term) or start != 0 else values).to(
        call.result.dtype
    )


@translates("_assert_async")
def _assert(call: AtenCall, condition: Term, message: str = "an assertion failed") -> None:
    call.raises(RuntimeError, message, condition.logical_not())


@translates("_assert_tensor_metadata")
def _checked_by_capture(call: AtenCall, *_: Any, **__: Any) -> None:
    return None
