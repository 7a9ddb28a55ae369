"""Copies of a model that may be run freely, and what running one changes in it."""

import copy
from typing import Any, NamedTuple

from torch import nn


def copy_of(model: nn.Module) -> Any:
    return _copied(model, {})


def _copied(module: nn.Module, made: dict[int, Any]) -> Any:
    """With its own attributes, configs and buffers, and the same parameters and hooks."""
    if id(module) not in made:
        twin = made[id(module)] = object.__new__(type(module))
        for name, value in vars(module).items():
            if hasattr(type(value), "sub_configs"):
                value = copy.deepcopy(value, made)
            vars(twin)[name] = copy.copy(value) if isinstance(value, dict | list | set) else value
        twin._buffers = {name: x if x is None else x.clone() for name, x in module._buffers.items()}
        twin._modules = {
            n: x if x is None else _copied(x, made) for n, x in module._modules.items()
        }
    return made[id(module)]


class Attribute(NamedTuple):
    value: Any  # held, so that no other takes its identity
    stamp: tuple[int, int]  # changes if it is replaced or written


def attributes(model: nn.Module) -> dict[str, Attribute]:
    found = {}
    for path, module in model.named_modules():
        for name, x in (vars(module) | module._buffers).items():
            version = x._version if name in module._buffers and x is not None else 0
            found[f"{path}.{name}"] = Attribute(x, (id(x), version))
    return found


def changed(before: dict[str, Attribute], model: nn.Module) -> tuple[str, ...]:
    after = attributes(model)
    return tuple(x for x in after if x not in before or before[x].stamp != after[x].stamp)
