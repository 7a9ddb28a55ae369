"""Lets terms be written as tensors are: `x @ w + b`, `x.mT`, `x[:, -1]`, `x.relu()`."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from eggfuse.egraph.term import Term


@functools.cache
def _ops() -> ModuleType:
    return importlib.import_module("eggfuse.egraph.ops")  # which is built on terms


def _method(name: str) -> Callable[..., Term]:
    return lambda *operands: getattr(_ops(), name)(*operands)


def _reflected(name: str) -> Callable[..., Term]:
    return lambda right, left: getattr(_ops(), name)(left, right)


class TorchSyntax:
    """`==` stays identity, since terms are dictionary keys: write `ops.eq` for the comparison."""

    __slots__ = ()
    __array_ufunc__ = None
    __iter__ = None

    __add__, __radd__ = _method("add"), _reflected("add")
    __sub__, __rsub__ = _method("sub"), _reflected("sub")
    __mul__, __rmul__ = _method("mul"), _reflected("mul")
    __truediv__, __rtruediv__ = _method("div"), _reflected("div_scalar_by")
    __floordiv__, __rfloordiv__ = _method("floor_divide"), _reflected("floor_divide")
    __mod__, __rmod__ = _method("remainder"), _reflected("remainder")
    __pow__, __rpow__ = _method("pow"), _reflected("pow")
    __and__, __rand__ = _method("bitwise_and"), _reflected("bitwise_and")
    __or__, __ror__ = _method("bitwise_or"), _reflected("bitwise_or")
    __xor__, __rxor__ = _method("bitwise_xor"), _reflected("bitwise_xor")
    __lt__, __le__, __gt__, __ge__ = _method("lt"), _method("le"), _method("gt"), _method("ge")
    __neg__, __abs__, __invert__ = _method("neg"), _method("abs"), _method("bitwise_not")
    __matmul__ = _method("matmul")
    __getitem__ = _method("getitem")

    @property
    def mT(self) -> Term:
        return _method("transpose")(self, -2, -1)

    @property
    def T(self) -> Term:
        return _method("t")(self)

    def __getattr__(self, name: str) -> Callable[..., Term]:
        if name not in _ops().__all__:
            raise AttributeError(f"{name!r} is not one of eggfuse.ops")
        return functools.partial(getattr(_ops(), name), self)
