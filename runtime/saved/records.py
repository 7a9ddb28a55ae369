"""What a saved model is made of.

The file spells these records by their class and field names, as it does those of a `Program`. So a
name is never changed, and a new field has a default that means what older files meant.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from eggfuse.runtime import dims
from eggfuse.runtime.dims import Dim, Shape
from eggfuse.runtime.features import Needs
from eggfuse.runtime.program import Program
from eggfuse.runtime.types import Array, DType, TensorType

MAIN = "forward"  # the entry point that a call of the model takes

_VIEW_DTYPES = {"complex64", "complex128", *DType.__members__} - {"object"}

Literal = None | bool | int | float | str


@dataclass(frozen=True)
class Constant:
    """An argument or result that was compiled in."""

    value: Literal


@dataclass(frozen=True)
class Tensor:
    """An argument. These are the program's first inputs, in order."""

    name: str
    type: TensorType


@dataclass(frozen=True)
class Integer:
    """An argument that is a size."""

    name: str
    value: Dim


@dataclass(frozen=True)
class View:
    """Elements of a buffer, once that has been laid out with `base_strides`. All are in bytes."""

    dtype: str  # as NumPy names it, for it may be complex
    shape: Shape
    strides: Shape
    offset: Dim = 0
    base_strides: Shape | None = None  # None if row-major

    def __post_init__(self) -> None:
        if self.dtype not in _VIEW_DTYPES:
            raise ValueError(f"no view has elements of {self.dtype!r}")

    @property
    def numpy(self) -> np.dtype[Any]:
        return DType[self.dtype].numpy if self.dtype in DType.__members__ else np.dtype(self.dtype)


@dataclass(frozen=True)
class Result:
    name: str
    buffer: int  # one of the program's inputs or outputs
    view: View | None = None
    is_number: bool = False  # a Python number, not a tensor


class Container(enum.Enum):
    TUPLE = enum.auto()
    LIST = enum.auto()
    DICT = enum.auto()
    NAMED_TUPLE = enum.auto()
    OBJECT = enum.auto()  # a dataclass, or one of transformers' output classes


@dataclass(frozen=True)
class Group:
    container: Container
    children: tuple[Tree, ...]
    keys: tuple[Literal, ...] = ()  # none in a tuple or list
    name: str = ""  # of its class


Leaf = Constant | Tensor | Integer | Result
Tree = Leaf | Group


def leaves(*trees: Tree) -> Iterator[Leaf]:
    for tree in trees:
        if isinstance(tree, Group):
            yield from leaves(*tree.children)
        else:
            yield tree


@dataclass(frozen=True)
class Assumption:
    text: str
    margin: Dim  # it holds where this is not negative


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
    weights: tuple[Array, ...]  # the bytes of each of the program's weight buffers
    state: tuple[int, ...] = ()  # which of the model's states are the remaining inputs
    written: tuple[int, ...] = ()  # the inputs that the program writes
    ranges: dict[str, tuple[float, float]] = field(default_factory=dict)  # of sizes, as asked for
    assumptions: tuple[Assumption, ...] = ()
    pinned: tuple[tuple[int, Array], ...] = ()  # inputs whose bytes were compiled in
    counters: Counters | None = None

    @property
    def tensors(self) -> list[Tensor]:
        return [each for each in leaves(*self.arguments.values()) if isinstance(each, Tensor)]

    @property
    def shapes(self) -> list[tuple[str, Shape]]:
        """An integer that may vary is checked as the shape of a vector would be."""
        return [
            (each.name, each.type.shape if isinstance(each, Tensor) else (each.value,))
            for each in leaves(*self.arguments.values())
            if isinstance(each, Tensor | Integer)
        ]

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


@dataclass(frozen=True)
class Variant:
    """The model as compiled for one target."""

    target: str
    needs: Needs
    entries: dict[str, Entry]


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
