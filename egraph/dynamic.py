"""Reads `dynamic_shapes`, which is given as to `torch.export`."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.export import AdditionalInputs, Dim, ExportedProgram, ShapesCollection
from torch.export.dynamic_shapes import _DimHint, _DimHintType, _tree_map_with_path
from torch.utils import _pytree as pytree
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges


class Loosened(NamedTuple):
    """The axes that `shapes` marks, left for export to fix or to bound as the model needs."""

    shapes: Any


def by_name(model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], shapes: Any) -> Any:
    """One spelling for them all: a dictionary with an entry for each parameter that was given."""
    if isinstance(shapes, Loosened):
        named = by_name(model, args, kwargs, shapes.shapes)
        return pytree.tree_map(lambda dim: Dim.AUTO if _may_vary(dim) else dim, named)
    if isinstance(shapes, ShapesCollection | AdditionalInputs):
        collected: Any = shapes
        return collected.dynamic_shapes(model, args, dict(kwargs))
    bound = _bound(model, args, kwargs)
    if isinstance(shapes, dict):
        return {**dict.fromkeys(bound.arguments), **shapes}
    parameters = bound.signature.parameters.values()
    gathers = any(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in parameters)
    if gathers and len(shapes) == len(args) + len(kwargs) and _is_flat(shapes, args):
        keywords = dict(zip(kwargs, shapes[len(args) :], strict=True))
        return dict(_bound(model, tuple(shapes[: len(args)]), keywords).arguments)
    if len(shapes) != len(bound.arguments):
        raise ValueError(
            f"dynamic_shapes has {len(shapes)} entries for {len(bound.arguments)} arguments"
        )
    return dict(zip(bound.arguments, shapes, strict=True))


def _is_flat(shapes: Any, args: tuple[Any, ...]) -> bool:
    """Whether there is an entry for each argument, rather than one for all of `*args`."""
    return not any(
        isinstance(x, torch.Tensor)
        and isinstance(shape, tuple | list)
        and any(isinstance(each, dict | tuple | list) for each in shape)
        for x, shape in zip(args, shapes, strict=False)
    )


def for_wrapper(function: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], named: Any) -> Any:
    """Restates a function's shapes for the `*args, **kwargs` of the module that calls it."""
    bound = _bound(function, args, kwargs)
    if unknown := named.keys() - bound.arguments.keys():
        raise ValueError(f"dynamic_shapes names {min(unknown)!r}, which is not an argument")
    positional: list[Any] = []
    keywords: dict[str, Any] = {}
    for name, value in bound.arguments.items():
        kind = bound.signature.parameters[name].kind
        if kind is inspect.Parameter.VAR_POSITIONAL:
            positional += named[name] or [None] * len(value)
        elif kind is inspect.Parameter.VAR_KEYWORD:
            keywords |= named[name] or dict.fromkeys(value)
        elif name in kwargs:
            keywords[name] = named[name]
        else:
            positional.append(named[name])
    parts = {"args": tuple(positional), "kwargs": {name: keywords[name] for name in kwargs}}
    return {name: part for name, part in parts.items() if part}


def marked_axes(
    model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], named: Any
) -> dict[int, dict[int, Any]]:
    """For the `id` of each example, its axes that have a `Dim` or a hint. An int is one axis."""
    found: dict[int, dict[int, Any]] = {}

    def note(_: Any, x: Any, shape: Any) -> None:
        if isinstance(x, int) and _may_vary(shape):
            found[id(x)] = {0: shape}
        elif isinstance(x, torch.Tensor) and shape:
            axes = shape.items() if isinstance(shape, dict) else enumerate(shape)
            found[id(x)] = {axis: dim for axis, dim in axes if _may_vary(dim) and axis < x.ndim}

    arguments = dict(_bound(model, args, kwargs).arguments)
    _tree_map_with_path(note, arguments, named, tree_name="inputs")
    return found


def grown(x: Any, axes: Mapping[int, Any]) -> Any:
    """Export takes an example's size of 1 to be fixed, so one that must vary is doubled."""
    for axis, dim in axes.items() if isinstance(x, torch.Tensor) else ():
        if x.shape[axis] == 1 and getattr(dim, "type", None) is not _DimHintType.AUTO:
            x = x.repeat_interleave(2, axis)
    return x


def restore_hinted_ranges(program: ExportedProgram, axes: Sequence[Mapping[int, Any]]) -> None:
    """Export narrows a hint's range to what its graph covers, which is not what was asked for."""
    nodes = program.graph.find_nodes(op="placeholder")
    marks: dict[Any, list[Any]] = defaultdict(list)
    for node, marked in zip(nodes[len(nodes) - len(axes) :], axes, strict=True):
        for axis, dim in marked.items():
            value = node.meta["val"]
            size = value.shape[axis] if isinstance(value, torch.Tensor) else value
            if isinstance(size, torch.SymInt):
                for symbol in size.node.expr.free_symbols:
                    marks[symbol].append(dim)
    for symbol, (first, *others) in marks.items():
        if isinstance(first, _DimHint) and all(first == other for other in others):
            low = -int_oo if first.min is None else first.min
            program.range_constraints[symbol] = ValueRanges(low, first.max or int_oo)


def _may_vary(dim: Any) -> bool:
    return isinstance(dim, Dim) or (
        isinstance(dim, _DimHint) and dim.type is not _DimHintType.STATIC
    )


def _bound(model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> inspect.BoundArguments:
    function: Callable[..., Any] = model.forward if isinstance(model, nn.Module) else model
    try:
        signature = inspect.signature(function)
    except ValueError:  # built-in functions may have none
        signature = inspect.signature(lambda *args, **kwargs: None)
    return signature.bind(*args, **kwargs)
