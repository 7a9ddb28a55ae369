"""Capture's sizes that depend on data (its unbacked symbols), as sizes that a program measures."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch.utils import _pytree as pytree

from eggfuse.egraph import measuring, ops
from eggfuse.egraph.graph import Check
from eggfuse.egraph.term import Term
from eggfuse.frontends.torch.sizes import MARGINS
from eggfuse.frontends.torch.writes import named_arguments
from eggfuse.runtime import capacity, dims
from eggfuse.runtime.dims import Dim
from eggfuse.runtime.program import Failure
from eggfuse.runtime.types import DType

Effects = list[Check | Term]

_NEED_AN_ELEMENT = ("amax", "amin", "aminmax", "argmax", "argmin", "max", "min", "kthvalue", "mode")
_FLATTENING = ("flatten", "index_select", "ravel", "reshape", "view")
# From the left side less the right.
_MARGINS: dict[Any, Callable[[Dim], Dim]] = {
    getattr(operator, name): MARGINS[kind]
    for name, kind in (
        *(("eq", "Equality"), ("ne", "Unequality"), ("le", "LessThan")),
        *(("lt", "StrictLessThan"), ("ge", "GreaterThan"), ("gt", "StrictGreaterThan")),
    )
}


class DataSizes:
    def __init__(self) -> None:
        self.measurer = measuring.Measurer()
        self.known: dict[Any, Dim] = {}
        self._numbers: dict[Any, Term] = {}  # from `item()`: each is measured once it is a size

    def mark(self) -> tuple[int, int]:
        return self.measurer.mark(), len(self.known)

    def forget(self, mark: tuple[int, int]) -> None:
        """What was measured since, by steps that are dropped or lie inside a body."""
        self.measurer.forget(mark[0])
        for symbol in list(self.known)[mark[1] :]:
            del self.known[symbol]

    @contextlib.contextmanager
    def own_symbols(self) -> Iterator[None]:
        """A decomposition is read again for each use, and its symbols then name other sizes."""
        before = set(self.known)
        yield
        for symbol in self.known.keys() - before:
            del self.known[symbol]

    def note(self, value: Any, number: Term) -> None:
        if isinstance(value, torch.SymInt) and number.dtype is DType.int64:
            self._numbers[value.node.expr] = number

    def unknown_in(self, values: Any) -> dict[Any, Any]:
        """The symbols in these tensors' shapes and numbers that have no size yet, with ranges."""
        return {
            symbol: size.node.shape_env.var_to_range[symbol]
            for size in _sizes_of(values)
            for symbol in sorted(size.node.expr.free_symbols, key=str)
            if symbol not in self.known and symbol not in size.node.shape_env.backed_var_to_val
        }

    def measure_numbers(self, values: Any, effects: Effects) -> None:
        """Those that these tensors' shapes and numbers are made of."""
        for symbol, bounds in self.unknown_in(values).items():
            if (number := self._numbers.get(symbol)) is None:
                continue
            most = int(bounds.upper) if 0 <= float(bounds.upper) < 2**62 else None
            if float(bounds.lower) >= 0:
                self.known[symbol] = self.measurer.size(number, most, effects, int(bounds.lower))
            else:
                above = self.measurer.size(number.maximum(0), most, effects)
                below = self.measurer.size((-number).maximum(0), None, effects)
                self.known[symbol] = above - below

    def learn(self, value: Any, result: Any) -> None:
        """Gives capture's new symbols the sizes that a translation has found."""
        for theirs, ours in zip(*map(pytree.tree_leaves, (value, result)), strict=False):
            if isinstance(theirs, torch.Tensor) and isinstance(ours, Term):
                shape: Any = theirs.shape
                for size, extent in zip(shape, ours.shape, strict=False):
                    if self.unknown_in(size) and isinstance(size.node.expr, sympy.Symbol):
                        self.known[size.node.expr] = extent


def _sizes_of(values: Any) -> Iterator[torch.SymInt]:
    for value in pytree.tree_leaves(values):
        sizes = value.shape if isinstance(value, torch.Tensor) else [value]
        yield from (each for each in sizes if isinstance(each, torch.SymInt))


def compared(target: Any, args: Sequence[Any]) -> Term | bool | None:
    """A comparison of measured sizes. Capture's own answer takes its assertions for granted."""
    if target not in _MARGINS or not all(isinstance(each, Dim) for each in args):
        return None
    if not capacity.measured_in(*args):
        return None
    margin = _MARGINS[target](args[0] - args[1])
    return dims.at_most(0, margin) or ops.to(margin, DType.int64) >= 0


def refuse_empty(node: fx.Node, args: Sequence[Any]) -> list[Check]:
    """Eager has no maximum of nothing, and the like. Capture takes a size from data not to be 0."""
    name = getattr(node.target, "__name__", "")
    needs_one = name.partition(".")[0] in _NEED_AN_ELEMENT or name.endswith("median.dim")
    if not needs_one or name.endswith(".other"):
        return []
    x, given = args[0], named_arguments(node).get("dim")
    axes = [given] if isinstance(given, int) else given or range(x.ndim)
    count = dims.product(x.shape[axis] for axis in axes if x.shape)
    error = RuntimeError if given in (None, []) and "arg" not in name else IndexError
    failure = Failure(error, "the reduction needs an axis that is not empty")
    return measuring.require(count - 1, failure) if capacity.measured_in(count) else []


def is_mistaken_bound(asserted: Any) -> bool:
    """Export bounds the length of a `masked_select` by its input's, though a mask may be larger."""
    match asserted.args:
        case (
            fx.Node(args=(fx.Node(target=torch.ops.aten.masked_select.default) as made, _)),
            most,
        ):
            return asserted.target is operator.le and most == made.args[0].meta["val"].numel()  # type: ignore[union-attr]
    return False


def is_about_offsets(node: fx.Node) -> bool:
    """Export asserts that a slice from a place in the data has an offset, which is idle here."""
    if node.target is torch.ops.aten.sym_storage_offset.default:
        return all(x.users and all(map(_is_assertion, x.users)) for x in node.users)
    is_test = _is_assertion(node) or isinstance(node.meta.get("val"), torch.SymBool | bool)
    return is_test and any(map(is_about_offsets, node.all_input_nodes))


def _is_assertion(node: fx.Node) -> bool:
    return node.target is torch.ops.aten._assert_scalar.default


def ignores_rank(node: fx.Node) -> bool:
    """Whether it squeezes a vector, and its readers do the same with a scalar of one element."""
    is_vector = "squeeze" in str(node.target) and node.meta["val"].ndim == 1
    return is_vector and all(
        getattr(each.target, "__name__", "").partition(".")[0] in _FLATTENING
        and ("index_select" not in str(each.target) or each.args[0] is not node)
        for each in node.users
    )
