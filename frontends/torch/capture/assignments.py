"""What a call assigns to Python's state, to be done again after each call of the program.

A tensor that one call assigns and the next reads is *carried*: it is an output, and then an input.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from eggfuse.frontends.torch.capture.places import Entry, Place, same

_FLAT = (torch.Size, set, frozenset)  # which pytree leaves whole


def split(value: Any) -> tuple[Any, list[Any]] | None:
    """A container's kind and its items."""
    if type(value) in _FLAT:
        return type(value), list(value)
    items, kind = pytree.tree_flatten(value, is_leaf=lambda x: x is not value)
    return None if kind.is_leaf() else (kind, items)


class Outline(NamedTuple):
    """A value with numbered holes in it: a hole, a container, or a value that stays as it is."""

    hole: int | None = None
    kind: Any = None
    parts: tuple["Outline", ...] = ()
    value: Any = None

    @staticmethod
    def of(
        value: Any, hole: Callable[[Any], int | None], opens: Callable[[Any], bool]
    ) -> "Outline":
        if (number := hole(value)) is not None:
            return Outline(number)
        if (found := split(value)) and opens(value):
            return Outline(None, found[0], tuple(Outline.of(x, hole, opens) for x in found[1]))
        return Outline(value=value)

    def fill(self, values: Sequence[Any]) -> Any:
        if self.kind is None:
            return self.value if self.hole is None else values[self.hole]
        parts = [each.fill(values) for each in self.parts]
        return self.kind(parts) if self.kind in _FLAT else self.kind.unflatten(parts)

    def match(self, value: Any, holes: dict[int, Any]) -> bool:
        """Whether the value has this outline. Notes what lies in each hole."""
        if self.hole is not None:
            return holes.setdefault(self.hole, value) is value
        if self.kind is None:
            return same(value, self.value)
        kind, parts = split(value) or (None, [])
        return (
            kind == self.kind
            and len(parts) == len(self.parts)
            and all(each.match(x, holes) for each, x in zip(self.parts, parts, strict=True))
        )

    @property
    def constants(self) -> list[Any]:
        if self.kind is None:
            return [self.value] if self.hole is None else []
        return [x for each in self.parts for x in each.constants]


class Assignment(NamedTuple):
    place: Place
    value: Outline  # whose holes are for what the program computes
    line: tuple[str, int] | None
    argument: tuple[int, pytree.KeyPath] | None = None  # the way to the place's holder, if in one

    def place_in(self, arguments: Sequence[Any]) -> Place:
        if self.argument is None:
            return self.place
        holder = pytree.key_get(arguments[self.argument[0]], self.argument[1])
        is_attribute = isinstance(self.place, Entry) and self.place.owner is not None
        return dataclasses.replace(self.place, holder=vars(holder) if is_attribute else holder)


def geometry(x: torch.Tensor) -> tuple[Any, ...]:
    """All of a tensor that capture can see."""
    if x.layout is not torch.strided or x.is_nested:
        return x.dtype, x.device, x.layout
    return x.dtype, x.device, x.shape, x.stride()


@dataclass(frozen=True)
class Carried:
    """The places that a call reads and also assigns."""

    places: tuple[tuple[Place, Outline], ...] = ()
    geometries: tuple[tuple[Any, ...] | None, ...] = ()  # of each hole; None if it is not read

    def tensors(self, given: Mapping[Any, Any] | None = None) -> list[torch.Tensor] | None:
        """Those in the holes, or None if the places are not as they were at capture.

        `given` has values to suppose in place of the present ones, by the identity of the place.
        """
        holes: dict[int, Any] = {}
        for place, outline in self.places:
            if not outline.match(given[place.identity] if given else place.get(), holes):
                return None
        found = [holes[number] for number in range(len(holes))]
        for x, expected in zip(found, self.geometries, strict=True):
            if not isinstance(x, torch.Tensor) or (expected and geometry(x) != expected):
                return None
        return found
