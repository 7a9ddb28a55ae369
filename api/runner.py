"""Calls a compiled program on torch tensors, and builds the model's results from its outputs."""

import bisect
import functools
import inspect
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree as pytree

from eggfuse.arguments import Arguments
from eggfuse.egraph.boundary import Fixed, Result
from eggfuse.egraph.tensors import TORCH_DTYPES
from eggfuse.outputs import LARGE_BYTES, Recycler
from eggfuse.pipeline import Compiled
from eggfuse.runtime import dims
from eggfuse.runtime.dims import Symbol
from eggfuse.runtime.errors import InputError
from eggfuse.weights import Weights

# What Inductor allocates with. It takes a fifth of the time of torch.empty.
_EMPTY = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
_TYPE = operator.attrgetter("dtype", "shape", "is_cpu")


class Runner:
    def __init__(self, compiled: Compiled, signature: inspect.Signature | None) -> None:
        self.compiled = compiled
        self._imported = imported = compiled.imported
        self.has_state = bool(imported.state)
        self.arguments = Arguments(imported, signature)
        self.executable = compiled.lowered.load()
        self.weights = Weights(imported.weights, compiled.lowered.weights, compiled.is_baked)
        self.weights.prepare(self.executable)
        graph = imported.graph
        self.written = [graph.inputs.index(update.target) for update in graph.updates]
        self._state_types = list(map(_TYPE, imported.state))
        # Where the state and weights were when last found apart, and the spans that are written.
        self._apart: tuple[object, list[tuple[int, int]]] = None, []
        self._sizes = compiled.lowered.program.sizes
        self._recyclers = [Recycler() for _ in graph.outputs]
        self._outputs = [] if self._sizes else self._allocators({})
        # Where the results are, if each is simply an input or an output.
        places = [
            each.source for each in imported.results if isinstance(each, Result) and not each.views
        ]
        self._places = places if len(places) == len(imported.results) else None
        self._is_one_tensor = imported.result_structure.is_leaf()

    def __call__(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], seconds: list[float] | None = None
    ) -> Any:
        # Plain loops: for a small model, this method is most of the call.
        sizes: dict[Symbol, int] = {}
        values = self.arguments.tensors(args, kwargs, sizes)
        if self.has_state:
            values += self._imported.state
        if self.written and not self._is_apart_still(values):
            self._check_writes(values)
        copies: dict[int, torch.Tensor] = {}
        addresses: list[int] = []
        for x in values:
            if not x.is_contiguous() or x.is_neg():
                x = copies[len(addresses)] = x.detach().resolve_neg().contiguous()
            addresses.append(x.data_ptr())
        for allocate in self._allocators(sizes) if self._sizes else self._outputs:
            values.append(x := allocate())
            addresses.append(x.data_ptr())
        if 0 in addresses:
            self._check_memory(values)
        objects = self.executable.run(
            addresses, [sizes[size] for size in self._sizes] if sizes else (), seconds
        )
        if self.written:
            for place in copies.keys() & self.written:
                values[place].detach().copy_(copies[place])
            torch.autograd.graph.increment_version([values[place] for place in self.written])
        if self._places is None or objects:
            results = [self._result(each, values, objects) for each in self._imported.results]
        elif self._is_one_tensor:
            return values[self._places[0]]
        else:
            results = [values[place] for place in self._places]
        return pytree.tree_unflatten(results, self._imported.result_structure)

    def _allocators(self, sizes: dict[Symbol, int]) -> list[Callable[[], torch.Tensor]]:
        allocators: list[Callable[[], torch.Tensor]] = []
        for term, recycler in zip(self._imported.graph.outputs, self._recyclers, strict=True):
            shape = tuple(dims.evaluate(dim, sizes) for dim in term.shape)
            dtype = TORCH_DTYPES.get(term.dtype, torch.uint8)
            strides = tuple(math.prod(shape[axis + 1 :]) or 1 for axis in range(len(shape)))
            is_large = math.prod(shape) * dtype.itemsize >= LARGE_BYTES
            empty = recycler.empty if is_large else _EMPTY
            allocators.append(functools.partial(empty, shape, strides, dtype))
        return allocators

    @staticmethod
    def _result(result: Result | Fixed, values: list[torch.Tensor], objects: dict[int, Any]) -> Any:
        if isinstance(result, Fixed):
            return result.value
        value = objects.get(result.source, values[result.source])
        for view in result.views:
            value = view(value)
        return value

    def state_changed_type(self) -> bool:
        return self._state_types != list(map(_TYPE, self._imported.state))

    def examples(
        self, sizes: dict[Symbol, int] | None = None
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Arguments like those that it was compiled for, at these sizes or else at the same."""

        def extent(dim: dims.Dim) -> int:
            return dims.example(dims.substitute(dim, sizes or {}))

        leaves = [
            each.value
            if isinstance(each, Fixed)
            else extent(each)
            if isinstance(each, dims.Expr)
            else torch.zeros(list(map(extent, each.shape)), dtype=TORCH_DTYPES[each.dtype])
            for each in self._imported.arguments
        ]
        args, kwargs = pytree.tree_unflatten(leaves, self._imported.argument_structure)
        return args, kwargs

    def _check_memory(self, inputs: list[torch.Tensor]) -> None:
        for place, x in enumerate(inputs):
            if x.numel() and not x.data_ptr():
                name = self.arguments.name_of(place)
                raise InputError(f"Argument {name} has no memory: its storage was freed")

    def _places_of_own(self) -> object:
        state = self._imported.state
        strides = list(map(torch.Tensor.stride, state))
        return self.weights.stamp, list(map(torch.Tensor.data_ptr, state)), strides

    def _is_apart_still(self, inputs: list[torch.Tensor]) -> bool:
        """Whether only state is written, it has not moved, and no argument overlaps it."""
        (places, written), count = self._apart, len(inputs) - len(self._imported.state)
        if min(self.written) < count or places != self._places_of_own():
            return False
        for start, end in map(span_of, inputs[:count]):
            before = bisect.bisect_left(written, (end, 0))
            if before and start < written[before - 1][1]:
                return False
        return True

    def _check_writes(self, inputs: list[torch.Tensor]) -> None:
        """The program reads everything before it writes, as eager does not if they overlap."""
        spans = [span_of(x) for x in (*inputs, *self.weights.tensors)]
        written, name_of = set(self.written), self.arguments.name_of
        for place in self.written:
            x = inputs[place]
            axes = () if x.is_contiguous() else zip(x.shape, x.stride(), strict=True)
            if any(stride == 0 and extent > 1 for extent, stride in axes):
                name = name_of(place)
                raise InputError(f"The model writes to {name}, whose elements share memory")
        furthest = furthest_written = (0, 0)  # an end, and whose it is
        for start, end, place in sorted((*span, place) for place, span in enumerate(spans)):
            reach, other = furthest if place in written else furthest_written
            if start < reach:
                ours, theirs = sorted((place, other), key=lambda at: (at not in written, at))
                raise InputError(
                    f"The model writes to {name_of(ours)}, which overlaps {name_of(theirs)}."
                    " Pass a clone of one."
                )
            furthest = max(furthest, (end, place))
            if place in written:
                furthest_written = max(furthest_written, (end, place))
        self._apart = self._places_of_own(), sorted(spans[place] for place in written)


def span_of(x: torch.Tensor) -> tuple[int, int]:
    if x.numel() == 0:
        return 0, 0
    if x.is_contiguous():
        return x.data_ptr(), x.data_ptr() + x.nbytes
    reach = sum((extent - 1) * stride for extent, stride in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr(), x.data_ptr() + (reach + 1) * x.element_size()
