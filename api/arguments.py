"""Checks a call's arguments against those that were compiled, so none reaches native code wrong."""

import inspect
import itertools
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from eggfuse.egraph.boundary import Fixed, Imported
from eggfuse.egraph.tensors import TORCH_DTYPES
from eggfuse.egraph.term import Term
from eggfuse.runtime import dims
from eggfuse.runtime.dims import Shape, Symbol
from eggfuse.runtime.errors import InputError

_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_MOST_SHAPES_REMEMBERED = 4096

Shapes = tuple[tuple[int, ...], ...]


class Uncovered(InputError):
    """The sizes are in range, but the model does something else at them than what was captured."""


def signature_of(model: Any) -> inspect.Signature | None:
    if isinstance(model, ExportedProgram):
        call = model.module_call_graph[0].signature
        names = call.forward_arg_names if call else None
        parameters = [inspect.Parameter(name, _POSITIONAL[1]) for name in names or ()]
        return inspect.Signature(parameters) if parameters else None
    try:
        return inspect.signature(model.forward if isinstance(model, torch.nn.Module) else model)
    except (TypeError, ValueError):  # built-in functions may have none
        return None


def check_examples(
    signature: inspect.Signature | None, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> None:
    try:
        if signature:
            signature.bind(*args, **kwargs)
    except TypeError as error:
        raise InputError(
            f"The example arguments do not fit the model's signature {signature}: {error}"
        ) from None


class Arguments:
    def __init__(self, imported: Imported, signature: inspect.Signature | None) -> None:
        self._expected, self._structure, self._signature = (
            imported.arguments,
            imported.argument_structure,
            signature,
        )
        args, kwargs = pytree.tree_unflatten([object() for _ in self._expected], self._structure)
        self._positional, self._keywords = len(args), list(kwargs)
        parameters = signature.parameters.values() if signature else ()
        named = [each.name for each in parameters if each.kind in _POSITIONAL]
        self._tops = [
            *(named[at] if at < len(named) else f"args[{at}]" for at in range(len(args))),
            *kwargs,
        ]
        self._names = [
            top + pytree.keystr(path)
            for top, value in zip(self._tops, (*args, *kwargs.values()), strict=True)
            for path, _ in pytree.tree_flatten_with_path(value)[0]
        ]
        terms = [each for each in self._expected if isinstance(each, Term)]
        # The common call, flat tensors by position, is checked without any tree walk.
        self._flat: list[tuple[torch.dtype, tuple[Any, ...]]] | None = None
        is_flat = self._names == self._tops and not kwargs and len(terms) == len(args)
        if is_flat and not imported.strides:
            self._flat = [(TORCH_DTYPES[term.dtype], term.shape) for term in terms]
        self._imported = imported
        self._structures = [spec for half in self._structure.children() for spec in half.children()]
        # An integer that may vary is checked as the shape of a vector would be.
        self._shaped = [
            (name, each.shape if isinstance(each, Term) else (each,))
            for name, each in zip(self._names, self._expected, strict=True)
            if not isinstance(each, Fixed)
        ]
        self._checked: dict[Shapes, dict[Symbol, int]] = {}

    def tensors(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], sizes: dict[Symbol, int]
    ) -> list[torch.Tensor]:
        """The tensors among the arguments, in the graph's order. Fills in `sizes`."""
        flat = self._flat
        if flat is not None and not kwargs and len(args) == len(flat):
            for x, (dtype, shape) in zip(args, flat, strict=False):
                if not (
                    type(x) is torch.Tensor
                    and x.dtype is dtype
                    and x.is_cpu
                    and not x.requires_grad
                    and x.layout is torch.strided
                    and not x.is_nested
                    and x.shape == shape
                ):
                    break
            else:
                return list(args)
        found, shapes = [], []
        leaves = list(zip(self._names, self._leaves(args, kwargs), self._expected, strict=True))
        for name, value, expected in leaves:
            if isinstance(expected, Fixed):
                _check_fixed(name, value, expected.value)
            elif isinstance(expected, Term):
                _check_tensor(name, value, expected)
                found.append(value)
                shapes.append(value.shape)
            elif type(value) is int:
                shapes.append((value,))
            else:
                raise InputError(f"Argument {name} must be an int, not {type(value).__name__}")
        sizes.update(self._sizes(tuple(shapes)))
        for name, value, expected in leaves if self._imported.strides else ():
            if isinstance(expected, Term):
                _check_strides(name, value, self._imported.strides[expected], sizes)
        return found

    def _sizes(self, shapes: Shapes) -> dict[Symbol, int]:
        if (sizes := self._checked.get(shapes)) is None:
            sizes = _solve([shape for _, shape in self._shaped], shapes)
            self._check_shapes(shapes, sizes)
            self._check_coverage(sizes)
            if len(self._checked) >= _MOST_SHAPES_REMEMBERED:
                self._checked.clear()
            self._checked[shapes] = sizes
        return sizes

    def _check_shapes(self, shapes: Shapes, sizes: dict[Symbol, int]) -> None:
        for (name, expected), shape in zip(self._shaped, shapes, strict=True):
            wanted = tuple(dims.substitute(dim, sizes) for dim in expected)
            if tuple(shape) != wanted:
                raise InputError(
                    f"Argument {name} has the wrong shape: expected {wanted}, got {tuple(shape)}"
                )
            for axis, dim in enumerate(expected):
                for size in dims.symbols(dim):
                    low, high = self._imported.ranges.get(size.name, (size.low, size.high))
                    if not low <= sizes[size] <= high:
                        first = dims.evaluate(dim, {**sizes, size: int(max(low, 0))})
                        last = (
                            ""
                            if math.isinf(high)
                            else dims.evaluate(dim, {**sizes, size: int(high)})
                        )
                        span = f"from {first} to {last}" if last else f"at least {first}"
                        raise InputError(
                            f"Argument {name} has shape {tuple(shape)}, which is out of range:"
                            f" dimension {axis} must be {span}"
                        )

    def _check_coverage(self, sizes: dict[Symbol, int]) -> None:
        broken = itertools.chain(
            (f"{size.name} != {n}" for size, n in sizes.items() if not size.low <= n <= size.high),
            (each.text for each in self._imported.assumptions if not each.holds(sizes)),
        )
        if assumption := next(broken, None):
            shapes = ", ".join(f"{name}: [{', '.join(map(str, s))}]" for name, s in self._shaped)
            values = ", ".join(f"{size.name} = {n}" for size, n in sizes.items())
            raise Uncovered(
                f"The graph of ({shapes}) assumes that {assumption}, but this call has {values}"
            )

    def name_of(self, tensor: int) -> str:
        names = [
            name
            for name, each in zip(self._names, self._expected, strict=True)
            if isinstance(each, Term)
        ]
        return names[tensor] if tensor < len(names) else "a buffer of the model"

    def as_compiled(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The same call, with each argument passed as the example passed it."""
        if len(args) == self._positional and kwargs.keys() == set(self._keywords):
            return args, {name: kwargs[name] for name in self._keywords}
        expected = f"The model was compiled for the arguments ({', '.join(self._tops)})"
        if self._signature is None:
            raise InputError(
                f"{expected}, but got {len(args)} positional and the keywords {list(kwargs)}"
            )
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise InputError(f"{expected}: {error}") from None
        bound.apply_defaults()
        parameters = self._signature.parameters
        named = [name for name, each in parameters.items() if each.kind in _POSITIONAL]
        given = {
            named[at] if at < len(named) else f"args[{at}]": x for at, x in enumerate(bound.args)
        }
        given.update(bound.kwargs)
        for name, value in given.items():
            if name not in self._tops and not (
                name in parameters and _same(value, parameters[name].default)
            ):
                raise InputError(f"{expected}, but also got {name}")
        if missing := [name for name in self._tops if name not in given]:
            raise InputError(f"{expected}, but did not get {missing[0]}")
        return tuple(given[name] for name in self._tops[: self._positional]), {
            name: given[name] for name in self._keywords
        }

    def _leaves(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        args, kwargs = self.as_compiled(args, kwargs)
        leaves = []
        for name, value, structure in zip(
            self._tops, (*args, *kwargs.values()), self._structures, strict=True
        ):
            try:
                leaves += structure.flatten_up_to(value)
            except ValueError as error:
                raise InputError(
                    f"Argument {name} is not built as the example was: {error}"
                ) from None
        return leaves


def _same(a: Any, b: Any) -> bool:
    """Stricter than ==, to which 1, 1.0 and True are one, and 0.0 and -0.0, but not two NaNs."""
    return a is b or (type(a) is type(b) and not isinstance(a, torch.Tensor) and repr(a) == repr(b))


def _check_fixed(name: str, value: Any, expected: Any) -> None:
    if not _same(value, expected):
        got = "a tensor" if isinstance(value, torch.Tensor) else repr(value)
        raise InputError(
            f"Argument {name} was compiled in as {expected!r}, but got {got}."
            " Optimize again for the new value."
        )


def _check_tensor(name: str, value: Any, expected: Term) -> None:
    def wrong(what: str, wanted: object, got: object) -> InputError:
        return InputError(f"Argument {name} has the wrong {what}: expected {wanted}, got {got}")

    if type(value) not in _PLAIN_TENSORS:
        raise wrong("type", "a torch.Tensor", type(value).__name__)
    if not value.is_cpu:
        raise wrong("device", "cpu", value.device)
    if value.layout is not torch.strided or value.is_nested:
        raise wrong("layout", "a dense tensor", "a nested one" if value.is_nested else value.layout)
    if value.dtype is not TORCH_DTYPES[expected.dtype]:
        raise wrong("dtype", TORCH_DTYPES[expected.dtype], value.dtype)
    if value.requires_grad and torch.is_grad_enabled():
        raise InputError(
            f"Argument {name} requires grad, but an optimized model computes no gradients."
            " Call it under torch.no_grad(), or detach the argument."
        )


def _check_strides(name: str, x: torch.Tensor, strides: Shape, sizes: dict[Symbol, int]) -> None:
    wanted = tuple(dims.evaluate(stride, sizes) for stride in strides)
    axes = zip(x.shape, x.stride(), wanted, strict=True)
    if x.storage_offset() or any(extent > 1 and got != want for extent, got, want in axes):
        raise InputError(
            f"The model reads memory through strides, so argument {name} must have strides"
            f" {wanted} and offset 0, not {x.stride()} and {x.storage_offset()}"
        )


def _solve(expected: list[Shape], shapes: Shapes) -> dict[Symbol, int]:
    """Finds each symbol from the first extent that is linear in it, plain symbols first."""
    pairs = [
        pair for ours in zip(expected, shapes, strict=True) for pair in zip(*ours, strict=False)
    ]
    sizes: dict[Symbol, int] = {}
    for dim, extent in sorted(
        pairs, key=lambda pair: (len(dims.symbols(pair[0])), not dims.as_symbol(pair[0]))
    ):
        rest = dims.substitute(dim, sizes)
        if len(unknown := dims.symbols(rest)) == 1:
            (size,) = unknown
            if isinstance(step := dims.coefficient(rest, size), int) and step:
                sizes[size] = (extent - dims.evaluate(rest, {size: 0})) // step
    return sizes
