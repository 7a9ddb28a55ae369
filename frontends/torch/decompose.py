"""Traces PyTorch's own decomposition of one operator that the importer lacks."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils import _pytree as pytree

from eggfuse.frontends.assumptions import Assumption
from eggfuse.frontends.torch import assumptions
from eggfuse.frontends.torch.capture.isolation import quietly
from eggfuse.frontends.torch.names import names_in
from eggfuse.frontends.torch.writes import has_visible_write

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_OWN_SYMBOLS = itertools.count(10**9, 1000)  # sizes from data must not take the model's names


class Decomposition(NamedTuple):
    module: fx.GraphModule  # takes the node's `argument_nodes`
    assumptions: list[Assumption]


def argument_nodes(node: fx.Node) -> list[fx.Node]:
    leaves = pytree.tree_leaves((node.args, dict(node.kwargs)))
    return [leaf for leaf in leaves if isinstance(leaf, fx.Node)]


class Decomposer:
    """Traces each distinct use once, since layers repeat."""

    def __init__(self, draws: bool) -> None:
        """A random operator's parts draw other values than it does, which `draws` allows."""
        self._draws = draws
        self._traced: dict[str, Decomposition | None] = {}

    def trace(self, node: fx.Node, target: Any) -> Decomposition | None:
        if torch.Tag.nondeterministic_seeded in target.tags and not self._draws:
            return None
        key = repr((target, fx.node.map_arg((node.args, node.kwargs), _description)))
        if key not in self._traced:
            attempts = (_trace(node, target, each) for each in _definitions(target))
            self._traced[key] = next(filter(None, attempts), None)
        return self._traced[key]


def _description(node: fx.Node) -> Any:
    value = node.meta.get("val")
    return (value.dtype, value.shape) if isinstance(value, torch.Tensor) else value


def _definitions(target: Any) -> Iterator[Callable[..., Any]]:
    if target._can_decompose():
        yield target.decompose
    if target in decomposition_table:
        yield decomposition_table[target]


def _trace(node: fx.Node, target: Any, definition: Callable[..., Any]) -> Decomposition | None:
    leaves, structure = pytree.tree_flatten((node.args, dict(node.kwargs)))

    def call(*values: Any) -> Any:
        given = iter(values)
        filled = [next(given) if isinstance(leaf, fx.Node) else leaf for leaf in leaves]
        args, kwargs = pytree.tree_unflatten(filled, structure)
        # A definition may change a list that FX has frozen, and may return a named tuple.
        result = definition(*[list(x) if isinstance(x, list) else x for x in args], **kwargs)
        return tuple(result) if isinstance(result, tuple) else result

    stand_ins = _StandIns()
    # A definition may need real data, or refuse these arguments, with an error of any type.
    with contextlib.suppress(Exception), quietly(), torch.no_grad():
        with FakeTensorMode(shape_env=stand_ins.sizes), enable_python_dispatcher():
            examples = [stand_ins.of(each.meta["val"]) for each in argument_nodes(node)]
            traced = make_fx(call)(*examples)
            if has_visible_write(traced):
                traced = make_fx(dispatch_functionalize(call, FunctionalTensorMode()))(*examples)
        if not has_visible_write(traced) and not stand_ins.sizes.replacements:
            return Decomposition(traced, stand_ins.settled())
    return None


class _StandIns:
    """Contiguous tensors with the model's symbolic sizes, in an environment of their own.

    So a definition that fixes or bounds a size does nothing to the rest of the graph.
    """

    def __init__(self) -> None:
        self.sizes = ShapeEnv()
        self.sizes.unbacked_symint_counter = next(_OWN_SYMBOLS)
        self._ranges: dict[Any, Any] = {}

    def of(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return torch.empty(list(map(self.of, value.shape)), dtype=value.dtype)
        if not isinstance(value, _SYMBOLIC):
            return value
        node, theirs = value.node, value.node.shape_env
        names_in(self.sizes).update(names_in(theirs))
        for symbol in node.expr.free_symbols - self._ranges.keys():
            self.sizes.var_to_range[symbol] = self._ranges[symbol] = theirs.var_to_range[symbol]
            if symbol in theirs.backed_var_to_val:
                self.sizes.backed_var_to_val[symbol] = theirs.backed_var_to_val[symbol]
            self.sizes.var_to_sources[symbol] = theirs.var_to_sources.get(symbol, [])
        return type(value)(type(node)(node.expr, self.sizes, node.pytype, node.hint))

    def settled(self) -> list[Assumption]:
        """What tracing assumed. The ranges that it narrowed are put back: they name the sizes."""
        self.sizes.var_to_range.update(self._ranges)
        return assumptions.of_capture(self.sizes, self._ranges.keys())
