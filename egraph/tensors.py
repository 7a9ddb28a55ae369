"""Conversions between PyTorch's tensors, sizes and dtypes and our own."""

from typing import Any

import numpy as np
import torch

from eggfuse.egraph.sizes import dim_of
from eggfuse.runtime.types import Array, DType, TensorType

TORCH_DTYPES: dict[DType, torch.dtype] = {
    dtype: getattr(torch, dtype.name) for dtype in DType if dtype is not DType.object
}
DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}

OBJECT = TensorType(DType.object, ())


def to_array(tensor: torch.Tensor) -> Array:
    """Shares the tensor's memory."""
    tensor = tensor.detach().resolve_neg()
    if tensor.dtype is torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(DType.bfloat16.numpy)
    return tensor.numpy()


def to_tensor(array: Array, borrow: bool = False) -> torch.Tensor:
    """Contiguous. It is a copy, unless it may `borrow` the array's memory."""
    array = np.require(array, None, ["C", "A", "W"]) if borrow else np.array(array, order="C")
    if array.dtype == DType.bfloat16.numpy:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def complex_of(pairs: torch.Tensor) -> torch.Tensor:
    """Shares the memory of contiguous pairs of parts."""
    return torch.view_as_complex(pairs if pairs.numel() else pairs.new_empty(pairs.shape))


def type_of(value: Any) -> TensorType:
    """The type of a real or fake tensor, or OBJECT for anything that the language cannot hold."""
    if not isinstance(value, torch.Tensor) or value.dtype not in DTYPES:
        return OBJECT
    return _type(value, value.dtype)


def _type(value: torch.Tensor, dtype: torch.dtype) -> TensorType:
    if value.layout is not torch.strided or value.device.type != "cpu" or value.is_nested:
        return OBJECT
    try:
        return TensorType(DTYPES[dtype], tuple(map(dim_of, value.shape)))
    except NotImplementedError:
        return OBJECT


def part_type_of(value: Any) -> TensorType:
    """As `type_of`, but a complex tensor has the type of its real part."""
    if not is_complex(value):
        return type_of(value)
    return _type(value, value.dtype.to_real())


def is_complex(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in (torch.complex64, torch.complex128)
