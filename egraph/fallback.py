"""Wraps an FX node as an opaque term, which PyTorch runs."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.utils import _pytree as pytree

from eggfuse.egraph import ops, tensors
from eggfuse.egraph.capture import origin_of, written_by
from eggfuse.egraph.operators.sources import Foreign, opaque
from eggfuse.egraph.term import Term
from eggfuse.runtime.dims import Expr
from eggfuse.runtime.types import DType


def fall_back(node: fx.Node, args: Any, kwargs: Any, reason: str) -> Any:
    """The node's results as terms. An empty `reason` marks plumbing that is no operator."""
    leaves, structure = pytree.tree_flatten((args, kwargs))
    varying = [place for place, leaf in enumerate(leaves) if isinstance(leaf, Term | Expr)]
    unwrap = [_unwrapper(leaves[place]) for place in varying]
    operands = [
        ops.to(leaves[at], DType.int64) if isinstance(leaves[at], Expr) else leaves[at]
        for at in varying
    ]
    fixed = [None if place in varying else leaf for place, leaf in enumerate(leaves)]
    target: Any = node.target
    copies_first = bool(written_by(node))
    value = node.meta.get("val")

    def call(*values: Any) -> Any:
        filled = list(fixed)
        for place, convert, each in zip(varying, unwrap, values, strict=True):
            filled[place] = convert(each)
        real_args, real_kwargs = pytree.tree_unflatten(filled, structure)
        if copies_first:
            real_args = (real_args[0].clone(), *real_args[1:])
        with torch.no_grad():
            return target(*real_args, **real_kwargs)

    whole = _opaque(origin_of(node).operator, reason, call, operands, value)
    if not isinstance(value, list | tuple):
        return whole
    return Results(
        whole,
        [
            _opaque("getitem", "", operator.itemgetter(at), [whole], each)
            for at, each in enumerate(value)
        ],
    )


class Results(list[Term]):
    """The several results of one opaque call, `whole`."""

    def __init__(self, whole: Term, parts: list[Term]) -> None:
        super().__init__(parts)
        self.whole = whole


def is_impure(node: fx.Node) -> bool:
    """Whether the node must run, and in its turn, even if nothing reads its result."""
    tags = getattr(node.target, "tags", ())
    return torch.Tag.nondeterministic_seeded in tags or node.meta.get("val") is None


def _unwrapper(leaf: Term | Expr) -> Callable[[Any], Any]:
    if isinstance(leaf, Expr):
        return int
    return (lambda value: value) if leaf.dtype is DType.object else tensors.to_tensor


def _opaque(
    name: str, reason: str, call: Callable[..., Any], operands: list[Term], value: Any
) -> Term:
    dtype, shape = tensors.type_of(value)

    def as_array(*values: Any) -> Any:
        result = tensors.to_array(call(*values))
        if all(isinstance(extent, int) for extent in shape) and np.shape(result) != shape:
            raise RuntimeError(f"{name} returned shape {np.shape(result)}, but promised {shape}")
        return result

    foreign = Foreign(name, reason, call if dtype is DType.object else as_array)
    return opaque(*operands, call=foreign, dtype=dtype, shape=shape)
