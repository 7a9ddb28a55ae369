import pytest
import torch
from torch import nn

from eggfuse.egraph.graph import Graph
from eggfuse.rules import BUILTIN
from eggfuse.rules.samples import given, weight
from eggfuse.rules.saturate import saturate
from support.models import Net, batch_norm
from support.search import compiled, count, used

IMAGE = (1, 16, 20, 20)


def contractions(fast):
    return count(fast, "conv", "matmul")


def branch(size, **options):
    conv = nn.Conv2d(16, 16, size, **{"padding": "same", "bias": False, **options})
    return nn.Sequential(conv, batch_norm(16))


@pytest.mark.parametrize("bias", [False, True])
def test_an_adapter_merges_into_its_layer(bias):
    net = Net(
        lambda m, x: m.w(x) + 0.5 * m.b(m.a(x)),
        w=nn.Linear(192, 192, bias),
        a=nn.Linear(192, 64, bias),
        b=nn.Linear(64, 192, False),
    )
    fast = compiled(net, (64, 192))
    assert [kernel.operators for kernel in fast.report.kernels] == [("matmul", "add")[: 1 + bias]]
    assert {"associate_right", "fold_scale"} <= used(fast)


def test_a_bottleneck_is_not_composed():
    fast = compiled(nn.Sequential(nn.Linear(512, 8), nn.Linear(8, 512)), (64, 512))
    assert fast.report.rules["associate_right"] and contractions(fast) == 2


def test_nothing_composes_across_an_activation():
    fast = compiled(nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 8)), (64, 8))
    assert not fast.report.rules["associate_right"] and contractions(fast) == 2


def test_a_run_of_layers_becomes_one():
    assert (
        contractions(compiled(nn.Sequential(*(nn.Linear(64, 64) for _ in range(6))), (64, 64))) == 1
    )


@pytest.mark.parametrize(
    "layer",
    [
        lambda x, at: x @ weight(f"w{at}", 4, 4) + weight(f"b{at}", 4),
        lambda x, at: x.conv2d(weight(f"w{at}", 4, 4, 1, 1)),
    ],
)
def test_the_forms_of_a_run_of_layers_grow_with_its_length(layer, monkeypatch):
    def search(length):
        x = y = given("x", 1, 4, 4, 4)
        for at in range(length):
            y = layer(y, at)
        found = saturate(Graph((x,), (y,)), BUILTIN)
        return len(found.alternatives.class_of), found.iterations

    monkeypatch.setattr("eggfuse.rules.algebra.folding._LONG_RUN", 4)
    (few, iterations), (more, _), (most, last) = map(search, (6, 8, 10))
    assert most - more == more - few and last == iterations


ADJACENT = {
    "1x1 then padded 3x3": [nn.Conv2d(16, 64, 1), nn.Conv2d(64, 16, 3, padding=1)],
    "strided 3x3 then 1x1": [nn.Conv2d(16, 64, 3, 2, 1), batch_norm(64), nn.Conv2d(64, 16, 1)],
    "dilated then grouped": [nn.Conv2d(16, 128, 2, dilation=2), nn.Conv2d(128, 16, 2, 2, groups=2)],
    "norm then convolution": [batch_norm(16), nn.Conv2d(16, 16, 3, groups=2)],
}


@pytest.mark.parametrize("layers", ADJACENT.values(), ids=ADJACENT)
def test_adjacent_convolutions_compose(layers):
    fast = compiled(nn.Sequential(*layers).eval(), IMAGE, disable=["winograd"])
    assert contractions(fast) == 1 and count(fast, "mul") == 0


def test_padding_between_wide_filters_stops_composition():
    net = nn.Sequential(nn.Conv2d(2, 64, 3, padding=1), nn.Conv2d(64, 2, 3, padding=1))
    assert not compiled(net, (1, 2, 8, 8)).report.rules["compose_convolutions"]


PARALLEL = {
    "3x3, 1x1 and a norm": lambda m, x: m.wide(x) + m.point(x) + m.norm(x),
    "identity first": lambda m, x: x + m.point(x) + m.wide(x),
    "rows and columns": lambda m, x: m.wide(x) + m.row(x) - m.column(x),
    "depthwise": lambda m, x: m.wide(x) + m.depthwise(x),
}


@pytest.mark.parametrize("body", PARALLEL.values(), ids=PARALLEL)
def test_parallel_branches_become_one_convolution(body):
    net = Net(
        body,
        wide=branch(3),
        point=branch(1),
        row=branch((1, 3)),
        column=branch((3, 1), bias=True),
        depthwise=branch(3, groups=16),
        norm=batch_norm(16),
    )
    fast = compiled(net, IMAGE, disable=["winograd"])
    assert contractions(fast) == 1 and count(fast, "mul") == 0


def test_a_wide_dilation_is_not_summed():
    net = Net(lambda m, x: m.a(x) + m.b(x), a=branch(3), b=branch(3, dilation=4))
    fast = compiled(net, IMAGE, disable=["winograd"])
    assert fast.report.rules["sum_parallel"] and contractions(fast) == 2


def test_a_norms_affine_part_folds_into_the_next_layer():
    norm = nn.LayerNorm(64)
    for values in norm.parameters():
        nn.init.normal_(values)
    fast = compiled(nn.Sequential(norm, nn.Linear(64, 64)), (256, 64))
    assert count(fast, "mul") == 0 and count(fast, "add") == 1


def test_a_large_mean_is_subtracted_before_the_product():
    net = Net(lambda m, x: m.w(x - m.mean), w=nn.Linear(32, 32), mean=torch.full((32,), 1e4))
    compiled(net, torch.randn(64, 32) + 1e4)


def test_an_extreme_scale_stays_where_it_is():
    fast = compiled(
        Net(lambda m, x: m.w(x) * 1e-38, w=nn.Linear(8, 8, False)), torch.randn(4, 8) * 1e9
    )
    assert not fast.report.rules["fold_scale"]
