"""Says where a view lies in its base, by strides, so that it can be taken without PyTorch."""

import dataclasses
from typing import Any

import torch

from eggfuse.frontends.torch import tensors
from eggfuse.frontends.torch.sizes import dim_of
from eggfuse.runtime import dims
from eggfuse.runtime.signature import View


def view_of(base: Any, view: Any) -> View | None:
    """From capture's stand-ins for two tensors. None unless `base` is a permuted dense block."""
    if tensors.OBJECT in (tensors.part_type_of(base), tensors.part_type_of(view)):
        return None
    if view.is_conj() or view.is_neg():
        return None
    try:
        ours, theirs = _layout(base), _layout(view)
    except NotImplementedError:
        return None
    axes = [pair for pair in zip(ours.shape, ours.strides, strict=True) if pair[0] != 1]
    lying = sorted(axes, key=lambda pair: -dims.example(pair[1]))
    step = base.element_size()
    for extent, stride in reversed(lying) if 0 not in ours.shape else ():
        if stride != step:
            return None
        step *= extent
    strides = None if lying == axes else ours.strides
    if strides and base.is_complex():  # which is stored as pairs
        strides = (*strides, base.element_size() // 2)
    return View(theirs.dtype, theirs.shape, theirs.strides, theirs.offset - ours.offset, strides)


def _layout(x: torch.Tensor) -> View:
    return View(
        str(x.dtype).removeprefix("torch."),
        tuple(map(dim_of, x.shape)),
        tuple(dim_of(stride) * x.element_size() for stride in x.stride()),
        dim_of(x.storage_offset()) * x.element_size(),
    )


def in_place(view: View) -> View:
    """For a base that already lies as its stand-in does."""
    return dataclasses.replace(view, base_strides=None)
