"""The functions that stand in for libm's agree with it, on ordinary and on special values."""

import ctypes
import ctypes.util
import itertools

import numpy as np
import pytest

from eggfuse.egraph.operators import elementwise
from eggfuse.egraph.term import Operator
from eggfuse.lower.ir import llvm, primitives
from eggfuse.lower.link import objects
from eggfuse.lower.link.export import mathematics
from eggfuse.lower.link.export.linkage import CONSTANTS, Constants
from eggfuse.runtime import elf, features
from eggfuse.runtime.native import Library
from eggfuse.runtime.types import DType

LIBM = ctypes.CDLL(ctypes.util.find_library("m"))
BINARY = {"atan2", "fmod", "hypot", "nextafter", "pow"}
SPECIAL = [0, 0.5, 1, 2, 3, 10, 1000, 2.0**53, 1e-310, 5e-324, 1e-45, 3e38, 1.7e308, np.inf, np.nan]
MOST_ULPS = {np.float32: 2, np.float64: 8}  # from libm's result, which has its own error


@pytest.fixture(scope="module")
def library():
    names, constants = [n + end for n in mathematics.NAMES for end in ("", "f")], Constants()
    machine = llvm.baseline(features.host().architecture)
    code = elf.parse(llvm.object_code(mathematics.functions(names, constants), machine))
    whole = objects.joined([code, objects.holding(CONSTANTS, bytes(constants))], names, ())
    assert whole.imports == set()
    return Library(b"".join(objects.encoded(whole)))


def arguments(count, random):
    signs = random.choice([-1, 1], (count, 300))
    spread = [signs * 2 ** random.uniform(-most, most, (count, 300)) for most in (2, 10, 120, 1020)]
    special = itertools.product([*SPECIAL, *np.negative(SPECIAL)], repeat=count)
    return np.concatenate([np.transpose(list(special)), *spread], axis=1)


@pytest.mark.parametrize("dtype", MOST_ULPS)
@pytest.mark.parametrize("name", sorted(mathematics.NAMES))
def test_a_function_agrees_with_libm(library, name, dtype):
    symbol, count = name + "f" * (dtype is np.float32), 1 + (name in BINARY)
    kind = ctypes.CFUNCTYPE(*[np.ctypeslib.as_ctypes_type(dtype)] * (count + 1))
    with np.errstate(all="ignore"):
        given = arguments(count, np.random.default_rng(0)).astype(dtype)
        got, want = (
            np.array(list(map(function, *given.tolist())), dtype)
            for function in (kind(library.address(symbol)), kind((symbol, LIBM)))
        )
        # Between the negative integers, lgamma has zeros that only its absolute error respects.
        size = np.maximum(abs(want), dtype(8) * (given[0] < 0)) if name == "lgamma" else abs(want)
        is_close = abs(got - want) <= MOST_ULPS[dtype] * np.spacing(size)
    is_signed_alike = np.signbit(got) == np.signbit(want)
    is_right = (is_close | (got == want)) & is_signed_alike | np.isnan(got) & np.isnan(want)
    assert np.vstack([given, got, want]).T[~is_right].tolist() == []


def test_results_that_can_be_exact_are(library):
    def call(name, *values):
        return ctypes.CFUNCTYPE(*[ctypes.c_double] * (len(values) + 1))(library.address(name))(
            *values
        )

    for base, power in itertools.product(range(2, 11), range(16)):
        assert call("pow", base, power) == base**power
    for n in range(23):
        assert (call("log10", 10**n), call("log2", 2**n), call("exp2", n)) == (n, n, 2**n)


def test_no_operator_calls_a_function_that_is_missing():
    operators = [each for each in vars(elementwise).values() if isinstance(each, Operator)]
    called = {
        each.name
        for each in operators
        if not each.definition and each.name not in ("cast", "full", "quotient")
        if primitives.primitive(each, DType.float64).by_lane
    }
    assert called == mathematics.NAMES
