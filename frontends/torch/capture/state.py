"""The Python state that a call of a model can read, each part copied before the call can touch it.

The walk starts at the model. It takes in the whole of a container, but follows an attribute, a
global or a closure's variable only once code that names it begins to run.
"""

import argparse
import array
import collections
import contextvars
import functools
import gc
import io
import operator
import random
import sys
import threading
import types
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import numpy.random
import torch
from torch import nn
from torch.utils import _pytree as pytree

from eggfuse.frontends.torch.capture import bytecode, lines
from eggfuse.frontends.torch.capture.places import (
    ABSENT,
    ATOMS,
    Contents,
    Elements,
    Entry,
    Memo,
    Place,
    Setting,
    entries,
)

MODEL = "self"  # the path of the model

_MEMBERS = ("_modules", "_parameters", "_buffers")  # their entries read as attributes
# Python calls these without naming them.
_SPECIAL = {name for name in dir(operator) if name.startswith("__")} | {
    *("__getattr__", "__getattribute__", "__missing__", "__iter__", "__len__", "__bool__"),
    *("__init__", "__post_init__", "__enter__", "__exit__", "__get__"),
}
_UNREAD = frozenset({"_backward_hooks", "_backward_pre_hooks", "__dict__", "__weakref__"})
_PLAIN_OBJECTS = (
    *(types.SimpleNamespace, argparse.Namespace, nn.Module),
    *(collections.UserDict, collections.UserList, collections.ChainMap),
)
_MEMOISED = type(functools.cache(len))
_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__self__",),
    type(numpy.random.rand): ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    slice: ("start", "stop", "step"),
    _MEMOISED: ("__wrapped__",),
}
_ARRAYS = (array.array, bytearray)
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9  # among a type's flags
_FEW = 64  # strings in a longer container are data, not names

Holder = tuple[int, Any]  # the identity of a place


@dataclass(eq=False)
class Table:
    """A dict, as it was when it was first met."""

    live: dict[Any, Any]
    before: dict[Any, Any]
    path: str
    owner: Any = None  # whose attributes they are
    is_whole: bool = False  # every entry may be read
    is_temporary: bool = False  # the call made it, as the globals of an `exec`
    globals: set[Any] = field(default_factory=set)  # those that code has named

    @property
    def is_namespace(self) -> bool:
        """Whether it is a module's or a class's, and so fills up as things are imported."""
        return bool(self.globals) or isinstance(self.owner, types.ModuleType | type)

    def entry(self, key: Any) -> Entry:
        head, _, last = self.path.rpartition(".")
        if self.owner is None and last in _MEMBERS:
            path = f"{head}.{key}"
        elif self.owner is not None or self.globals:
            path = f"{self.path}.{key}" if self.path else str(key)
        else:
            path = f"{self.path}[{key!r}]" if isinstance(key, ATOMS) else f"{self.path}[...]"
        return Entry(self.live, key, path, self.owner)


class State:
    def __init__(self, is_data: bool = False) -> None:
        """Of data, such as a call's arguments, it takes in every attribute and no class."""
        self._is_data = is_data
        self.names: set[str] = {*_MEMBERS}  # the attributes that may be read
        self.tables: dict[int, Table] = {}
        self.values: list[tuple[Place, Any]] = []  # the places that are in no dict
        self.objects: dict[int, tuple[Any, str]] = {}  # all that was met, with a path to it
        self.holders: dict[int, set[Holder]] = collections.defaultdict(set)
        self.classes: list[tuple[Any, type]] = []
        self.generators: list[tuple[Any, str, Any]] = []
        self.iterators: list[str] = []
        self.memoised: list[Any] = []
        self.code: dict[tuple[int, int], tuple[types.CodeType, bytecode.Names]] = {}
        self._cell_names: set[str] = set()
        self._cells: dict[str, list[types.CellType]] = collections.defaultdict(list)
        self._waiting: dict[str, list[tuple[Table, str]]] = collections.defaultdict(list)
        self._functions: dict[tuple[int, int], list[Any]] = collections.defaultdict(list)
        self._pending: collections.deque[tuple[Any, str, Holder]] = collections.deque()
        self.assumes_all_code_runs = False
        self._probes = False

    def add(self, value: Any, path: str) -> None:
        self._pending.append((value, path, (0, path)))
        self._walk()

    def runs(self, code: types.CodeType, namespace: dict[str, Any]) -> bytecode.Names:
        """Some of the model's code is about to run, with these globals."""
        names = self._runs(code, namespace)
        self._walk()
        return names

    def may_run(self, function: Any) -> None:
        """Takes in what is at hand for a function, so that its tensors are known beforehand."""
        for each in (
            function,
            getattr(function, "__func__", None),
            getattr(function, "func", None),
        ):
            if type(each) is types.FunctionType and not lines.is_library(each.__globals__):
                self.runs(each.__code__, each.__globals__)

    def add_tensor_methods(self) -> None:
        methods = gc.get_referents(vars(torch.Tensor))[0]
        self._add_attributes(torch.Tensor, methods, "torch.Tensor")
        self.tables[id(methods)].globals |= _SPECIAL - _UNREAD
        self._walk()

    def reads_property(self, x: torch.Tensor, name: str) -> Any:
        if id(x) in self.objects:
            get, set_ = (functools.partial(each, x, name) for each in (getattr, setattr))
            self._take(Setting(get, set_, f"{self.objects[id(x)][1]}.{name}"))
            self._walk()
        return getattr(x, name)

    def probes(self) -> None:
        """Code asks for attributes that may be absent, so even a tensor that has none is read."""
        if not self._probes:
            self._probes = True
            for x, path in list(self.objects.values()):
                if issubclass(type(x), torch.Tensor):
                    self._add_attributes(x, _attributes(x), path)
            self._walk()

    def method_runs(self, owner: Any, code: types.CodeType) -> None:
        """Of one of the standard library's objects, such as an event, a queue or a parser."""
        if id(owner) in self.objects and not isinstance(owner, type | types.ModuleType):
            self._add_attributes(owner, _attributes(owner), self.objects[id(owner)][1])
            self.reads(bytecode.names_in(code, code.co_filename).attributes)

    def forget_temporaries(self) -> None:
        self.tables = {key: each for key, each in self.tables.items() if not each.is_temporary}

    def reads_entry(self, live: dict[Any, Any], key: Any, path: str) -> None:
        self._table(live, path).globals.add(key)

    def reads(self, names: Iterable[str]) -> None:
        self._reads(names)
        self._walk()

    def reads_all_of(self, value: Any) -> None:
        """Code may take any attribute of this object, by a name that it computes."""
        if id(value) in self.objects and not isinstance(value, types.ModuleType | type):
            table = self.tables.get(id(_attributes(value)))
            if table and not table.is_whole:
                table.is_whole = True
                for key in table.before.keys() - _UNREAD:
                    self._follow(table, key)
            self._walk()

    def attributes_of(self, value: Any, names: Iterable[str]) -> list[Any]:
        """Those that it had, of these."""
        if (own := self.tables.get(id(_attributes(value)))) is None:
            return []
        children = self.tables.get(id(own.before.get("_modules")), own)
        return [children.before.get(name, own.before.get(name)) for name in names]

    def assume_all_code_runs(self) -> None:
        """For a call that cannot be watched: every function in reach is taken to run."""
        if self.assumes_all_code_runs:
            return
        self.assumes_all_code_runs = True
        for (_, namespace), (code, _) in list(self.code.items()):
            self._inner_code_runs(code, self.tables[namespace].live)
        for functions in list(self._functions.values()):
            self._runs(functions[0].__code__, functions[0].__globals__)
        self._walk()

    def tensors(self) -> Iterator[tuple[torch.Tensor, str]]:
        """Those that have been met, and those that one more name would reach."""
        near = [
            (table.before[key], table.entry(key).path)
            for waiting in self._waiting.values()
            for table, key in waiting
            if issubclass(type(table.before[key]), torch.Tensor) and not table.is_namespace
        ]
        met = (*self.objects.values(), *near)
        return (pair for pair in met if issubclass(type(pair[0]), torch.Tensor))

    def is_read(self, table: Table, key: Any) -> bool:
        is_named = key in table.globals or (table.owner is not None and key in self.names)
        return is_named or (table.is_whole and key not in _UNREAD)

    def _walk(self) -> None:
        while self._pending:
            value, path, holder = self._pending.popleft()
            self.holders[id(value)].add(holder)
            if issubclass(type(value), tuple | frozenset):  # it is part of the place that holds it
                self._items(value, path, holder)
            if id(value) not in self.objects:
                self.objects[id(value)] = value, path
                self._visit(value, path)

    def _meet(self, value: Any, path: str, holder: Holder) -> None:
        if not issubclass(type(value), ATOMS):
            self._pending.append((value, path, holder))
        elif isinstance(value, str):
            self._reads(bytecode.words_in(value))

    def _items(self, items: Any, path: str, holder: Holder) -> None:
        for place, each in enumerate(items):
            if len(items) <= _FEW or not issubclass(type(each), ATOMS):
                self._meet(each, f"{path}[{place}]", holder)

    def _visit(self, x: Any, path: str) -> None:
        kind = type(x)  # not `isinstance`, which a proxy answers by running code
        if issubclass(kind, dict):
            table = self._table(x, path)
            table.is_whole = True
            keys = [key for key in table.before if not issubclass(type(key), ATOMS)]
            self._items(keys, path, (0, path))
            for key, each in table.before.items():
                if len(x) <= _FEW or not issubclass(type(each), ATOMS):
                    self._follow(table, key)
        elif issubclass(kind, list | set | collections.deque):
            items = self._keep(Contents(x, None, path))
            is_registry = issubclass(kind, set) and all(isinstance(each, type) for each in items)
            self._items(() if is_registry else items, path, (id(x), None))
        elif kind in _ARRAYS or (kind is np.ndarray and not x.dtype.hasobject):
            self._keep(Elements(x, None, path))
        elif kind is types.FunctionType:
            self._function(x)
        elif kind is contextvars.ContextVar:
            self._take(Setting(functools.partial(x.get, ABSENT), x.set, path))
        elif issubclass(kind, threading.local):
            self._take(Setting(lambda: tuple(vars(x).items()), functools.partial(_refill, x), path))
        elif kind in (weakref.ref, types.MappingProxyType):
            self._items([x()] if kind is weakref.ref else gc.get_referents(x), path, (id(x), None))
        elif kind is operator.attrgetter:
            self._items(x.__reduce__()[1], path, (id(x), None))
        elif issubclass(kind, _GENERATORS) and not issubclass(kind, random.SystemRandom):
            self.generators.append((x, path, generator_state(x)))
        elif issubclass(kind, Iterator) and not issubclass(kind, io.IOBase):
            self.iterators.append(path)
        for name in _PARTS.get(kind, ()):
            part = getattr(x, name, None)
            if not isinstance(part, types.ModuleType):
                self._meet(part, path, (id(x), name))
        if kind is _MEMOISED:
            self._memo(x, path)
        if issubclass(kind, type):
            for each in filter(_is_models_class, x.__mro__):
                self._add_attributes(each, gc.get_referents(vars(each))[0], each.__name__)
        elif issubclass(kind, types.ModuleType):
            self._add_attributes(x, _attributes(x), path)
        elif issubclass(kind, torch.Tensor):
            if not self._is_data and (self._probes or _attributes(x)):
                self._add_attributes(x, _attributes(x), path)
        elif issubclass(kind, _PLAIN_OBJECTS) or _is_models_class(kind):
            self._instance(x, path)

    def _memo(self, function: Any, path: str) -> None:
        self.memoised.append(function)
        held = [x for x in gc.get_referents(function) if x is not vars(function)]
        remembered = next(x for x in reversed(held) if type(x) is dict)
        if remembered:
            self._keep(Memo(remembered, None, f"the cache of {path}"))
            results = (x for x in (*held, *remembered.values()) if x is not remembered)
            self._items([x for x in results if not isinstance(x, type)], path, (id(function), None))

    def _instance(self, x: Any, path: str) -> None:
        if not self._is_data:
            self.classes.append((x, type(x)))
            self._meet(type(x), type(x).__name__, (id(x), "__class__"))
        self._add_attributes(x, _attributes(x), path)
        for name in (name for kind in type(x).__mro__ for name in _slots(kind)):
            self._take(Place(x, name, f"{path}.{name}"))
        if self._is_data or type(x).__module__.startswith("eggfuse."):  # our code is not watched
            self.reads_all_of(x)

    def _add_attributes(self, owner: Any, live: dict[str, Any] | None, path: str) -> None:
        if live is None or (table := self._table(live, path)).owner is not None:
            return
        table.owner = owner
        for key, value in table.before.items():
            if key in self.names:
                self._follow(table, key)
            elif isinstance(owner, type) and key in _SPECIAL and callable(value):
                table.globals.add(key)
                self._follow(table, key)
            else:
                self._waiting[key].append((table, key))

    def _table(self, live: dict[Any, Any], path: str) -> Table:
        if id(live) not in self.tables:
            self.tables[id(live)] = Table(live, entries(live), path)
        return self.tables[id(live)]

    def _follow(self, table: Table, key: Any) -> None:
        value = table.before.get(key, ABSENT)
        if isinstance(table.owner, types.ModuleType) and lines.is_library(table.live):
            # A library's own containers change as it works. Its functions can be replaced.
            kinds = (types.ModuleType, type, types.FunctionType, *_PARTS, *_GENERATORS)
            if not issubclass(type(value), kinds):
                return
        self._meet(value, table.entry(key).path, (id(table.live), key))

    def _keep(self, place: Place) -> Any:
        self.values.append((place, value := place.get()))
        return value

    def _take(self, place: Place) -> None:
        self._meet(self._keep(place), place.path, place.identity)

    def _reads(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self.names and name not in _UNREAD:
                self.names.add(name)
                for table, key in self._waiting.pop(name, ()):
                    self._follow(table, key)

    def _function(self, function: types.FunctionType) -> None:
        code, namespace = function.__code__, function.__globals__
        if lines.is_library(namespace):  # a decorator of theirs may hold a function of the model's
            for cell in function.__closure__ or ():
                if callable(held := Place(cell, "cell_contents", "").get()):
                    self._meet(held, function.__name__, (id(cell), None))
        elif (id(code), id(namespace)) in self.code:
            self._open(function)
        else:
            self._functions[id(code), id(namespace)].append(function)
            if self.assumes_all_code_runs:
                self._runs(code, namespace)

    def _runs(self, code: types.CodeType, namespace: dict[str, Any]) -> bytecode.Names:
        if known := self.code.get(key := (id(code), id(namespace))):
            return known[1]
        names = bytecode.names_in(code, code.co_filename)
        is_new = id(namespace) not in self.tables
        self.code[key], table = (code, names), self._table(namespace, "")
        table.is_temporary |= is_new and code.co_name == "<module>"
        for name in sorted(names.globals - table.globals):
            table.globals.add(name)
            self._meet(table.before.get(name), name, (id(namespace), name))
        for name in sorted(names.imports):
            self._meet(sys.modules.get(name), name, (0, name))
        self._reads([code.co_name, *sorted(names.attributes)])
        for function in self._functions.pop(key, ()):
            self._open(function)
        self._cell_names |= names.cells
        for name in sorted(names.cells):
            for cell in self._cells.pop(name, ()):
                self._cell(cell, name)
        if self.assumes_all_code_runs:
            self._inner_code_runs(code, namespace)
        return names

    def _inner_code_runs(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        for inner in code.co_consts:
            if isinstance(inner, types.CodeType):
                self._runs(inner, namespace)

    def _open(self, function: types.FunctionType) -> None:
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for name, cell in cells:
            if name in self._cell_names:
                self._cell(cell, name)
            else:  # an inner function may yet read it
                self._cells[name].append(cell)
        if _attributes(function):
            self._add_attributes(function, _attributes(function), function.__name__)
        self._meet(function.__defaults__, function.__name__, (id(function), None))
        self._meet(function.__kwdefaults__, function.__name__, (id(function), None))
        if lines.is_users(function.__code__.co_filename):  # reloading a module may rewrite it
            for name in ("__code__", "__defaults__"):
                self._keep(Place(function, name, f"{function.__name__}.{name}"))

    def _cell(self, cell: types.CellType, name: str) -> None:
        if id(cell) not in self.objects and name != "__class__":
            self.objects[id(cell)] = cell, name
            self._take(Place(cell, "cell_contents", name))


def generator_state(generator: Any) -> str:
    if isinstance(generator, random.Random):
        return repr(generator.getstate())
    is_legacy = isinstance(generator, np.random.RandomState)
    state = generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state
    return repr(pytree.tree_map_only(np.ndarray, np.ndarray.tolist, state))


def _attributes(x: Any) -> dict[str, Any] | None:
    try:
        found = object.__getattribute__(x, "__dict__")
    except (AttributeError, TypeError):
        return None
    return found if isinstance(found, dict) and not isinstance(x, threading.local) else None


def _slots(kind: type) -> list[str]:
    members = vars(kind).items() if "__slots__" in vars(kind) else ()
    return [name for name, each in members if type(each) is types.MemberDescriptorType]


def _is_models_class(kind: type) -> bool:
    if issubclass(kind, nn.Module):
        return kind is not nn.Module  # which every capture patches for a while
    is_made_in_python = kind.__flags__ & _HEAP_TYPE and not kind.__flags__ & _IMMUTABLE_TYPE
    module = sys.modules.get(kind.__module__)
    return bool(is_made_in_python and not (module and lines.is_library(vars(module))))


def _refill(local: threading.local, entries: Iterable[tuple[str, Any]]) -> None:
    vars(local).clear()
    vars(local).update(entries)
