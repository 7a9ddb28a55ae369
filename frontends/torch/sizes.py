"""Turns capture's symbolic sizes into our own, and what is computed from them into terms."""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any

import sympy
import torch

from eggfuse.egraph import ops
from eggfuse.egraph.term import Term
from eggfuse.frontends.torch.names import name_of
from eggfuse.runtime import dims
from eggfuse.runtime.dims import Dim
from eggfuse.runtime.types import DType

_FINEST_FRACTION = 2**10  # a size times a float as short as this is exact in float64
_QUOTIENTS, _REMAINDERS = ("FloorDiv", "CleanDiv"), ("Mod", "PythonMod")

_ON_SCALARS: dict[str, Callable[..., Term]] = {
    "Add": lambda *parts: functools.reduce(operator.add, parts),
    "Mul": lambda *parts: functools.reduce(operator.mul, parts),
    "And": lambda *parts: functools.reduce(operator.and_, parts),
    "Or": lambda *parts: functools.reduce(operator.or_, parts),
    "Not": operator.invert,
    "ToFloat": lambda x: x,
    "IntTrueDiv": operator.truediv,
    "FloatTrueDiv": operator.truediv,
    "Pow": operator.pow,
    "FloatPow": operator.pow,
    "OpaqueUnaryFn_sqrt": ops.sqrt,
    "Equality": ops.eq,
    "Unequality": ops.ne,
    "LessThan": ops.le,
    "StrictLessThan": ops.lt,
    "GreaterThan": ops.ge,
    "StrictGreaterThan": ops.gt,
}
# From the left side less the right.
MARGINS: dict[str, Callable[[Dim], Dim]] = {
    "Equality": lambda gap: dims.minimum(gap, -gap),
    "Unequality": lambda gap: dims.maximum(gap, -gap) - 1,
    "LessThan": lambda gap: -gap,
    "StrictLessThan": lambda gap: -gap - 1,
    "GreaterThan": lambda gap: gap,
    "StrictGreaterThan": lambda gap: gap - 1,
}


# The sizes that depend on data, and that the import in progress has measured.
MEASURED: ContextVar[Mapping[Any, Dim]] = ContextVar("measured", default=MappingProxyType({}))


@contextlib.contextmanager
def measured(known: Mapping[Any, Dim]) -> Iterator[None]:
    token = MEASURED.set(known)
    try:
        yield
    finally:
        MEASURED.reset(token)


def dim_of(size: int | torch.SymInt) -> Dim:
    """Raises NotImplementedError for a size that depends on data, and is not measured."""
    return size if isinstance(size, int) else dim_in(size.node.expr, size.node.shape_env)


def dim_in(expression: Any, environment: Any) -> Dim:
    if isinstance(expression, sympy.Integer):
        return int(expression)
    if expression in MEASURED.get():
        return MEASURED.get()[expression]
    if isinstance(expression, sympy.Symbol) and expression in environment.backed_var_to_val:
        bounds = environment.var_to_range[expression]
        last = int(bounds.upper) if float(bounds.upper) < math.inf else None
        # Capture takes a size to be at least 2. See `assumptions` for when 1 will do as well.
        low = int(bounds.lower) if bounds.lower > 2 else 1
        example = int(environment.backed_var_to_val[expression])
        return dims.symbol(name_of(expression, environment), low, last, example)
    kind = type(expression).__name__
    if kind in ("FloorToInt", "TruncToInt", "CeilToInt"):
        above, below = _fraction(expression.args[0], environment)
        if kind != "TruncToInt" or dims.at_most(0, above):
            return dims.ceildiv(above, below) if kind == "CeilToInt" else above // below
    match kind, [dim_in(part, environment) for part in expression.args]:
        case "Add", parts:
            return dims.total(parts)
        case "Mul", parts:
            return dims.product(parts)
        case (("Pow" | "PowByNatural"), [base, int(power)]) if power > 0:
            return dims.product([base] * power)
        case _, [left, right] if kind in _QUOTIENTS and dims.example(right) > 0:
            return left // right
        case _, [left, right] if kind in _REMAINDERS and dims.example(right) > 0:
            return left % right
        case "Min", parts:
            return functools.reduce(dims.minimum, parts)
        case "Max", parts:
            return functools.reduce(dims.maximum, parts)
    raise NotImplementedError(f"the size {expression} is not known before the call")


def _fraction(expression: Any, environment: Any) -> tuple[Dim, int]:
    """A float that is made from sizes without rounding, as a numerator and a denominator."""
    match type(expression).__name__, expression.args:
        case "Float", _ if (ratio := float(expression).as_integer_ratio())[1] <= _FINEST_FRACTION:
            return ratio
        case "ToFloat", [size]:
            return dim_in(size, environment), 1
        case "IntTrueDiv", [size, sympy.Integer() as divisor] if divisor > 0:
            return dim_in(size, environment), int(divisor)  # rounding never reaches an integer
        case "Mul", factors if not any(type(each).__name__ == "IntTrueDiv" for each in factors):
            above, below = zip(*[_fraction(each, environment) for each in factors], strict=True)
            return dims.product(above), math.prod(below)
    raise NotImplementedError(f"the size {expression} is not known before the call")


def margin_of(condition: Any, environment: Any) -> Dim:
    """A size that is negative just where one of capture's conditions is false."""
    kind = type(condition).__name__
    if kind in ("And", "Or"):
        margins = [margin_of(each, environment) for each in condition.args]
        return functools.reduce(dims.minimum if kind == "And" else dims.maximum, margins)
    if kind == "Not":
        return -1 - margin_of(condition.args[0], environment)
    if kind not in MARGINS:
        raise NotImplementedError(f"{condition} is no comparison of sizes")
    (a, b), (c, d) = (
        (dim_in(side, environment), 1) if side.is_integer else _fraction(side, environment)
        for side in condition.args
    )
    return MARGINS[kind](a * d - c * b)


def positive_divisors(value: Any) -> list[Any]:
    """What `dim_in` takes for granted of a symbolic number, as capture's conditions."""
    if not is_from_sizes(value):
        return []
    return [
        sympy.Gt(part.args[1], 0)
        for part in sympy.preorder_traversal(value.node.expr)
        if type(part).__name__ in (*_QUOTIENTS, *_REMAINDERS)
        and part.args[1].xreplace(value.node.shape_env.backed_var_to_val) > 0
    ]


def is_exact(number: Any) -> bool:
    """Whether it is an integer or a short fraction, whose sums and products are not rounded."""
    if isinstance(number, float):
        return math.isfinite(number) and number.as_integer_ratio()[1] <= _FINEST_FRACTION
    if not isinstance(number, torch.SymFloat):
        return True
    try:
        _fraction(number.node.expr, number.node.shape_env)
    except NotImplementedError:
        return False
    return True


def is_from_sizes(value: Any) -> bool:
    """Whether it is a symbolic number that depends on sizes, and on no data."""
    if not isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return False
    symbols = value.node._expr.free_symbols
    return bool(symbols and symbols <= value.node.shape_env.backed_var_to_val.keys())


def scalar_of(value: torch.SymFloat | torch.SymBool) -> Term:
    """A Python float or bool that is computed from sizes, as a term with no axes."""

    def term(expression: Any) -> Term:
        if isinstance(expression, sympy.logic.boolalg.BooleanAtom):
            return ops.to(bool(expression), DType.bool)
        if expression.is_Number:
            return ops.to(float(expression), DType.float64)
        if compute := _ON_SCALARS.get(type(expression).__name__):
            return compute(*map(term, expression.args))
        return ops.to(dim_in(expression, value.node.shape_env), DType.float64)

    return term(value.node.expr)
