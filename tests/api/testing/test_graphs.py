"""Random programs, and random extraction from their e-graphs."""

from random import Random

import pytest
import torch
from hypothesis import find, given, settings

import eggfuse
from eggfuse.rules import BUILTIN
from eggfuse.rules.rule import Numerics, select
from eggfuse.testing import check_equivalent, graphs
from eggfuse.testing.fuzz import Tally, check_programs
from eggfuse.testing.programs import random_program
from eggfuse.testing.values import Flavour

RULES = select(BUILTIN, (), Numerics.rounding).rules


def fuzzed(programs, rules=RULES, seed=0):
    tally = Tally()
    flavours = [Flavour.SPECIAL, Flavour.WHOLE]
    check_programs(programs, rules, eggfuse.targets.get("cpu"), Random(seed), flavours, tally)
    return tally


@settings(max_examples=60)
@given(graphs())
def test_programs_are_well_typed_and_repeatable(program):
    model, args = program
    torch.testing.assert_close(model(*args), program.model(*program.args), equal_nan=True)


def test_programs_cover_every_kind_of_step():
    text = "\n".join(repr(random_program(seed)) for seed in range(200))
    for word in ("conv2d", " @ ", "attention", ".sum(", "permute", "cat(", "pool", "int64"):
        assert word in text


def test_a_program_shrinks_to_few_steps_on_small_tensors():
    least = find(graphs(), lambda program: "conv" in repr(program), random=Random(0))
    assert len(least.lines) <= 2
    assert sum(x.numel() for x in least.args) <= 16


def test_bad_options_are_refused():
    with pytest.raises(eggfuse.OptionError, match="convolution"):
        graphs(kinds=["conv"])


@settings(max_examples=4)
@given(graphs(min_steps=3))
def test_a_program_equals_its_optimized_form(program):
    model, args = program
    check_equivalent(model, eggfuse.optimize(model, args, strict=True), args, trials=4)


@pytest.mark.parametrize("first", range(0, 30, 5))
def test_any_extraction_equals_the_original(first):
    tally = fuzzed([random_program(seed) for seed in range(first, first + 5)], seed=first)
    assert tally.telling > 0
    assert tally.kernels > 0


def test_random_extraction_notices_a_wrong_rule():
    @eggfuse.rule(numerics="rounding")
    def add_for_subtract(x, y):
        return x + y, x - y

    with pytest.raises(AssertionError, match="add_for_subtract"):
        fuzzed([random_program(seed) for seed in range(8)], [*RULES, add_for_subtract])
