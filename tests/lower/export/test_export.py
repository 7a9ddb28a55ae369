"""Exported models, as a C program meets them."""

import copy
import ctypes
import runpy
import subprocess
import sys

import pytest
import torch
from torch import nn, randn
from torch.export import Dim

import eggfuse
from eggfuse.lower.link.export.interface import Status
from eggfuse.runtime import cores, elf, features
from support import emulation
from support.emulation import Emulated, tool
from support.models import assert_agrees, assert_matches
from support.processes import ROOT

HERE = features.host().architecture
LIBC = {"malloc", "free", "memcpy", "memset", "getauxval", "clock_gettime"}
THREADS = ("pthread_", "sched_", "sem_", "omp_get_")  # the last only if the program has them
SERVER = """
#include <dirent.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>
#include "first.h"
#include "second.h"

static float x[FIRST_IN_INPUT_ELEMENTS], want[FIRST_OUT_ELEMENTS];

static int threads(void) {
    int count = -2;
    for (DIR *tasks = opendir("/proc/self/task"); readdir(tasks);) count++;
    return count;
}

static void *serve(void *wrong) {
    float y[FIRST_OUT_ELEMENTS];
    for (int n = 0; n < 50; n++)
        if ((n % 2 ? first_run : second_run)(x, y, 0) || memcmp(y, want, sizeof y)) return x;
    return wrong;
}

int main(void) {
    pthread_t callers[4];
    void *wrong = 0, *result;
    int status;
    for (int n = 0; n < FIRST_IN_INPUT_ELEMENTS; n++) x[n] = n % 7;
    first_set_threads(1);
    first_run(x, want, 0);
    printf("%d ", threads());
    first_set_threads(0);
    wrong = serve(wrong);
    printf("%d ", threads());
    for (int n = 0; n < 4; n++) pthread_create(&callers[n], 0, serve, 0);
    if (!fork()) _exit(serve(0) ? 0 : threads());
    for (int n = 0; n < 4; n++) pthread_join(callers[n], &result), wrong = result ? result : wrong;
    wait(&status);
    printf("%d %d", WEXITSTATUS(status), wrong != 0);
}
"""


@pytest.fixture(scope="module")
def layer():
    return eggfuse.optimize(nn.Linear(192, 192), randn(64, 192), threads=2)


def test_the_example_links_two_models_and_prints_what_pytorch_does(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["export.py", str(tmp_path)])
    runpy.run_path(str(ROOT / "examples/c/export.py"), run_name="__main__")
    parts = ROOT / "examples/c/main.c", "backbone.o", "head.o", "-std=c99", "-pedantic"
    program = emulation.link(HERE, *parts, folder=tmp_path)
    assert emulation.run(program, HERE, None).stdout.decode() == capsys.readouterr().out != ""

    code = elf.parse((tmp_path / "head.o").read_bytes())
    assert {name for name in code.imports if not name.startswith(THREADS)} <= LIBC
    offered = {s.name for s in code.symbols if s.section and s.binding == elf.Binding.GLOBAL}
    assert offered == {
        f"head_{n}" for n in ("run", "shape", "workspace_bytes", "error", "set_threads")
    }


def test_models_share_their_workers_with_any_callers_and_across_a_fork(layer, tmp_path):
    for name in ("first", "second"):
        assert layer.export(tmp_path / f"{name}.o") == tmp_path / f"{name}.h"
    (tmp_path / "main.c").write_text(SERVER)
    program = emulation.link(HERE, "main.c", "first.o", "second.o", folder=tmp_path)
    most = min(cores.usable(), 2)
    assert emulation.run(program, HERE, None).stdout.decode() == f"1 {most} {most} 0"


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("counts", torch.arange(4.0))

    def forward(self, place):
        self.counts.index_add_(0, place, torch.ones(1))
        return self.counts.sin()

    def total(self):
        return self.counts.sum()


def test_a_shared_library_has_entry_points_state_and_messages(tmp_path):
    tool("cc")
    model, place, out = Counter(), torch.tensor([2]), torch.empty(4)
    entries, eager = {"total": eggfuse.optimize(model.total)}, copy.deepcopy(model)
    header = eggfuse.optimize(model, place).export(tmp_path / "libcount.so", entries=entries)
    assert "int count_total_run(" in header.read_text()
    assert b"libm.so" not in (tmp_path / "libcount.so").read_bytes()
    library, state = ctypes.CDLL(tmp_path / "libcount.so"), ctypes.create_string_buffer(64)
    library.count_error.restype = ctypes.c_char_p
    given, result = (ctypes.c_void_p(x.data_ptr()) for x in (place, out))

    library.count_reset(state)
    for _ in range(2):
        assert library.count_run(given, result, state, None) == Status.OK
        assert_matches(out, eager(place))
    place.fill_(4)
    assert b"out of" in library.count_error(library.count_run(given, result, state, None))
    assert library.count_total_run(result, state, None) == Status.OK and out[0] == 8
    assert library.count_run(given, result, None, None) == Status.NULL_STATE
    assert library.count_error(-1) == library.count_error(99) == b"No such status"


def test_sizes_choose_a_program_and_views_are_copied_out():
    def model(x, pairs):
        y = x.T * 2 if x.shape[0] > 1 else x.T - 1
        pairs.add_(1)
        return y, y[1:], x, pairs.T, x.shape[0] * 3

    rows = Dim.DYNAMIC(max=9)
    fast = eggfuse.optimize(model, (randn(4, 3), randn(2, 2)), dynamic_shapes=({0: rows}, None))
    exported = Emulated(fast)
    for count in (1, 9):
        x, pairs = randn(count, 3), randn(2, 2)
        assert_matches((exported(x, ours := pairs.clone()), ours), (model(x, pairs), pairs))
    with pytest.raises(RuntimeError, match=f"Status {Status.BAD_SIZES:d}"):
        exported(randn(10, 3), pairs)


def test_each_cpu_gets_a_variant_that_it_can_run_or_else_an_error():
    model, x = nn.Linear(16, 16), randn(4, 16)
    fast = eggfuse.optimize(model, x, target="x86-64-v2")
    exported = Emulated(fast, "Nehalem", targets=["x86-64-v2", "x86-64-v3", "x86-64-v4"])
    for exported.cpu in ("Nehalem", "Haswell,-xsave", "Haswell"):
        assert_agrees(exported, model, x)
    exported.cpu = "core2duo"
    with pytest.raises(RuntimeError, match=r"lacks features that the model needs: .*sse4\.2"):
        exported(x)


def test_what_cannot_be_exported_is_refused_and_nothing_is_left(layer, tmp_path, monkeypatch):
    with pytest.raises(eggfuse.OptionError, match=r"must end in \.o or \.so"):
        layer.export(tmp_path / "model.a")
    with pytest.raises(eggfuse.OptionError, match="'2fast' cannot begin C names"):
        layer.export(tmp_path / "2fast.o")
    for linker, complaint in (
        ("no-such-cc", "which is not installed"),
        ("false", "could not link"),
    ):
        monkeypatch.setenv("CC", linker)
        with pytest.raises(eggfuse.UnsupportedError, match=complaint):
            layer.export(tmp_path / "model.so")
    assert list(tmp_path.iterdir()) == []


def test_the_header_is_also_cpp(layer, tmp_path):
    header = layer.export(tmp_path / "model.o")
    subprocess.run([tool("g++"), "-fsyntax-only", "-Wall", "-Werror", "-xc++", header], check=True)
