"""What a server needs: many callers, forks, limits on cores, and no waste of CPU or memory."""

import gc
import multiprocessing
import os
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import eggfuse
from eggfuse.runtime import cores
from support.models import assert_agrees, assert_matches, checked, mlp

WIDTH = 192
needs_two_cores = pytest.mark.skipif(cores.usable() < 2, reason="only one core may be used")

FOREIGN_THREADS = set()  # those that other libraries start anew in a fork


@pytest.fixture(scope="module")
def model():
    return mlp(WIDTH).requires_grad_(False)


@pytest.fixture(scope="module")
def fast(model):
    return checked(model, randn(64, WIDTH), threads=2)


def in_a_fork(function):
    """What `function` returns in a child, which starts with this thread alone."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def child():
        torch.set_num_threads(1)  # PyTorch's own pool does not survive a fork
        FOREIGN_THREADS.update(thread_ids() - {os.getpid()})
        sender.send(function())

    process = context.Process(target=child)
    process.start()
    sender.close()
    try:
        assert receiver.poll(60), "the child hangs"
        return receiver.recv()
    finally:
        process.kill()
        process.join()


def thread_ids():
    return set(map(int, os.listdir("/proc/self/task"))) - FOREIGN_THREADS


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def test_many_threads_call_two_models_at_once(fast, model):
    other = checked(F.gelu, randn(64, WIDTH), threads=2)
    inputs = randn(8, 64, WIDTH)

    def serve(x):
        first = fast(x), other(x)
        assert all(all(map(torch.equal, (fast(x), other(x)), first)) for _ in range(50))
        return first

    with ThreadPoolExecutor(8) as pool:
        assert_matches(list(pool.map(serve, inputs)), [(model(x), F.gelu(x)) for x in inputs])


def test_threads_compile_a_model_while_it_is_being_called(fast, model):
    x, report = randn(64, WIDTH), fast.report
    want = fast(x)
    with ThreadPoolExecutor(3) as pool:
        compiles = [pool.submit(eggfuse.optimize, model, x[:rows]) for rows in (1, 2, 3)]
        while not all(each.done() for each in compiles):
            assert torch.equal(fast(x), want)
    for rows, each in enumerate(compiles, 1):
        assert_agrees(each.result(), model, x[:rows])
    assert fast.report is report


def test_a_call_releases_the_gil(fast):
    executable, x, out = fast._runner.executable, randn(64, WIDTH), torch.empty(64, WIDTH)
    start, ran = threading.Event(), []
    other = threading.Thread(target=lambda: (start.wait(), ran.append(True)))
    other.start()
    addresses, interval = [x.data_ptr(), out.data_ptr()], sys.getswitchinterval()
    executable.run(addresses)
    sys.setswitchinterval(1000)  # so the other thread runs only if this one lets go
    try:
        start.set()
        assert any(executable.run(addresses) or ran for _ in range(10_000))
    finally:
        sys.setswitchinterval(interval)
        other.join()


@needs_two_cores
def test_a_fork_starts_its_own_workers_even_in_the_middle_of_a_call(fast, model):
    x, stop = randn(64, WIDTH), threading.Event()

    def keep_calling():
        while not stop.is_set():
            fast(x)

    with ThreadPoolExecutor(1) as pool:
        busy = pool.submit(keep_calling)
        try:
            children = [in_a_fork(lambda: (fast(x).numpy(), len(thread_ids()))) for _ in range(4)]
        finally:
            stop.set()
        busy.result()
    for result, threads in children:
        assert_matches((torch.from_numpy(result), threads), (model(x), 2))


@needs_two_cores
def test_idle_workers_sleep(fast):
    def ran(thread):
        return Path(f"/proc/self/task/{thread}/status").read_text()

    def settles():
        fast(randn(64, WIDTH))
        (worker,) = thread_ids() - {os.getpid()}
        for _ in range(100):
            before = ran(worker)
            time.sleep(0.2)
            switches = [text[text.index("voluntary_ctxt") :] for text in (before, ran(worker))]
            if "sleeping" in before and switches[0] == switches[1]:
                return True
        return False

    assert in_a_fork(settles)


@pytest.mark.parametrize("allowed", [1, 2])
def test_no_more_threads_run_than_there_are_cores_to_use(model, allowed):
    cpus, x = set(sorted(os.sched_getaffinity(0))[:allowed]), randn(64, WIDTH)

    def crowded():
        os.sched_setaffinity(0, cpus)
        checked(model, x, threads=64)
        return list(map(os.sched_getaffinity, thread_ids()))

    affinities = in_a_fork(crowded)
    assert len(affinities) == min(allowed, cores.usable())
    assert all(each <= cpus for each in affinities)


def test_memory_is_flat_over_many_calls():
    x = randn(1, 16)
    fast = checked(mlp(), x)
    marks = [(resident_bytes(), sys.getallocatedblocks())]
    for _ in range(4):
        for _ in range(25_000):
            fast(x)
        marks.append((resident_bytes(), sys.getallocatedblocks()))
    # A leak shows in every quarter, unlike the system's paging of what earlier tests left behind.
    resident, blocks = np.diff(marks, axis=0).min(axis=0)
    assert resident < 128 << 10 and blocks < 250


def test_a_dropped_model_returns_its_memory_at_once():
    layer = nn.Linear(2048, 4096)
    fast = checked(layer, randn(8, 2048))
    executable = weakref.ref(fast._runner.executable)
    gc.disable()
    try:
        before = resident_bytes()
        del fast
        assert executable() is None
        assert before - resident_bytes() > 0.9 * layer.weight.nbytes
    finally:
        gc.enable()


@pytest.mark.parametrize("flush", [False, True])
def test_the_callers_floating_point_modes_are_kept(fast, flush):
    tiny = np.float32(1e-38)
    if not torch.set_flush_denormal(flush):
        pytest.skip("this CPU cannot flush subnormals")
    try:
        fast(randn(64, WIDTH))
        assert (tiny / np.float32(16) == 0) == flush
    finally:
        torch.set_flush_denormal(False)
