"""`rule_instances` is a strategy like any other of Hypothesis."""

import pytest
import torch
from hypothesis import Phase, find, given, settings
from hypothesis.database import InMemoryExampleDatabase

import eggfuse
from benchmarks.planted import RIGHT, WRONG, made
from eggfuse import rule
from eggfuse.rules.algebra.folding import fold_constants
from eggfuse.testing import rule_instances

SEEDED = settings(derandomize=True, deadline=None, max_examples=300)


@rule
def transposed(a, b):
    return (a @ b).mT, b.mT @ a.mT


@rule
def not_relu(x):
    return x.relu(), x.abs()


def fails(instance):
    try:
        instance.check()
    except AssertionError:
        return True
    return False


@settings(SEEDED, max_examples=40)
@given(rule_instances(transposed))
def test_an_instance_prints_as_the_code_that_it_runs(instance):
    instance.check()
    names = {}
    exec(repr(instance), names)
    for name, tensor in instance.inputs.items():
        torch.testing.assert_close(names[name], tensor, rtol=0, atol=0, equal_nan=True)
    assert names["left"].shape == instance.left().shape == instance.right().shape
    if not instance.left().is_floating_point():
        assert names["left"].equal(instance.left()) and names["right"].equal(instance.right())


def test_a_failure_shrinks_to_one_plain_element():
    def is_wrong(instance):
        return (instance.right() > instance.left()).any()

    instance = find(rule_instances(not_relu), is_wrong, settings=SEEDED)
    x = instance.inputs["x"]
    assert x.dtype == torch.float32 and x.flatten().tolist() == [-1]
    assert fails(instance)


def test_the_database_replays_a_failure_into_a_new_strategy():
    database, seen = InMemoryExampleDatabase(), []
    for phases in ([Phase.generate], [Phase.reuse]):

        @settings(database=database, phases=phases, derandomize=False, deadline=None)
        @given(rule_instances(not_relu))
        def test(instance):
            instance.check()

        with pytest.raises(AssertionError, match="is wrong") as caught:
            test()
        seen.append(str(caught.value))
    assert seen[0] == seen[1]


def test_it_finds_cancellation_but_keeps_to_a_condition():
    unshrunk = settings(SEEDED, phases=[Phase.generate])
    find(rule_instances(made(WRONG["variance"])), fails, settings=unshrunk)
    met = []

    @settings(SEEDED, max_examples=60)
    @given(rule_instances(made(RIGHT["distributed, if positive"])))
    def test(instance):
        instance.check()
        met.append(instance.meets_condition)

    test()
    assert sum(met) > 40


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        (fold_constants, "no equation"),
        ([], "no rule"),
        ("im2col", "Expected rules"),
        (rule(name="idle", when=lambda x: False)(lambda x: (x * 2, x + x)), "examples="),
    ],
)
def test_what_has_no_instances_is_refused(given, complaint):
    with pytest.raises(eggfuse.OptionError, match=complaint):
        rule_instances(given)
