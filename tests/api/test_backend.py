"""`torch.compile(model, backend="eggfuse")`."""

import copy
import gc
import runpy
import warnings

import pytest
import torch
from torch import nn, randn

from eggfuse import UnsupportedError, backend
from support.models import Net, assert_agrees, assert_matches, mlp
from support.processes import ROOT

PITFALLS = ROOT.parent / "shared" / "cases" / "pitfalls.py"


@pytest.fixture(autouse=True)
def counts(monkeypatch):
    """Of compiles and of sets of prepared weights."""
    counted = {"compile_model": 0, "Runner": 0}

    def counting(name, function):
        def call(*args):
            counted[name] += 1
            return function(*args)

        return call

    for name in counted:
        monkeypatch.setattr(backend, name, counting(name, getattr(backend, name)))
    torch.compiler.reset()
    return counted


def compiled(model, **options):
    return torch.compile(model, backend="eggfuse", **{"options": {"strict": True}, **options})


def test_weights_are_prepared_once_and_follow_every_change(counts):
    model = mlp()
    fast = compiled(model)
    for _ in range(2):
        assert_agrees(fast, model, randn(4, 16))
    nn.init.normal_(model[0].weight)
    assert_agrees(fast, model, randn(4, 16))
    assert counts == {"compile_model": 1, "Runner": 1}
    model[2].weight = nn.Parameter(randn(16, 32))
    assert_agrees(fast, model, randn(4, 16))
    model[2].bias.data = randn(16)
    assert_agrees(fast, model, randn(4, 16))
    assert counts == {"compile_model": 1, "Runner": 3}


def test_like_models_share_code_and_a_dead_one_frees_its_weights(counts):
    run = compiled(lambda model, x: model(x))
    models, x = [mlp(), mlp()], randn(4, 16)
    with torch.no_grad():
        for place in (0, 1, 0, 1):
            assert_matches(run(models[place], x), models[place](x))
    assert counts == {"compile_model": 1, "Runner": 2}
    memory = torch.multiprocessing.reductions.StorageWeakRef(
        models.pop()[0].weight.untyped_storage()
    )
    gc.collect()
    assert memory.expired()


def test_graph_breaks_and_state(counts):
    def body(m, x):
        m.calls.add_(1)
        y = m.inner(x)
        return y * m.calls if y.sum() > 0 else y - m.calls

    model = Net(body, inner=mlp(), calls=torch.zeros(()))
    twin, fast = copy.deepcopy(model), compiled(model)
    for _ in range(4):
        assert_agrees(fast, twin, randn(2, 16))
    assert model.calls == 4 and counts["compile_model"] >= 2


def test_dynamic_sizes_and_scalars_take_one_compile(counts):
    model = Net(
        lambda m, x, n: m.norm(m.inner(x)).view(x.shape[0] * 2, 8) * n,
        inner=mlp(),
        norm=nn.LayerNorm(16),
    )
    fast = compiled(model, dynamic=True)
    for size in (4, 9, 40):
        assert_agrees(fast, model, randn(size, 16), size + 1)
    assert counts["compile_model"] == 1


def test_a_float_argument_is_followed():
    fast, x = compiled(lambda x, scale: x * scale, dynamic=True), randn(5)
    for scale in (0.5, 2.5, 0.5):
        assert_matches(fast(x, scale), x * scale)


def test_strict_names_the_users_line():
    with pytest.raises(UnsupportedError, match=r"digamma.* at .*test_backend\.py"):
        compiled(lambda x: x.digamma() + 1)(randn(3))


def test_gradients_are_never_lost(counts):
    def body(m, x):
        y = m.inner(x)
        torch._dynamo.graph_break()
        return y.exp()

    model, x = Net(body, inner=mlp()), randn(4, 16)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        loss = compiled(model, options=None)(x).sum()
    assert sum("needs gradients" in str(each.message) for each in said) == 1
    weights = list(model.parameters())
    assert_matches(*(torch.autograd.grad(each, weights) for each in (loss, model(x).sum())))
    assert counts["compile_model"] == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "fastest", "options": None}, "max-autotune"),
        ({"options": {"thread": 1}}, "threads"),
    ],
)
def test_unknown_modes_and_options_list_the_known(options, message):
    with pytest.raises(Exception, match=f"Unknown.*{message}"):
        compiled(torch.exp, **options)(randn(3))


@pytest.mark.skipif(not PITFALLS.exists(), reason="the shared cases are absent")
@pytest.mark.filterwarnings("ignore:PyTorch will run", "error:eggfuse leaves")
def test_the_pitfalls(counts):
    pitfalls = runpy.run_path(str(PITFALLS))
    for make in pitfalls["CASES"].values():
        pitfalls["check"](make(), lambda model, _: compiled(model, options=None))
    assert counts["compile_model"] >= len(pitfalls["CASES"])
