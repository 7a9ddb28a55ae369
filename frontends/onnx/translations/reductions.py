"""ONNX's reductions, scans, softmax and sorting."""

import functools
import math
from collections.abc import Callable
from typing import Any

from eggfuse.egraph import ops
from eggfuse.egraph.operators.declare import axis_of, require
from eggfuse.egraph.operators.reductions import reduce
from eggfuse.egraph.ops.shapes import coordinate
from eggfuse.egraph.term import Term
from eggfuse.frontends.onnx.table import OnnxCall, translates
from eggfuse.runtime import dims
from eggfuse.runtime.types import DType

Over = Callable[[str, Term], Term]  # one kind of reduction, over the node's axes


def _real(x: Term) -> Term:
    return x if x.dtype.is_float else x.to(DType.float64)


def _mean(over: Over, x: Term, axes: list[int]) -> Term:
    count = dims.product(x.shape[axis] for axis in axes)
    if x.dtype.is_float:
        return over("sum", x) / count
    return ops.div(over("sum", x.to(DType.int64)), count, rounding_mode="trunc")


def _log_sum_exp(over: Over, x: Term, axes: list[int]) -> Term:
    x = _real(x)
    top = reduce(x, kind="max", axes=axes, keep=True) if axes else x
    top = top.masked_fill(top.isinf(), 0)
    total = over("sum", (x - top).exp())
    return total.log() + top.reshape(total.shape)


_REDUCTIONS: dict[str, Callable[[Over, Term, list[int]], Term]] = {
    "Sum": lambda over, x, _: over("sum", x),
    "Prod": lambda over, x, _: over("prod", x),
    "Max": lambda over, x, _: over("any" if x.dtype is DType.bool else "max", x),
    "Min": lambda over, x, _: over("all" if x.dtype is DType.bool else "min", x),
    "Mean": _mean,
    "L1": lambda over, x, _: over("sum", x.abs()),
    "L2": lambda over, x, _: _real(over("sum", x * x)).sqrt(),
    "SumSquare": lambda over, x, _: over("sum", x * x),
    "LogSum": lambda over, x, _: _real(over("sum", x)).log(),
    "LogSumExp": _log_sum_exp,
}


def _reduce(
    compute: Callable[[Over, Term, list[int]], Term],
    call: OnnxCall,
    x: Term,
    axes: Any = None,
    *,
    keepdims: int,
    noop_with_empty_axes: int = 0,
) -> Term:
    named = call.numbers(axes) or list(range(0 if noop_with_empty_axes else x.ndim))
    named = sorted({axis_of(axis, x.ndim) for axis in named})
    if call.result.is_widened and any(x.shape[axis] == 0 for axis in named):
        raise NotImplementedError(f"an empty reduction of {call.result} has no translation")

    def over(kind: str, x: Term) -> Term:
        return reduce(x, kind=kind, axes=named, keep=bool(keepdims)) if named else x

    return compute(over, x, named)


for _name, _compute in _REDUCTIONS.items():
    translates(f"Reduce{_name}")(functools.partial(_reduce, _compute))


def _position(
    find: Callable[..., Term],
    call: OnnxCall,
    x: Term,
    *,
    axis: int,
    keepdims: int,
    select_last_index: int = 0,
) -> Term:
    if select_last_index:
        return x.shape[axis] - 1 - find(x.flip([axis]), axis, bool(keepdims))
    return find(x, axis, bool(keepdims))


translates("ArgMax")(functools.partial(_position, ops.argmax))
translates("ArgMin")(functools.partial(_position, ops.argmin))


def _along(compute: Callable[[Term, int], Term], call: OnnxCall, x: Term, *, axis: int) -> Term:
    """Before opset 13, the axis stood for itself and all those after it."""
    if call.version < 13:
        return compute(x.flatten(axis), axis_of(axis, x.ndim)).reshape(x.shape)
    return compute(x, axis)


def _hardmax(x: Term, axis: int) -> Term:
    return coordinate(x.shape, axis).eq(x.argmax(axis, True))


def _log_softmax(x: Term, axis: int) -> Term:
    """One maximum stays out of the sum, so that a small log probability is not rounded to zero."""
    shifted = x - x.amax(axis, True)
    is_top = shifted.eq(0)
    ties = is_top.to(x.dtype).sum(axis, True) - 1
    return shifted - (shifted.exp().masked_fill(is_top, 0).sum(axis, True) + ties).log1p()


translates("Softmax")(functools.partial(_along, ops.softmax))
translates("LogSoftmax")(functools.partial(_along, _log_softmax))
translates("Hardmax")(functools.partial(_along, _hardmax))


def _cumulative(
    scan: Callable[..., Term], unit: int, call: OnnxCall, x: Term, axis: Term, **options: int
) -> Term:
    along = axis_of(call.number(axis), x.ndim)
    x = x.flip([along]) if options["reverse"] else x
    if options["exclusive"] and x.shape[along] != 0:
        x = x.pad([*[0, 0] * (x.ndim - 1 - along), 1, -1], value=unit)
    return scan(x, along).flip([along]) if options["reverse"] else scan(x, along)


translates("CumSum")(functools.partial(_cumulative, ops.cumsum, 0))
translates("CumProd")(functools.partial(_cumulative, ops.cumprod, 1))


@translates("LogCumSumExp")
def _log_cum_sum_exp(call: OnnxCall, x: Term, *, axis: int) -> Term:
    """Each round doubles the span that an element covers. No one shift would suit all prefixes."""
    after = [0, 0] * (x.ndim - 1 - axis_of(axis, x.ndim))
    for round in range((int(x.shape[axis]) - 1).bit_length()):
        earlier = x.pad([*after, 1 << round, -(1 << round)], value=-math.inf)
        top = x.maximum(earlier)
        x = top.where(top.isinf(), top + (-(x - earlier).abs()).exp().log1p())
    return x


@translates("TopK")
def _top_k(call: OnnxCall, x: Term, k: Any, *, axis: int, largest: int = 1, sorted: int = 1) -> Any:
    is_measured = isinstance(k, Term) and call.known.is_measured(k)
    count = call.known.measure(k, x.shape[axis]) if is_measured else call.number(k)
    require(call.known.assume(count, x.shape[axis]), "k is larger than the axis")
    return list(call.aten("topk", x, count, axis, bool(largest), True, result=x.type))
