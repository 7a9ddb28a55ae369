"""Reads `dynamic_shapes`, which is given as to `torch.export`, and exports with it."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch._dynamo.exc import UserError
from torch._subclasses import FakeTensor
from torch.export import AdditionalInputs, Dim, ExportedProgram, ShapesCollection
from torch.export.dynamic_shapes import _DimHint, _DimHintType, _tree_map_with_path
from torch.utils import _pytree as pytree
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

from eggfuse.frontends.torch import assumptions, layouts
from eggfuse.runtime import signature as calls


class Loosened(NamedTuple):
    """The axes that `shapes` marks, left for export to fix or to bound as the model needs."""

    shapes: Any


def by_name(model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], shapes: Any) -> Any:
    """One spelling for them all: a dictionary with an entry for each parameter that was given."""
    if shapes is None:
        return None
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


def export(
    run: Callable[..., ExportedProgram],
    model: Any,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    shapes: Any,
    keeps_repeats: bool = False,
) -> ExportedProgram:
    """`run` is `torch.export.export` less its module. It gets stand-ins for the examples."""
    made: dict[tuple[Any, int], Any] = {}

    def once(make: Callable[..., Any], x: Any, *rest: Any) -> Any:
        """Export takes two examples that are one tensor to be so in every call."""
        new = make(x, *rest)
        return made.setdefault((make, id(x)), new) if keeps_repeats else new

    args, kwargs = pytree.tree_map_only(
        torch.Tensor, lambda x: once(example_of, x), (args, dict(kwargs))
    )
    if not shapes:
        return run(args, kwargs)
    marked = marked_axes(model, args, kwargs, shapes)
    leaves, structure = pytree.tree_flatten((args, kwargs))
    axes = [marked.get(id(leaf), {}) for leaf in leaves]
    args, kwargs = pytree.tree_unflatten(
        [once(grown, *pair) for pair in zip(leaves, axes, strict=True)], structure
    )

    def attempt(defers: bool) -> ExportedProgram:
        with assumptions.comparisons_noted() as outcomes:
            program = run(
                args,
                kwargs,
                dynamic_shapes=shapes,
                prefer_deferred_runtime_asserts_over_guards=defers,
            )
        program.graph_module.meta[assumptions.COMPARISONS] = outcomes
        return program

    try:
        program = attempt(defers=False)
    except UserError as error:
        # The graph may hold for only part of a range, which a call can check. That comes second
        # because export then misses sizes that are fixed, or equal to one another.
        if "Constraints violated" not in str(error) or "Not all values" not in str(error):
            raise
        program = attempt(defers=True)
    restore_hinted_ranges(program, axes)
    return program


def example_of(x: Any) -> Any:
    """A plain value like a symbolic one, or a tensor's like with memory that is never touched."""
    if isinstance(x, torch.SymInt | torch.SymFloat | torch.SymBool):
        return x.node.pytype(x.node.hint or 0)
    if not isinstance(x, torch.Tensor):
        return x
    is_plain = type(x) in (torch.Tensor, nn.Parameter, FakeTensor)
    if not is_plain or x.layout is not torch.strided or x.is_nested or x.is_quantized:
        return x.detach().clone()
    shape, strides = (list(map(example_of, each)) for each in (x.shape, x.stride()))
    return torch.empty_strided(shape, strides, dtype=x.dtype, device=x.device)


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
            shape = [2 if each == axis % x.ndim else n for each, n in enumerate(x.shape)]
            x = layouts.like(x, shape)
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


def signature_of(model: Any) -> inspect.Signature:
    try:
        return inspect.signature(model.forward if isinstance(model, nn.Module) else model)
    except (TypeError, ValueError):  # built-in functions may have none
        return inspect.signature(lambda *args, **kwargs: None)


def names_of(model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[str]:
    """What to call each argument."""
    return calls.names_of(positional_names(signature_of(model)), len(args), kwargs)


def positional_names(signature: inspect.Signature | None) -> tuple[str, ...]:
    parameters = signature.parameters.values() if signature else ()
    return tuple(
        x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)
    )


def _bound(model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> inspect.BoundArguments:
    return signature_of(model).bind(*args, **kwargs)
