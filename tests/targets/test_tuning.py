"""`tune=`, with stand-in clocks wherever the outcome matters."""

import json

import pytest
import torch

import eggfuse
from eggfuse.lower.link.stopwatch import Stopwatch
from eggfuse.targets.cpu import tuning
from support.models import Net, checked, mlp


@pytest.fixture(autouse=True)
def records(tmp_path, monkeypatch):
    monkeypatch.setenv("EGGFUSE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "_BLOCK_SECONDS", 0)
    return tmp_path


def methods(fast):
    return [kernel.method for kernel in fast.report.kernels]


def test_winners_are_used_and_kept(records, monkeypatch):
    def challengers_win(*stopwatches):
        for stopwatch in stopwatches:
            stopwatch.run(0)
        return [
            dict.fromkeys(each.medians(), 1 / place) for place, each in enumerate(stopwatches, 1)
        ]

    monkeypatch.setattr(tuning, "_race", challengers_win)
    model, x = mlp(96), torch.randn(50, 96)
    tuned = checked(model, x, tune=600, threads=2)
    assert methods(tuned) != methods(checked(model, x, threads=2))
    (record,) = records.glob("tuning-*.json")
    assert json.loads(record.read_text())["version"] == 1

    monkeypatch.delattr(Stopwatch, "run")
    assert methods(checked(model, x, tune=600, threads=2)) == methods(tuned)


@pytest.mark.parametrize("damage", ["", "[1]", '{"version": 1, "plans": 3, "kernels": {"a": []}}'])
def test_a_damaged_record_is_replaced(records, damage):
    model, x = mlp(), torch.randn(3, 16)
    checked(model, x, tune=600)
    (record,) = records.glob("tuning-*.json")
    record.write_text(damage)
    checked(model, x, tune=600)
    assert json.loads(record.read_text())["plans"]


def test_a_search_cut_short_is_not_recorded_as_done(records):
    checked(mlp(96), torch.randn(50, 96), tune=1e-6, threads=2)
    (record,) = records.glob("tuning-*.json")
    assert not json.loads(record.read_text())["plans"]


def test_measuring_leaves_state_and_examples_alone():
    model = Net(lambda m, x: x.mul_(2) + m.calls.add_(1), calls=torch.zeros(1))
    x = torch.ones(40)
    eggfuse.optimize(model, (x,), tune=600)
    assert model.calls == 0 and (x == 1).all()


@pytest.mark.parametrize("value", [-1, "yes", float("nan"), None])
def test_a_bad_budget_is_refused(value):
    with pytest.raises(eggfuse.OptionError, match="tune"):
        eggfuse.optimize(torch.relu, (torch.ones(1),), tune=value)
