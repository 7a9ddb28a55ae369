"""Further programs for a model, for sizes in range at which it does something else."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any, Generic, Protocol, TypeVar

from eggfuse.egraph import dynamic
from eggfuse.runtime.errors import CaptureError, InputError

_LOG = logging.getLogger("eggfuse")


class Variant(Protocol):
    def _check(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Raises InputError unless it was compiled for this call."""


V = TypeVar("V", bound=Variant)
Compile = Callable[[tuple[Any, ...], dict[str, Any], Any], V]  # the last is `dynamic_shapes`


class Variants(Generic[V]):
    def __init__(self) -> None:
        self._known: list[V] = []

    def __iter__(self) -> Iterator[V]:
        return iter(self._known[:])

    def covering(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], shapes: Any, compile: Compile[V]
    ) -> V:
        """A new one keeps as many of the dynamic `shapes` as it can."""
        for variant in self._known:
            if _covers(variant, args, kwargs):
                return variant
        _LOG.warning("The model's graph is different at these sizes; compiling it for them")
        made = None
        with contextlib.suppress(CaptureError):  # as for a negative int, which cannot vary
            made = compile(args, kwargs, dynamic.Loosened(shapes))
        if made is None or not _covers(made, args, kwargs):
            made = compile(args, kwargs, None)
        self._known.append(made)
        return made


def _covers(variant: Variant, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    try:
        variant._check(args, kwargs)
    except InputError:
        return False
    return True
