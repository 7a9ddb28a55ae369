"""Arithmetic on a dynamic size gives what Python's gives."""

import math

import pytest
import torch
from torch.export import Dim

import eggfuse
from eggfuse.frontends.torch import arithmetic

CASES = {
    "round to tens": lambda n: round(n + 20, -1),
    "a divisor that turns negative": lambda n: 100 // (n - 10) * 1000 + 100 % (n - 10),
    "floor of an exact quotient": lambda n: 1.0 // (n / 100),
    "remainder of floats": lambda n: 1 if n % 1.5 > 0.7 else 2,
    "products in order": lambda n: math.floor(n * 0.7 * 10),
    "sums in order": lambda n: (n * 0.1 + 0.2) - 0.2,
}


@pytest.mark.parametrize("compute", CASES.values(), ids=CASES)
def test_as_python(compute):
    def model(x):
        return x.new_zeros((), dtype=torch.float64) + compute(x.shape[0])

    fast = eggfuse.optimize(model, (torch.ones(16),), dynamic_shapes=({0: Dim.AUTO},))
    for size in (16, 3, 5, 15):
        assert fast(torch.ones(size)).item() == compute(size)


def test_pytorch_gets_its_own_methods_back():
    before = {place: getattr(*place) for place in arithmetic.methods()}
    eggfuse.optimize(torch.relu, (torch.ones(4),), dynamic_shapes=({0: Dim.DYNAMIC},))
    assert before == {place: getattr(*place) for place in before}
