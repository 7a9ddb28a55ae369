"""A user's `torch.library` operators as terms, so that rules can name them."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from eggfuse.egraph.operators.declare import require
from eggfuse.egraph.syntax import enrol_handler, overload_of
from eggfuse.egraph.term import Term
from eggfuse.frontends.torch import fallback, tensors
from eggfuse.runtime.errors import IllTyped, RuleError


def call(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The operator's fake implementation gives the type."""
    target = overload_of(function)
    if target is None or target.namespace == "aten":
        return NotImplemented
    if target._schema.is_mutable or torch.Tag.nondeterministic_seeded in target.tags:
        raise RuleError(f"{target} writes to an argument or is random, so it equals nothing")

    def fake(x: Term) -> torch.Tensor:
        require(not x.is_pattern and x.type.is_static, "a custom operator needs known sizes")
        shape: Any = x.shape
        return torch.empty(shape, dtype=tensors.TORCH_DTYPES[x.dtype], device="meta")

    fake_args, fake_kwargs = pytree.tree_map_only(Term, fake, (args, kwargs))
    try:
        value = target(*fake_args, **fake_kwargs)
    except Exception as error:
        if "fake impl" in str(error):
            raise RuleError(f"{target} needs a fake implementation (register_fake)") from error
        raise IllTyped(f"{target}: {error}") from error
    value = pytree.tree_map_only(
        torch.Tensor, lambda x: torch.empty((), dtype=x.dtype).expand(x.shape), value
    )
    reason = "a rule chose this custom operator"
    return fallback.foreign_call(str(target), target, args, kwargs, value, reason, False)


enrol_handler(call)


def arguments_of(term: Term, given: Sequence[Any] = ()) -> list[Any]:
    """A custom operator's arguments, in its schema's order. `given` replaces the operands."""
    operands = iter(given or term.operands)
    _, fixed = term.attrs["call"].use
    return list(pytree.tree_map(lambda each: next(operands) if each is ... else each, fixed))
