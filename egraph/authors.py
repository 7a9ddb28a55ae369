"""Tells a rule's own code, to which a term is a tensor, from code that handles terms as objects.

The compiler keeps terms in lists and tables, so it needs `==` to be identity and a term to be true.
To a rule's author `x == 0` is a mask, and `if x` is a mistake. So those operators look at who asks.
"""

import functools
import sys
import weakref
from types import CodeType, FrameType
from typing import Any

# By id, since the code of two functions may compare equal.
_AUTHORED: weakref.WeakValueDictionary[int, CodeType] = weakref.WeakValueDictionary()


def _is_ours(names: dict[str, Any]) -> bool:
    return str(names.get("__name__")).startswith("eggfuse.")


def enrol_author(*functions: Any) -> None:
    """A user's function, with those that it defines and those that it calls, sees tensors."""
    for function in functions:
        while isinstance(function, functools.partial):
            function = function.func
        if hasattr(function, "__code__") and not _is_ours(function.__globals__):
            pending = [function.__code__]
            for code in pending:
                _AUTHORED[id(code)] = code
                pending += [each for each in code.co_consts if isinstance(each, CodeType)]


def is_authored(function: Any) -> bool:
    return id(getattr(function, "__code__", None)) in _AUTHORED


def author_asks() -> bool:
    """Whether the special method that calls this was itself called by a rule's own code."""
    frame: FrameType | None = sys._getframe(1).f_back
    while frame and not _is_ours(frame.f_globals):
        if id(frame.f_code) in _AUTHORED:
            return True
        frame = frame.f_back
    return False
