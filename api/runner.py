"""Calls a compiled program on torch tensors, and builds the model's results from its outputs."""

import inspect
from typing import Any

import torch
from torch.utils import _pytree as pytree

from eggfuse.arguments import Arguments
from eggfuse.egraph.boundary import Fixed
from eggfuse.egraph.tensors import TORCH_DTYPES, type_of
from eggfuse.pipeline import Compiled
from eggfuse.runtime import dims
from eggfuse.runtime.dims import Symbol
from eggfuse.runtime.errors import InputError
from eggfuse.runtime.executable import Executable
from eggfuse.weights import Weights

_CPU = torch.device("cpu")


class Runner:
    def __init__(self, compiled: Compiled, signature: inspect.Signature | None) -> None:
        self.compiled = compiled
        self._imported = imported = compiled.imported
        self.has_state = bool(imported.state)
        self.arguments = Arguments(imported, signature)
        self.executable = Executable(compiled.lowered.program)
        self.weights = Weights(imported.weights, compiled.lowered.weights)
        self.weights.prepare(self.executable)
        graph = imported.graph
        self._written = [graph.inputs.index(update.target) for update in graph.updates]
        self._outputs = [(term.shape, TORCH_DTYPES.get(term.dtype)) for term in graph.outputs]
        self._sizes = compiled.lowered.program.sizes
        self._is_one_tensor = imported.result_structure.is_leaf()

    def __call__(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], seconds: list[float] | None = None
    ) -> Any:
        imported = self._imported
        sizes: dict[Symbol, int] = {}
        inputs = self.arguments.tensors(args, kwargs, sizes)
        if imported.state:
            inputs += imported.state
        if self._written:
            self._check_writes(inputs)
        dense = [
            x if x.is_contiguous() and not x.is_neg() else x.detach().resolve_neg().contiguous()
            for x in inputs
        ]
        outputs = [
            torch.empty(
                [dims.evaluate(dim, sizes) for dim in shape] if sizes else shape,
                dtype=dtype,
                device=_CPU,
            )  # type: ignore[arg-type]
            for shape, dtype in self._outputs
        ]
        addresses = [x.data_ptr() for x in dense + outputs]
        objects = self.executable.run(addresses, [sizes[size] for size in self._sizes], seconds)
        for place in self._written:
            if dense[place] is inputs[place]:
                torch.autograd.graph.increment_version(inputs[place])
            else:
                inputs[place].detach().copy_(dense[place])

        sources = inputs + outputs
        results = []
        for result in imported.results:
            if type(result) is Fixed:
                results.append(result.value)
                continue
            value = objects.get(result.source, sources[result.source])  # type: ignore[union-attr]
            for view in result.views:  # type: ignore[union-attr]
                value = view(value)
            results.append(value)
        return (
            results[0]
            if self._is_one_tensor
            else pytree.tree_unflatten(results, imported.result_structure)
        )

    def state_changed_type(self) -> bool:
        state = self._imported.state
        terms = self._imported.graph.inputs[len(self._imported.graph.inputs) - len(state) :]
        return any(type_of(value) != term.type for term, value in zip(terms, state, strict=True))

    def _check_writes(self, inputs: list[torch.Tensor]) -> None:
        """The program reads everything before it writes, which is not what eager does if they overlap."""
        spans = [_span(x) for x in (*inputs, *self.weights.tensors)]
        for place in self._written:
            start, end = spans[place]
            name = self.arguments.name_of(place)
            if any(
                stride == 0 and extent > 1
                for extent, stride in zip(inputs[place].shape, inputs[place].stride(), strict=True)
            ):
                raise InputError(f"The model writes to {name}, whose elements share memory")
            for other, (first, last) in enumerate(spans):
                if other != place and first < end and start < last:
                    raise InputError(
                        f"The model writes to {name}, which overlaps {self.arguments.name_of(other)}. Pass a clone of one."
                    )


def _span(x: torch.Tensor) -> tuple[int, int]:
    if x.numel() == 0:
        return 0, 0
    reach = sum((extent - 1) * stride for extent, stride in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr(), x.data_ptr() + (reach + 1) * x.element_size()
