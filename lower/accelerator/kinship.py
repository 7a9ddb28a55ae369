"""Tells whether two machines' rules would find the same alternatives, so that one search serves."""

from __future__ import annotations

import dataclasses
import enum
import inspect
from typing import TYPE_CHECKING

from eggfuse.rules.equation import Rewrite

if TYPE_CHECKING:
    from eggfuse.lower.accelerator.target import Accelerator, Hosted


def offer_the_same(new: Hosted, searched: Hosted) -> bool:
    """Rules see only a device's tile, its finishes, and which of their launches fit on it."""
    seen = [[x.own_rules, *map(_seen_by_rules, x.devices.values())] for x in (new, searched)]
    return _alike(*seen) and all(
        (new.devices[name].tiling(layer) is None) == (chosen is None)
        for name, device in searched.devices.items()
        for layer, chosen in list(device.tilings.items())
    )


def _seen_by_rules(machine: Accelerator) -> object:
    operations, tile = machine.operations, machine.operations.product
    return [
        (machine.name, machine.own_rules, bool(operations.bias), operations.can_add),
        (tile.depth, tile.width, tile.tile_rows, tile.transposed, tile.ragged),
        (tile.operand_dtype, tile.sum_dtype),
        *(
            (x.name, x.meaning, x.when, list(x.parameters.items()), x.shared, x.planes)
            for x in operations.finishes
        ),
    ]


def _alike(a: object, b: object) -> bool:
    """Whether they are sure to act alike. Each copy of a description has functions of its own."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, tuple | list) and isinstance(b, tuple | list):
        return len(a) == len(b) and all(map(_alike, a, b))
    if isinstance(a, int | float | str | enum.Enum):
        return a == b
    if inspect.isfunction(a) and inspect.isfunction(b):
        settings = [
            [f.__defaults__, *(f.__kwdefaults__ or {}).values()]
            + [cell.cell_contents for cell in f.__closure__ or ()]
            for f in (a, b)
        ]
        return a.__code__ == b.__code__ and _alike(*settings)
    if isinstance(a, Rewrite) and isinstance(b, Rewrite):
        derived = ("patterns", "other_spellings", "variables", "costs")
        names = [each.name for each in dataclasses.fields(a) if each.name not in derived]
        return _alike(*([getattr(rule, name) for name in names] for rule in (a, b)))
    return False
