"""A `forward` that shows another function's signature, by which libraries choose what to pass."""

import inspect
import types
from collections.abc import Callable
from typing import Any


class Forward:
    """A method whose signature is its instance's `_signature`, if that has one.

    A function kept on the instance would make a cycle, and keep its weights after it is dropped.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __get__(self, instance: Any, owner: type | None = None) -> Callable[..., Any]:
        if instance is None:
            return self._function
        own = vars(instance)
        if "_signed" not in own:
            own["_signed"] = _signed(self._function, own.get("_signature"))
        return types.MethodType(own["_signed"], instance)


def _signed(function: Any, signature: inspect.Signature | None) -> Callable[..., Any]:
    twin: Any = types.FunctionType(function.__code__, function.__globals__)
    if signature:
        first = inspect.Parameter("_self", inspect.Parameter.POSITIONAL_ONLY)
        twin.__signature__ = signature.replace(parameters=[first, *signature.parameters.values()])
    return twin  # type: ignore[no-any-return]
