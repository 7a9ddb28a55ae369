"""`eggfuse.compiled_graphs`: what the `torch.compile` backend has compiled."""

import dataclasses
import itertools
import sys
import traceback
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx, nn

from eggfuse import deployment
from eggfuse.dynamo.graph import Inputs, Model
from eggfuse.model.module import Optimized
from eggfuse.model.runner import Runner
from eggfuse.options import Options
from eggfuse.report.summary import Report
from eggfuse.runtime.errors import InputError
from eggfuse.runtime.saved import files

_ALIVE: weakref.WeakValueDictionary[int, "CompiledGraph"] = weakref.WeakValueDictionary()
_NUMBERS = itertools.count()


@dataclasses.dataclass(frozen=True)
class Source:
    """All but the weights that a program was compiled from."""

    graph: fx.GraphModule
    inputs: Inputs
    floats: Sequence[float]
    options: Options


class CompiledGraph:
    """One graph of a `torch.compile`d model, with that model's weights."""

    def __init__(self, source: Source, weights: Sequence[torch.Tensor], runner: Runner) -> None:
        """It is listed for as long as its maker keeps it."""
        self._source, self._runner = source, runner
        self._weights = [x.detach() for x in weights]
        self._identities = set(map(id, weights))
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        calling = (x for x in frames if x.f_code is nn.Module._wrapped_call_impl.__code__)
        self._callers = [weakref.ref(frame.f_locals["self"]) for frame in calling]
        _ALIVE[next(_NUMBERS)] = self

    @property
    def report(self) -> Report:
        """What was compiled: kernels, fallbacks, rules and the predicted time."""
        return self._runner.compiled.report

    @property
    def arguments(self) -> tuple[str, ...]:
        """The names of what a saved graph takes, in order."""
        return tuple(self._source.inputs.names)

    def explain(self) -> str:
        """The report as text."""
        return str(self.report)

    def save(self, path: files.FilePath, *, targets: deployment.Targets = None) -> None:
        """Writes one file for `eggfuse.load`, as `Optimized.save` does."""
        self._alone().save(path, targets=targets)

    def export(
        self, path: files.FilePath, *, name: str | None = None, targets: deployment.Targets = None
    ) -> Path:
        """Writes an object file or a shared library, as `Optimized.export` does."""
        return self._alone().export(path, name=name, targets=targets)

    def __repr__(self) -> str:
        shapes = self._runner.arguments.signature.shapes
        shown = ", ".join(f"{name}: [{', '.join(map(str, shape))}]" for name, shape in shapes)
        return f"<CompiledGraph ({shown}): {self.report.headline}>"

    def _alone(self) -> Optimized:
        """With no Dynamo before it, the program must itself test the sizes that it is given."""
        source, inputs = self._source, self._source.inputs
        model = Model(source.graph, inputs, self._weights, source.floats, inputs.conditions())
        options = dataclasses.replace(source.options, dynamic_shapes=inputs.dynamic_shapes(True))
        return Optimized(model, *self._runner.arguments.examples(), options)

    def _is_of(self, modules: set[int], tensors: set[int]) -> bool:
        callers = {id(each()) for each in self._callers}
        return bool(self._identities & tensors or callers & modules)


def compiled_graphs(model: Any = None) -> list[CompiledGraph]:
    """The graphs that `backend="eggfuse"` has compiled so far, oldest first.

    Args:
        model: Only those that read this module's weights, or that it or a part of it first ran.
    """
    graphs = list(_ALIVE.values())
    if model is None:
        return graphs
    if not isinstance(model, nn.Module):
        raise InputError(
            f"model must be a module, not {type(model).__name__}. Leave it out to list all graphs."
        )
    tensors = set(map(id, (*model.parameters(), *model.buffers())))
    modules = set(map(id, model.modules()))
    return [each for each in graphs if each._is_of(modules, tensors)]
