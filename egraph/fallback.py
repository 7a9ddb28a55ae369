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
    name, value = origin_of(node).operator, node.meta.get("val")
    return foreign_call(name, node.target, args, kwargs, value, reason, bool(written_by(node)))


def foreign_call(
    name: str, target: Any, args: Any, kwargs: Any, value: Any, reason: str, copies_first: bool
) -> Any:
    """A call of `target` as terms. `value` is an example of its result."""
    leaves, structure = pytree.tree_flatten((args, kwargs))
    varying = [place for place, leaf in enumerate(leaves) if isinstance(leaf, Term | Expr)]
    unwrap = [_unwrapper(leaves[place]) for place in varying]
    operands = [
        ops.to(leaves[at], DType.int64) if isinstance(leaves[at], Expr) else leaves[at]
        for at in varying
    ]
    fixed = [None if place in varying else leaf for place, leaf in enumerate(leaves)]

    def call(*values: Any) -> Any:
        filled = list(fixed)
        for place, convert, each in zip(varying, unwrap, values, strict=True):
            filled[place] = convert(each)
        real_args, real_kwargs = pytree.tree_unflatten(filled, structure)
        if copies_first:
            real_args = (real_args[0].clone(), *real_args[1:])
        with torch.no_grad():
            return target(*real_args, **real_kwargs)

    whole = _opaque(name, reason, call, operands, value, _use(target, args, kwargs))
    if not isinstance(value, list | tuple):
        return whole
    return Results(
        whole,
        [
            _opaque("getitem", "", operator.itemgetter(at), [whole], each, at)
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


def _use(target: Any, args: Any, kwargs: Any) -> Any:
    """The operator, and all its arguments in the schema's order, with `...` for each operand."""
    if not isinstance(target, torch._ops.OpOverload) or target._schema.is_mutable:
        return None
    rest = [kwargs.get(x.name, x.default_value) for x in target._schema.arguments[len(args) :]]

    def fixed(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return tuple(map(fixed, value))
        return ... if isinstance(value, Term | Expr) else value

    return target, fixed([*args, *rest])


def _unwrapper(leaf: Term | Expr) -> Callable[[Any], Any]:
    if isinstance(leaf, Expr):
        return int
    return (lambda value: value) if leaf.dtype is DType.object else tensors.to_tensor


def _opaque(
    name: str, reason: str, call: Callable[..., Any], operands: list[Term], value: Any, use: Any
) -> Term:
    dtype, shape = tensors.type_of(value)

    def as_array(*values: Any) -> Any:
        result = tensors.to_array(call(*values))
        if all(isinstance(extent, int) for extent in shape) and np.shape(result) != shape:
            raise RuntimeError(f"{name} returned shape {np.shape(result)}, but promised {shape}")
        return result

    foreign = Foreign(name, reason, call if dtype is DType.object else as_array, use)
    return opaque(*operands, call=foreign, dtype=dtype, shape=shape)
