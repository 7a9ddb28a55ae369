"""Checks a call's arguments against those that were compiled, so none reaches native code wrong."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from eggfuse.egraph.boundary import Fixed, Imported
from eggfuse.egraph.tensors import TORCH_DTYPES
from eggfuse.egraph.term import Term
from eggfuse.runtime import dims, shapes
from eggfuse.runtime.dims import Shape, Symbol
from eggfuse.runtime.errors import InputError
from eggfuse.runtime.saved.calls import same
from eggfuse.runtime.shapes import Shapes

_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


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


def positional_names(signature: inspect.Signature | None) -> list[str]:
    parameters = signature.parameters.values() if signature else ()
    return [each.name for each in parameters if each.kind in _POSITIONAL]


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
        named = positional_names(signature)
        self.tops = [
            *(named[at] if at < len(named) else f"args[{at}]" for at in range(len(args))),
            *kwargs,
        ]
        self._names = [
            top + pytree.keystr(path)
            for top, value in zip(self.tops, (*args, *kwargs.values()), strict=True)
            for path, _ in pytree.tree_flatten_with_path(value)[0]
        ]
        terms = [each for each in self._expected if isinstance(each, Term)]
        # The common call, flat tensors by position, is checked without any tree walk.
        self._flat: list[tuple[torch.dtype, tuple[Any, ...]]] | None = None
        is_flat = self._names == self.tops and not kwargs and len(terms) == len(args)
        if is_flat and not imported.strides:
            self._flat = [(TORCH_DTYPES[term.dtype], term.shape) for term in terms]
        self._imported = imported
        self._structures = [spec for half in self._structure.children() for spec in half.children()]
        # An integer that may vary is checked as the shape of a vector would be.
        self.shaped = [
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
        found, extents = [], []
        leaves = list(zip(self._names, self._leaves(args, kwargs), self._expected, strict=True))
        for name, value, expected in leaves:
            if isinstance(expected, Fixed):
                _check_fixed(name, value, expected.value)
            elif isinstance(expected, Term):
                _check_tensor(name, value, expected)
                found.append(value)
                extents.append(value.shape)
            elif type(value) is int:
                extents.append((value,))
            else:
                raise InputError(f"Argument {name} must be an int, not {type(value).__name__}")
        sizes.update(self._sizes(tuple(extents)))
        for name, value, expected in leaves if self._imported.strides else ():
            if isinstance(expected, Term):
                _check_strides(name, value, self._imported.strides[expected], sizes)
        return found

    @property
    def symbols(self) -> list[Symbol]:
        return sorted({s for _, shape in self.shaped for dim in shape for s in dims.symbols(dim)})

    def shapes_at(self, sizes: Mapping[Symbol, int]) -> Shapes:
        return tuple(tuple(dims.evaluate(dim, sizes) for dim in shape) for _, shape in self.shaped)

    def covers(self, found: Shapes) -> bool:
        try:
            self._sizes(found)
        except InputError:
            return False
        return True

    def _sizes(self, found: Shapes) -> dict[Symbol, int]:
        if (sizes := self._checked.get(found)) is None:
            sizes = shapes.sizes_of(self.shaped, found, self._imported.ranges)
            broken = (each.text for each in self._imported.assumptions if not each.holds(sizes))
            for assumption in shapes.beyond_bounds(sizes) or broken:
                raise shapes.uncovered(self.shaped, sizes, assumption)
            if len(self._checked) >= shapes.MOST_REMEMBERED:
                self._checked.clear()
            self._checked[found] = sizes
        return sizes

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
        expected = f"The model was compiled for the arguments ({', '.join(self.tops)})"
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
        named = positional_names(self._signature)
        given = {
            named[at] if at < len(named) else f"args[{at}]": x for at, x in enumerate(bound.args)
        }
        given.update(bound.kwargs)
        for name, value in given.items():
            if name not in self.tops and not (
                name in parameters and same(value, parameters[name].default)
            ):
                raise InputError(f"{expected}, but also got {name}")
        if missing := [name for name in self.tops if name not in given]:
            raise InputError(f"{expected}, but did not get {missing[0]}")
        return tuple(given[name] for name in self.tops[: self._positional]), {
            name: given[name] for name in self._keywords
        }

    def _leaves(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        args, kwargs = self.as_compiled(args, kwargs)
        leaves = []
        for name, value, structure in zip(
            self.tops, (*args, *kwargs.values()), self._structures, strict=True
        ):
            try:
                leaves += structure.flatten_up_to(value)
            except ValueError as error:
                raise InputError(
                    f"Argument {name} is not built as the example was: {error}"
                ) from None
        return leaves


def _check_fixed(name: str, value: Any, expected: Any) -> None:
    if not same(value, expected):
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
