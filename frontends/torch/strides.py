"""Operators that see through a tensor to the memory under it, such as `as_strided`.

Terms have no strides, so that memory is rebuilt from the strides that capture saw.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from eggfuse.egraph.term import Term
from eggfuse.frontends.torch.memory import Memory
from eggfuse.frontends.torch.sizes import dim_of
from eggfuse.frontends.torch.writes import storages
from eggfuse.runtime import dims
from eggfuse.runtime.errors import UnsupportedError
from eggfuse.runtime.types import DType

_UNKNOWN = "it reads memory whose layout is not known. Pass it a contiguous clone."


def memory_of(node: fx.Node, values: Mapping[fx.Node, Any]) -> Memory:
    owner = node
    while viewed := [each for each in owner.all_input_nodes if storages(each) & storages(owner)]:
        owner = viewed[0]
    whole, value = owner.meta["val"], node.meta["val"]
    if isinstance(values[owner], Term) and values[owner].dtype is not DType.object:
        steps = [dims.example(dim_of(stride)) for stride in whole.stride()]
        dense = values[owner].permute(sorted(range(len(steps)), key=lambda axis: -steps[axis]))
        if _fills_its_storage(whole) and whole.dtype is value.dtype:
            strides = tuple(map(dim_of, value.stride()))
            elements = dense.reshape(dense.type.elements)
            return Memory(elements, strides, dim_of(value.storage_offset()))
    raise UnsupportedError(_UNKNOWN)


def require_contiguous(node: fx.Node) -> None:
    """For an operator that reads memory in order, since a fallback gets a contiguous copy."""
    value = node.meta["val"]
    if not (_fills_its_storage(value) and value.is_contiguous()):
        raise UnsupportedError(_UNKNOWN)


def _fills_its_storage(x: torch.Tensor) -> bool:
    axes = [
        [dims.example(dim_of(n)) for n in pair] for pair in zip(x.stride(), x.shape, strict=True)
    ]
    span = 1
    for stride, extent in sorted(axes):
        if extent > 1 and stride != span:
            return False
        span *= extent
    return span * x.element_size() == dims.example(dim_of(x.untyped_storage().nbytes()))
