"""ONNX's matrix products."""

import functools
from collections import Counter

from eggfuse.egraph import ops
from eggfuse.egraph.operators import indexing
from eggfuse.egraph.operators.declare import require
from eggfuse.egraph.operators.reductions import reduce
from eggfuse.egraph.ops.shapes import coordinate
from eggfuse.egraph.term import Term
from eggfuse.frontends.onnx.table import OnnxCall, translates
from eggfuse.runtime import dims
from eggfuse.runtime.dims import Dim
from eggfuse.runtime.types import DType

_LARGEST_DETERMINANT = 6

Labelled = tuple[Term, list[str]]  # a tensor, and a label for each axis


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
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = [_labelled(text, x) for text, x in zip(left.split(","), operands, strict=True)]
    counts = Counter(label for _, labels in terms for label in labels)
    unnamed = sorted((label for label in counts if label[0] == "."), key=len, reverse=True)
    if not arrow:
        right = "..." + "".join(sorted(n for n in counts if counts[n] == 1 and n[0] != "."))
    head, dots, tail = right.partition("...")
    wanted = [*head, *(unnamed if dots else ()), *tail]
    result, *rest = map(_without_repeats, terms)
    while rest:
        other = rest.pop(0)
        result = _contracted(call, result, other, {*wanted, *(n for _, ns in rest for n in ns)})
    x, labels = _summed(result, set(wanted))
    return x.permute([labels.index(label) for label in wanted])


def _labelled(text: str, x: Term) -> Labelled:
    """An axis under the ellipsis is as many dots as it is places from the ellipsis's end."""
    head, dots, tail = text.partition("...")
    hidden = x.ndim - len(head) - len(tail)
    require(hidden == 0 or (hidden > 0 and bool(dots)), f"{text!r} does not fit its operand")
    return x, [*head, *("." * n for n in range(hidden, 0, -1)), *tail]


def _without_repeats(term: Labelled) -> Labelled:
    """A repeated label takes a diagonal."""
    x, labels = term
    extents = dict(zip(labels, x.shape, strict=True))
    if len(extents) == len(labels):
        return term
    kept, shape = list(extents), list(extents.values())
    return indexing.gather(x, *(coordinate(shape, kept.index(label)) for label in labels)), kept


def _summed(term: Labelled, needed: set[str]) -> Labelled:
    x, labels = term
    axes = [axis for axis, label in enumerate(labels) if label not in needed]
    x = reduce(x, kind="sum", axes=axes, keep=False) if axes else x
    return x, [label for label in labels if label in needed]


def _contracted(call: OnnxCall, left: Labelled, right: Labelled, needed: set[str]) -> Labelled:
    (a, ours), (b, theirs) = (
        _summed(left, {*needed, *right[1]}),
        _summed(right, {*needed, *left[1]}),
    )
    batch = [label for label in ours if label in theirs and label in needed]
    inner = [label for label in ours if label in theirs and label not in needed]
    rows, columns = [n for n in ours if n not in theirs], [n for n in theirs if n not in ours]
    extents: dict[str, Dim] = {}
    for label, extent in zip([*ours, *theirs], (*a.shape, *b.shape), strict=True):
        extents[label] = extent if extents.get(label, 1) == 1 else extents[label]

    def matrices(x: Term, labels: list[str], down: list[str], across: list[str]) -> Term:
        x = x.permute([labels.index(label) for label in (*batch, *down, *across)])
        x = x.expand((*x.shape[: len(batch)], *(extents[label] for label in (*down, *across))))
        sides = (dims.product(extents[label] for label in side) for side in (down, across))
        return x.reshape((*x.shape[: len(batch)], *sides))

    a, b = matrices(a, ours, rows, inner), matrices(b, theirs, inner, columns)
    labels = [*batch, *rows, *columns]
    product = matmul(call, a, b) if inner else a * b
    return product.reshape([extents[label] for label in labels]), labels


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
