"""Sweeps over targets: their figures, the work that they share, and what they survive."""

import csv
import functools
import json
import os
import pickle
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import pytest
import torch
from torch import nn

import eggfuse
from eggfuse.exploration import sweep, tasks
from eggfuse.exploration.rows import Exploration, Row
from eggfuse.targets import hardware as hw
from support.accelerators import SMALL, int8, machine

ARGS = int8(64, 48), int8(48, 32)


def product(x, w):
    return ((x.int() @ w.int()).float() * 0.003).round().clamp(-128, 127).to(torch.int8)


@functools.cache
def gemmini(**parameters):
    return eggfuse.targets.get("gemmini", **{**SMALL["gemmini"], **parameters})


def three():
    return [gemmini(), gemmini(scratchpad_kib=4, accumulator_kib=4), gemmini(dim=8)]


def predicted(targets, executor=None, **options):
    return eggfuse.explore(product, ARGS, targets, executor, simulate="none", **options)


def fatal():
    """A target that takes down whichever process compiles for it."""

    class Fatal(hw.Target):
        name = "fatal"

        def backend(self, graph, threads):
            os._exit(3)

    return Fatal()


@pytest.fixture
def thread():
    with ThreadPoolExecutor(1) as executor:
        yield executor


def counted(monkeypatch, module, name):
    calls, original = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: calls.append(1) or original(*args))
    return calls


def test_a_sweep_shares_its_work_and_agrees_with_a_compile(monkeypatch, thread):
    model = nn.Sequential(nn.Conv2d(8, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3)).eval()
    x = torch.randn(1, 8, 12, 12)
    options = {"precision": "int8", "calibration": [(x,)]}
    captures, quantisings = (counted(monkeypatch, sweep, x) for x in ("capture", "in_precision"))
    searches = counted(monkeypatch, tasks, "saturations")
    targets = [gemmini(dim=8, scratchpad_kib=8, accumulator_kib=4, bus_bytes=n) for n in (2, 8)]
    targets += [gemmini(scratchpad_kib=64)]
    result = eggfuse.explore(model, (x,), targets, thread, **options)
    assert (len(captures), len(quantisings), len(searches)) == (1, 1, 2)
    narrow, wide, dominated = result.rows
    assert result.front == [wide, narrow] and dominated.simulated_cycles is None
    assert wide.parameters["bus_bytes"] == 8 and wide.multipliers == 64

    fast = eggfuse.optimize(model, (x,), target=targets[1], **options)
    fast(x)
    assert (wide.simulated_cycles, wide.host_cycles) == (
        fast.report.cycles,
        fast.report.host_cycles,
    )
    assert wide.cycles == sum(layer.predicted_cycles for layer in fast.report.layers)
    for row in result.front:
        assert abs(row.prediction_error) < 0.1
        assert row.traffic_bytes == pytest.approx(row.simulated_traffic_bytes, rel=0.1)


def test_what_cannot_work_is_a_row_with_a_reason():
    targets = [gemmini(), ("gemmini", {"dim": 12}), fatal(), "gemini", 7, gemmini(dim=8)]
    first, *failed, last = predicted(targets, workers=2).rows
    assert first.cycles > last.cycles > 0 and first.reason is None
    reasons = ["power of two", "worker died: exit status 3", "Did you mean", "A candidate is"]
    for row, reason in zip(failed, reasons, strict=True):
        assert reason in row.reason and row.cycles is None and not row.on_front


def test_a_broken_pool_loses_no_other_candidate():
    with ProcessPoolExecutor(1, get_context("fork")) as pool:
        rows = predicted([fatal(), *three()], pool, workers=1).rows
    assert [row.reason is None for row in rows] == [False, True, True, True]


def test_an_interrupted_sweep_resumes(monkeypatch, thread, tmp_path):
    def interrupt(stage, done, total):
        if (stage, done) == ("predict", 2):
            raise KeyboardInterrupt

    monkeypatch.setenv("EGGFUSE_DISABLE_CACHE", "0")
    monkeypatch.setenv("EGGFUSE_CACHE_DIR", str(tmp_path))
    with pytest.raises(KeyboardInterrupt):
        predicted(three(), thread, progress=interrupt)
    (kept,) = tmp_path.glob("sweeps/*")
    kept.write_text(kept.read_text() + '{"key": "cut sh')
    resumed = predicted(three(), thread)
    assert sum(row.cpu_seconds > 0 for row in resumed.rows) == 1 and not kept.exists()
    assert resumed.rows == predicted(three(), thread).rows


def test_a_record_is_never_used_for_another_model(thread, tmp_path, capsys):
    path = tmp_path / "sweep.jsonl"
    first, again = (predicted([gemmini()], thread, record=path, progress=True) for _ in "12")
    assert first == again and again.rows[0].cpu_seconds == 0
    assert "predict [##############################] 1 of 1" in capsys.readouterr().err
    args = ARGS[0][:32], ARGS[1]
    other = eggfuse.explore(product, args, [gemmini()], thread, simulate="none", record=path)
    assert other.rows[0].cycles < first.rows[0].cycles
    path.write_text(json.dumps({"format": "eggfuse exploration", "version": 99}))
    with pytest.raises(eggfuse.OptionError, match="version 99"):
        predicted([gemmini()], thread, record=path)


def test_any_target_can_be_a_candidate(thread):
    def with_a_fallback(x, w):
        return torch.linalg.det(product(x, w)[:4, :4].float())

    small = machine("gemmini", small=True)
    targets = {"cpu": "cpu", "vta": machine("vta", True)}
    targets["pair"] = hw.System("pair", {"a": small, "b": small})
    cpu, vta, pair = eggfuse.explore(with_a_fallback, ARGS, targets, thread, simulate="all").rows
    assert (cpu.name, cpu.reason, cpu.area, cpu.simulated_cycles) == ("cpu", None, None, None)
    assert vta.simulated_cycles > 0 and pair.simulated_total_cycles > 0 and pair.multipliers == 32


def test_a_cluster_of_cores_is_a_candidate(thread):
    targets = [("ftmatrix", {"cores": 2})]
    (row,) = eggfuse.explore(torch.matmul, (torch.randn(64, 64),) * 2, targets, thread).rows
    assert row.reason is None and row.area > 0 and row.simulated_cycles > 0


def test_a_search_is_shared_only_by_machines_with_the_same_rules(monkeypatch, thread):
    def variant(least, bus_bytes):
        @eggfuse.rule(when=lambda x: x.ndim > least)
        def negate_twice(x):
            return x.neg().neg(), x

        small = gemmini()
        more = {"rules": [negate_twice], "bus_bytes": bus_bytes}
        return hw.Accelerator("mine", small.isa, small.operations, **more)

    searches = counted(monkeypatch, tasks, "saturations")
    rows = eggfuse.explore(
        lambda x, w: product(x.neg().neg(), w),
        ARGS,
        [variant(1, 4), variant(1, 8), variant(2, 4)],
        thread,
        simulate="none",
    ).rows
    assert len(searches) == 2 and [row.reason for row in rows] == [None] * 3


def test_a_dask_cluster_runs_a_sweep_and_outlives_a_worker(thread):
    distributed = pytest.importorskip("distributed")
    import dask

    settings = {"scheduler.allowed-failures": 0, "worker.multiprocessing-method": "forkserver"}
    local = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_port": 0}
    with (
        dask.config.set({f"distributed.{name}": value for name, value in settings.items()}),
        distributed.LocalCluster(1, 1, processes=True, silence_logs=50, **local) as cluster,
        distributed.Client(cluster) as client,
    ):
        dead, *rows = predicted([fatal(), *three()], client).rows
    assert "KilledWorker" in dead.reason
    assert rows == list(predicted(three(), thread).rows)


def test_the_front_the_table_and_the_plot(tmp_path):
    points = {"a": (10, 9.0), "b": (20, 4.0), "c": (20, 5.0), "d": (30, 4.0), "e": (10, 9.0)}
    rows = [Row(x, {"dim": at[0]}, total_cycles=at[0], area=at[1]) for x, at in points.items()]
    result = Exploration((*rows, Row("f", reason="too, small")))
    assert [row.name for row in result.front] == ["a", "e", "b"]
    assert [row.name for row in result.pareto("area")] == ["b", "d"]
    assert pickle.loads(pickle.dumps(result)) == result and "f: too, small" in str(result)
    result.to_csv(tmp_path / "rows.csv")
    first, *_, last = csv.DictReader((tmp_path / "rows.csv").read_text().splitlines())
    assert (first["dim"], first["area"], last["reason"]) == ("10", "9.0", "too, small")
    pytest.importorskip("matplotlib")
    (axes,) = result.plot(tmp_path / "front.svg").axes
    assert axes.lines[0].get_xydata().tolist() == [[4, 20], [9, 10], [9, 10]]
    assert (tmp_path / "front.svg").stat().st_size


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"targets": []}, "at least one"),
        ({"targets": "gemmini"}, "must be a list"),
        ({"calibraton": []}, "Did you mean 'calibration'"),
        ({"simulate": "some"}, "Known: all, front, none"),
        ({"executor": 2}, "must be a concurrent.futures.Executor"),
        ({"workers": 0}, "positive"),
        ({"disable": ["nothing"]}, "Unknown rule or family"),
        ({"model": torch.matmul, "args": (torch.ones(4, 4),) * 2}, "calibration="),
    ],
)
def test_a_mistake_that_spoils_every_candidate_is_raised(options, complaint):
    with pytest.raises(eggfuse.OptionError, match=complaint):
        eggfuse.explore(**{"model": product, "args": ARGS, "targets": [gemmini()], **options})
