"""`examples=` in each of its forms."""

from random import Random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from eggfuse import RuleError, rule
from eggfuse.egraph.term import subterms
from eggfuse.testing import check_rule


def pooled(x, w, stride):
    """Its shapes are too particular to guess."""
    image = x.reshape(1, 3, 37, 41)
    return functional.conv2d(-image, w, None, stride), functional.conv2d(image, -w, None, stride)


def model(x, w):
    return functional.conv2d(-x.reshape(1, 3, 37, 41), w, None, (3, 2))


X, W = torch.randn(111, 41), torch.randn(2, 3, 3, 3)
FORMS = {
    "tensors": (X, W, (3, 2)),
    "a list for a tuple": [X, W, (3, 2)],
    "several": [(X, W, (3, 2)), (X, W, (3, 2))],
    "by name": {"stride": (3, 2), "x": X, "w": nn.Parameter(W)},
    "arrays": [(X.numpy(), W.numpy(), (3, 2))],
    "shapes": [((111, 41), W.shape, (3, 2))],
    "shapes by name": [{"x": [111, 41], "w": (2, 3, 3, 3), "stride": (3, 2)}],
    "a model": (model, (X, W)),
    "models": [(model, (X,), {"w": W})],
    "a function": lambda: (X, W, (3, 2)),
    "a function of a Random": lambda random: {"x": X, "w": W, "stride": random.choice([(3, 2)])},
}


def types_in(made, seed=0):
    terms = subterms(made.examples(Random(seed)))
    return sorted(str(each.type) for each in terms if "name" in each.attrs)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_left_side(form):
    made = rule(examples=FORMS[form])(pooled)
    assert types_in(made) == ["float32[111, 41]", "float32[2, 3, 3, 3]"]
    assert made.examples(Random(0))[0].shape == (1, 2, 12, 20)


@pytest.mark.parametrize(
    "given", [(2, 3), [(2, 3)], [((2, 3),)], torch.ones(2, 3), [np.ones((2, 3), "f")] * 2]
)
def test_a_lone_parameter(given):
    made = rule(examples=given)(lambda x: (x.abs().abs(), x.abs()))
    assert types_in(made) == ["float32[2, 3]"]


def test_they_lead_the_checker_to_a_fault():
    def wrong(x, w):
        return (x @ w).abs(), x.abs() @ w.abs()

    def is_chosen(x, w):
        return w.is_constant and hash((x.shape, w.shape)) == hash(((19, 23), (23, 29)))

    made = rule(when=is_chosen, examples=[((19, 23), (23, 29))])(wrong)
    with pytest.raises(AssertionError, match="differ"):
        check_rule(made, cases=10)


def test_dtypes_are_kept_both_ways():
    @rule(both_ways=True, examples=(torch.ones(5, dtype=torch.int8), 3))
    def shift(x, k: int):
        return x >> k >> 1, x >> 1 >> k

    assert types_in(shift) == types_in(shift.reverse) == ["int8[5]"]


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        ([], "an example is"),
        ("x", "an example is"),
        ([(X,)], "missing a required argument: 'w'"),
        ({"x": X, "w": W, "stride": 1, "y": X}, "'y'"),
        ([(W, W, 1)], "cannot be built on one of its examples"),
    ],
)
def test_a_bad_example_is_a_mistake_at_the_definition(given, complaint):
    with pytest.raises(RuleError, match=complaint):
        rule(examples=given)(pooled)
