"""A user's `torch.library` operators as terms, so that rules can name them."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from eggfuse.egraph import tensors
from eggfuse.egraph.operators.declare import require
from eggfuse.egraph.operators.sources import Foreign, opaque
from eggfuse.egraph.term import Term, flat
from eggfuse.runtime.types import DType


def overload_of(function: Any) -> Any:
    """The one overload that a `custom_op` function or a `torch.ops` name stands for, or None."""
    function = getattr(function, "_opoverload", function)
    if isinstance(function, torch._ops.OpOverloadPacket):
        return getattr(function, function.overloads()[0])
    return function if isinstance(function, torch._ops.OpOverload) else None


def is_custom(function: Any) -> bool:
    target = overload_of(function)
    return target is not None and target.namespace != "aten"
