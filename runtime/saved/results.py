"""Builds a saved model's results, without PyTorch."""

import collections
import functools
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from eggfuse.runtime.signature import Constant, Container, Group, Tree
from eggfuse.runtime.types import Array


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


def as_tensor(array: Array) -> Any:
    torch = sys.modules["torch"]
    if array.dtype.kind == "V":  # bfloat16
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
