"""ONNX's own node tests: nearly all through the interpreter, and a sample compiled."""

import pkgutil
from collections import Counter

import pytest
from onnx.backend.test.case import node

from benchmarks import onnx_nodes
from benchmarks.onnx_nodes import Status, interpreted, outcome

SLOW_TO_MAKE = ("lppool", "maxpool")  # ONNX computes their expected results in Python loops
FILES = [each.name for each in pkgutil.iter_modules(node.__path__) if each.name not in SLOW_TO_MAKE]


@pytest.fixture(scope="module")
def cases():
    return onnx_nodes.cases(FILES)


def passes(cases, engine):
    outcomes = {case.name: outcome(case, engine) for case in cases}
    faults = {n: x for n, x in outcomes.items() if x.status in (Status.WRONG, Status.CRASHED)}
    assert faults == {}
    return Counter(each.status for each in outcomes.values())[Status.PASSED] / len(outcomes)


def test_each_translation_is_right_or_refused(cases):
    assert passes(cases, interpreted) > 0.92


@pytest.mark.parametrize("variation", onnx_nodes.VARIATIONS)
def test_they_stay_right_with_symbolic_sizes_or_stored_operands(cases, variation):
    assert passes(map(onnx_nodes.VARIATIONS[variation], cases[::7]), interpreted) > 0.9


def test_a_sample_compiles(cases):
    assert passes(cases[5::70], onnx_nodes.compiled) > 0.8


def test_a_negative_gate_keeps_its_digits_in_compiled_code():
    gated = [x for x in onnx_nodes.cases(["geglu"]) if x.name in ("test_geglu", "test_geglu_tanh")]
    assert passes(gated, onnx_nodes.compiled) == 1


def test_a_wrong_result_is_noticed(cases):
    (case,) = (each for each in cases if each.name == "test_exp")
    assert outcome(case, lambda *given: [interpreted(*given)[0] * 1.01]).status is Status.WRONG
