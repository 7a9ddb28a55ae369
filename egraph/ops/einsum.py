"""`einsum`, as matrix products of its operands from left to right."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from eggfuse.egraph.operators import indexing
from eggfuse.egraph.operators.declare import require
from eggfuse.egraph.operators.reductions import reduce
from eggfuse.egraph.ops.layers import matmul
from eggfuse.egraph.ops.promotion import promoted
from eggfuse.egraph.ops.shapes import coordinate
from eggfuse.egraph.term import Term, flat, require_shape
from eggfuse.runtime import dims
from eggfuse.runtime.dims import Dim

Labelled = tuple[Term, list[str]]  # a tensor, and a label for each axis
Multiply = Callable[[Term, Term], Term]


def einsum(equation: str, *operands: Any) -> Term:
    require(isinstance(equation, str), "einsum takes its equation first, as a string")
    tensors = list(flat(operands))
    texts = equation.replace(" ", "").partition("->")[0].split(",")
    require(len(texts) == len(tensors), f"{equation!r} is not for {len(tensors)} operands")
    extents: dict[str, Dim] = {}
    for text, x in zip(texts, tensors, strict=True):
        named = len(text.replace("...", ""))
        rank = max(named, x.ndim) if "..." in text else named
        require_shape(x, ((2,) * rank + x.shape)[x.ndim :], f"an operand of {equation!r}")
        own = zip(_labelled(text, x)[1], x.shape, strict=True)
        wanted = [n if n == 1 else extents.setdefault(label, n) for label, n in own]
        require_shape(x, wanted, f"an operand of {equation!r}")
    return promoted(lambda *each: contracted(equation, each, matmul), *tensors)


def contracted(equation: str, operands: Sequence[Term], multiply: Multiply) -> Term:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = [_labelled(text, x) for text, x in zip(left.split(","), operands, strict=True)]
    counts = Counter(label for _, labels in terms for label in labels)
    unnamed = sorted((label for label in counts if label[0] == "."), key=len, reverse=True)
    if not arrow:
        right = "..." + "".join(sorted(n for n in counts if counts[n] == 1 and n[0] != "."))
    head, dots, tail = right.partition("...")
    wanted = [*head, *(unnamed if dots else ()), *tail]
    is_sound = len(set(wanted)) == len(wanted) and set(wanted) <= set(counts)
    require(is_sound, f"the result of {equation!r} repeats a label, or has one of its own")
    result, *rest = map(_without_repeats, terms)
    while rest:
        other = rest.pop(0)
        result = _paired(multiply, result, other, {*wanted, *(n for _, ns in rest for n in ns)})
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


def _paired(multiply: Multiply, left: Labelled, right: Labelled, needed: set[str]) -> Labelled:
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
    product = multiply(a, b) if inner else a * b
    return product.reshape([extents[label] for label in labels]), labels
