"""Keeps each of a file's tensors once, however its programs pack them.

A program's weight is mostly a rearrangement of some tensors: the model's own, or ones computed from
them. Copying backwards gives those tensors again. So a later program's weight can be described by
the buffers of an earlier one, and is left out of the file if that gives exactly its bytes.
"""

import dataclasses
import hashlib
from collections import ChainMap
from collections.abc import Callable, Iterator

import numpy as np

from eggfuse.deployment.recipes import rearranged, recovered
from eggfuse.egraph.term import Term
from eggfuse.runtime.saved.rearranging import Derived, Rearranged, Source, Weights
from eggfuse.runtime.saved.records import Model, Routine, Variant
from eggfuse.runtime.types import Array

_LEAST_BYTES = 4096  # of a weight that is larger than its description


def shared(model: Model) -> Model:
    """The first program's weights are stored as they are, so that it loads at full speed."""
    if sum(len(x.routines) for each in model.variants for x in each.entries.values()) == 1:
        return model
    sharing = _Sharing()
    return dataclasses.replace(model, variants=tuple(map(sharing.variant, model.variants)))


class _Sharing:
    """Tensors and weights go by their contents, since two programs may name them differently."""

    def __init__(self) -> None:
        self._stored: set[bytes] = set()
        self._tensors: ChainMap[bytes, Source] = ChainMap()
        self._contents: dict[Term, bytes] = {}  # the first that a term was seen to have

    def variant(self, variant: Variant) -> Variant:
        """Once it has a tensor of its own, it needs no other variant's copy in memory."""
        self._tensors = ChainMap({}, self._tensors.maps[-1])
        self._derived: dict[bytes, tuple[Derived, Rearranged]] = {}
        entries = {
            name: dataclasses.replace(entry, routines=tuple(map(self._routine, entry.routines)))
            for name, entry in variant.entries.items()
        }
        return dataclasses.replace(variant, entries=entries, derived=self._table())

    def _table(self) -> tuple[Rearranged, ...]:
        return tuple(each for _, each in self._derived.values())

    def _routine(self, routine: Routine) -> Routine:
        recipes, arrays = routine.recipes, Weights().of(routine.weights)
        own = recovered(recipes, arrays)
        contents = {term: _digest(Weights().value(each)) for term, each in own.items()}

        def earlier(term: Term) -> Source | None:
            # A program that reads only part of a tensor cannot tell all its contents.
            keys = contents.get(term, b""), self._contents.get(term, b"")
            return next((self._tensors[key] for key in keys if key in self._tensors), None)

        weights = [self._weight(*pair, earlier) for pair in zip(recipes, arrays, strict=True)]
        for term, each in recovered(recipes, weights).items():
            self._contents.setdefault(term, contents[term])
            ours, everyones = self._tensors.maps
            ours.setdefault(contents[term], each)
            if not any(isinstance(x, Derived) for x in _leaves(each)):
                everyones.setdefault(contents[term], each)
        return dataclasses.replace(routine, weights=tuple(weights))

    def _weight(
        self, recipe: Term, array: Array, earlier: Callable[[Term], Source | None]
    ) -> Array | Derived:
        if array.nbytes < _LEAST_BYTES or (key := _digest(array)) in self._stored:
            return array
        if key not in self._derived:
            made = rearranged(recipe, earlier)
            if made is None or not np.array_equal(Weights(self._table()).value(made), array):
                self._stored.add(key)
                return array
            self._derived[key] = Derived(len(self._derived)), made
        return self._derived[key][0]


def _leaves(source: Source) -> Iterator[Source]:
    if isinstance(source, Rearranged):
        for each in source.copies:
            yield from _leaves(each.source)
    else:
        yield source


def _digest(array: Array) -> bytes:
    return hashlib.sha256(array.data).digest()
