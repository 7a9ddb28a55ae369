"""Lets terms be written as tensors are: `x @ w + b`, `x.mT`, `x.relu()`, `torch.cat([x, y])`.

Only the spelling is here. The functions are built on terms, so they enrol themselves.
"""

import difflib
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol, Self, TypeVar, cast, overload

T = TypeVar("T")

_FUNCTIONS: dict[str, Callable[..., Any]] = {}
_PUBLIC: set[str] = set()
# Each takes a PyTorch function and its arguments, and gives NotImplemented if that is not its own.
_HANDLERS: list[Callable[[Any, Any, dict[str, Any]], Any]] = []


def enrol_functions(functions: Mapping[str, Callable[..., Any]], public: Iterable[str]) -> None:
    """Those that are not `public` stand behind Python's operators, and are no methods."""
    _FUNCTIONS.update(functions)
    _PUBLIC.update(public)


def enrol_handler(handler: Callable[[Any, Any, dict[str, Any]], Any]) -> None:
    _HANDLERS.append(handler)


class UnknownOperator(AttributeError):
    def __init__(self, name: str) -> None:
        near = difflib.get_close_matches(name, _PUBLIC, n=1)
        hint = f" (did you mean {near[0]!r}?)" if near else ""
        super().__init__(f"unknown operator {name!r}: it is not in eggfuse.ops{hint}")


class _Method(Protocol):
    """The type of a function that, as a method, gives another of its own class."""

    def __call__(self, *operands: Any) -> Any: ...

    @overload
    def __get__(self, term: None, owner: type[T]) -> Callable[..., T]: ...

    @overload
    def __get__(self, term: T, owner: type[T]) -> Callable[..., T]: ...


def _method(name: str) -> _Method:
    return lambda *operands: _FUNCTIONS[name](*operands)


def _reflected(name: str) -> _Method:
    return cast(_Method, lambda right, left: _FUNCTIONS[name](left, right))


def _cast(dtype: str) -> Callable[[Any], Any]:
    return lambda x: _method("to")(x, dtype)


# What tensors have beyond `ops`, mostly other names for its functions.
_ALIASES: dict[str, Callable[..., Any]] = {
    "bmm": _method("matmul"),
    "mm": _method("matmul"),
    "view": _method("reshape"),
    "swapaxes": _method("transpose"),
    "clamp_min": _method("maximum"),
    "clamp_max": _method("minimum"),
    "negative": _method("neg"),
    "multiply": _method("mul"),
    "concat": lambda tensors, dim=0: _method("cat")(tensors, dim),
    "clone": lambda x: x,
    "contiguous": lambda x: x,
    "detach": lambda x: x,
    "dim": lambda x: x.ndim,
    "numel": lambda x: x.type.elements,
    "size": lambda x, dim=None: x.shape if dim is None else x.shape[dim],
    "is_floating_point": lambda x: x.dtype.is_float,
    "expand_as": lambda x, other: x.expand(other.shape),
    "view_as": lambda x, other: x.reshape(other.shape),
    "type_as": lambda x, other: x.to(other.dtype),
    "bool": _cast("bool"),
    "int": _cast("int32"),
    "long": _cast("int64"),
    "half": _cast("float16"),
    "bfloat16": _cast("bfloat16"),
    "float": _cast("float32"),
    "double": _cast("float64"),
}
# torch.nn.functional passes these on at their defaults. None changes a result in inference.
_IDLE = {"inplace": False, "return_indices": False, "out": None, "training": False}
_UNUSED = ("_stacklevel", "momentum")


def function_named(name: str) -> Callable[..., Any]:
    found = _FUNCTIONS[name] if name in _PUBLIC else _ALIASES.get(name)
    if found is None:
        raise UnknownOperator(name)
    return found


def overload_of(function: Any) -> Any:
    """The overload that a `custom_op` function or a `torch.ops` name stands for, or None."""
    import torch

    function = getattr(function, "_opoverload", function)
    if isinstance(function, torch._ops.OpOverloadPacket):
        return getattr(function, function.overloads()[0])
    return function if isinstance(function, torch._ops.OpOverload) else None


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
    where = _method("where_self")  # unlike the function, the method takes the condition second

    @property
    def mT(self) -> Self:
        return self.transpose(-2, -1)

    @property
    def T(self) -> Self:
        return self.t()

    def __getattr__(self, name: str) -> Callable[..., Self]:
        if name in ("type", "shape", "dtype", "ndim"):
            raise AttributeError(f"A pattern has no {name}")
        if name.startswith("_"):
            raise AttributeError(name)
        return functools.partial(function_named(name), self)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        options = dict(kwargs or {})
        for handler in _HANDLERS:
            if (result := handler(function, args, options)) is not NotImplemented:
                return result
        for name in (*_UNUSED, *(name for name in _IDLE if options.get(name) is _IDLE[name])):
            options.pop(name, None)
        return function_named(function.__name__.partition(".")[0])(*args, **options)
