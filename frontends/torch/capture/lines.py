"""Tells the model's code from its libraries', and finds the line that something came from."""

import functools
import itertools
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import fx

from eggfuse.egraph.graph import Origin
from eggfuse.runtime.errors import CaptureError

TORCH = f"{Path(torch.__file__).parent}/"
_TRACING = f"{Path(__file__).parent.parent}/"
_STANDARD = Path(sysconfig.get_path("stdlib"))
_LIBRARIES = (TORCH, f"{Path(np.__file__).parent}/", "<frozen")
_LAYERS = ("torch.nn", "torch.ao", "torch.distributions", "eggfuse.generation")
NEEDS_VALUES = (
    "its Python code depends on the values in a tensor, as in a branch on them, or on a size that"
    " they decide, as a loop over its rows and some of PyTorch's own functions do. Use torch.where,"
    ' torch.cond or a test of len(x[mask]), or else torch.compile(model, backend="eggfuse").'
)
_FRAME = re.compile(r'File "(.+?)", line (\d+)')


@functools.cache
def _is_library_file(filename: str) -> bool:
    path = Path(filename)
    is_standard = _STANDARD in path.parents and "site-packages" not in path.parts
    return is_standard or filename.startswith(_LIBRARIES)


def is_library(namespace: Mapping[str, Any]) -> bool:
    """Whether a Python module's state is none of a model's. That of PyTorch's layers is."""
    name, filename = str(namespace.get("__name__")), namespace.get("__file__")
    if name.startswith(_LAYERS):
        return False
    if name.partition(".")[0] in ("eggfuse", "sympy", "torch", *sys.builtin_module_names):
        return True
    return isinstance(filename, str) and _is_library_file(filename)


def is_users(filename: str) -> bool:
    return not (_is_library_file(filename) or filename.startswith((_TRACING, "<eval_with_key")))


def line_of(frame: FrameType | None, outermost: FrameType | None = None) -> tuple[str, int] | None:
    """The innermost line of the user's that led to `frame`, and that is inside `outermost`."""
    while frame and frame is not outermost:
        if is_users(frame.f_code.co_filename):
            return frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back
    return None


def at(line: tuple[str, int] | None) -> str:
    """For a message."""
    if line is None:
        return ""
    text = traceback.FrameSummary(*line, "").line
    return f" at {line[0]}:{line[1]}" + (f" (`{text}`)" if text else "")


def failing_line(error: BaseException) -> tuple[str, int] | None:
    walked = traceback.walk_tb(error.__traceback__)
    return _last_of_users((frame.f_code.co_filename, number) for frame, number in walked)


def line_of_node(node: fx.Node) -> tuple[str, int] | None:
    found = [(name, int(n)) for name, n in _FRAME.findall(node.meta.get("stack_trace") or "")]
    return _last_of_users(found) or (found[-1] if found else None)


def _last_of_users(lines: Iterable[tuple[str, int]]) -> tuple[str, int] | None:
    return next((line for line in reversed(list(lines)) if is_users(line[0])), None)


def origin_of(node: fx.Node) -> Origin:
    line = line_of_node(node)
    modules = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    name = getattr(node.target, "__name__", "") if not hasattr(node.target, "_schema") else ""
    return Origin(
        name or str(node.target),
        modules[-1] if modules else "",
        f"{line[0]}:{line[1]}" if line else "",
    )


def refuse_in_a_layer(node: fx.Node, complaint: str) -> None:
    """One of PyTorch's layers in training mode is an oversight. A function may be meant."""
    layers = [str(kind) for _, kind in (node.meta.get("nn_module_stack") or {}).values()]
    if layers and layers[-1].startswith("torch.nn.modules."):
        raise CaptureError(f"{origin_of(node)}: {complaint}.")


def refuse_torchscript(module: Any) -> None:
    """Its weights and settings are where Python cannot watch them."""
    if isinstance(module, torch.jit.ScriptModule):
        raise CaptureError("Cannot capture a TorchScript module. Use the model that it came from.")


def refusal(deed: str, line: tuple[str, int] | None, advice: str = "") -> CaptureError:
    """For something that `forward` does besides returning."""
    return CaptureError(
        f"The model {deed}{at(line)}, which a compiled program cannot do. {advice}".strip()
        + ' torch.compile(model, backend="eggfuse") runs such code in Python and compiles the rest.'
    )


def summary(error: BaseException) -> str:
    """The first line, and the list that follows it when sizes break their constraints."""
    first, *rest = str(error).strip().split("\n")
    listed = itertools.takewhile(lambda line: line.startswith("  - "), rest)
    if re.match(r"Found .*Cache'> in output", first):
        return "it returns a key-value cache. Pass use_cache=False, or see eggfuse.TextGenerator."
    if type(error).__name__ in ("GuardOnDataDependentSymNode", "DataDependentOutputException"):
        return NEEDS_VALUES
    return " ".join([f"{type(error).__name__}: {first}", *(line[4:] for line in listed)])
