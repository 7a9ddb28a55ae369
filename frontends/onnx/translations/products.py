"""ONNX's matrix products."""

import functools

from eggfuse.egraph import ops
from eggfuse.egraph.ops.einsum import contracted
from eggfuse.egraph.term import Term
from eggfuse.frontends.onnx.table import OnnxCall, translates
from eggfuse.runtime.types import DType

_LARGEST_DETERMINANT = 6


@translates("MatMul")
def matmul(call: OnnxCall, a: Term, b: Term) -> Term:
    b = call.known.respelled(b, max(b.ndim - 2, 0), a.shape[-1])
    for axis in range(-min(a.ndim, b.ndim), -2):
        if 1 not in (a.shape[axis], b.shape[axis]):
            b = call.known.respelled(b, axis, a.shape[axis])
    return ops.matmul(a, b)


@translates("Gemm")
def gemm(
    call: OnnxCall,
    a: Term,
    b: Term,
    c: Term | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
) -> Term:
    def scaled(x: Term, factor: float) -> Term:
        return x if factor == 1 else (x if x.dtype.is_float else x.to(DType.float64)) * factor

    product = scaled(
        matmul(call, a.mT if transA and a.ndim > 1 else a, b.mT if transB else b), alpha
    )
    return (
        product
        if c is None or beta == 0
        else ops.add(*call.known.aligned(product, scaled(c, beta)))
    )


@translates("Einsum")
def _einsum(call: OnnxCall, *operands: Term, equation: str) -> Term:
    return contracted(equation, operands, functools.partial(matmul, call))


@translates("Det")
def _det(call: OnnxCall, x: Term) -> Term:
    size = int(x.shape[-1])
    if size > _LARGEST_DETERMINANT:
        raise NotImplementedError(f"its matrices have over {_LARGEST_DETERMINANT} rows")
    wide = x.to(DType.float64)

    @functools.cache
    def minor(columns: tuple[int, ...]) -> Term:
        """Of the last rows, by expansion along the first of them."""
        total = ops.full(x.shape[:-2], int(not columns), dtype=DType.float64)
        for place, column in enumerate(columns):
            part = wide[..., -len(columns), column] * minor(columns[:place] + columns[place + 1 :])
            total = total - part if place % 2 else total + part
        return total

    return minor(tuple(range(size)))
