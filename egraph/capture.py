"""Turns a model into an exported FX graph that the importer can read as pure."""

import contextlib
import dataclasses
import io
import itertools
import logging
import re
import sysconfig
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import fx, nn
from torch._dynamo.exc import UserError
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.utils import _pytree as pytree

from eggfuse.egraph import assumptions, dynamic
from eggfuse.egraph.graph import Origin
from eggfuse.egraph.writes import gathers_statistics, has_visible_write, overwritten
from eggfuse.runtime.errors import CaptureError, OptionError

_TORCH = f"{Path(torch.__file__).parent}/"
_STANDARD = Path(sysconfig.get_path("stdlib"))
_NOT_THE_MODEL = (_TORCH, f"{Path(__file__).parent}/", "<eval_with_key", "<frozen")
_ASSIGNED = re.compile(r"The tensor attributes? (.+) (?:was|were) assigned during export")
_FRAME = re.compile(r'File "(.+?)", line (\d+)')
_LARGE_BYTES = 1 << 28
_WRITABLE = (InputKind.USER_INPUT, InputKind.BUFFER)


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def capture(
    model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], dynamic_shapes: Any = None
) -> ExportedProgram:
    if isinstance(model, ExportedProgram):
        if dynamic_shapes is not None:
            raise OptionError("An ExportedProgram has its shapes: give dynamic_shapes to export")
        return model
    module = model if isinstance(model, nn.Module) else _Function(model)
    hooks = contextlib.ExitStack()
    try:
        hooks.enter_context(
            module.register_forward_hook(lambda *call: _register_dataclasses(call[2]))
        )
        _register_dataclasses((args, dict(kwargs)))
        shapes = None
        if dynamic_shapes is not None:
            shapes = dynamic.by_name(model, args, kwargs, dynamic_shapes)
        # Export would take two examples that are one tensor to be so in every call.
        args, kwargs = _apart((args, dict(kwargs)))
        with (
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
            _exact_lines(),
            quietly() as said,
        ):
            if shapes:
                program = _with_symbols(model, module, args, kwargs, shapes)
            else:
                program = torch.export.export(module, args, dict(kwargs))
    except Exception as error:
        raise CaptureError(
            f"Cannot capture the model{_failing_line(error)}: {_summary(error)}"
        ) from error
    finally:
        hooks.close()
    _refuse_hidden_state(program, said)
    return program


def _apart(tree: Any) -> Any:
    """With tensors that share no memory. A large one that has its own is not worth a copy."""
    kept = set()

    def own(x: torch.Tensor) -> torch.Tensor:
        is_plain = type(x) is torch.Tensor and x.layout is torch.strided and not x.is_nested
        is_whole = is_plain and x.is_contiguous() and x.untyped_storage().nbytes() == x.nbytes
        if is_whole and x.nbytes > _LARGE_BYTES and x.data_ptr() not in kept:
            kept.add(x.data_ptr())
            return x.detach()
        return x.detach().clone()

    return pytree.tree_map_only(torch.Tensor, own, tree)


def _register_dataclasses(tree: Any) -> None:
    """Export takes apart only the containers that it has been told of."""
    for leaf in pytree.tree_leaves(tree):
        if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            if type(leaf) not in pytree.SUPPORTED_NODES:
                torch.export.register_dataclass(type(leaf))
            _register_dataclasses(leaf)


def _refuse_hidden_state(program: ExportedProgram, said: list[warnings.WarningMessage]) -> None:
    """Export drops an assignment to a plain attribute, and compiles its old value in."""
    for match in filter(None, (_ASSIGNED.match(str(each.message)) for each in said)):
        for name in match[1].split(", "):
            if name.removeprefix("self.") in program.constants:
                raise CaptureError(
                    f"The model reads {name} and assigns to it, which capture cannot follow."
                    " Make it a buffer, with register_buffer."
                )


def _with_symbols(
    model: Any, module: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any], shapes: Any
) -> ExportedProgram:
    marked = dynamic.marked_axes(model, args, kwargs, shapes)
    leaves, structure = pytree.tree_flatten((args, kwargs))
    axes = [marked.get(id(leaf), {}) for leaf in leaves]
    args, kwargs = pytree.tree_unflatten(list(map(dynamic.grown, leaves, axes)), structure)
    if module is not model:
        shapes = dynamic.for_wrapper(model, args, kwargs, shapes)

    def export(defers: bool) -> ExportedProgram:
        with assumptions.comparisons_noted() as outcomes:
            program = torch.export.export(
                module,
                args,
                dict(kwargs),
                dynamic_shapes=shapes,
                prefer_deferred_runtime_asserts_over_guards=defers,
            )
        program.graph_module.meta[assumptions.COMPARISONS] = outcomes
        return program

    try:
        program = export(defers=False)
    except UserError as error:
        # The graph may hold for only part of a range, which a call can check. That comes second
        # because export then misses sizes that are fixed, or equal to one another.
        if "Constraints violated" not in str(error) or "Not all values" not in str(error):
            raise
        program = export(defers=True)
    dynamic.restore_hinted_ranges(program, axes)
    return program


@contextlib.contextmanager
def quietly() -> Iterator[list[warnings.WarningMessage]]:
    """Tracing prints partial graphs, logs the errors that it raises, and warns about itself."""
    loggers = [logging.getLogger(name) for name in ("torch", "torch._subclasses.fake_tensor")]
    levels = [logger.level for logger in loggers]
    try:
        for logger in loggers:
            logger.setLevel(logging.CRITICAL)
        with (
            warnings.catch_warnings(record=True) as said,
            contextlib.redirect_stderr(io.StringIO()),
        ):
            warnings.simplefilter("always")
            yield said
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)


def _summary(error: Exception) -> str:
    """The first line, and the list that follows it when sizes break their constraints."""
    first, *rest = str(error).strip().split("\n")
    listed = itertools.takewhile(lambda line: line.startswith("  - "), rest)
    if re.match(r"Found .*Cache'> in output", first):
        return "it returns a key-value cache. Pass use_cache=False, or see eggfuse.TextGenerator."
    return " ".join([f"{type(error).__name__}: {first}", *(line[4:] for line in listed)])


def _exact_lines() -> contextlib.AbstractContextManager[Any]:
    """Export records only frames named `forward`, which misses functions and helper methods."""
    usual = fx.proxy.TracerBase._filter_traceback_frames

    def innermost(tracer: Any, frames: traceback.StackSummary) -> traceback.StackSummary:
        frame = _innermost_of_model(frames)
        return traceback.StackSummary.from_list([frame]) if frame else usual(tracer, frames)

    return mock.patch.object(fx.proxy.TracerBase, "_filter_traceback_frames", innermost)


def _innermost_of_model(frames: traceback.StackSummary) -> traceback.FrameSummary | None:
    for frame in reversed(frames):
        if frame.filename == __file__ and frame.name == capture.__name__:
            break
        if not frame.filename.startswith(_NOT_THE_MODEL):
            path = Path(frame.filename)
            if _STANDARD not in path.parents or "site-packages" in path.parts:
                return frame
    return None


def _failing_line(error: Exception) -> str:
    frame = _innermost_of_model(traceback.extract_tb(error.__traceback__))
    return f" at {frame.filename}:{frame.lineno} (`{frame.line}`)" if frame else ""


def origin_of(node: fx.Node) -> Origin:
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if not frame[0].startswith(_NOT_THE_MODEL)] or frames
    modules = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    name = getattr(node.target, "__name__", "") if not hasattr(node.target, "_schema") else ""
    return Origin(
        name or str(node.target), modules[-1] if modules else "", ":".join(own[-1]) if own else ""
    )


def refuse_in_a_layer(node: fx.Node, complaint: str) -> None:
    """One of PyTorch's layers in training mode is an oversight. A function may be meant."""
    layers = [str(kind) for _, kind in (node.meta.get("nn_module_stack") or {}).values()]
    if layers and layers[-1].startswith("torch.nn.modules."):
        raise CaptureError(f"{origin_of(node)}: {complaint}.")


def without_visible_writes(program: ExportedProgram) -> tuple[ExportedProgram, dict[Any, fx.Node]]:
    """A graph that can be read as pure, and the new value of each argument or buffer, by name.

    Functionalising takes longer than capture, so it is left for writes through views.
    """
    last, specs = overwritten(program.graph_module), program.graph_signature.input_specs
    pairs = zip(program.graph.find_nodes(op="placeholder"), specs, strict=True)
    names = {x: spec.target or x.name for x, spec in pairs if x in last and spec.kind in _WRITABLE}
    if not has_visible_write(program.graph_module, names):
        return program, {name: last[node] for node, name in names.items()}
    hiding = set()  # operators whose writes show only once they are taken apart
    for node in filter(gathers_statistics, program.graph.nodes):
        refuse_in_a_layer(node, "A norm is in training mode. Call model.eval() first")
        hiding.add(node.target)
    try:
        with torch.no_grad(), quietly():
            usual = torch.export.default_decompositions() if hiding else {}
            program = program.run_decompositions({op: usual[op] for op in hiding if op in usual})
    except Exception as error:
        raise CaptureError(f"Cannot follow the model's writes: {_summary(error)}") from error
    return program, {}
