"""`fast.profile`: what it counts, and what it writes. No time is held to a limit."""

import json

import pytest
import torch
from torch import nn, randn

import eggfuse
from support.models import Net, checked


@pytest.fixture(scope="module")
def fast():
    def body(m, ids):
        return m.linear(m.table(ids)).relu() + torch.rand(())

    model = Net(body, table=nn.Embedding(5000, 64), linear=nn.Linear(64, 48, bias=False))
    with pytest.warns(UserWarning, match="PyTorch will run"):
        return eggfuse.optimize(model, torch.arange(32), disable="look_up_late")


@pytest.fixture(scope="module")
def profile(fast):
    return fast.profile(torch.arange(32))


def test_every_kernel_check_and_fallback_is_timed(fast, profile):
    names = [step.name for step in profile.steps]
    assert len(names) == len(fast.report.kernels) + 2
    assert "check" in names and "aten.rand.default in PyTorch" in names
    assert all(step.seconds >= 0 for step in profile.steps) and profile.seconds > 0
    predicted = sum(step.predicted_seconds for step in profile.steps)
    assert predicted == pytest.approx(fast.report.predicted_seconds)
    assert all(name in str(profile) for name in names)


def test_the_roofline_counts_only_the_rows_that_a_lookup_reads(profile):
    (product,) = [step for step in profile.steps if step.flops]
    assert product.flops == 2 * 32 * 64 * 48
    assert product.bytes >= 4 * (32 * 64 + 64 * 48 + 32 * 48)
    assert sum(step.bytes for step in profile.steps) < 5000 * 64
    least = max(product.flops / profile.limits.flops, product.bytes / profile.limits.bytes)
    assert product.roofline == pytest.approx(least / product.seconds)


def test_the_chrome_trace_lays_the_steps_end_to_end(profile, tmp_path):
    profile.to_chrome_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [(e["name"], e["ph"]) for e in events] == [(step.name, "X") for step in profile.steps]
    assert events[-1]["ts"] + events[-1]["dur"] == pytest.approx(profile.seconds * 1e6)


def test_work_is_counted_at_the_sizes_of_the_call():
    sizes = [{0: torch.export.Dim("rows")}]
    fast = checked(nn.Linear(8, 4, bias=False), randn(3, 8), dynamic_shapes=sizes)
    assert sum(step.flops for step in fast.profile(randn(10, 8)).steps) == 2 * 10 * 8 * 4


def test_a_model_with_state_is_called_just_once():
    model = Net(lambda m, x: m.total.add_(x), total=torch.zeros(4))
    assert eggfuse.optimize(model, randn(4)).profile(torch.ones(4)).calls == 1
    assert model.total.tolist() == [1] * 4


def test_its_arguments_are_checked(fast):
    with pytest.raises(eggfuse.InputError, match="shape"):
        fast.profile(torch.arange(3))
