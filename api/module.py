"""The module that `optimize` returns."""

import copy
import dataclasses
import logging
import os
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn, Self

import torch
from torch import nn
from torch.export import ExportedProgram

from eggfuse import saving
from eggfuse.arguments import check_examples, signature_of
from eggfuse.options import Options
from eggfuse.pipeline import compile_model
from eggfuse.profiling import Profile, profile
from eggfuse.progress import Progress
from eggfuse.report import Report
from eggfuse.runner import Runner
from eggfuse.runtime.errors import InputError, UnsupportedError
from eggfuse.runtime.saved import files
from eggfuse.runtime.shapes import Uncovered
from eggfuse.runtime.types import Array
from eggfuse.structure import Structure
from eggfuse.variants import Variants

_LOG = logging.getLogger("eggfuse")

# Capture sets global flags in PyTorch and puts stand-ins in the model, so compiles take turns.
COMPILING = threading.RLock()
os.register_at_fork(
    before=COMPILING.acquire, after_in_parent=COMPILING.release, after_in_child=COMPILING.release
)


class Optimized(nn.Module):
    """Called as the model is. It shares the model's parameters, and follows changes to them."""

    def __init__(
        self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], options: Options
    ) -> None:
        super().__init__()
        vars(self)["_model"] = model  # not a child, so that the names in state_dict are the model's
        self._options, self._signature = options, signature_of(model)
        if not isinstance(model, ExportedProgram):
            check_examples(self._signature, args, kwargs)
        with COMPILING:
            self._compile(args, kwargs)
        # A lower precision is chosen by its error on the example, for any other target too.
        self._example = (args, kwargs) if options.precision else None
        self.training = getattr(model, "training", False)
        if isinstance(model, nn.Module):
            for table in ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set"):
                vars(self)[table] = vars(model)[table]

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if _is_traced():  # a tracer cannot see into native code, so it is shown the model
            model = self._model
            return (model.module() if isinstance(model, ExportedProgram) else model)(
                *args, **kwargs
            )
        try:
            return self._current(args, kwargs)(args, kwargs)
        except Uncovered:
            if not self._recaptures:
                raise
        args, kwargs = self._runner.arguments.as_compiled(args, kwargs)
        return self._covering(args, kwargs).forward(*args, **kwargs)

    @property
    def report(self) -> Report:
        """What was compiled: kernels, fallbacks, rules and the predicted time."""
        return self._runner.compiled.report

    def explain(self) -> str:
        """The report as text."""
        return str(self.report)

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Times each kernel over several calls, or over one if the model writes to anything."""
        return profile(self._current(args, kwargs), self._options.target, args, kwargs)

    def prepare(self) -> None:
        """Prepares the weights again. Needed only after a write through `.data` or NumPy."""
        with COMPILING:
            self._variants: Variants[Optimized] = Variants()
            if self._runner.weights.keep_their_types():  # otherwise the next call compiles again
                self._runner.weights.prepare(self._runner.executable)
            else:
                self._runner.weights.expire()

    def traces(self, /, *args: Any, **kwargs: Any) -> list[dict[str, Any]]:
        """Makes a call, and returns each launch of the accelerator as a trace."""
        runner = self._current(args, kwargs)
        device = runner.compiled.report.device
        return device.traces(lambda: runner(args, kwargs)) if device else []

    def save(
        self,
        path: files.FilePath,
        *,
        targets: saving.Targets = None,
        entries: Mapping[str, "Optimized"] | None = None,
    ) -> None:
        """Writes one file, with code, weights and state, for `eggfuse.load`.

        Args:
            path: It is replaced at once, when the whole file has been written.
            targets: CPUs to compile a variant for, in place of this model's own target.
            entries: Further entry points by name, which share weights and state with this one.
        """
        with COMPILING:
            files.write(saving.model_of(self, targets, entries), path)

    def export(
        self,
        path: files.FilePath,
        *,
        name: str | None = None,
        targets: saving.Targets = None,
        entries: Mapping[str, "Optimized"] | None = None,
    ) -> Path:
        """Writes an object file (.o) or shared library (.so), and returns its C header's path.

        `name` begins every C name, and is by default the file's. The rest is as for `save`.
        """
        from eggfuse.saving import linking

        with COMPILING:
            return linking.export(lambda: saving.model_of(self, targets, entries), Path(path), name)

    def train(self, mode: bool = True) -> Self:
        if isinstance(self._model, nn.Module):
            self._model.train(mode)
        self.training = mode
        return self

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or callable(value := getattr(self._model, name)):
                raise  # one of the model's methods would quietly run uncompiled
            return value

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_") and name in getattr(self._model, "__dict__", ()):
            setattr(self._model, name, value)
            if name != "training":
                return
        super().__setattr__(name, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return type(self)(copy.deepcopy(self._model, memo), *self._runner.examples(), self._options)

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError(
            "An optimized model cannot be pickled. Save the model or its state_dict(), and"
            " optimize it again after loading; or use its save() and eggfuse.load."
        )

    def _compile(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        _refuse_autocast()
        progress = Progress()
        with progress.shown():
            compiled = compile_model(self._model, args, kwargs, self._options, progress)
            with progress.stage("prepare"):
                self._runner = Runner(compiled, self._signature)
        self._structure, self._variants = Structure(self._model), Variants()

    @property
    def _recaptures(self) -> bool:
        """Whether it can compile for sizes that its graph does not cover."""
        return not isinstance(self._model, ExportedProgram)

    def _covering(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Optimized":
        return self._variants.covering(args, kwargs, self._options.dynamic_shapes, self._variant)

    def _variant(self, args: tuple[Any, ...], kwargs: dict[str, Any], shapes: Any) -> "Optimized":
        return self._with(args, kwargs, dataclasses.replace(self._options, dynamic_shapes=shapes))

    def _with(self, args: tuple[Any, ...], kwargs: dict[str, Any], options: Options) -> "Optimized":
        return Optimized(self._model, args, kwargs, options)

    def _names(self) -> tuple[Sequence[str] | None, Sequence[str] | None]:
        """What a saved model calls the inputs and the results, if not what Python does."""
        return None, None

    def _pinned(self) -> Mapping[int, Array]:
        """The values that were compiled in for some of the tensor arguments, by their places."""
        return {}

    def _check(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._runner.arguments.tensors(args, kwargs, {})

    def _current(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Runner:
        """The runner for the model as it now is."""
        _refuse_autocast()
        runner = self._runner
        if (
            self._structure.changed()
            or runner.weights.changed()
            or (runner.has_state and runner.state_changed_type())
        ):
            with COMPILING:
                self._catch_up(args, kwargs)
        return self._runner

    def _catch_up(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        runner = self._runner
        if runner.state_changed_type() or not runner.weights.keep_their_types():
            _LOG.warning("The model's tensors changed type; compiling again")
            self._compile(*runner.arguments.as_compiled(args, kwargs))
        elif self._structure.changed():
            _LOG.warning("The model's settings, modules or tensors were replaced; compiling again")
            self._compile(*runner.examples())
        elif runner.weights.changed():
            runner.weights.prepare(runner.executable)


def _is_traced() -> bool:
    # The flag for export is the whole process's, while the fake mode is this thread's own.
    exported = torch.compiler.is_exporting() and torch._guards.active_fake_mode()
    return bool(exported or torch._C._is_tracing())


def _refuse_autocast() -> None:
    if torch.is_autocast_enabled("cpu"):
        raise InputError(
            "An optimized model does not follow torch.autocast. Optimize and call it outside"
            " autocast, converting the model first if it should use another dtype."
        )
