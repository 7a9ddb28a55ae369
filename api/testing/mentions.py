"""The names and numbers in a rule's code, which hint at where it behaves differently."""

import contextlib
import functools
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

# What builds terms, and so reads any term's operator and stage for reasons of its own.
LANGUAGE = ("eggfuse.egraph.op", "eggfuse.egraph.term", "eggfuse.egraph.syntax", "eggfuse.runtime")
_LIBRARIES = (*LANGUAGE, "torch", "numpy", "builtins")
_LONGEST_TABLE = 64


def mentioned_by(*functions: Any) -> set[str | int]:
    """Also by any function outside the tensor language that they name, and in small tables."""
    found, pending = dict[int, Any](), list(functions)
    while pending:
        if id(x := pending.pop()) not in found:
            found[id(x)] = x
            pending += _held_by(x)
    return {x for x in found.values() if type(x) in (str, int)}


def _held_by(x: Any) -> list[Any]:
    if isinstance(x, CodeType):
        return [*x.co_names, *x.co_consts]
    if isinstance(x, MethodType):
        return [x.__func__]
    if isinstance(x, property):
        return [x.fget]
    if isinstance(x, functools.partial):
        return [x.func, *x.args, *x.keywords.values()]
    if isinstance(x, tuple | list | set | frozenset | dict) and len(x) <= _LONGEST_TABLE:
        return [*x, *x.values()] if isinstance(x, dict) else list(x)
    if isinstance(x, ModuleType) or str(getattr(x, "__module__", "builtins")).startswith(
        _LIBRARIES
    ):
        return []
    if isinstance(x, FunctionType):
        return _named_by(x)
    return (
        list(vars(x).values()) if isinstance(x, type) else [type(x), getattr(x, "__wrapped__", 0)]
    )


def _named_by(function: FunctionType) -> list[Any]:
    codes = [function.__code__]
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, CodeType)]
    names = [name for code in codes for name in code.co_names]
    found = [codes[0], function.__defaults__, *map(function.__globals__.get, names)]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # the name is not yet assigned
            found.append(cell.cell_contents)
    modules = [each for each in found if isinstance(each, ModuleType)]
    return found + [vars(module).get(name) for module in modules for name in names]
