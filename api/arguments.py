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
from eggfuse.runtime import dims
from eggfuse.runtime.dims import Symbol
from eggfuse.runtime.errors import InputError

_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def signature_of(model: Any) -> inspect.Signature | None:
    if isinstance(model, ExportedProgram):
        call = model.module_call_graph[0].signature
        names = call.forward_arg_names if call else None
        return (
            (names
            and inspect.Signature([inspect.Parameter(name, _POSITIONAL[1]) for name in names]))
            or None
        )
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
        if self._names == self._tops and not kwargs and len(terms) == len(args):
            self._flat = [(TORCH_DTYPES[term.dtype], term.shape) for term in terms]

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
        found = []
        for name, value, expected in zip(
            self._names, self._leaves(args, kwargs), self._expected, strict=True
        ):
            if isinstance(expected, Fixed):
                _check_fixed(name, value, expected.value)
            else:
                _check_tensor(name, value, expected)
                found.append((name, value, expected))
        _bind_sizes(found, sizes)
        return [value for _, value, _ in found]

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
        structures = [spec for half in self._structure.children() for spec in half.children()]
        leaves = []
        for name, value, structure in zip(
            self._tops, (*args, *kwargs.values()), structures, strict=True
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
            f"Argument {name} was compiled in as {expected!r}, but got {got}. Optimize again for the new value."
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


def _bind_sizes(found: list[tuple[str, torch.Tensor, Term]], sizes: dict[Symbol, int]) -> None:
    for name, value, expected in found:
        for dim, extent in zip(expected.shape, value.shape, strict=False):
            if len(unknown := dims.symbols(dim) - sizes.keys()) == 1:
                (size,) = unknown
                step = dims.coefficient(known := dims.substitute(dim, sizes), size)
                if isinstance(step, int) and step:
                    sizes[size] = (extent - dims.evaluate(known, {size: 0})) // step
                    if not size.low <= sizes[size] <= size.high:
                        low, high = dims.interval(known)
                        raise InputError(
                            f"Argument {name} has shape {tuple(value.shape)}, but the size {extent} must lie in {low}..{high}"
                        )
    for name, value, expected in found:
        shape = tuple(dims.substitute(dim, sizes) for dim in expected.shape)
        if tuple(value.shape) != shape:
            raise InputError(
                f"Argument {name} has the wrong shape: expected {shape}, got {tuple(value.shape)}"
            )
