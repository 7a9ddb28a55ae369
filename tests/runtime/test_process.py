"""eggfuse as a guest in a process: its modes, its binding to cores, its folders, its libraries."""

import contextlib
import ctypes
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor

import highspy
import numpy as np
import pytest
import torch

import eggfuse
from eggfuse.extract.solver import ilp
from eggfuse.runtime import cores, features
from eggfuse.runtime.modes import default_modes
from support.models import checked
from support.processes import python

HERE = features.host().architecture
UPWARD = {"x86_64": 0x800, "aarch64": 0x400000}[HERE]
needs_two_cores = pytest.mark.skipif(cores.usable() < 2, reason="only one core may be used")


@contextlib.contextmanager
def flushing():
    with default_modes():
        assert torch.set_flush_denormal(True)
        yield


@contextlib.contextmanager
def rounding_up():
    with default_modes():
        assert ctypes.CDLL(None).fesetround(UPWARD) == 0
        yield


@needs_two_cores
@pytest.mark.parametrize(("modes", "value"), [(flushing, 1e-39), (rounding_up, 1.1)])
def test_workers_take_the_callers_modes_for_each_call(modes, value, tmp_path):
    x = np.full(1 << 20, value, np.float32)
    fast = eggfuse.optimize(lambda x: (x * 0.625).sqrt(), torch.from_numpy(x), threads=2)
    fast.save(tmp_path / "model.egf")
    loaded, results = eggfuse.load(tmp_path / "model.egf"), set()
    for each in (default_modes, modes) * 10:
        with each():
            results.add(want := np.sqrt(x[0] * np.float32(0.625)))
            found = fast(torch.from_numpy(x)).numpy(), loaded(x)
        assert all((result == want).all() for result in found)
    assert len(results) == 2


def test_round_goes_to_the_nearest_in_any_mode():
    x = torch.tensor([0.25, 0.5, 1.5, 2.5, -1.75])
    fast = eggfuse.optimize(torch.round, x)
    with rounding_up():
        found = fast(x)
    assert found.tolist() == [0, 0, 2, 2, -2]


def test_float16_subnormals_are_widened_while_float32_ones_are_flushed():
    x = torch.arange(-(2**15), 2**15).short().view(torch.float16)
    fast = eggfuse.optimize(
        torch.Tensor.float, x, target=eggfuse.targets.get("cpu", isa="portable")
    )
    with flushing():
        found = fast(x)
    torch.testing.assert_close(found, x.float(), rtol=0, atol=0, equal_nan=True)


@needs_two_cores
def test_workers_do_not_share_the_core_that_openmp_binds_the_caller_to():
    source = """
        import os, torch, eggfuse
        own, x = os.sched_getaffinity(0), torch.ones(1 << 20)
        fast = eggfuse.optimize(torch.exp, x, threads=2)
        before = set(os.listdir("/proc/self/task"))
        fast(x)
        (worker,) = map(int, set(os.listdir("/proc/self/task")) - before)
        print(len(own), os.sched_getaffinity(0) == own, bool(os.sched_getaffinity(worker) - own))
    """
    assert python(source, OMP_PROC_BIND="close", OMP_PLACES="threads") == "1 True True\n"


@needs_two_cores
def test_a_pinned_thread_starts_others_on_the_whole_process_s_cores():
    def start():
        os.sched_setaffinity(0, {min(everywhere)})
        with cores.unpinned(), ThreadPoolExecutor(1) as inner:
            started = inner.submit(os.sched_getaffinity, 0).result()
        return started, os.sched_getaffinity(0)

    everywhere = os.sched_getaffinity(0)
    with ThreadPoolExecutor(1) as outer:
        assert outer.submit(start).result() == (everywhere, {min(everywhere)})


@pytest.mark.parametrize("order", ["ours theirs ours theirs", "theirs ours theirs"])
def test_highs_serves_both_the_user_and_the_search(order):
    def theirs():
        highs = highspy.Highs()
        highs.setOptionValue("output_flag", False)
        highs.setOptionValue("threads", 3)
        highs.addVars(1, np.zeros(1), np.ones(1))
        return highs.run() == highspy.HighsStatus.kOk

    def ours():
        window = ilp.Window((((9, ()), (1, (1,))), ((2, ()),)), roots=1)
        return ilp.beat(window, bound=9, relaxations=4) == {0: 1, 1: 0}

    solvers = {"ours": ours, "theirs": theirs}
    with ThreadPoolExecutor(1) as unused_thread:
        assert all(unused_thread.submit(solvers[name]).result() for name in order.split())


@pytest.mark.parametrize("name", ["DOMAIN\\user", 'a") (panic "b', "a\nb;é", os.fsdecode(b"\xff")])
def test_any_name_will_do_for_the_temporary_folder_and_the_cache(name, tmp_path, monkeypatch):
    (folder := tmp_path / name).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setenv("EGGFUSE_CACHE_DIR", str(folder))
    monkeypatch.delenv("EGGFUSE_DISABLE_CACHE", raising=False)
    first, second = (checked(lambda x: x + 1, torch.ones(2)).report for _ in range(2))
    assert "saturate" in first.compile_seconds and "saturate" not in second.compile_seconds
    assert [each.name for each in folder.iterdir()] == ["programs"]


def test_a_forked_child_copies_a_strided_argument_without_pytorchs_threads():
    """They do not survive a fork, and a parallel copy would wait for them for ever."""
    printed = python("""
        import os, signal, torch, eggfuse
        wide = torch.ones(512, 512).cos()
        fast = eggfuse.optimize(torch.neg, (wide[:, :256].contiguous(),))
        if not (child := os.fork()):
            signal.alarm(120)
            os._exit(int(fast(wide[:, 256:])[0, 0] != -wide[0, 0]))
        print(os.waitpid(child, 0)[1])
    """)
    assert int(printed) == 0
