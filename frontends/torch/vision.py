"""Lets PyTorch trace torchvision's `batched_nms`, which branches and loops on sizes from data.

While a trace runs, the function calls one operator in place of its own code.
"""

import contextlib
import sys
import types
from collections.abc import Callable, Iterator

import torch

_LIBRARY = torch.library.Library("eggfuse", "FRAGMENT")
_LIBRARY.define("batched_nms(Tensor boxes, Tensor scores, Tensor idxs, float threshold) -> Tensor")
_originals: dict[str, Callable[..., torch.Tensor]] = {}


def _eager(*args: object) -> torch.Tensor:
    return _originals["batched_nms"](*args)


def _fake(boxes: torch.Tensor, *_: object) -> torch.Tensor:
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


_LIBRARY.impl("batched_nms", _eager, "CompositeExplicitAutograd")
torch.library.register_fake("eggfuse::batched_nms", _fake, lib=_LIBRARY)


def _as_operator(
    boxes: torch.Tensor, scores: torch.Tensor, idxs: torch.Tensor, iou_threshold: float
) -> object:
    return torch.ops.eggfuse.batched_nms(boxes, scores, idxs, iou_threshold)


@contextlib.contextmanager
def as_operators() -> Iterator[None]:
    """The code is replaced, not the name, since a model may hold the function under any name."""
    module = sys.modules.get("torchvision.ops.boxes")
    function = getattr(module, "batched_nms", None)
    is_own = isinstance(function, types.FunctionType) and function.__globals__ is vars(module)
    if function is None or not is_own or function.__code__ is _as_operator.__code__:
        yield
        return
    code = function.__code__
    _originals["batched_nms"] = types.FunctionType(code, function.__globals__)
    function.__code__ = _as_operator.__code__
    try:
        yield
    finally:
        function.__code__ = code
