"""`torch.compile(model, backend="eggfuse")`."""

import copy
import gc
import runpy
import warnings

import pytest
import torch
from torch import nn, randn

import eggfuse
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


def test_a_models_graphs_are_listed_with_its_own_weights(tmp_path):
    def body(m, features):
        y = m.inner(features)
        torch._dynamo.graph_break()
        return y.digamma()

    models, x = [Net(body, inner=mlp()) for _ in range(2)], randn(4, 16)
    with torch.no_grad(), pytest.warns(UserWarning, match=r"digamma.*compiled_graphs") as said:
        for model in models:
            model.compile(backend="eggfuse")
            model(x)
    assert {each.filename for each in said} <= {__file__, Net.forward.__code__.co_filename}
    first, last = eggfuse.compiled_graphs(models[0])
    assert first.report.kernels and "digamma" in last.report.fallbacks[0].operator
    assert {first, last} < set(eggfuse.compiled_graphs())
    eggfuse.compiled_graphs(models[1])[0].save(tmp_path / "second.egf")
    assert_agrees(lambda x: eggfuse.load(tmp_path / "second.egf")(x)[0], models[1].inner, x)
    with pytest.raises(UnsupportedError, match="digamma"), pytest.warns(UserWarning):
        last.save(tmp_path / "last.egf")
    assert eggfuse.compiled_graphs(mlp()) == []
    with pytest.raises(eggfuse.InputError, match="must be a module"):
        eggfuse.compiled_graphs(body)


def test_a_saved_graph_refuses_the_sizes_that_dynamo_would(tmp_path):
    def body(rows, others):
        return rows * 2 if rows.shape[0] % 3 else rows, others + 1

    compiled(body, dynamic=True)(randn(4), randn(4))
    graph = eggfuse.compiled_graphs()[-1]
    assert graph.arguments == ("rows", "others") and "rows: [rows_dim0]" in repr(graph)
    graph.save(tmp_path / "graph.egf")
    loaded, x = eggfuse.load(tmp_path / "graph.egf"), randn(8)
    assert_matches(tuple(loaded(rows=x, others=x)), body(x, x))
    for size, message in [(6, "assumes that"), (1, "at least 2")]:
        with pytest.raises(eggfuse.InputError, match=message):
            loaded(randn(size), randn(size))


def inside(context):
    def body(x):
        with context():
            y = x @ x.T
        return y.float() + 1

    return body


def switching(x):
    torch.set_autocast_enabled("cpu", True)
    y = x @ x.T
    torch.set_autocast_enabled("cpu", False)
    return y


MODES = {
    "autocast": inside(lambda: torch.autocast("cpu")),
    "autocast to halves": inside(lambda: torch.autocast("cpu", torch.float16)),
    "autocast switched": switching,
    "no autocast": inside(lambda: torch.autocast("cpu", enabled=False)),
    "inference": inside(lambda: torch.inference_mode()),
    "vmap": lambda x: torch.vmap(lambda row: row.cos() * row.sum())(x) + 1,
    "grad": lambda x: torch.func.grad(lambda x: x.sin().sum())(x),
    "jvp": lambda x: torch.func.jvp(torch.sin, (x,), (x,)),
    "jacrev": lambda x: torch.func.jacrev(torch.tanh)(x[0]),
}


@pytest.mark.filterwarnings("ignore:PyTorch will run", "ignore:eggfuse leaves")
@pytest.mark.parametrize("name", MODES)
def test_modes_and_transforms_give_eagers_results(name):
    x = randn(3, 4)
    assert_matches(compiled(MODES[name], options=None)(x), MODES[name](x))
    assert not torch.is_autocast_enabled("cpu") and torch.is_grad_enabled()


@pytest.mark.filterwarnings("ignore:eggfuse leaves")
def test_a_compiled_function_inside_a_transform():
    fast, x = compiled(lambda x: x.sin().sum(), options=None), randn(3, 4)
    assert_matches(torch.vmap(fast)(x), x.sin().sum(1))
    assert_matches(torch.func.grad(fast)(x), x.cos())


def test_vmap_is_compiled_with_its_views_and_writes():
    def row(x, shared):
        x.mul_(2)
        return (x.reshape(2, 2) @ shared).flatten().softmax(0)

    def body(x, shared):
        return torch.vmap(row, (0, None))(x, shared)

    x, shared = randn(3, 4), randn(2, 2)
    for fast in (compiled(body), eggfuse.optimize(body, (x, shared), strict=True)):
        ours, theirs = x.clone(), x.clone()
        assert_matches((fast(ours, shared), ours), (body(theirs, shared), theirs))


@pytest.mark.parametrize("name", ["grad", "jvp", "jacrev"])
def test_a_derivative_is_refused_as_one(name):
    with pytest.raises(UnsupportedError, match="takes a derivative"):
        eggfuse.optimize(MODES[name], randn(3, 4))
