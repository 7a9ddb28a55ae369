"""Leaves for the example programs by which rules are tested."""

from eggfuse.egraph.operators import sources
from eggfuse.egraph.term import Term
from eggfuse.runtime.types import DType


def given(name: str, *shape: int, dtype: DType = DType.float32) -> Term:
    return sources.input_(name=name, dtype=dtype, shape=shape)


def weight(name: str, *shape: int) -> Term:
    return sources.weight(name=name, dtype=DType.float32, shape=shape)
