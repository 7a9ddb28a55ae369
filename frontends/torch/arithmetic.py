"""Makes PyTorch's symbolic numbers compute as Python's numbers do, while a model is captured.

Left alone, they ignore `round`'s digits, floor a rounded quotient, take the remainder of floats to
be an integer, and regroup floats: `n * 0.7 * 10` becomes `7.0 * n`, which is larger at 3.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from eggfuse.frontends.torch.sizes import is_exact

Method = Callable[..., Any]

_INTEGERS, _FLOATS = (int, torch.SymInt), (float, torch.SymFloat)


def methods() -> dict[tuple[type, str], Method]:
    """By the class and name of the method that each is to replace."""
    found: dict[tuple[type, str], Method] = {(torch.SymInt, "__round__"): _rounded}
    for kind in (torch.SymInt, torch.SymFloat):
        for name, compute in (("floordiv", _quotient), ("mod", _remainder)):
            for method, step in ((f"__{name}__", 1), (f"__r{name}__", -1)):
                found[kind, method] = _on_floats(getattr(kind, method), compute, step)
        for method in ("__add__", "__radd__", "__sub__", "__rsub__", "__mul__", "__rmul__"):
            original = getattr(kind, method)
            found[kind, method] = _on_floats(original, _in_order(original), 1)
    return found


def _on_floats(original: Method, compute: Method, step: int) -> Method:
    def method(*operands: Any) -> Any:
        are_numbers = all(isinstance(x, _INTEGERS + _FLOATS) for x in operands)
        if are_numbers and any(isinstance(x, _FLOATS) for x in operands):
            return compute(*operands[::step])
        return original(*operands)

    return method


def _rounded(size: Any, ndigits: int | None = None) -> Any:
    """Halves go to the even side."""
    if ndigits is None or ndigits >= 0:
        return size
    unit = 10**-ndigits
    return (size + (unit // 2 - 1) + size // unit % 2) // unit * unit


def _in_order(original: Method) -> Method:
    def sealed(x: Any) -> Any:
        """SymPy sees no further than a division."""
        is_open = isinstance(x, torch.SymFloat) and (x.node.expr.is_Add or x.node.expr.is_Mul)
        return x / 1.0 if is_open else x

    def compute(a: Any, b: Any) -> Any:
        return original(a, b) if is_exact(a) and is_exact(b) else original(sealed(a), sealed(b))

    return compute


def _divides_safely(a: Any, b: Any) -> bool:
    """Whether rounding never takes `a / b` up to an integer."""
    if not isinstance(b, int | float) or not is_exact(b):
        return False
    above, below = b.as_integer_ratio()
    return is_exact(a) or below == 1 or abs(above) == 1


def _quotient(a: Any, b: Any) -> Any:
    """Python floors the exact quotient: `1 // 0.1` is 9."""
    quotient = torch.sym_float(a) / torch.sym_float(b)
    floor = torch.sym_float(math.floor(quotient))
    # Capture records this branch. A quotient that may have been rounded up fixes the sizes.
    return floor if _divides_safely(a, b) or quotient != floor else float(a) // float(b)


def _remainder(a: Any, b: Any) -> Any:
    return a - _quotient(a, b) * b if _divides_safely(a, b) else float(a) % float(b)
