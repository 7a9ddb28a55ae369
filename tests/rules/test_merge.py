import pytest
import torch
import torch.nn.functional as F
from torch import nn

from support.models import Net, batch_norm
from support.search import compiled, count


def attention(m, x):
    q, k, v = (layer(x).view(1, -1, 2, 4).transpose(1, 2) for layer in m.layers)
    return F.scaled_dot_product_attention(q, k, v)


def linears(*biases, width=8):
    return nn.ModuleList(nn.Linear(256, width, bias) for bias in biases)


def convolutions(m, x):
    return torch.cat([layer(x).relu() for layer in m.layers], 1)


def branches():
    return nn.ModuleList(nn.Sequential(nn.Conv2d(64, n, 1), batch_norm(n)) for n in (3, 5, 8))


CASES = {
    "query, key and value": (attention, lambda: linears(True, True, True), (1, 64, 256)),
    "a key with no bias": (attention, lambda: linears(True, False, True), (1, 64, 256)),
    "gate and up": (
        lambda m, x: F.silu(m.layers[0](x)) * m.layers[1](x),
        lambda: linears(False, False, width=4),
        (64, 256),
    ),
    "convolutions": (convolutions, branches, (1, 64, 3, 3)),
}


@pytest.mark.parametrize(("body", "layers", "shape"), CASES.values(), ids=CASES)
def test_narrow_siblings_become_one_contraction(body, layers, shape):
    model = Net(body, layers=layers())
    assert count(compiled(model, shape), "matmul", "conv") == 1
    assert count(compiled(model, shape, disable=["merge"]), "matmul", "conv") == len(model.layers)


def test_siblings_merge_in_one_step():
    model = Net(lambda m, x: [layer(x).relu() for layer in m.layers], layers=linears(*[True] * 12))
    assert compiled(model, (4, 256)).report.rules["merge_products"] == 12


def test_results_that_would_be_copied_apart_are_not_merged():
    layers = nn.ModuleList(nn.Linear(4, 384) for _ in range(2))
    fast = compiled(Net(lambda m, x: [layer(x) for layer in m.layers], layers=layers), (384, 4))
    assert fast.report.rules["merge_products"] and len(fast.report.kernels) == 2


def test_convolutions_of_different_strides_do_not_merge():
    layers = nn.ModuleList(nn.Conv2d(4, 4, 1, stride) for stride in (1, 2))
    fast = compiled(Net(lambda m, x: [layer(x) for layer in m.layers], layers=layers), (1, 4, 6, 6))
    assert not fast.report.rules["merge_products"]
