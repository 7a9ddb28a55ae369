"""Lets terms be written as tensors are: `x @ w + b`, `x.mT`, `x.relu()`, `torch.cat([x, y])`.

Only the spelling is here. The functions are built on terms, so they enrol themselves.
"""

import difflib
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn, Protocol, Self, TypeVar, cast, overload

from eggfuse.egraph.authors import author_asks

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


class NoValue(TypeError):
    """Python needed a tensor's value, which a rule never sees."""

    def __init__(self, asker: str = "`if`, `and`, `or`, `not`, `max` or `a < x < b`") -> None:
        super().__init__(
            f"{asker} needs a tensor's value, which a rule never sees. Write `&`, `|`, `~`,"
            " ops.where or ops.maximum for its elements, condition= to require something of them,"
            " and `is` to ask whether it is None or another variable. Annotate a parameter that"
            " stands for a number as `float` or `int`"
        )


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


def _augmented(name: str) -> _Method:
    """Terms never change, so only the name is bound anew; but the tensor keeps its type."""

    def method(x: Any, other: Any) -> Any:
        result = _FUNCTIONS[name](x, other)
        return _FUNCTIONS["written_over"](x, result) if author_asks() else result

    return cast(_Method, method)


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
    "positive": _method("positive"),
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
_IDLE |= {"max_norm": None}
_UNUSED = ("_stacklevel", "momentum", "padding_idx", "norm_type", "scale_grad_by_freq", "sparse")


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
    """Outside a rule's own code, `==` is identity and a term is true: see `authors`."""

    __slots__ = ()
    __array_ufunc__ = None
    __iter__ = None
    __hash__ = object.__hash__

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
    __lshift__, __rlshift__ = _method("bitwise_left_shift"), _reflected("bitwise_left_shift")
    __rshift__, __rrshift__ = _method("bitwise_right_shift"), _reflected("bitwise_right_shift")
    __matmul__, __rmatmul__ = _method("matmul"), _reflected("matmul")
    __iadd__, __isub__ = _augmented("add"), _augmented("sub")
    __imul__, __itruediv__ = _augmented("mul"), _augmented("div")
    __ifloordiv__, __imod__ = _augmented("floor_divide"), _augmented("remainder")
    __ipow__, __iand__ = _augmented("pow"), _augmented("bitwise_and")
    __ior__, __ixor__ = _augmented("bitwise_or"), _augmented("bitwise_xor")
    __ilshift__, __irshift__ = _augmented("bitwise_left_shift"), _augmented("bitwise_right_shift")
    __lt__, __le__, __gt__, __ge__ = _method("lt"), _method("le"), _method("gt"), _method("ge")
    __neg__, __pos__ = _method("neg"), _method("positive")
    __abs__, __invert__ = _method("abs"), _method("bitwise_not")
    __getitem__ = _method("getitem")
    where = _method("where_self")  # unlike the function, the method takes the condition second

    def __eq__(self, other: object) -> Any:
        if other is not None and author_asks():
            return _FUNCTIONS["eq"](self, other)
        return self is other or NotImplemented

    def __ne__(self, other: object) -> Any:
        if other is not None and author_asks():
            return _FUNCTIONS["ne"](self, other)
        return self is not other and NotImplemented

    def __bool__(self) -> bool:
        if author_asks():
            raise NoValue
        return True

    def __divmod__(self, other: Any) -> tuple[Self, Self]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Self, Self]:
        return self.__rfloordiv__(other), self.__rmod__(other)

    def __round__(self, decimals: int = 0) -> Self:
        return self.round(decimals=decimals)

    def __len__(self) -> int:
        """Only for authors, since NumPy would take whatever has a length for a sequence."""
        if not author_asks():
            raise TypeError("a term has no len()")
        return cast(int, _ALIASES["size"](self, 0))

    def __float__(self) -> NoReturn:
        raise NoValue("`float`, `int` or a function of `math`")

    __int__ = __trunc__ = __float__

    def __contains__(self, value: object) -> NoReturn:
        raise NoValue("`in`")

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise TypeError("a rule cannot write to a tensor: build a new one, by ops.where or ops.cat")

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
