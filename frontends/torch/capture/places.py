"""The places where Python keeps a value: entries of dicts, attributes, and contents of lists."""

import contextlib
import enum
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from operator import is_
from types import MethodType
from typing import Any

import numpy as np
import torch

ABSENT: Any = type("Absent", (), {"__repr__": lambda _: "nothing"})()

# Values that cannot change, and that hold nothing that can.
ATOMS = (
    *(type(None), type(...), type(ABSENT), bool, int, float, complex, str, bytes, range),
    *(enum.Enum, np.number, np.bool_, np.dtype),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)


def same(a: Any, b: Any) -> bool:
    """Whether no model could tell them apart. To ==, 1 and 1.0 are one, and so are 0.0 and -0.0."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, tuple):
        return same_items(a, b)
    if isinstance(a, MethodType):
        return a.__func__ is b.__func__ and a.__self__ is b.__self__
    if isinstance(a, float | complex | np.inexact):
        return repr(a) == repr(b)
    return isinstance(a, ATOMS) and bool(a == b)


def same_items(a: Any, b: Any) -> bool:
    return len(a) == len(b) and (all(map(is_, a, b)) or all(map(same, a, b)))


def entries(live: dict[Any, Any]) -> dict[Any, Any]:
    """A copy, which runs none of a subclass's code."""
    kind: Any = OrderedDict if isinstance(live, OrderedDict) else dict
    return dict(kind.items(live))


def same_entries(a: Mapping[Any, Any], b: Mapping[Any, Any]) -> bool:
    return same_items(tuple(a), tuple(b)) and same_items(tuple(a.values()), tuple(b.values()))


@dataclass(frozen=True, eq=False)
class Place:
    """An attribute that is in no dict: a slot, a closure's variable, or a tensor's `.data`."""

    holder: Any
    key: Any
    path: str  # as the user would write it

    @property
    def identity(self) -> tuple[int, Any]:
        return id(self.holder), self.key

    def get(self) -> Any:
        try:
            return object.__getattribute__(self.holder, self.key)
        except (AttributeError, ValueError):  # the second is an empty cell's
            return ABSENT

    def set(self, value: Any) -> None:
        if value is not ABSENT:
            object.__setattr__(self.holder, self.key, value)
        elif self.get() is not ABSENT:
            object.__delattr__(self.holder, self.key)

    def holds(self, value: Any) -> bool:
        return same(self.get(), value)


@dataclass(frozen=True, eq=False)
class Entry(Place):
    """An item of a dict, which may be the attributes of `owner` or a module's globals."""

    owner: Any = None

    def get(self) -> Any:
        return dict.get(self.holder, self.key, ABSENT)

    def set(self, value: Any) -> None:
        if isinstance(self.owner, type):  # whose lookups are cached
            with contextlib.suppress(AttributeError):
                type.__delattr__(self.owner, self.key)
            if value is not ABSENT:
                type.__setattr__(self.owner, self.key, value)
        elif value is not ABSENT:
            self.holder[self.key] = value
        elif self.key in self.holder:
            del self.holder[self.key]


class Contents(Place):
    """All the items of a list, deque or set, as a tuple."""

    def get(self) -> Any:
        return tuple(self.holder)

    def set(self, value: Any) -> None:
        self.holder.clear()
        (self.holder.update if isinstance(self.holder, set) else self.holder.extend)(value)

    def holds(self, value: Any) -> bool:
        return same_items(self.get(), value)


class Elements(Place):
    """The bytes of a NumPy array, or of one of Python's."""

    def get(self) -> Any:
        return np.asarray(self.holder).tobytes()

    def set(self, value: Any) -> None:
        view = np.asarray(self.holder)
        view[...] = np.frombuffer(value, view.dtype).reshape(view.shape)


class Memo(Place):
    """The dict in which a function remembers its results. It may gain more, but must lose none."""

    def get(self) -> Any:
        return tuple(self.holder), tuple(self.holder.values())

    def set(self, value: Any) -> None:
        """What it has lost, it computes again."""

    def holds(self, value: Any) -> bool:
        return all(map(is_, map(self.holder.get, value[0]), value[1]))


class Setting(Place):
    """What a function without arguments gives, and `key` sets: a context variable, say."""

    def get(self) -> Any:
        return self.holder()

    def set(self, value: Any) -> None:
        self.key(value)

    def holds(self, value: Any) -> bool:
        return (now := self.holder()) is value or same(now, value)
