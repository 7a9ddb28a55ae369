"""Small linear combinations with literal coefficients, in few instructions.

Rows of one matrix are spelled so that their common parts come out as the same instructions,
which the builder then shares.
"""

import functools
from collections.abc import Sequence

from eggfuse.lower.ir.builder import Builder
from eggfuse.lower.ir.code import Type, Value
from eggfuse.runtime.types import DType

Scaled = tuple[float, Value]


def combination(b: Builder, row: Sequence[float], values: Sequence[Value]) -> Value:
    terms = {at: (c, x) for at, (c, x) in enumerate(zip(row, values, strict=True)) if c}
    if not terms:
        return b.constant(0, values[0].dtype)
    parts: list[Scaled] = []
    for at in range(1, len(row), 2):  # the sum or difference of two neighbours
        if at in terms and at + 1 in terms and abs(row[at]) == abs(row[at + 1]):
            parts.append(_sum(b, [terms.pop(at + 1), terms.pop(at)]))
    for parity in (0, 1):
        if same := [term for at, term in terms.items() if at % 2 == parity]:
            parts.append(_sum(b, same))
    scale, total = _sum(b, sorted(parts, key=lambda part: part[0] == 1))
    return total if scale == 1 else b.op("mul", total, scale)


def _sum(b: Builder, terms: Sequence[Scaled]) -> Scaled:
    """The last term's coefficient is left outside."""
    scale, total = terms[-1]
    for coefficient, x in terms[:-1]:
        ratio = coefficient / scale
        if abs(ratio) == 1:
            total = b.op("add" if ratio > 0 else "sub", total, x)
        else:
            total = b.op("fmuladd", x, ratio, total)
    return scale, total


@functools.cache
def instructions(matrix: Sequence[Sequence[float]]) -> int:
    """How many all the rows take together."""
    b = Builder("count")
    values = [b.parameter(Type(DType.float32)) for _ in matrix[0]]
    for row in matrix:
        combination(b, row, values)
    return len(b.function().body)
