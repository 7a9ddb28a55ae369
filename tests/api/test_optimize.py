"""What `optimize` takes, and the module that it returns."""

import collections
import copy
import functools
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import eggfuse
from support.models import assert_agrees, assert_matches, checked, mlp

Pair = collections.namedtuple("Pair", "low high")
KINDS = {
    "module": lambda model: model,
    "function": lambda model: lambda x: model(x),
    "method": lambda model: model.forward,
    "partial": functools.partial,
    "GraphModule": torch.fx.symbolic_trace,
    "ExportedProgram": lambda model: torch.export.export(model, (randn(4, 16),)),
    "optimized": lambda model: eggfuse.optimize(model, randn(4, 16)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_model(kind):
    model = mlp()
    fast = eggfuse.optimize(KINDS[kind](model), (randn(4, 16),), strict=True)
    assert isinstance(fast, nn.Module) and fast.report.kernels
    assert_agrees(fast, model, randn(4, 16))


def test_arguments_are_bound_as_the_model_binds_them():
    def model(x, y, scale=2, *, extras):
        return (x - y) * scale + extras["a"] - extras["b"][0]

    x, y, a, b = randn(4, 5)
    fast = eggfuse.optimize(model, (x,), {"y": x, "extras": {"a": x, "b": [x]}})
    assert_agrees(fast, model, x, y, extras={"b": [b], "a": a})
    assert_agrees(fast, model, extras={"a": a, "b": [b]}, y=y, x=x, scale=2)


def test_results_keep_their_structure():
    def model(x):
        return {"pair": Pair(x.amin(), x.amax()), "rest": [x + 1, None, 3, "text"], "empty": ()}

    checked(model, randn(5))


def test_a_transformers_model_keeps_its_output_class_and_its_config():
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(
        vocab_size=50,
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=32,
    )
    model = transformers.BertModel(config).eval()
    ids, mask = torch.randint(50, (2, 7)), torch.ones(2, 7, dtype=torch.int64)
    fast = eggfuse.optimize(model, kwargs={"input_ids": ids, "attention_mask": mask}, strict=True)
    mask[1, 4:] = 0
    assert_agrees(fast, model, ids.flip(0), attention_mask=mask)
    assert fast.config is model.config


def test_it_shares_the_models_state_and_leaves_the_model_as_it_was():
    model = mlp()
    before = copy.deepcopy(model.state_dict())
    fast = checked(model, randn(4, 16))
    assert_matches(model.state_dict(), before)
    assert list(fast.state_dict()) == list(before)
    assert fast.get_parameter("0.weight") is model[0].weight


def test_a_deep_copy_has_weights_of_its_own():
    model, x = mlp(), randn(4, 16)
    twin = copy.deepcopy(eggfuse.optimize(model, x))
    original = copy.deepcopy(model)
    model.load_state_dict(mlp().state_dict())
    assert_agrees(twin, original, x)


def test_pickling_is_refused_with_a_way_out():
    with pytest.raises(eggfuse.UnsupportedError, match="state_dict"):
        pickle.dump(eggfuse.optimize(F.relu, randn(3)), io.BytesIO())


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
def test_pytorchs_tracers_get_the_right_values_through_it():
    model, x = mlp(), randn(4, 16)
    fast = eggfuse.optimize(model, x)
    assert_agrees(torch.jit.trace(fast, x), model, x + 1)
    assert_agrees(torch.export.export(fast, (x,)).module(), model, x + 1)
    assert_agrees(torch.compile(lambda x: fast(x), backend="eager"), model, x + 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "gpu"}, "Unknown target 'gpu'.*Known:.*cpu"),
        ({"disable": ["fusoin"]}, "Did you mean 'fusion'.*Known:.*algebra.*im2col.*layout"),
        ({"disable": [["fusion"]]}, "Unknown rule or family"),
        ({"numerics": "sloppy"}, "Known: exact, fast, rounding"),
        ({"precision": "int3"}, "Unknown precision 'int3'.*Known"),
        ({"thread": 2}, "Unknown option 'thread'. Did you mean 'threads'.*Known:.*strict"),
        ({"threads": 0}, "threads must be a whole number"),
        ({"threads": 1.5}, "threads must be a whole number"),
        ({"rules": [lambda x: x]}, "@eggfuse.rule"),
        ({"rules": 3}, "@eggfuse.rule"),
    ],
)
def test_a_wrong_option_is_named_beside_the_right_ones(options, message):
    with pytest.raises(eggfuse.OptionError, match=message):
        eggfuse.optimize(F.relu, randn(3), **options)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((3, (randn(3),)), "model must be a module"),
        ((nn.ReLU, (randn(3),)), "model must be a module"),
        ((nn.ReLU(),), "missing a required argument: 'input'"),
        ((nn.ReLU(), {"input": randn(3)}), "pass keywords as kwargs"),
        ((nn.ReLU(), (), [randn(3)]), "kwargs must be a dict"),
    ],
)
def test_a_wrong_model_or_example_is_explained(arguments, message):
    with pytest.raises(eggfuse.InputError, match=message):
        eggfuse.optimize(*arguments)


def test_a_model_that_cannot_be_captured_is_told_its_line():
    def model(x):
        return x + 1 if x.sum() > 0 else x

    line = model.__code__.co_firstlineno + 1
    with pytest.raises(eggfuse.CaptureError, match=rf"test_optimize\.py:{line}\b"):
        eggfuse.optimize(model, randn(3))


@pytest.mark.filterwarnings("ignore:PyTorch will run")
@pytest.mark.parametrize("layer", [nn.Dropout, lambda: nn.BatchNorm1d(16)], ids=["dropout", "norm"])
@pytest.mark.parametrize("trains_from_the_start", [True, False])
def test_training_mode_is_followed_or_refused(layer, trains_from_the_start):
    model, x = nn.Sequential(nn.Linear(16, 16), layer()).train(trains_from_the_start), randn(4, 16)
    reference = copy.deepcopy(model).train()
    try:
        fast = eggfuse.optimize(model, x).train()
        torch.manual_seed(1)
        got = fast(x)
    except eggfuse.CaptureError as error:
        assert "eval()" in str(error)
    else:
        torch.manual_seed(1)
        assert_matches((got, model.state_dict()), (reference(x), reference.state_dict()))
