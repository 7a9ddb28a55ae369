"""An exported model's workers, in a C program with modes and bindings of its own."""

import pytest
import torch

import eggfuse
from eggfuse.runtime import cores, features
from support import emulation

pytestmark = pytest.mark.skipif(cores.usable() < 2, reason="only one core may be used")

MODES = """
#include <fenv.h>
#include <stdio.h>
#include "model.h"

static float x[MODEL_OUT_ELEMENTS], y[MODEL_OUT_ELEMENTS];

static void flush(void) {
#if defined(__x86_64__)
    __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | 0x8040);
#elif defined(__aarch64__)
    __builtin_aarch64_set_fpcr(__builtin_aarch64_get_fpcr() | 1 << 24);
#endif
}

int main(void) {
    volatile float given = 1e-39f;
    for (int n = 0; n < MODEL_OUT_ELEMENTS; n++) x[n] = given;
    for (int modes = 0; modes < 4; modes++) {
        int wrong = 0;
        fesetround(modes == 1 ? FE_UPWARD : modes == 2 ? FE_DOWNWARD : FE_TONEAREST);
        if (modes == 3) flush();
        volatile union { float value; int bits; } want = {given * 0.7f}, found;
        for (int calls = 0; calls < 8; calls++) {
            model_run(x, y, 0);
            for (int n = 0; n < MODEL_OUT_ELEMENTS; n += 64)
                found.value = y[n], wrong += found.bits != want.bits;
        }
        printf("%d ", wrong);
    }
}
"""
BOUND = """
#define _GNU_SOURCE
#include <dirent.h>
#include <omp.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include "model.h"

static float x[MODEL_OUT_ELEMENTS], y[MODEL_OUT_ELEMENTS];

int main(void) {
    cpu_set_t own, all, one;
    CPU_ZERO(&all);
    model_run(x, y, 0);
    sched_getaffinity(0, sizeof own, &own);
    DIR *tasks = opendir("/proc/self/task");
    for (struct dirent *task; (task = readdir(tasks));)
        if (!sched_getaffinity(atoi(task->d_name), sizeof one, &one)) CPU_OR(&all, &all, &one);
    printf("%d %d %d", omp_get_place_num_procs(0), CPU_COUNT(&own), CPU_COUNT(&all) > 1);
    return omp_get_num_places() < 2;
}
"""


def program(source, target, *flags, folder):
    fast = eggfuse.optimize(lambda x: x * 0.7, torch.ones(1 << 19), target=target, threads=2)
    fast.export(folder / "model.o")
    (folder / "main.c").write_text(source)
    architecture = eggfuse.targets.get(target).machine.needs.architecture
    return emulation.link(architecture, "main.c", "model.o", *flags, folder=folder), architecture


@pytest.mark.parametrize("level", ["x86-64-v2", "aarch64", "riscv64"])
def test_they_round_and_flush_as_the_caller_does(level, tmp_path):
    made, architecture = program(MODES, level, "-frounding-math", "-lm", folder=tmp_path)
    assert emulation.run(made, architecture, level).stdout == b"0 0 0 0 "


def test_they_leave_the_core_that_openmp_binds_the_caller_to(tmp_path, monkeypatch):
    made, _ = program(BOUND, "cpu", "-fopenmp", folder=tmp_path)
    monkeypatch.setenv("OMP_PLACES", "threads")
    done = emulation.run(made, features.host().architecture, None)
    assert (done.returncode, done.stdout) == (0, b"1 1 1")
