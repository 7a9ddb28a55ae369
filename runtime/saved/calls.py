"""Matches a call's arguments to a saved model's, and builds its results, without PyTorch."""

import collections
import functools
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from eggfuse.runtime.errors import InputError
from eggfuse.runtime.saved.records import Constant, Container, Entry, Group, Integer, Tensor, Tree
from eggfuse.runtime.types import Array, DType

Bound = list[tuple[Tensor | Integer, Any]]


class Fields(dict[Any, Any]):
    """Stands in for an object of the model's own class. Read it by attribute, key or position."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None

    def __missing__(self, key: Any) -> Any:
        if not isinstance(key, int | slice):
            raise KeyError(key)
        return tuple(self.values())[key]


def same(a: Any, b: Any) -> bool:
    """Stricter than ==, to which 1, 1.0 and True are one, and 0.0 and -0.0, but not two NaNs."""
    return a is b or (type(a) is type(b) and not hasattr(a, "shape") and repr(a) == repr(b))


def bind(entry: Entry, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Bound:
    """Each argument that may vary, with its value."""
    expected = entry.routines[0].arguments

    def wrong(complaint: str) -> InputError:
        return InputError(
            f"The model was compiled for the arguments ({', '.join(expected)}), but {complaint}"
        )

    # Names need not be identifiers, so a dict in the place of a tensor stands for keywords.
    takes_a_tensor = isinstance(next(iter(expected.values()), None), Tensor)
    if len(args) == 1 and takes_a_tensor and isinstance(args[0], Mapping):
        kwargs, args = {**args[0], **kwargs}, []
    names = entry.positional
    given = {names[at] if at < len(names) else f"args[{at}]": x for at, x in enumerate(args)}
    for name, value in kwargs.items():
        if name in given:
            raise wrong(f"got {name} twice")
        given[name] = value
    for name in given.keys() - expected.keys():
        if name not in entry.defaults or not same(given[name], entry.defaults[name]):
            raise wrong(f"also got {name}")
    found: Bound = []
    for name, tree in expected.items():
        if name not in given and name not in entry.defaults:
            raise wrong(f"did not get {name}")
        _flatten(name, tree, given[name] if name in given else entry.defaults[name], found)
    return found


def _flatten(name: str, tree: Tree, value: Any, found: Bound) -> None:
    if isinstance(tree, Group):
        keys = tree.keys or range(len(tree.children))
        for key, child, part in zip(keys, tree.children, _parts(name, tree, value), strict=True):
            _flatten(f"{name}[{key!r}]", child, part, found)
    elif isinstance(tree, Tensor | Integer):
        found.append((tree, value))
    elif isinstance(tree, Constant) and not same(value, tree.value):
        got = "an array" if hasattr(value, "shape") else repr(value)
        raise InputError(f"Argument {name} was compiled in as {tree.value!r}, but got {got}")


def _parts(name: str, group: Group, value: Any) -> list[Any]:
    """The model's own classes may not be importable here, so plain ones will do."""
    is_sequence = group.container not in (Container.DICT, Container.OBJECT)
    if isinstance(value, tuple | list):
        if is_sequence and len(value) == len(group.children):
            return list(value)
    elif isinstance(value, Mapping):
        if group.container not in (Container.TUPLE, Container.LIST) and {*value} == {*group.keys}:
            return [value[key] for key in group.keys]
    elif group.container is Container.OBJECT and all(hasattr(value, str(k)) for k in group.keys):
        return [getattr(value, str(key)) for key in group.keys]
    wanted = f"{len(group.children)} items" if is_sequence else f"the keys {list(group.keys)}"
    raise InputError(f"Argument {name} is not built as the example was: it must have {wanted}")


def build(tree: Tree, results: Iterator[Any]) -> Any:
    if not isinstance(tree, Group):
        return tree.value if isinstance(tree, Constant) else next(results)
    parts = [build(child, results) for child in tree.children]
    match tree.container:
        case Container.TUPLE:
            return tuple(parts)
        case Container.LIST:
            return parts
        case Container.NAMED_TUPLE:
            return _named_tuple(tree.name, tree.keys)(*parts)
    kind = dict if tree.container is Container.DICT else Fields
    return kind(zip(tree.keys, parts, strict=True))


@functools.cache
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    return collections.namedtuple(name, fields, rename=True)


def is_tensor(value: Any) -> bool:
    """Whoever has a tensor has imported torch."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def as_array(expected: Tensor, value: Any) -> Array:
    """Shares the value's memory."""

    dtype = expected.type.dtype
    if type(value) is np.ndarray and value.dtype is dtype.numpy:
        return value

    def wrong(what: str, wanted: object, got: object) -> InputError:
        return InputError(
            f"Argument {expected.name} has the wrong {what}: expected {wanted}, got {got}"
        )

    if is_tensor(value):
        torch = sys.modules["torch"]
        if not value.is_cpu or value.layout is not torch.strided or value.is_nested:
            raise wrong("layout", "a dense CPU tensor", f"{value.layout} on {value.device}")
        if value.dtype is not getattr(torch, dtype.name):
            raise wrong("dtype", dtype, value.dtype)
        if value.requires_grad and torch.is_grad_enabled():
            raise InputError(
                f"Argument {expected.name} requires grad, but a saved model computes no gradients."
                " Call it under torch.no_grad(), or detach the argument."
            )
        value = value.detach().resolve_neg()
        value = (value.view(torch.int16) if dtype is DType.bfloat16 else value).numpy()
        value = value.view(dtype.numpy)
    elif not isinstance(value, np.ndarray | np.generic):
        raise wrong("type", "a NumPy array or a torch.Tensor", type(value).__name__)
    if value.dtype != dtype.numpy:
        raise wrong("dtype", dtype, value.dtype)
    return np.asarray(value)


def as_tensor(array: Array) -> Any:
    torch = sys.modules["torch"]
    if array.dtype.kind == "V":  # bfloat16
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
