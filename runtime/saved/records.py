"""What a saved model is made of.

The file spells these records by their class and field names, as it does those of a `Program` and
a `Signature`. So a name is never changed, and a new field has a default that means what older
files meant.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, field, replace
from typing import Any

from eggfuse.runtime import dims
from eggfuse.runtime.dims import Shape
from eggfuse.runtime.features import Needs
from eggfuse.runtime.generation.decoder import Decoder
from eggfuse.runtime.program import Program
from eggfuse.runtime.saved.rearranging import Derived, Rearranged
from eggfuse.runtime.signature import Assumption, Literal, Result, Signature, Tensor, Tree, leaves
from eggfuse.runtime.types import Array, TensorType

MAIN = "forward"  # the entry point that a call of the model takes


@dataclass(frozen=True)
class Counters:
    """Where a simulator that is part of a program's own code leaves each launch's cycles."""

    function: str  # returns the address of some words
    words: tuple[int, ...]


@dataclass(frozen=True)
class Routine:
    """One program, for the sizes at which its assumptions hold."""

    arguments: dict[str, Tree]
    results: Tree
    program: Program
    weights: tuple[Array | Derived, ...]  # the bytes of each of the program's weight buffers
    state: tuple[int, ...] = ()  # which of the model's states are the remaining inputs
    written: tuple[int, ...] = ()  # the inputs that the program writes
    ranges: dict[str, tuple[float, float]] = field(default_factory=dict)  # of sizes, as asked for
    assumptions: tuple[Assumption, ...] = ()
    pinned: tuple[tuple[int, Array], ...] = ()  # inputs whose bytes were compiled in
    counters: Counters | None = None
    needs_row_major: bool = False  # the model does something else with arguments that are not
    # The terms that the weights were made by, from which saving finds what programs have in common.
    recipes: tuple[Any, ...] = field(default=(), metadata={"saved": False})

    @functools.cached_property
    def signature(self) -> Signature:
        """Its entry has the rest: how the arguments may be passed."""
        return Signature(self.arguments, ranges=self.ranges, assumptions=self.assumptions)

    @property
    def tensors(self) -> list[Tensor]:
        return [each for each in self.signature.varying if isinstance(each, Tensor)]

    @property
    def shapes(self) -> list[tuple[str, Shape]]:
        return self.signature.shapes

    @property
    def outputs(self) -> list[Result]:
        return [each for each in leaves(self.results) if isinstance(each, Result)]

    def shape_of(self, result: Result) -> Shape:
        return result.view.shape if result.view else self.program.buffers[result.buffer].type.shape

    def dtype_of(self, result: Result) -> str:
        buffer = self.program.buffers[result.buffer]
        return result.view.dtype if result.view else buffer.type.dtype.name


@dataclass(frozen=True)
class Entry:
    """A way to call the model. The first routine that covers a call takes it."""

    routines: tuple[Routine, ...]
    positional: tuple[str, ...] = ()  # the names of the parameters that may be given by position
    defaults: dict[str, Literal] = field(default_factory=dict)

    @functools.cached_property
    def signature(self) -> Signature:
        first = self.routines[0].signature
        return replace(first, positional=self.positional, defaults=self.defaults)


@dataclass(frozen=True)
class Variant:
    """The model as compiled for one target."""

    target: str
    needs: Needs
    entries: dict[str, Entry]
    derived: tuple[Rearranged, ...] = ()  # each reads only those before it

    @property
    def draws(self) -> bool:
        return any(x.program.draws for entry in self.entries.values() for x in entry.routines)


@dataclass(frozen=True)
class State:
    """A buffer that some entry point writes, with its value when the model was saved."""

    name: str
    type: TensorType
    value: Array  # its bytes

    def __post_init__(self) -> None:
        if self.value.nbytes != dims.example(self.type.bytes):
            raise ValueError(f"the state {self.name} is not of the size that its type says")


@dataclass(frozen=True)
class Model:
    variants: tuple[Variant, ...]  # best first
    state: tuple[State, ...] = ()
    decoder: Decoder | None = None  # if the entry points are a text generator's
