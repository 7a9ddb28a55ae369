"""What `forward` does besides returning happens as in eager, or the model is refused."""

import copy
import functools
import random
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn, randn
from torch.autograd import forward_ad

import eggfuse
from support.models import Net, assert_agrees, assert_matches, checked, mlp


def recur(m, x):
    m.hidden = m.cell(x, m.hidden)
    return m.hidden


def delay(m, x):
    old, m.last = m.last, x * 2
    return old


def difference(m, x):
    change, m.last = x - m.last, x
    return change


def slide(m, x):
    m.window = [*m.window[1:], x + 1]
    return sum(m.window)


def accumulate_by_another_name(m, x):
    m.last.add_(x)
    return m.same * 2


def mask_weight(m, x):
    m.cell.weight_ih.data *= torch.ones(12, 4).tril() / 2
    return m.cell(x)


def remember_table(m, x):
    if m.hidden is None:
        m.hidden = torch.arange(4.0)
    return x + m.hidden


def stateful(body):
    model = Net(body, cell=nn.GRUCell(4, 4), last=torch.zeros(2, 4))
    model.register_buffer("same", model.last if body is accumulate_by_another_name else None)
    model.hidden, model.window, model.count, model.rows = None, list(randn(3, 2, 4)), 0, randn(0, 4)
    return model


def state_of(model):
    return model.hidden, model.window, model.state_dict()


@pytest.mark.parametrize(
    "body",
    [recur, delay, difference, slide, accumulate_by_another_name, mask_weight, remember_table],
)
@torch.no_grad()
def test_state_steps_as_in_eager(body, monkeypatch):
    model = stateful(body)
    twin, fast = copy.deepcopy(model), eggfuse.optimize(model, (randn(2, 4),))
    assert_matches(state_of(model), state_of(twin))
    for step, x in enumerate(randn(4, 2, 4)):
        assert_matches((fast(x), state_of(model)), (twin(x), state_of(twin)))
        if step == 1:  # it has met each of its states
            monkeypatch.setattr("eggfuse.model.compiling.capture", None)


@pytest.mark.parametrize("body", [delay, difference])
@torch.no_grad()
def test_a_saved_model_keeps_assigned_state(body, tmp_path):
    model = stateful(body)
    eggfuse.optimize(model, (randn(2, 4),)).save(tmp_path / "model.egf")
    loaded = eggfuse.load(tmp_path / "model.egf")
    for x in randn(3, 2, 4):
        assert_agrees(loaded, model, x)


def test_a_state_that_has_yet_to_start_cannot_be_saved(tmp_path):
    fast = eggfuse.optimize(stateful(recur), (randn(2, 4),))
    with pytest.raises(eggfuse.UnsupportedError, match=r"self\.hidden.*Call the model once"):
        fast.save(tmp_path / "model.egf")
    fast(randn(2, 4))
    fast.save(tmp_path / "model.egf")
    assert_agrees(eggfuse.load(tmp_path / "model.egf"), fast, randn(2, 4))


def test_items_of_an_argument_are_assigned():
    def step(x, state):
        state["total"], state["inner"][0] = state["total"] + x, x * 2
        state["is_started"] = True
        return x + 1

    ours = {"total": randn(3), "inner": [randn(3)], "is_started": True}
    theirs, fast = copy.deepcopy(ours), eggfuse.optimize(step, (randn(3), ours))
    for x in randn(3, 3):
        assert_matches((fast(x, ours), ours), (step(x, theirs), theirs))


def test_a_hook_that_collects_features_gets_each_calls():
    model, features = mlp(), {}
    model[0].register_forward_hook(lambda _, __, y: features.update(first=y.detach()))
    fast, x = eggfuse.optimize(model, (randn(4, 16),)), randn(4, 16)
    assert not features
    fast(x)
    assert_matches(features.pop("first"), model[0](x).detach())


def count(m, x):
    m.count += 1
    return x * m.count


def grow(m, x):
    m.rows = torch.cat([m.rows, x])
    return m.rows.sum()


def collect(m, x):
    m.window.append(x + 1)
    return x


def chatter(m, x):
    print("called")
    return x


REFUSED = {
    count: r"self\.count on every call.*m\.count \+= 1",
    grow: r"self\.rows on every call.*torch\.cat",
    collect: r"self\.window on every call.*append",
    chatter: r"prints at .*print",
    lambda m, x: x + torch.rand(4, generator=torch.manual_seed(1)): "seeds a random generator",
    lambda m, x: x + random.random(): "draws a random number",
    lambda m, x: x + np.random.rand(): "draws a random number",
    lambda m, x: x + len(Path(__file__).read_text()): "opens a file",
    lambda m, x: setattr(x, "tag", 1): "gives a tensor argument the attribute tag",
    lambda m, x: x + time.time(): "computes with the time",
}


@pytest.mark.parametrize("body", REFUSED)
def test_what_no_program_can_do_is_refused_by_name_and_line(body):
    model = stateful(body)
    with pytest.raises(eggfuse.CaptureError, match=REFUSED[body]) as error:
        eggfuse.optimize(model, (randn(2, 4),))
    assert "test_effects.py:" in str(error.value) and "torch.compile" in str(error.value)
    assert (model.count, len(model.window), len(model.rows)) == (0, 3, 0)


@torch.no_grad()
def test_the_backend_runs_what_optimize_refuses():
    torch.compiler.reset()
    fast, twin = torch.compile(stateful(count), backend="eggfuse"), stateful(count)
    for x in randn(3, 2, 4):
        assert_agrees(fast, twin, x)


def test_a_tangent_is_refused():
    fast, x = checked(mlp(), randn(4, 16)), randn(4, 16)
    with forward_ad.dual_level(), pytest.raises(eggfuse.InputError, match="tangent"):
        fast(forward_ad.make_dual(x, randn(4, 16)))


def test_capture_leaves_no_stand_in_in_a_memo():
    ramp = functools.cache(lambda n: torch.arange(n) * 2.0)
    checked(lambda x: x + ramp(3), randn(3))
    assert ramp(3).tolist() == [0, 2, 4]


def test_other_threads_use_the_model_while_it_is_captured(capsys):
    layers, weights, results = mlp(), mlp().state_dict(), []

    def serve():
        layers.load_state_dict(weights)
        print("served", file=sys.stderr)
        results.append((bool(torch.compiler.is_compiling()), layers[0].weight.sum().item()))
        loaded.set()
        results.append(model(x))

    def start():
        if not thread.ident:
            thread.start()
            loaded.wait(60)

    thread, loaded, x = threading.Thread(target=serve), threading.Event(), randn(4, 16)
    model = Net(lambda m, x: (start(), m.layers(x))[1], layers=layers)
    fast = eggfuse.optimize(model, (x,))
    thread.join()
    assert results[0] == (False, weights["0.weight"].sum().item())
    assert_matches(layers.state_dict(), weights)
    assert_matches(fast(x), results[1].detach())
    assert "served" in capsys.readouterr().err


def test_a_copy_keeps_its_hooks_and_measures_the_same_errors():
    model, x = nn.Linear(512, 1024), randn(1, 512)
    fast = eggfuse.optimize(model, (x,), precision="int8-weights")
    fast.register_forward_hook(lambda _, __, y: -y)
    twin = copy.deepcopy(fast)
    assert_agrees(twin, fast, x)
    assert twin.report.quantised[0].error == fast.report.quantised[0].error > 0
