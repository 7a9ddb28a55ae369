"""Faulty descriptions are refused as they are built."""

import numpy as np
import pytest

from eggfuse.lower.devices.accelerator.simulator import Simulator
from eggfuse.lower.devices.accelerator.timing import trace_simulator
from eggfuse.targets import hardware as hw
from eggfuse.targets.cpu import host

UNIT, MEMORY = hw.Unit("unit"), hw.Memory("memory", hw.DType.int8, 64, 4)


def instruction(name="op", opcode=0, effect=None, **fields):
    return hw.Instruction(name, UNIT, {"opcode": hw.Field(1, 0, opcode), **fields}, effect)


def traced(effect):
    return trace_simulator(hw.InstructionSet([instruction(effect=effect, x=hw.Field(9, 2))]))


def product(*spans):
    left, right, result = (hw.Buffer(MEMORY, span) for span in spans)
    return hw.Product(hw.Load(left, list), hw.Load(right, list), result, list)


@pytest.mark.parametrize(
    ("build", "complaint"),
    [
        (lambda: instruction(a=hw.Field(7, 2), b=hw.Field(9, 7)), "a and b overlap"),
        (lambda: instruction(a=hw.Field(64, 60)), "within its 64 bits"),
        (lambda: instruction(opcode=4), "too narrow for 4"),
        (
            lambda: hw.InstructionSet([instruction("a"), instruction("b")]),
            "tells instruction a from b",
        ),
        (
            lambda: hw.InstructionSet([instruction()], channels=[hw.Channel(UNIT, "p", UNIT, "q")]),
            "one-bit field p",
        ),
        (lambda: hw.Memory("m", hw.DType.int8, 10, banks=4), "banks"),
        (lambda: hw.Buffer(MEMORY, range(32, 96)), "outside memory"),
        (lambda: product(range(8), range(8, 12), range(12, 20)), "larger than its memory"),
        (lambda: product(range(8), range(4, 20), range(20, 30)), "overlap"),
        (lambda: traced(lambda m, f: m.takes(1 if f.x else 2)), "op: .*m.when"),
        (lambda: traced(lambda m, f: list(range(f.x))), "m.range"),
        (lambda: traced(lambda m, f: m.takes(f.y)), "op: .*'y'"),
        (lambda: traced(lambda m, f: (m.start, m.read(MEMORY, 0))), "before it asks the time"),
        (lambda: traced(lambda m, f: m.takes(f.x * 0.5)), "0.5 meets an integer"),
        (lambda: traced(lambda m, f: m.scratch(hw.DType.int8, 2)[2]), "index 2 is out of range"),
        (lambda: hw.Buffer(MEMORY, range(0, 64, 2)), "must be consecutive"),
        (lambda: hw.Finish("f", abs, list, when=lambda sums: True), r"take \(pool, sums\)"),
        (lambda: hw.Bias(list, spare_rows=-1), "must be a count"),
    ],
)
def test_refused(build, complaint):
    with pytest.raises(hw.DescriptionError, match=complaint):
        build()


def test_a_value_that_does_not_fit_is_not_encoded():
    with pytest.raises(hw.ProgramError, match="8 does not fit the 4 bits of a"):
        instruction(a=hw.Field(5, 2, signed=True))(a=8)


@pytest.mark.parametrize("value", [0.5, np.float32(2.5), np.array([1, 1.5]), np.nan])
def test_a_fraction_is_not_encoded(value):
    with pytest.raises(hw.ProgramError, match="a takes whole numbers"):
        instruction(a=hw.Field(5, 2))(a=value)


def run(effect, x):
    only = instruction(effect=effect, x=hw.Field(33, 2))
    return Simulator(hw.InstructionSet([only]), host.machine()).run(only(x=x).words, bytes([9]))


def test_a_program_cannot_reach_outside_a_scratch_matrix():
    def effect(m, f):
        m.scratch(hw.DType.int8, 2, 4)[f.x] = 1

    assert run(effect, 1).commands == 1
    with pytest.raises(hw.ProgramError, match="index 2 is out of range"):
        run(effect, 2)


def test_a_bound_outside_a_type_does_not_wrap():
    def effect(m, f):
        m.store(0, m.load(0, hw.DType.int8, 1).clamp(-200, 200))

    assert run(effect, 0).memory == bytes([9])
