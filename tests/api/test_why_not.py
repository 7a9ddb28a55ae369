"""`why_not` tells apart the ways in which a rule can go unused."""

import pytest
import torch

from eggfuse import OptionError, ops, rule, why_not

ARGS = torch.ones(64, 96), torch.ones(96, 80), torch.ones(96, 80)


@rule(numerics="rounding", when=lambda x: x.shape[0] > 4)
def factor(x, a, b):
    return x @ a + x @ b, x @ (a + b)


@rule(numerics="rounding")
def distribute(x, a, b):
    return x @ (a + b), x @ a + x @ b


@rule
def down_columns(x):
    return ops.softmax(x, 0), ops.softmax(x.T, 1).T


@rule(numerics="fast")
def absorb(x, y):
    return x + 0 * y, x


@rule
def negated_last(x, y):
    return -x * y, -(x * y)


def products(x, a, b):
    return x @ a + x @ b


CASES = {
    "used": (factor, products, ARGS, "used", "without it"),
    "guard": (factor, products, (ARGS[0][:2], *ARGS[1:]), "guard declined", "float32[2, 96]"),
    "cost": (distribute, lambda x, a, b: x @ (a + b), ARGS, "cost more", "it takes"),
    "tie": (negated_last, lambda x, y: -x * y, ARGS[1:], "cost the same", "it takes"),
    "absent": (factor, lambda x: x.exp(), ARGS[:1], "never matched", "none of the operators"),
    "near": (
        factor,
        lambda x, a, b: x @ a + (x @ b).tanh(),
        ARGS,
        "never matched",
        "where the model has tanh",
    ),
    "two tensors": (factor, lambda x, a, b: x @ a + x.exp() @ b, ARGS, "never matched", "twice"),
    "axis": (down_columns, lambda x: x.softmax(1), ARGS[:1], "never matched", "axis=1"),
}


@pytest.mark.parametrize(("made", "model", "args", "verdict", "detail"), CASES.values(), ids=CASES)
def test_each_verdict_comes_with_its_evidence(made, model, args, verdict, detail):
    answer = why_not(made, model, args)
    assert answer.verdict == verdict
    assert verdict in answer
    assert detail in answer


def test_options_are_those_of_optimize():
    def model(x, y):
        return x + 0 * y

    args = torch.ones(3), torch.ones(2, 3)
    assert "numerics='fast'" in why_not(absorb, model, args)
    assert why_not(absorb, model, args, numerics="fast").verdict == "types differ"
    assert why_not(absorb, model, args[::-1], numerics="fast").verdict == "used"


def test_it_points_at_the_models_line():
    assert f"{__file__}:" in why_not(factor, products, (ARGS[0][:2], *ARGS[1:]))


def test_a_built_in_rule_goes_by_its_name():
    assert why_not("im2col", products, ARGS).verdict == "never matched"
    assert why_not("fuse_epilogue", products, ARGS, disable=["fusion"]).verdict == "left out"
    with pytest.raises(OptionError, match="im2col"):
        why_not("im2cl", products, ARGS)
