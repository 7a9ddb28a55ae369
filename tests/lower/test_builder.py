"""The loop IR: what the builder writes, and what that does once compiled."""

import ctypes

import numpy as np
import pytest

from eggfuse.lower.ir import llvm
from eggfuse.lower.ir.builder import Builder, lane
from eggfuse.lower.ir.code import INDEX, MAIN, Instruction, Loop, Type
from eggfuse.runtime import dims, memory
from eggfuse.runtime.native import Library
from eggfuse.runtime.types import DType
from support.machines import CPUS

FLOATS = Type(DType.float32, 1, MAIN)
WORDS = Type(DType.int64, 1, MAIN)


@pytest.fixture(params=CPUS)
def call(request):
    def compile_and_call(b, *arguments):
        library = Library(llvm.object_code([b.function()], CPUS[request.param].machine))
        words = [memory.address(x) if isinstance(x, np.ndarray) else x for x in arguments]
        signature = ctypes.CFUNCTYPE(*[ctypes.c_int64] * (len(words) + 1))
        return signature(library.address(b.function().name))(*words)

    return compile_and_call


def opcodes(block):
    return [each.opcode for each in block if isinstance(each, Instruction)]


def test_a_repeated_computation_is_made_once_and_outside_the_loop():
    b = Builder("fill")
    out, x = b.parameter(WORDS), b.parameter(INDEX)
    for at in b.range(10):
        b.store(out, at, b.op("add", b.op("mul", x, x), b.op("mul", x, x)))
    *before, loop = b.function().body
    assert isinstance(loop, Loop)
    assert (opcodes(before), opcodes(loop.body)) == (["mul", "add"], ["offset", "store"])
    assert "def fill(" in str(b.function()) and " in 0..10:" in str(b.function())


def test_a_branch_whose_outcome_is_known_is_not_written():
    b = Builder("known")
    out = b.parameter(WORDS)
    for at in b.range(4):
        for _ in b.only_if(b.holds(at - 4)):
            b.effect("return", b.index(1))
        for _ in b.only_if(b.holds(3 - at)):
            b.store(out, at, b.index(0))
    assert opcodes(b.function().body[-1].body) == ["offset", "store"]


def test_a_variable_carries_its_value_round_a_loop_of_unknown_length(call):
    b = Builder("sum_of_odd")
    total = b.variable(b.index(0))
    for at in b.range(b.name(b.parameter(INDEX), 0, None)):
        for _ in b.only_if(b.holds(at % 2 - 1)):
            total.set(b.op("add", total.get(), b.index(at)))
    b.effect("return", total.get())
    assert [call(b, count) for count in (0, 1, 10)] == [0, 0, 25]


def test_a_repeat_runs_until_it_breaks(call):
    b = Builder("power_above")
    limit, power = b.parameter(INDEX), b.variable(b.index(1))
    with b.repeat():
        b.break_if(b.op("lt", limit, power.get()))
        power.set(b.op("mul", power.get(), 2))
    b.effect("return", power.get())
    assert call(b, 100) == 128


def test_indices_divide_as_python_does(call):
    formulas = [
        lambda i: (i - 9) // 4,
        lambda i: (i - 9) % 4,
        lambda i: i * 2**33 // 7,
        lambda i: dims.minimum(i, 5) * i,
    ]
    b = Builder("indices")
    pointer = b.parameter(WORDS)
    for at in b.range(20):
        for row, formula in enumerate(formulas):
            b.store(pointer, 20 * row + at, b.index(formula(at)))
    out = np.zeros((len(formulas), 20), np.int64)
    call(b, out)
    assert out.tolist() == [list(map(formula, range(20))) for formula in formulas]


def test_vectors_are_read_and_written_along_any_index(call):
    formulas = [lambda i: i + 1, lambda i: 20 - i, lambda i: 3 * i, lambda i: 5 * i % 8]
    b = Builder("moves")
    source, read, written = (b.parameter(FLOATS) for _ in range(3))
    for row, formula in enumerate(formulas):
        b.store(read, 8 * row + lane(8), b.load(source, formula(lane(8))))
        b.store(written, 32 * row + formula(lane(8)), b.load(source, lane(8)))
    x = np.arange(1, 33, dtype=np.float32)
    gathered, scattered = np.zeros((4, 8), np.float32), np.zeros((4, 32), np.float32)
    call(b, x, gathered, scattered)
    for row, formula in enumerate(formulas):
        assert gathered[row].tolist() == x[formula(np.arange(8))].tolist()
        assert scattered[row, formula(np.arange(8))].tolist() == x[:8].tolist()
        assert np.count_nonzero(scattered[row]) == 8


def test_masked_lanes_read_as_zero(call):
    b = Builder("head")
    source, out, count = b.parameter(FLOATS), b.parameter(FLOATS), b.parameter(INDEX)
    inside = b.holds(b.name(count, 0, 8) - 1 - lane(8))
    b.store(out, lane(8), b.load(source, lane(8), inside))
    result = np.full(8, np.nan, np.float32)
    call(b, np.ones(8, np.float32), result, 3)
    assert result.tolist() == [1, 1, 1, 0, 0, 0, 0, 0]
