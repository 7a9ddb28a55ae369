"""Kernels with a version for each of several typical sizes."""

import dataclasses

import pytest
import torch
from torch import nn
from torch.export import Dim

from eggfuse.model.module import Optimized
from eggfuse.options import check_options


def compiled(model, precision, *typical):
    options = check_options(dynamic_shapes=({0: Dim("rows")},), precision=precision, threads=2)
    options = dataclasses.replace(options, typical_sizes=tuple({"rows": n} for n in typical))
    return Optimized(model, (torch.randn(2, 512),), {}, options)


@pytest.mark.parametrize(("precision", "error"), [(None, 1e-5), ("int4-weights", 0.15)])
@torch.no_grad()
def test_all_versions_are_right_and_read_one_copy_of_the_weights(precision, error):
    model = nn.Sequential(nn.Linear(512, 4100), nn.GELU())
    fast, x = compiled(model, precision, 1, 8, 300), torch.randn(333, 512)
    assert fast.explain().count("otherwise:") == 2
    held = sum(each.nbytes for each in fast._runner.executable.weights)
    assert held < model[0].weight.nbytes * (0.2 if precision else 1.05)
    whole = fast(x)
    assert (whole - model(x)).norm() < error * whole.norm()
    for rows in (1, 2, 3, 8, 13, 48, 49):
        torch.testing.assert_close(fast(x[:rows]), whole[:rows], rtol=1e-4, atol=1e-4)
