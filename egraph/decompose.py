"""Traces PyTorch's own decomposition of one operator that the importer lacks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from eggfuse.egraph.capture import written_by


def argument_nodes(node: fx.Node) -> list[fx.Node]:
    leaves = pytree.tree_leaves((node.args, dict(node.kwargs)))
    return [leaf for leaf in leaves if isinstance(leaf, fx.Node)]


def decompose(node: fx.Node, target: Any) -> fx.GraphModule | None:
    """A graph that computes `target` on the node's arguments, taking its `argument_nodes`."""
    definition = _definition(target)
    leaves, structure = pytree.tree_flatten((node.args, dict(node.kwargs)))
    examples = [leaf.meta.get("val") for leaf in argument_nodes(node)]
    mode = detect_fake_mode([*examples, *pytree.tree_leaves(node.meta.get("val"))])
    if definition is None or mode is None:
        return None

    def call(*values: Any) -> Any:
        given = iter(values)
        filled = [next(given) if isinstance(leaf, fx.Node) else leaf for leaf in leaves]
        args, kwargs = pytree.tree_unflatten(filled, structure)
        return definition(*args, **kwargs)

    try:
        with mode, torch.no_grad(), enable_python_dispatcher():
            # The tracer tells its arguments apart by identity.
            examples = [x.detach() if isinstance(x, torch.Tensor) else x for x in examples]
            traced = make_fx(call)(*examples)
            if any(map(written_by, traced.graph.nodes)):
                traced = make_fx(torch.func.functionalize(call))(*examples)
    except Exception:  # a definition may need real data, or refuse these arguments
        return None
    calls = [inner for inner in traced.graph.nodes if inner.op == "call_function"]
    if any(inner.target is target or written_by(inner) for inner in calls):
        return None
    return traced


def _definition(target: Any) -> Callable[..., Any] | None:
    if not isinstance(target, torch._ops.OpOverload):
        return None
    if torch.Tag.nondeterministic_seeded in target.tags:
        return None
    return target.decompose if target._can_decompose() else decomposition_table.get(target)
