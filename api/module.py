"""The module that `optimize` returns."""

import logging
import threading
from typing import Any, Self

from torch import nn
from torch.export import ExportedProgram

from eggfuse.arguments import check_examples, signature_of
from eggfuse.options import Options
from eggfuse.pipeline import compile_model
from eggfuse.progress import Progress
from eggfuse.report import Report
from eggfuse.runner import Runner
from eggfuse.weights import Structure

_LOG = logging.getLogger("eggfuse")


class Optimized(nn.Module):
    """Called as the model is. It shares the model's parameters, and follows changes to them."""

    def __init__(
        self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], options: Options
    ) -> None:
        super().__init__()
        vars(self)["_model"] = model  # not a child, so that the names in state_dict are the model's
        self._options, self._signature = options, signature_of(model)
        self._lock = threading.Lock()
        if not isinstance(model, ExportedProgram):
            check_examples(self._signature, args, kwargs)
        self._compile(args, kwargs)
        self.training = getattr(model, "training", False)
        if isinstance(model, nn.Module):
            for table in ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set"):
                vars(self)[table] = vars(model)[table]

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._current(args, kwargs)(args, kwargs)

    @property
    def report(self) -> Report:
        """What was compiled: kernels, fallbacks, rules and the predicted time."""
        return self._runner.compiled.report

    def explain(self) -> str:
        """The report as text."""
        return str(self.report)

    def prepare(self) -> None:
        """Prepares the weights again. Needed only after a write through `.data` or NumPy."""
        with self._lock:
            if self._runner.weights.keep_their_types():  # otherwise the next call compiles again
                self._runner.weights.prepare(self._runner.executable)
            else:
                self._runner.weights.expire()

    def traces(self, /, *args: Any, **kwargs: Any) -> list[dict[str, Any]]:
        """Makes a call, and returns each launch of the accelerator as a trace."""
        runner = self._current(args, kwargs)
        device = runner.compiled.report.device
        return device.traces(lambda: runner(args, kwargs)) if device else []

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

    def _compile(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        progress = Progress()
        with progress.shown():
            compiled = compile_model(self._model, args, kwargs, self._options, progress)
            with progress.stage("prepare"):
                self._runner = Runner(compiled, self._signature)
        self._structure = Structure(self._model)

    def _current(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Runner:
        """The runner for the model as it now is."""
        runner = self._runner
        if (
            self._structure.changed()
            or runner.weights.changed()
            or (runner.has_state and runner.state_changed_type())
        ):
            with self._lock:
                runner = self._runner
                if (
                    self._structure.changed()
                    or runner.state_changed_type()
                    or not runner.weights.keep_their_types()
                ):
                    _LOG.warning(
                        "The model's mode, modules or tensors were replaced; compiling again"
                    )
                    self._compile(*runner.arguments.as_compiled(args, kwargs))
                elif runner.weights.changed():
                    runner.weights.prepare(runner.executable)
        return self._runner
