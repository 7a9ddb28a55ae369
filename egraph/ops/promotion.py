"""PyTorch's type promotion, spelled as explicit casts."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from eggfuse.egraph.operators import elementwise, sources
from eggfuse.egraph.term import Term, pattern
from eggfuse.runtime.dims import Expr
from eggfuse.runtime.types import DType, Kind

Operand: TypeAlias = Term | bool | int | float | Expr

_DEFAULTS = {Kind.BOOL: DType.bool, Kind.INTEGER: DType.int64, Kind.FLOAT: DType.float32}


def dtype_named(dtype: Any) -> DType:
    """Accepts torch's dtypes as well as our own."""
    if isinstance(dtype, DType):
        return dtype
    name = str(dtype).removeprefix("torch.")
    if name not in DType.__members__:
        raise NotImplementedError(f"{dtype} is not supported")
    return DType[name]


def any_pattern(*operands: Any) -> bool:
    return any(isinstance(operand, Term) and operand.is_pattern for operand in operands)


def _wider(a: DType, b: DType) -> DType:
    if a.kind != b.kind:
        return a if a.kind > b.kind else b
    if a.size == b.size and a is not b:
        return DType.float32 if a.is_float else DType.int16
    return a if a.size > b.size else b


def scalar_dtype(scalar: Any) -> DType:
    if not isinstance(scalar, int | float | Expr):
        raise NotImplementedError(f"a {type(scalar).__name__} is not supported as an operand")
    if isinstance(scalar, bool):
        return DType.bool
    return _DEFAULTS[Kind.FLOAT if isinstance(scalar, float) else Kind.INTEGER]


def result_dtype(*operands: Operand) -> DType:
    """Tensors outrank 0-d tensors, which outrank scalars, unless a lower rank's kind is wider."""
    ranks: list[list[DType]] = [[], [], []]
    for operand in operands:
        if isinstance(operand, Term):
            ranks[0 if operand.shape else 1].append(operand.dtype)
        else:
            ranks[2].append(scalar_dtype(operand))
    widest = [functools.reduce(_wider, dtypes) for dtypes in ranks if dtypes]
    return max(widest, key=lambda dtype: dtype.kind)


def arithmetic_dtype(dtype: DType) -> DType:
    return DType.float32 if dtype.is_half else dtype


def to(x: Operand, dtype: Any) -> Term:
    """`x` as a term of that dtype."""
    if any_pattern(x):
        assert isinstance(x, Term)
        return elementwise.cast(x, dtype=dtype)
    dtype = dtype_named(dtype)
    if not isinstance(x, Term):
        return sources.full(value=x, dtype=dtype, shape=())
    return x if x.dtype is dtype else elementwise.cast(x, dtype=dtype)


def as_patterns(operands: Sequence[Operand]) -> list[Term]:
    for each in operands:
        if not isinstance(each, Term):
            scalar_dtype(each)  # which refuses a real tensor, as no match could confirm one
    return [x if isinstance(x, Term) else pattern(sources.full, (), {"value": x}) for x in operands]


def promoted(
    compute: Callable[..., Term],
    *operands: Operand,
    to_float: bool = False,
    dtype: Any = None,
) -> Term:
    """Applies `compute` in the operands' common dtype. Half types round once, at the end."""
    if any_pattern(*operands):
        return compute(*as_patterns(operands))
    common = result_dtype(*operands) if dtype is None else dtype_named(dtype)
    if to_float and not common.is_float:
        common = DType.float32
    wide = arithmetic_dtype(common)
    result = compute(*[to(to(x, common) if isinstance(x, Term) else x, wide) for x in operands])
    return to(result, common) if result.dtype is wide else result


def is_kind(kind: Kind, *operands: Operand) -> bool:
    """Whether the operands promote to this kind. Patterns stand for floating point."""
    return kind is (Kind.FLOAT if any_pattern(*operands) else result_dtype(*operands).kind)
