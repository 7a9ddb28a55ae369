"""Turns a model into an exported FX graph that the importer can read as pure."""

import contextlib
import inspect
import io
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
from torch.export import ExportedProgram
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as pytree

from eggfuse.egraph.graph import Origin
from eggfuse.runtime.errors import CaptureError

_TORCH = f"{Path(torch.__file__).parent}/"
_STANDARD = Path(sysconfig.get_path("stdlib"))
_NOT_THE_MODEL = (_TORCH, __file__, "<eval_with_key", "<frozen")
_FRAME = re.compile(r'File "(.+?)", line (\d+)')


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
        return model
    if not isinstance(model, nn.Module):
        if dynamic_shapes is not None:
            dynamic_shapes = _by_tensor(model, args, kwargs, dynamic_shapes)
        model = _Function(model)
    try:
        with torch.no_grad(), _quiet(), _exact_lines():
            # Export would take two examples that are one tensor to be so in every call.
            args, kwargs = pytree.tree_map_only(torch.Tensor, torch.clone, (args, dict(kwargs)))
            return torch.export.export(model, args, kwargs, dynamic_shapes=dynamic_shapes)
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise CaptureError(
            f"Cannot capture the model{_failing_line(error)}: {type(error).__name__}: {reason}"
        ) from error


def _by_tensor(function: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], shapes: Any) -> Any:
    """Restates a function's dynamic shapes for the `*args, **kwargs` of its wrapper."""
    if isinstance(shapes, dict):
        names = list(inspect.signature(function).parameters)[: len(args)]
        shapes = [shapes.get(name) for name in (*names, *kwargs)]
    parts = {
        "args": tuple(shapes[: len(args)]),
        "kwargs": dict(zip(kwargs, shapes[len(args) :], strict=True)),
    }
    return {name: part for name, part in parts.items() if part}


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Export prints partial graphs and warns about its own internals."""
    logger = logging.getLogger("torch")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.filterwarnings("ignore", module=r"torch\.|copyreg")
            yield
    finally:
        logger.setLevel(level)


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


def storages(node: fx.Node) -> set[StorageWeakRef]:
    """The memory that a node's results live in. Views share their base's."""
    return {
        StorageWeakRef(value.untyped_storage())
        for value in pytree.tree_leaves(node.meta.get("val"))
        if isinstance(value, torch.Tensor) and value.layout is torch.strided
    }


def written_by(node: fx.Node) -> list[Any]:
    """The arguments that a node writes to."""
    schema = getattr(node.target, "_schema", None)
    if schema is None or not schema.is_mutable:
        return []
    given = {
        **dict(zip((each.name for each in schema.arguments), node.args, strict=False)),
        **node.kwargs,
    }
    return [
        given.get(each.name)
        for each in schema.arguments
        if each.alias_info and each.alias_info.is_write
    ]


def without_visible_writes(program: ExportedProgram) -> ExportedProgram:
    """Functionalises the graph, which takes seconds, only if some write could be observed."""
    if not _has_visible_write(program.graph_module):
        return program
    with torch.no_grad(), _quiet():
        return program.run_decompositions({})


def _has_visible_write(module: fx.GraphModule) -> bool:
    """Whether a write reaches anything but the readers of its own result."""
    for inner in module.modules():
        if inner is not module and isinstance(inner, fx.GraphModule) and _has_visible_write(inner):
            return True
    position = {node: place for place, node in enumerate(module.graph.nodes)}
    needed_until: dict[StorageWeakRef, float] = {}
    for node, place in position.items():
        written = written_by(node)
        if written and not _changes_nothing(node):
            if written != [node.args[0] if node.args else None] or not isinstance(
                written[0], fx.Node
            ):
                return True
            if any(needed_until.get(storage, 0) > place for storage in storages(written[0])):
                return True
        last = max((position[user] for user in node.users), default=place)
        for storage in storages(node):
            until = float("inf") if node.op == "placeholder" else last
            needed_until[storage] = max(needed_until.get(storage, 0), until)
    return False


def _changes_nothing(node: fx.Node) -> bool:
    aten = torch.ops.aten
    idle_dropout = node.target is aten.dropout_.default and not node.args[2]
    return idle_dropout or node.target is aten.detach_.default
