"""ATen's random operators, for a program that runs alone. The rest come from decompositions."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from eggfuse.egraph import ops
from eggfuse.egraph.operators import ordering
from eggfuse.egraph.operators.declare import require
from eggfuse.egraph.ops.promotion import Operand, arithmetic_dtype
from eggfuse.egraph.ops.random import DIGITS, Generator
from eggfuse.egraph.term import Term
from eggfuse.frontends.torch.aten.table import AtenCall, translates
from eggfuse.runtime.dims import Dim
from eggfuse.runtime.types import DType

LEFT_TO_PYTORCH = "PyTorch draws a live model's random numbers, so that a seed gives eager's values"


def _draws(*names: str) -> Callable[[Callable[..., Term]], None]:
    """The function takes the generator after the call, and its result is cast to the call's."""

    def enrol(function: Callable[..., Term]) -> None:
        @translates(*names)
        def translation(call: AtenCall, *args: Any, generator: Any = None, **_: Any) -> Term:
            if call.random is None:
                raise NotImplementedError(LEFT_TO_PYTORCH)
            if generator is not None:
                raise NotImplementedError("it draws from a torch.Generator of the model's own")
            return ops.to(function(call, call.random, *args), call.result.dtype)

    return enrol


def _floats(call: AtenCall) -> tuple[Any, DType]:
    require(call.result.dtype.is_float, "it draws only floats")
    return call.result.shape, call.result.dtype


def _demand(call: AtenCall, holds: Term, message: str) -> None:
    call.raises(RuntimeError, message, ~holds)


def _real(x: Operand) -> Term:
    return x if isinstance(x, Term) else ops.to(x, DType.float64)


@_draws("rand", "rand_like")
def _rand(call: AtenCall, random: Generator, _: Any) -> Term:
    return random.uniform(*_floats(call))


@_draws("uniform")
def _uniform(call: AtenCall, random: Generator, _: Term, low: float, high: float) -> Term:
    require(0 <= high - low < math.inf, "its range is reversed, or not finite")
    return random.uniform(*_floats(call), low, high)


@_draws("randn", "randn_like")
def _randn(call: AtenCall, random: Generator, _: Any) -> Term:
    return random.normal(*_floats(call))


def _normal(call: AtenCall, random: Generator, mean: Operand, std: Operand, *_: Any) -> Term:
    _demand(call, _real(std) >= 0, "normal expects all elements of std >= 0.0")
    return random.normal(*_floats(call), mean, std)


_draws("normal")(_normal)
_draws("normal_functional")(lambda call, random, _, *moments: _normal(call, random, *moments))


@_draws("exponential")
def _exponential(call: AtenCall, random: Generator, _: Term, rate: float) -> Term:
    require(rate > 0, "its rate is not positive")
    return random.exponential(*_floats(call)) / rate


@_draws("bernoulli")
def _bernoulli(call: AtenCall, random: Generator, x: Term, p: Operand | None = None) -> Term:
    p = x if p is None else p
    _demand(call, (_real(p) >= 0) & (_real(p) <= 1), "bernoulli expects p to be in [0, 1]")
    return random.bernoulli(x.shape, p)


def _integers(call: AtenCall, random: Generator, low: Operand, high: Operand | None) -> Term:
    """With no `high`, they go up to the last before the dtype has a gap."""
    dtype = call.result.dtype
    if dtype.is_float:
        most = 2 ** DIGITS[dtype]
    else:
        most = 1 if dtype is DType.bool else int(np.iinfo(dtype.numpy).max)
    if high is None:
        return random.integers(call.result.shape, low, ops.to(most, DType.int64) + 1)
    low, high = ops.to(low, DType.int64), ops.to(high, DType.int64)
    _demand(call, low < high, "random_ expects 'from' to be less than 'to'")
    if not dtype.is_float:
        fits = (high - 1 <= most) & (low >= (-most - 1) * dtype.is_signed)
        _demand(call, fits, f"random_ has a range that is out of bounds for {dtype}")
    return random.integers(call.result.shape, low, high)


for _names, _bounds in {
    "randint.default randint.generator": lambda high, size: (0, high),
    "randint.low randint.low_generator": lambda low, high, size: (low, high),
    "randint_like random": lambda x, *ends: (0, *ends)[-2:] if ends else (0, None),
}.items():
    _draws(*_names.split())(lambda call, random, *x, of=_bounds: _integers(call, random, *of(*x)))


@_draws("randperm")
def _randperm(call: AtenCall, random: Generator, count: Dim) -> Term:
    return ordering.argsort(random.bits((count,)), descending=False, count=count)


@_draws("multinomial")
def _multinomial(call: AtenCall, random: Generator, x: Term, count: Dim, replaces: bool) -> Term:
    x = x.to(arithmetic_dtype(x.dtype))
    _demand(
        call,
        (x >= 0) & (x < math.inf),
        "probability tensor contains either `inf`, `nan` or element < 0",
    )
    _demand(call, (x > 0).any(-1), "invalid multinomial distribution (sum of probabilities <= 0)")
    if replaces or count == 1:
        return random.categorical(x, count)
    # Each place finishes a race at a rate that is its weight.
    times = random.exponential(x.shape, x.dtype).log() - x.log()
    return ordering.argsort(times, descending=False, count=count)
