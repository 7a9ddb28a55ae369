"""Reads `dynamic_shapes`, which is given as to `torch.export`: the axes that it marks to vary."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import nn
from torch.export import AdditionalInputs, Dim, ShapesCollection
from torch.export.dynamic_shapes import _DimHint, _DimHintType, _tree_map_with_path
from torch.utils import _pytree as pytree

from eggfuse.runtime import signature as calls

Marks = Mapping[int, Any]  # a `Dim` or a hint for some of a tensor's axes. An int is one axis.


class Loosened(NamedTuple):
    """The axes that `shapes` marks, which the model may fix or bound as it needs."""

    shapes: Any


class Linear(NamedTuple):
    """A named size, as `factor * root + offset`."""

    root: Any
    factor: int
    offset: int

    @staticmethod
    def of(dim: Dim) -> "Linear":
        if (root := getattr(dim, "root", dim)) is dim:
            return Linear(dim, 1, 0)
        offset, next_ = (int(dim.fn(sympy.Integer(n))) for n in (0, 1))  # type: ignore[attr-defined]
        return Linear(root, next_ - offset, offset)


def by_name(model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], shapes: Any) -> Any:
    """One spelling for them all: a dictionary with an entry for each argument, in their order."""
    if shapes is None:
        return None
    if isinstance(shapes, Loosened):
        return Loosened(by_name(model, args, kwargs, shapes.shapes))
    if isinstance(shapes, ShapesCollection | AdditionalInputs):
        collected: Any = shapes
        shapes = collected.dynamic_shapes(model, args, dict(kwargs))
    names, bound = names_of(model, args, kwargs), signature_of(model).bind(*args, **kwargs)
    if not isinstance(shapes, dict):
        # An entry stands for a parameter, unless there is one for each argument that is gathered.
        gathers = {*names} != {*bound.arguments}
        if gathers and len(shapes) == len(names) and _is_flat(shapes, [*args, *kwargs.values()]):
            shapes = dict(zip(names, shapes, strict=True))
        elif len(shapes) == len(bound.arguments):
            shapes = dict(zip(bound.arguments, shapes, strict=True))
        else:
            raise ValueError(f"dynamic_shapes has {len(shapes)} entries for {len(names)} arguments")
    named = dict.fromkeys(names)
    for name, shape in shapes.items():
        kind = getattr(bound.signature.parameters.get(name), "kind", None)
        kind = None if name in names or shape is None else kind
        if kind is inspect.Parameter.VAR_KEYWORD:
            named |= shape
        elif kind is inspect.Parameter.VAR_POSITIONAL:
            gathered = names[len(args) - len(bound.arguments.get(name, ())) : len(args)]
            if len(shape) != len(gathered):
                raise ValueError(f"dynamic_shapes has {len(shape)} entries for *{name}")
            named |= zip(gathered, shape, strict=True)
        else:
            named[name] = shape
    for name in (name for name, shape in named.items() if name not in names and shape is not None):
        raise ValueError(f"dynamic_shapes names {name!r}, but the arguments are {names}")
    return {name: named[name] for name in names}


def _is_flat(shapes: Any, arguments: Sequence[Any]) -> bool:
    """Whether no tensor's entry holds those of further tensors."""
    return not any(
        isinstance(each, dict | tuple | list)
        for x, shape in zip(arguments, shapes, strict=True)
        if isinstance(x, torch.Tensor) and isinstance(shape, dict | tuple | list)
        for each in (shape.values() if isinstance(shape, dict) else shape)
    )


def of_leaves(arguments: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
    """What `by_name` says of each leaf of the arguments."""
    found: list[Any] = []

    def note(_: Any, x: Any, entry: Any) -> None:
        found.append(entry)

    for value, (name, shape) in zip(arguments, named.items(), strict=True):
        if shape is None:
            found += [None] * len(pytree.tree_leaves(value))
        else:
            _tree_map_with_path(note, {name: value}, {name: shape}, tree_name="inputs")
    return found


def marks_of(x: Any, shape: Any) -> Marks:
    if isinstance(x, torch.Tensor) and isinstance(shape, dict | tuple | list):
        axes = shape.items() if isinstance(shape, dict) else enumerate(shape)
        valid = range(-x.ndim, x.ndim)
        return {axis % x.ndim: dim for axis, dim in axes if axis in valid and _may_vary(dim)}
    return {0: shape} if type(x) is int and _may_vary(shape) else {}


def is_auto(dim: Any) -> bool:
    return isinstance(dim, _DimHint) and dim.type is _DimHintType.AUTO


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
