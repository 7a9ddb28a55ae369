"""What the prover takes each operator to mean is what the interpreter and PyTorch compute."""

import itertools
import math
import operator
from random import Random

import numpy as np
import pytest
import torch
import z3

from eggfuse import ops
from eggfuse.egraph import interpreter
from eggfuse.egraph.operators import OPERATORS, indexing, sources
from eggfuse.egraph.term import Role
from eggfuse.runtime.errors import IllTyped
from eggfuse.runtime.types import DType
from eggfuse.testing.proofs import field
from eggfuse.testing.proofs import formulas as f
from eggfuse.testing.proofs.elements import Elements
from eggfuse.testing.proofs.left_sides import DTYPES
from eggfuse.testing.proofs.solver import Solver
from eggfuse.testing.proofs.theories import Theory

FLOATS = (0.0, -0.0, 1 / 3, -1.0, 2.5, -3.5, 100.7, 1e-7, 1e-42, 65519.0, 3e38, -math.inf, math.nan)


def edges(dtype):
    if dtype is DType.bool:
        return np.array([False, True])
    with np.errstate(all="ignore"):
        if dtype.is_float:
            return np.array(FLOATS).astype(dtype.numpy)
        limits, bits = np.iinfo(dtype.numpy), 8 * dtype.size
        # The last two round otherwise if a cast to a half type goes through float32.
        values = [0, 1, -1, 3, -7, bits - 1, bits, limits.min, limits.max, 2049, 2**30 + 2**22 + 1]
        return np.array(values).astype(dtype.numpy)


def leaves(dtype, count):
    return [sources.input_(name=name, dtype=dtype, shape=()) for name in "ab"[:count]]


def columns(dtype, count):
    rows = list(itertools.product(edges(dtype), repeat=count))
    return [np.array(each, dtype.numpy) for each in zip(*rows, strict=True)]


def in_z3(term, operands, arrays):
    """Its values, or None if z3 takes any of it for an unknown function."""
    elements, theory = Elements(Solver(), operands, False), Theory(z3.main_ctx(), False)
    reads, formula = [elements.at(x, (), ()) for x in operands], elements.at(term, (), ())
    names = [f.variable(f"v{at}", x.dtype) for at, x in enumerate(operands)]
    meaning = theory(f.substituted(formula, dict(zip(reads, names, strict=True))))
    found = []
    for row in zip(*(each.tolist() for each in arrays), strict=True):
        given = [(theory(x), theory(f.scalar(y, x.sort))) for x, y in zip(names, row, strict=True)]
        value = z3.simplify(z3.substitute(meaning, *given))
        if value.num_args() and not z3.is_fp_value(value):
            return None
        found.append(theory.number(value, term.dtype))
    return found


def spelled(values):
    """So that NaNs are equal, and the two zeros are not."""
    return [repr(each) for each in values]


def in_torch(array):
    wide = array.astype(np.float64) if DType[array.dtype.name].is_float else array
    return torch.from_numpy(wide).to(getattr(torch, array.dtype.name))


@pytest.mark.parametrize("dtype", [x for x in DTYPES if not x.is_half], ids=str)
def test_each_operator_means_what_the_interpreter_computes(dtype):
    known = set()
    for op in OPERATORS.values():
        if op.role is not Role.ELEMENTWISE or op.arity > 2 or op.name in ("cast", "threefry"):
            continue
        operands, arrays = leaves(dtype, op.arity), columns(dtype, op.arity)
        try:
            term = op(*operands)
        except IllTyped:
            continue
        if (got := in_z3(term, operands, arrays)) is not None:
            rows = zip(*(map(np.asarray, each) for each in arrays), strict=True)
            given = (dict(zip(operands, row, strict=True)) for row in rows)
            want = [x.item() for each in given for x in interpreter.evaluate([term], each)]
            assert spelled(got) == spelled(want), op.name
            known.add(op.name)
    assert known >= ({"lt", "eq"} if dtype is DType.bool else {"add", "maximum", "relu", "abs"})


def truncated(a, b):
    return a.div(b, rounding_mode="trunc")


DIVISIONS = (operator.floordiv, operator.mod, torch.fmod, truncated)
SHIFTS = (torch.bitwise_left_shift, torch.bitwise_right_shift)
ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.truediv, operator.ge)


@pytest.mark.parametrize("name", ["int8", "uint8", "int32", "float16", "bfloat16", "float32"])
def test_arithmetic_means_what_pytorch_computes(name):
    dtype = DType[name]
    for function in ARITHMETIC if dtype.is_float else (*ARITHMETIC, *SHIFTS, *DIVISIONS):
        operands, (a, b) = leaves(dtype, 2), columns(dtype, 2)
        if function in DIVISIONS:  # PyTorch raises on the one, and may trap on the other
            kept = (b != 0) & ((b != -1) | (a != np.iinfo(a.dtype).min))
            a, b = a[kept], b[kept]
        want = function(in_torch(a), in_torch(b)).tolist()
        assert spelled(in_z3(function(*operands), operands, [a, b])) == spelled(want), function


@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_casts_mean_what_pytorch_computes(source):
    for dtype in DTYPES:
        operands, values = leaves(source, 1), edges(source)
        if source.is_float and not dtype.is_float and dtype is not DType.bool:
            values = values[np.abs(values.astype(np.float64)) < 2**31]  # the rest is undefined
        want = in_torch(values).to(getattr(torch, dtype.name)).tolist()
        got = in_z3(ops.to(operands[0], dtype), operands, [values])
        assert spelled(got) == spelled(want), dtype


MOVES = {
    "reshape": lambda x: x.permute(2, 0, 1).reshape(3, 8).T.reshape(2, 2, 6),
    "slice": lambda x: x[1:, ::2].flip([2]),
    "broadcast": lambda x: x[:, :1].expand(3, 2, 5, 4),
    "pad": lambda x: indexing.pad(x, padding=((1, 0), (0, 2)), value=-1),
    "concat": lambda x: ops.cat([x[:, 2:], x[:, :0], x], 1),
    "window": lambda x: indexing.window(x, size=(2, 2), stride=(1, 2), dilation=(2, 1)),
    "affine": lambda x: indexing.affine(x, shape=(2,), start=(0, 2, 1), steps=((1, -1, 2),)),
    "gather": lambda x: indexing.gather(x, sources.iota(length=4) - 1),
}


@pytest.mark.parametrize("name", MOVES)
def test_each_element_comes_from_where_the_interpreter_takes_it(name):
    x = sources.input_(name="x", dtype=DType.int32, shape=(2, 3, 4))
    term, values = MOVES[name](x), np.arange(24, dtype=np.int32).reshape(x.shape)
    (want,) = interpreter.evaluate([term], {x: values})
    index = [f.position(str(axis)) for axis in range(term.ndim)]
    facts = tuple(map(f.below, index, term.shape))
    formula = Elements(Solver(), [x], False).at(term, index, facts)
    for at in np.ndindex(term.shape):
        element = f.substituted(formula, dict(zip(index, at, strict=True)))
        assert (values[element.args[1:]] if element.op == "read" else element.args[0]) == want[at]


def test_the_fields_arithmetic_is_exact():
    random = Random(0)
    finite = field.Field(random)
    p = finite.prime
    assert pow(2, p - 1, p) == 1
    a, b = ([p - 1, p - 1, 0, *(random.randrange(p) for _ in range(20_000))] for _ in range(2))
    assert finite.times(a, b).tolist() == [x * y % p for x, y in zip(a, b, strict=True)]
    assert finite.total(np.array(a), (0,)) == sum(a) % p
