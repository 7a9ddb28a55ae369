"""A call's arguments, taken apart so that their values and sizes can be changed."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import nn
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from eggfuse.frontends.torch import tensors
from eggfuse.frontends.torch.capture.marks import positional_names
from eggfuse.model.arguments import signature_of, spelled, tree_of
from eggfuse.model.module import Optimized
from eggfuse.runtime.signature import Constant, names_of
from eggfuse.runtime.types import Array, DType
from eggfuse.testing.values import Flavour, fitted, values

_HIDES = -1e4  # a score that so much is added to counts for nothing


class Inputs(NamedTuple):
    """For `model(*args, **kwargs)`."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Mask(NamedTuple):
    shown: Any
    hidden: Any
    shows_in_every_row: bool


@dataclass(frozen=True, eq=False)
class Operand:
    """A tensor or a NumPy array among the arguments."""

    name: str
    example: Array
    value: Array
    order: tuple[int, ...] | None  # of a tensor's axes in memory
    span: tuple[int, int] | None = None  # of integers: all that is known to be in range

    @classmethod
    def of(cls, name: str, x: torch.Tensor | Array) -> Self:
        array = (tensors.to_array(x) if isinstance(x, torch.Tensor) else x).copy()
        order = x.dim_order() if isinstance(x, torch.Tensor) else None
        has_span = array.dtype.kind in "iu" and array.size
        return cls(
            name, array, array, order, (int(array.min()), int(array.max())) if has_span else None
        )

    @property
    def dtype(self) -> DType | None:
        """None if no values can be drawn for it."""
        return DType.__members__.get(self.example.dtype.name)

    @functools.cached_property
    def spread(self) -> tuple[float, float]:
        """The mean and the deviation of the example's finite values."""
        finite = self.example[np.isfinite(self.example)].astype(np.float64)
        with np.errstate(over="ignore"):
            return (finite.mean(), finite.std() or 1.0) if finite.size > 1 else (0.0, 1.0)

    @functools.cached_property
    def mask(self) -> Mask | None:
        """Bools, or just two values: 0 and 1, or 0 and one that hides a score."""
        x = self.example.astype(np.float64) if self.dtype else np.empty(0)
        if not x.size or not np.isin(x, (x.min(), x.max())).all():
            return None
        low, high, is_bool = x.min(), x.max(), self.dtype is DType.bool
        if is_bool or ("mask" in self.name.lower() and low == high == 1):
            low, high = 0, 1
        if (low, high) != (0, 1) and not (low <= _HIDES and high == 0):
            is_named = "mask" in self.name.lower() and low == high == 0
            return Mask(0, 0, True) if is_named else None
        # Which bool hides differs from model to model, but no row may hide all of itself.
        rows = x.reshape(-1, x.shape[-1] if x.ndim else 1)
        everywhere = [each for each in (high, low) if (rows == each).any(1).all()]
        if is_bool:
            everywhere.sort(key=lambda each: -np.count_nonzero(x == each))
        if not everywhere or rows.shape[1] == 1:
            return Mask(high, low, False)
        return Mask(everywhere[0], low if everywhere[0] == high else high, True)

    def drawn(self, random: np.random.Generator, flavour: Flavour) -> Array:
        """Ordinary floats are of the example's scale, and a mask stays a mask."""
        if self.dtype is None:
            return self.value
        if self.mask:
            return self.masked(values(random, DType.bool, self.value.shape, flavour))
        found = values(random, self.dtype, self.value.shape, flavour)
        if flavour is not Flavour.ORDINARY or not self.dtype.is_float:
            return found
        mean, deviation = self.spread
        return fitted(found.astype(np.float64) * deviation + mean, self.dtype)

    def masked(self, hides: Array) -> Array:
        assert self.mask
        if self.mask.shows_in_every_row and hides.size:
            hides[..., 0] = False
        return np.asarray(np.where(hides, self.mask.hidden, self.mask.shown), self.value.dtype)

    def is_valid(self, value: Array, keeps_span: bool) -> bool:
        """Whether a mask is still one, and integers are still in their span."""
        if mask := self.mask:
            shows = value == np.asarray(mask.shown, value.dtype)
            has_rows = not (mask.shows_in_every_row and value.size) or shows.any(-1).all()
            return bool(
                has_rows and (shows | (value == np.asarray(mask.hidden, value.dtype))).all()
            )
        if not (keeps_span and self.span and value.size):
            return True
        return bool(self.span[0] <= value.min() and value.max() <= self.span[1])

    def in_span(self, random: np.random.Generator) -> Array:
        low, high = self.span or (0, 0)
        return np.asarray(
            random.integers(low, high, self.value.shape, self.value.dtype, endpoint=True)
        )

    def resized(self, shape: Sequence[int], shrunk: Sequence[tuple[int, int]]) -> Self:
        """Cut or repeated. What may index an axis that has `shrunk`, from and to, stays in it."""
        value, span = self.example, self.span
        if tuple(shape) != value.shape:
            picks = [np.arange(n) % max(old, 1) for n, old in zip(shape, value.shape, strict=True)]
            value = value[np.ix_(*picks)] if value.size else np.zeros(shape, value.dtype)
        if span and self.dtype in (DType.int32, DType.int64) and not self.mask:
            first, last = low, high = span
            for old, new in shrunk:
                if -old <= first and last <= old:  # a length may equal the extent
                    high = min(high, new - (last < old))
                    low = min(max(low, -new), high)
            value, span = np.asarray(value.clip(low, high)), (low, high)
        return replace(self, value=value, span=span)

    def fresh(self) -> torch.Tensor | Array:
        """It lies in memory as the example did, or a program would be compiled again for it."""
        if self.order is None:
            return self.value.copy()
        return tensors.to_tensor(self.value.transpose(self.order)).permute(
            np.argsort(self.order).tolist()
        )


@dataclass(frozen=True)
class Call:
    structure: pytree.TreeSpec
    leaves: tuple[Any, ...]
    names: tuple[str, ...]

    @classmethod
    def of(cls, model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Self:
        given, structure = pytree.tree_flatten((tuple(args), dict(kwargs)))
        positional = positional_names(signature_of(eager_of(model)))
        paths: list[Any] = []

        def note(path: Any) -> Constant:
            paths.append(path)
            return Constant(None)

        parts = [each for half in structure.children() for each in half.children()]
        for name, part in zip(names_of(positional, len(args), kwargs), parts, strict=True):
            tree_of(part, (name,), note)
        names = tuple(map(spelled, paths))
        leaves = (
            Operand.of(k, x) if is_tensor(x) else x for k, x in zip(names, given, strict=True)
        )
        return cls(structure, tuple(leaves), names)

    @property
    def operands(self) -> list[Operand]:
        return [each for each in self.leaves if isinstance(each, Operand)]

    def holding(self, arrays: Sequence[Array]) -> Self:
        each = iter(arrays)
        leaves = (
            replace(x, value=next(each)) if isinstance(x, Operand) else x for x in self.leaves
        )
        return replace(self, leaves=tuple(leaves))

    def inputs(self, operands: Sequence[Any] | None = None) -> Inputs:
        """With new tensors, or with these in their places."""
        each = iter(map(Operand.fresh, self.operands) if operands is None else operands)
        leaves = [next(each) if isinstance(x, Operand) else x for x in self.leaves]
        return Inputs(*self.structure.unflatten(leaves))


def is_tensor(value: Any) -> bool:
    is_array = isinstance(value, np.ndarray) and value.dtype.name in DType.__members__
    return isinstance(value, torch.Tensor) or (is_array and value.dtype != object)


def eager_of(model: Any) -> Any:
    """Compiled code cannot be watched or widened, so the model that it came from stands in."""
    model = model._model if isinstance(model, Optimized) else model
    return model.module() if isinstance(model, ExportedProgram) else model


@contextlib.contextmanager
def undisturbed(model: Any) -> Iterator[None]:
    """A model that writes its buffers, or draws numbers, starts every call from the same state."""
    buffers = list(model.buffers()) if isinstance(model, nn.Module) else []
    saved = [(x, x._version, x.clone()) for x in buffers if not x.is_inference()]
    with torch.no_grad(), torch.random.fork_rng():
        try:
            yield
        finally:
            for buffer, version, before in saved:
                if buffer._version != version:
                    buffer.copy_(before)
