"""Gives capture's symbols, such as s18, the names that the user knows them by."""

import re
import weakref
from typing import Any

import torch

_NAMES: weakref.WeakKeyDictionary[Any, dict[str, str]] = weakref.WeakKeyDictionary()


def names_in(environment: Any) -> dict[str, str]:
    """What the user would call each of capture's symbols."""
    return _NAMES.setdefault(environment, {})


def name_of(symbol: Any, environment: Any) -> str:
    return names_in(environment).get(symbol.name, str(symbol.name))


def spelled(expression: Any, environment: Any) -> str:
    names = names_in(environment)
    return re.sub(r"\w+", lambda word: names.get(word[0], word[0]), str(expression))


def name_symbols(program: torch.export.ExportedProgram) -> dict[str, str]:
    """Each takes the name of its `Dim`, or else of the first axis that has it."""
    axes = [
        (size.node, f"{node.name}_dim{axis}" if size is not x else node.name)
        for node in program.graph.find_nodes(op="placeholder")
        for x in [node.meta.get("val")]
        for axis, size in enumerate(x.shape if isinstance(x, torch.Tensor) else [x])
        if isinstance(size, torch.SymInt)
    ]
    if not axes:
        return {}
    environment = axes[0][0].shape_env
    given = environment.source_name_to_debug_name
    wishes = [
        (environment.replace(x), given.get(at, at)) for at, x in environment.source_to_var.items()
    ]
    wishes += [(each, name) for size, name in axes for each in size.expr.free_symbols]
    names = names_in(environment)
    for symbol, name in wishes:
        if symbol.is_Symbol and symbol.name not in names and name.isidentifier():
            while name in names.values():
                name += "_"
            names[symbol.name] = name
    return names
