"""Conversions between PyTorch's tensors, sizes and dtypes and our own."""

import functools
import math
from typing import Any

import numpy as np
import sympy
import torch

from eggfuse.runtime import dims
from eggfuse.runtime.dims import Dim
from eggfuse.runtime.types import Array, DType, TensorType

TORCH_DTYPES = {dtype: getattr(torch, dtype.name) for dtype in DType if dtype is not DType.object}
DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}

OBJECT = TensorType(DType.object, ())


def to_array(tensor: torch.Tensor) -> Array:
    """Shares the tensor's memory."""
    tensor = tensor.detach().resolve_neg()
    if tensor.dtype is torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(DType.bfloat16.numpy)
    return tensor.numpy()


def to_tensor(array: Array) -> torch.Tensor:
    """Copies the array."""
    array = np.array(array, order="C")
    if array.dtype == DType.bfloat16.numpy:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def type_of(value: Any) -> TensorType:
    """The type of a real or fake tensor, or OBJECT for anything that the language cannot hold."""
    if not isinstance(value, torch.Tensor) or value.dtype not in DTYPES:
        return OBJECT
    if value.layout is not torch.strided or value.device.type != "cpu" or value.is_nested:
        return OBJECT
    try:
        return TensorType(DTYPES[value.dtype], tuple(map(dim_of, value.shape)))
    except NotImplementedError:
        return OBJECT


def dim_of(size: int | torch.SymInt) -> Dim:
    """Raises NotImplementedError for a size that depends on data."""
    return size if isinstance(size, int) else _dim(size.node.expr, size.node.shape_env)


def _dim(expression: Any, sizes: Any) -> Dim:
    if isinstance(expression, sympy.Integer):
        return int(expression)
    if isinstance(expression, sympy.Symbol) and expression in sizes.backed_var_to_val:
        bounds = sizes.var_to_range[expression]
        last = int(bounds.upper) if float(bounds.upper) < math.inf else None
        # Capture assumes that a size is at least 2, but the graph is used at 1 as well.
        low = int(bounds.lower) if bounds.lower > 2 else 1
        return dims.symbol(expression.name, low, last, int(sizes.backed_var_to_val[expression]))
    parts = [_dim(part, sizes) for part in expression.args]
    match type(expression).__name__, parts:
        case "Add", _:
            return dims.total(parts)
        case "Mul", _:
            return dims.product(parts)
        case "Pow", [base, int(power)] if power > 0:
            return dims.product([base] * power)
        case (("FloorDiv" | "CleanDiv"), [left, right]) if dims.example(right) > 0:
            return left // right
        case (("Mod" | "PythonMod"), [left, right]) if dims.example(right) > 0:
            return left % right
        case "Min", _:
            return functools.reduce(dims.minimum, parts)
        case "Max", _:
            return functools.reduce(dims.maximum, parts)
    raise NotImplementedError(f"the size {expression} is not known before the call")
