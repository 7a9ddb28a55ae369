"""Spells records as JSON, and reads them back, both by their declared types.

Reading builds only what a field's type names, so a file cannot choose what code is called.
"""

import builtins
import collections.abc
import dataclasses
import enum
import functools
import math
import types
import typing
from collections.abc import Callable
from typing import Any

import numpy as np

from eggfuse.runtime import dims, errors
from eggfuse.runtime.dims import Dim
from eggfuse.runtime.saved.simulation import Simulation
from eggfuse.runtime.types import Array

_TAG = "is"  # names a record's class, where a field may hold several
_OPERATIONS: dict[str, Callable[..., Dim]] = {
    "sum": lambda *parts: dims.total(parts),
    "product": lambda *parts: dims.product(parts),
    **{each.__name__: each for each in (dims.floordiv, dims.mod, dims.minimum)},
}


def encode(value: Any, hint: Any, store: Callable[[Array], int]) -> Any:
    """`store` keeps some bytes outside the JSON, and gives their number."""
    hint = _plain(hint)
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    match value:
        case enum.Enum():
            return value.name
        case dims.Symbol():
            return _spell_atom(value)
        case dims.Expr():
            return _spell_dim(value)
        case float() if not math.isfinite(value):
            return {_TAG: "float", "value": repr(value)}
        case None | int() | float() | str():
            return value
        case bytes():
            return store(np.frombuffer(value, np.uint8))
        case np.ndarray():
            return store(value)
        case type():  # of an exception, which becomes the nearest that every installation has
            return next(each.__name__ for each in value.__mro__ if each in _exceptions().values())
        case dict():
            return {key: encode(each, parts[1], store) for key, each in value.items()}
    kind: Any = type(value)
    if fields := _fields(kind):
        tag = {_TAG: kind.__name__} if origin is types.UnionType else {}
        return tag | {name: encode(getattr(value, name), of, store) for name, of in fields.items()}
    if origin is types.UnionType:
        (hint,) = (each for each in parts if typing.get_origin(each) is tuple)
    return [encode(*pair, store) for pair in _items(value, hint)]


def decode(data: Any, hint: Any, fetch: Callable[[int, type], Array | bytes]) -> Any:
    """Raises ValueError, or another built-in error, unless `data` spells a value of that type."""
    hint = _plain(hint)
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin is types.UnionType:
        for option in parts:
            if _spells(data, option):
                return decode(data, option, fetch)
        raise ValueError(f"{_shown(data)} is no {hint}")
    if fields := _fields(hint):
        _expect(data, dict)
        if unknown := data.keys() - {_TAG, *fields}:
            raise ValueError(f"a {hint.__name__} has no field {min(unknown)!r}")
        return hint(**{n: decode(data[n], of, fetch) for n, of in fields.items() if n in data})
    if origin is tuple:
        return tuple([decode(*pair, fetch) for pair in _items(_expect(data, list), hint)])
    if origin is dict:
        return {key: decode(each, parts[1], fetch) for key, each in _expect(data, dict).items()}
    if origin is type:
        return _exceptions()[data]
    if hint is np.ndarray or hint is bytes:
        return fetch(_expect(data, int), hint)
    if hint is dims.Expr:
        return _read_dim(data)
    if hint is dims.Symbol:
        return _expect(dims.as_symbol(_read_dim(data)), dims.Symbol)
    if hint is float:
        return float(data["value"] if isinstance(data, dict) else data)
    return hint[data] if issubclass(hint, enum.Enum) else _expect(data, hint)


@functools.cache
def _plain(hint: Any) -> Any:
    if hint == Array:
        return np.ndarray
    # The only function that a file can hold is a launch of a simulated device.
    return Simulation if typing.get_origin(hint) is collections.abc.Callable else hint


@functools.cache
def _fields(hint: Any) -> dict[str, Any]:
    if dataclasses.is_dataclass(hint):
        hints, fields = typing.get_type_hints(hint), dataclasses.fields(hint)
        return {x.name: hints[x.name] for x in fields if x.metadata.get("saved", True)}
    return typing.get_type_hints(hint) if hasattr(hint, "_fields") else {}


@functools.cache
def _exceptions() -> dict[str, type]:
    named = (vars(builtins) | vars(errors)).items()
    return {n: each for n, each in named if isinstance(each, type) and issubclass(each, Exception)}


def _items(values: Any, hint: Any) -> list[tuple[Any, Any]]:
    parts = typing.get_args(hint)
    return list(zip(values, parts[:1] * len(values) if parts[-1] is ... else parts, strict=True))


def _spells(data: Any, option: Any) -> bool:
    if isinstance(data, dict):
        return bool(data.get(_TAG) == option.__name__)
    if isinstance(data, list):
        return option is dims.Expr or typing.get_origin(option) is tuple
    return type(data) is (int if option == Array else option)


def _expect(data: Any, kind: type) -> Any:
    if type(data) is not kind:
        raise ValueError(f"{_shown(data)} is no {kind.__name__}")
    return data


def _shown(data: Any) -> str:
    return repr(data)[:60]


def _spell_dim(dim: Dim | None) -> Any:
    if not isinstance(dim, dims.Expr):
        return dim
    products = [
        _joined("product", [factor] * (factor != 1 or not atoms) + list(map(_spell_atom, atoms)))
        for atoms, factor in dim.terms
    ]
    return _joined("sum", products)


def _joined(operation: str, parts: list[Any]) -> Any:
    return parts[0] if len(parts) == 1 else [operation, *parts]


def _spell_atom(atom: dims.Atom) -> list[Any]:
    if isinstance(atom, dims.Compound):
        return [atom.combine.__name__, _spell_dim(atom.left), _spell_dim(atom.right)]
    assert isinstance(atom, dims.Symbol)
    return ["size", atom.name, atom.low, _spell_dim(atom.last), atom.example]


def _read_dim(data: Any) -> Dim:
    match data:
        case ["size", str(name), int(low), last, int(example)]:
            return dims.symbol(name, low, None if last is None else _read_dim(last), example)
        case [str(operation), *parts]:
            return _OPERATIONS[operation](*map(_read_dim, parts))
    return int(_expect(data, int))
