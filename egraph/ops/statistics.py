"""PyTorch's reductions, softmax and norms."""

from collections.abc import Callable, Sequence
from typing import Any

from eggfuse.egraph.operators import indexing, ordering
from eggfuse.egraph.operators import reductions as op
from eggfuse.egraph.operators.declare import require
from eggfuse.egraph.ops.promotion import is_kind, promoted, to
from eggfuse.egraph.ops.shapes import coordinate, expand, full, index_select, reshape
from eggfuse.egraph.term import Term, require_shape
from eggfuse.runtime import capacity, dims
from eggfuse.runtime.dims import Dim
from eggfuse.runtime.types import DType, Kind

Axes = int | Sequence[int] | None


def _axes(x: Term, dim: Axes) -> Any:
    """No axes, in PyTorch, means all of them."""
    if isinstance(dim, Term):
        return dim
    if x.is_pattern:
        return (dim,) if isinstance(dim, int) else dim
    if x.ndim == 0:
        return ()
    return (dim,) if isinstance(dim, int) else tuple(dim or range(x.ndim))


def _reduce(x: Term, kind: str, dim: Axes, keepdim: bool) -> Term:
    axes = _axes(x, dim)
    return x if axes == () else op.reduce(x, kind=kind, axes=axes, keep=keepdim)


def _count(x: Term, dim: Axes) -> Dim:
    return 1 if x.is_pattern else dims.product(x.shape[axis] for axis in _axes(x, dim))


def _accumulating(kind: str) -> Callable[..., Term]:
    def function(x: Term, dim: Axes = None, keepdim: bool = False, *, dtype: Any = None) -> Term:
        if dtype is None and not is_kind(Kind.FLOAT, x):
            dtype = DType.int64
        return promoted(lambda x: _reduce(x, kind, dim, keepdim), x, dtype=dtype)

    return function


def _extreme(kind: str, on_bool: str) -> Callable[..., Term]:
    def function(x: Term, dim: Axes = None, keepdim: bool = False) -> Term:
        chosen = on_bool if is_kind(Kind.BOOL, x) else kind
        return promoted(lambda x: _reduce(x, chosen, dim, keepdim), x)

    return function


def _logical(kind: str) -> Callable[..., Term]:
    def function(x: Term, dim: Axes = None, keepdim: bool = False) -> Term:
        if x.is_pattern:
            return _reduce(x, kind, dim, keepdim)
        truth = to(x, DType.bool)
        result = truth if dim in ([], ()) else _reduce(truth, kind, dim, keepdim)
        return to(result, DType.uint8) if x.dtype is DType.uint8 else result

    return function


def _position_of(extreme: Callable[..., Term]) -> Callable[..., Term]:
    def function(x: Term, dim: int | None = None, keepdim: bool = False) -> Term:
        if dim is None or x.ndim == 0:
            return reshape(function(reshape(x, x.type.elements), 0), (1,) * x.ndim * keepdim)
        hit = x.eq(extreme(x, dim, True)) | x.isnan()
        places = expand(coordinate(x.shape, dim), x.shape)
        return amin(places.where(hit, x.shape[dim]), dim, keepdim)

    return function


def _cumulative(kind: str) -> Callable[..., Term]:
    def function(x: Term, dim: int, *, dtype: Any = None) -> Term:
        if dtype is None and not is_kind(Kind.FLOAT, x):
            dtype = DType.int64
        if not x.is_pattern and x.ndim == 0:
            return to(x, dtype or x.dtype)
        return promoted(lambda x: ordering.scan(x, kind=kind, axis=dim), x, dtype=dtype)

    return function


cumsum, cumprod = _cumulative("sum"), _cumulative("prod")
sum, prod = _accumulating("sum"), _accumulating("prod")
amax, amin = _extreme("max", "any"), _extreme("min", "all")
any, all = _logical("any"), _logical("all")
argmax, argmin = _position_of(amax), _position_of(amin)


def mean(x: Term, dim: Axes = None, keepdim: bool = False, *, dtype: Any = None) -> Term:
    require(x.is_pattern or dtype is not None or x.dtype.is_float, "a mean needs floats")
    return promoted(lambda x: sum(x, dim, keepdim) / _count(x, dim), x, dtype=dtype)


def deviations(x: Term, dim: Axes) -> Term:
    """From the mean, which is taken of the differences from the first element.

    The mean of the values themselves would be rounded by an amount that depends on their size,
    and can exceed their spread.
    """
    if x.is_pattern:
        x = x - indexing.affine(x)
    elif x.shape and 0 not in x.shape:
        every, axes = range(x.ndim), [axis % x.ndim for axis in _axes(x, dim)]
        shape = [1 if axis in axes else x.shape[axis] for axis in every]
        steps = [[int(axis == other) for other in every] for axis in every]
        first = x
        for axis in (each for each in axes if capacity.measured_in(x.shape[each])):  # may be empty
            first = index_select(first, axis, full((1,), 0))
        x = x - indexing.affine(first, shape=shape, start=[0] * x.ndim, steps=steps)
    return x - mean(x, dim, True)


def _freedom(x: Term, dim: Axes, correction: Any) -> Any:
    less = 1 if correction is None else correction
    freedom = _count(x, dim) - (int(less) if less % 1 == 0 else less)
    return max(freedom, 0) if isinstance(freedom, float) else dims.maximum(freedom, 0)


def var(x: Term, dim: Axes = None, *, correction: Any = 1, keepdim: bool = False) -> Term:
    """Each square is scaled down first, as their sum may overflow where their mean does not."""

    def compute(x: Term) -> Term:
        gaps, count, freedom = deviations(x, dim), _count(x, dim), _freedom(x, dim, correction)
        if isinstance(count, int):
            shrink: Any = 2.0 ** -count.bit_length()  # which changes no digit
        else:
            shrink = to(dims.maximum(count, 1), x.dtype).reciprocal()
        variance: Term = sum(gaps * (gaps * shrink), dim, keepdim) / (shrink * freedom)
        return variance

    return promoted(compute, x)


def std(x: Term, dim: Axes = None, *, correction: Any = 1, keepdim: bool = False) -> Term:
    """In float64, as in eager: the result may be in range where its square is not."""

    def compute(x: Term) -> Term:
        wide = to(x, DType.float64)
        is_widened = not x.is_pattern and wide is not x
        gaps = wide - mean(wide, dim, True) if is_widened else deviations(wide, dim)
        spread = (sum(gaps.square(), dim, keepdim) / _freedom(x, dim, correction)).sqrt()
        return spread if x.is_pattern else to(spread, x.dtype)

    return promoted(compute, x)


def _along(compute: Callable[..., Term]) -> Callable[..., Term]:
    def function(x: Term, dim: int, dtype: Any = None) -> Term:
        if not x.is_pattern and x.ndim == 0:
            return reshape(function(reshape(x, 1), 0, dtype), ())
        return promoted(lambda x: compute(x, axis=dim), x, dtype=dtype)

    return function


softmax, log_softmax = _along(op.softmax), _along(op.log_softmax)


def _affine(x: Term, weight: Term | None, bias: Term | None) -> Term:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _per_channel(values: Term | None, x: Term) -> Term | None:
    if values is None or x.is_pattern:
        return values and reshape(values, -1)
    return reshape(to(values, x.dtype), (-1, *[1] * (x.ndim - 2)))


def _last_axes(x: Term, shape: Any, *parameters: Term | None) -> tuple[int, ...]:
    """Those of a norm over that shape, which its weight and bias must have too."""
    shape = tuple(shape) if isinstance(shape, Sequence) else (shape,)
    if not x.is_pattern:
        others = [each for each in shape if not isinstance(each, int | dims.Expr)]
        require(bool(shape) and not others, "a norm needs the extents of its axes, as integers")
        require_shape(x, (*x.shape[: -len(shape)], *shape), "the input of a norm")
        for each in filter(None, parameters):
            require_shape(each, shape, "the weight or bias of a norm")
    return tuple(range(-len(shape), 0))


def _require_channels(x: Term, *parameters: Term | None) -> None:
    require_shape(x, (2,) * (2 - x.ndim) + x.shape, "the input of a norm")
    for each in filter(None, parameters):
        require_shape(each, x.shape[1:2], "what a norm has for each channel")


def layer_norm(
    x: Term,
    normalized_shape: Sequence[Dim],
    weight: Term | None = None,
    bias: Term | None = None,
    eps: float = 1e-5,
) -> Term:
    return layer_norm_over(x, _last_axes(x, normalized_shape, weight, bias), weight, bias, eps)


def layer_norm_over(
    x: Term, axes: Sequence[int], weight: Term | None, bias: Term | None, eps: float
) -> Term:
    """The weight and the bias broadcast, as ONNX's do."""
    return promoted(lambda x: _affine(op.normalize(x, axes=axes, eps=eps), weight, bias), x)


def rms_norm(
    x: Term, normalized_shape: Sequence[Dim], weight: Term | None = None, eps: float | None = None
) -> Term:
    return rms_norm_over(x, _last_axes(x, normalized_shape, weight), weight, eps)


def rms_norm_over(x: Term, axes: Sequence[int], weight: Term | None, eps: float | None) -> Term:
    def compute(x: Term) -> Term:
        smallest = 2.0 ** (-52 if not x.is_pattern and x.dtype is DType.float64 else -23)
        power = mean(x * x, axes, True)
        return _affine(x * (power + (smallest if eps is None else eps)).rsqrt(), weight, None)

    return promoted(compute, x)


def group_norm(
    x: Term,
    num_groups: int,
    weight: Term | None = None,
    bias: Term | None = None,
    eps: float = 1e-5,
) -> Term:
    if not x.is_pattern:
        _require_channels(x, weight, bias)
        require(not isinstance(num_groups, int) or num_groups > 0, "a norm needs some groups")
        whole = dims.ceildiv(x.shape[1], num_groups) * num_groups
        require_shape(x, (x.shape[0], whole, *x.shape[2:]), f"the input of {num_groups} groups")

    def compute(x: Term) -> Term:
        groups = reshape(x, (x.shape[0], num_groups, x.shape[1] // num_groups, *x.shape[2:]))
        normal = reshape(op.normalize(groups, axes=range(2, groups.ndim), eps=eps), x.shape)
        return _affine(normal, _per_channel(weight, x), _per_channel(bias, x))

    return promoted(compute, x)


def batch_norm(
    x: Term,
    running_mean: Term,
    running_var: Term,
    weight: Term | None = None,
    bias: Term | None = None,
    *,
    eps: float = 1e-5,
) -> Term:
    """With fixed statistics: one scale and one shift for each channel, as PyTorch computes it."""

    def compute(x: Term) -> Term:
        mean, variance = (
            v if x.is_pattern else to(v, x.dtype) for v in (running_mean, running_var)
        )
        scale = _affine((variance + eps).rsqrt(), weight, None)
        shift = -(mean * scale) if bias is None else bias - mean * scale
        return _affine(x, _per_channel(scale, x), _per_channel(shift, x))

    return promoted(compute, x)
