"""An optimized model follows changes to the model that it came from."""

import copy

import pytest
import torch
from torch import nn, randn

import eggfuse
from support.models import Net, assert_agrees, checked


def network():
    layers = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8, affine=False), nn.Linear(8, 8))
    model = Net(lambda m, x: m.layers(x) * m.scale + m.shift, layers=layers)
    model.scale, model.shift = 0.5, randn(8)
    return model


def descend(model):
    model(randn(4, 8)).sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()


def gather_statistics(model):
    model.train()(randn(4, 8) + 3)
    model.eval()


def swap_data_twice(model):
    for _ in range(2):  # the second is apt to get the address that the first freed
        model.layers[0].weight.data = randn(8, 8)


NEW_VALUES = {
    "in place": lambda model: nn.init.normal_(model.layers[2].bias),
    "load_state_dict": lambda model: model.load_state_dict(network().state_dict()),
    "optimizer": descend,
    "running statistics": gather_statistics,
    "plain tensor": lambda model: model.shift.add_(1),
    "new data": swap_data_twice,
}
NEW_PARTS = {
    "parameter": lambda model: setattr(model.layers[0], "weight", nn.Parameter(randn(8, 8))),
    "module": lambda model: model.layers.add_module("1", nn.Tanh()),
    "appended module": lambda model: model.layers.append(nn.Tanh()),
    "setting": lambda model: setattr(model, "scale", 3),
    "hook": lambda model: model.layers[0].register_forward_hook(lambda _, x, y: -y),
}


@pytest.mark.parametrize("change", NEW_VALUES)
def test_new_values_are_prepared_without_a_compile(change):
    model, x = network(), randn(4, 8)
    fast = checked(model, x)
    report = fast.report
    for _ in range(3):
        before = fast(x)
        NEW_VALUES[change](model)
        assert_agrees(fast, model, x)
        assert not torch.allclose(fast(x), before)
    assert fast.report is report


@pytest.mark.parametrize("change", NEW_PARTS)
def test_new_parts_are_compiled_once_and_for_the_same_arguments(change, caplog):
    model, x = network(), randn(4, 8)
    fast = checked(model, x)
    NEW_PARTS[change](model)
    with pytest.raises(eggfuse.InputError, match="shape"):
        fast(x[:2])
    assert_agrees(fast, model, x)
    assert caplog.text.count("compiling again") == 1


def test_a_setting_can_be_changed_through_it_and_an_equal_one_costs_nothing():
    model, x = network(), randn(4, 8)
    fast = checked(model, x)
    report = fast.report
    fast.scale = float("0.5")
    assert_agrees(fast, model, x)
    assert fast.report is report
    fast.scale = 4.0
    assert model.scale == 4
    assert_agrees(fast, model, x)


def test_a_change_of_dtype_is_followed():
    model = nn.Linear(8, 3)
    assert_agrees(checked(model, randn(4, 8)).double(), model, randn(4, 8).double())


def test_prepare_picks_up_writes_that_pytorch_does_not_count():
    model, x = network(), randn(4, 8)
    fast = checked(model, x)
    model.layers[0].weight.data.mul_(2)
    fast.prepare()
    assert_agrees(fast, model, x)


def test_weights_that_a_function_closes_over_are_followed():
    layer, shift, x = nn.Linear(8, 8), randn(8), randn(4, 8)

    def model(x):
        return layer(x) + shift

    fast = checked(model, x)
    for tensor in (layer.weight, shift):
        nn.init.normal_(tensor)
        assert_agrees(fast, model, x)


def test_models_with_equal_shapes_keep_their_own_weights():
    first, x = network(), randn(4, 8)
    second = copy.deepcopy(first)
    descend(second)
    for fast, model in [(eggfuse.optimize(model, x), model) for model in (first, second)]:
        assert_agrees(fast, model, x)
