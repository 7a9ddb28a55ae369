"""Properties of the whole search: saturation and extraction together."""

import functools
import sys

import pytest
import torch
from torch import nn

from eggfuse import rule
from eggfuse.egraph import ops
from eggfuse.egraph.graph import Graph
from eggfuse.extract.choose import extract
from eggfuse.options import check_options
from eggfuse.rules.samples import given, weight
from eggfuse.rules.saturate import Budget, saturate
from support.models import Net, batch_norm, checked
from support.processes import python
from support.search import compiled, count


class Counting:
    def __init__(self, backend):
        self.backend, self.prices = backend, 0

    def price(self, kernel):
        self.prices += 1
        return self.backend.price(kernel)


def searched(layers, ending=lambda y: y):
    x = y = given("x", 16, 32)
    for layer in range(layers):
        y = y + ops.linear(y, weight(f"w{layer}", 32, 32), weight(f"b{layer}", 32)).tanh()
    graph, options = Graph((x,), (ending(y),)), check_options()
    saturation = saturate(graph, options.selection.rules)
    costs = Counting(options.target.backend(graph, 1))
    return saturation, extract(saturation.alternatives, costs), costs.prices


@pytest.mark.parametrize("ending", [lambda y: y, lambda y: y[-1]], ids=["whole", "one row"])
def test_work_grows_in_step_with_depth_and_nothing_recurses_on_it(ending):
    small, _, few = searched(30, ending)
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(400)
    try:
        large, plan, many = searched(300, ending)
    finally:
        sys.setrecursionlimit(limit)
    assert not large.over_budget and large.iterations == small.iterations
    assert len(large.alternatives.classes) <= 10 * len(small.alternatives.classes)
    assert many == few and len(plan.steps) <= 301
    assert plan.steps[0].kernel.body.type.elements == plan.steps[-1].kernel.body.type.elements


def test_the_plan_is_the_same_in_every_process():
    source = """
        from benchmarks import scaling
        from eggfuse.extract.choose import extract
        from eggfuse.options import check_options
        from eggfuse.rules.saturate import saturate

        for layer in (scaling.transformer, scaling.residual):
            graph, options = scaling.stacked(layer, 2), check_options()
            alternatives = saturate(graph, options.selection.rules).alternatives
            print(alternatives, extract(alternatives, options.target.backend(graph, 2)))
    """
    assert python(source, PYTHONHASHSEED="1") == python(source, PYTHONHASHSEED="2")


def test_convolutions_keep_their_epilogues():
    layers = []
    for size, groups in ((1, 1), (3, 32), (3, 1), (1, 1)):
        conv = nn.Conv2d(32, 32, size, padding=size // 2, groups=groups, bias=False)
        layers += [conv, batch_norm(32), nn.ReLU6()]
    fast = compiled(nn.Sequential(*layers).eval(), (1, 32, 28, 28), disable=["winograd"])
    heavy = [k.operators for k in fast.report.kernels if {"conv", "matmul"} & set(k.operators)]
    assert len(heavy) == 4 and all("add" in each and "minimum" in each for each in heavy)
    assert count(fast, "mul") == sum(each.count("mul") for each in heavy)


def test_a_classifiers_head_keeps_its_bias():
    net = Net(lambda m, x: m.head(m.norm(x)[:, 0]), norm=nn.LayerNorm(96), head=nn.Linear(96, 100))
    last = compiled(net, torch.randn(1, 50, 96)).report.kernels[-1]
    assert {"matmul", "add"} <= set(last.operators)


def test_an_empty_slice_of_a_computed_tensor_is_a_constant():
    model = Net(lambda m, x, y: torch.cat([m.w, x])[36:26:3] @ y, w=torch.randn(42))
    checked(model, torch.randn(8), torch.randn(0, 3))


def test_rules_that_run_away_stop_soon_after_the_first_is_spent():
    @rule
    def deepen(x):
        return x.tanh(), (x + 0).tanh()

    @rule
    def deepen_quickly(x):
        return x.exp(), functools.reduce(ops.add, [0] * 30, x).exp()

    x, budget = given("x", 3), Budget(terms_per_rule=150)
    found = saturate(Graph((x,), (x.tanh(), x.exp())), [deepen, deepen_quickly], budget)
    assert len(found.over_budget) == 2 and found.iterations < 3 * budget.iterations_after_a_stop
