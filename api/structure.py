"""Notices when a model's submodules, tensors, settings or hooks are replaced."""

from typing import Any

import torch
from torch import nn
from torch._C._dynamo.guards import dict_version
from torch.utils.hooks import RemovableHandle

_SETTINGS = (bool, int, float, str, type(None))
_GROWING = ("_modules", "_forward_hooks", "_forward_pre_hooks")  # a new entry changes results


class Structure:
    """The submodules, tensors, settings and hooks of a model, as they were when it was captured."""

    def __init__(self, model: Any) -> None:
        owner = getattr(model, "__self__", model)
        places: list[tuple[dict[str, Any], str]] = []
        containers = []
        self._growing: list[dict[Any, Any]] = []
        for module in owner.modules() if isinstance(owner, nn.Module) else ():
            fields = vars(module)
            places += [(fields, name) for name in fields if _may_matter(module, name)]
            for table in ("_parameters", "_buffers", *_GROWING):
                places += [(fields[table], name) for name in fields[table]]
            containers += [fields["_modules"]] if hasattr(module, "__len__") else []
            self._growing += [fields[table] for table in _GROWING]
        self._tables = [table for table, _ in places]
        self._names = [name for _, name in places]
        self._contents = [table[name] for table, name in places]
        self._lengths = list(map(len, self._growing))
        self._watched = list({id(table): table for table in (*self._tables, *containers)}.values())
        self._stamp = self._read_stamp()

    def changed(self) -> bool:
        """Asked on every call, with cold caches, so it looks closely only after a write."""
        stamp = self._read_stamp()
        if stamp == self._stamp:
            return False
        if self._differs():
            return True
        self._stamp = stamp
        return False

    def _read_stamp(self) -> list[int]:
        return [
            RemovableHandle.next_id,
            *map(dict_version, self._watched),
        ]  # any new hook takes an id

    def _differs(self) -> bool:
        if self._lengths != list(map(len, self._growing)):
            return True
        return not all(map(_same, map(dict.get, self._tables, self._names), self._contents))


def _may_matter(module: nn.Module, name: str) -> bool:
    value = vars(module)[name]
    if isinstance(value, _SETTINGS):
        return not name.startswith("_")
    return isinstance(value, torch.Tensor)


def _same(a: object, b: object) -> bool:
    return a is b or (isinstance(a, _SETTINGS) and repr(a) == repr(b))
