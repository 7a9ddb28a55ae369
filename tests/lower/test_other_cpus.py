"""Code for CPUs that this host may not be: it must compile, and use their widest multiply-adds."""

import dataclasses
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from eggfuse.extract.choose import extract
from eggfuse.lower.ir import llvm
from eggfuse.lower.link import thread_pool
from eggfuse.rules import BUILTIN
from eggfuse.rules.saturate import saturate
from eggfuse.targets.cpu import Cpu, host
from support.models import Net
from support.stages import imported

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
AVX2 = "+avx2,+fma,+f16c"
AVX512 = f"{AVX2},+avx512f,+avx512vl,+avx512dq,+avx512bw"
# The fields of a Machine, and its vector multiply-add.
MACHINES = {
    "avx512": ((X86, "skylake-avx512", AVX512, 64, 32), r"vfmadd\d+ps\s.*%zmm"),
    "avx2": ((X86, "haswell", AVX2, 32, 16), r"vfmadd\d+ps\s.*%ymm"),
    "neon": ((ARM, "neoverse-n1", "+neon", 16, 32), r"fmla\s+v\d+\.4s"),
}


@pytest.fixture(scope="module")
def alternatives():
    def body(m, image, tokens):
        hidden = F.gelu(m.linear(tokens))[None]
        return m.conv(image).relu().half(), F.scaled_dot_product_attention(hidden, hidden, hidden)

    model = Net(body, conv=nn.Conv2d(16, 64, 3, padding=1), linear=nn.Linear(256, 128))
    graph = imported(model, torch.randn(1, 16, 13, 13), torch.randn(48, 256)).graph
    return saturate(graph, BUILTIN).alternatives


def inner_loops(assembly):
    """The blocks that branch back to their own label."""
    blocks = re.split(r"^(\.LBB\w+):.*$", assembly, flags=re.MULTILINE)[1:]
    for label, block in zip(blocks[::2], blocks[1::2], strict=True):
        if back := re.search(rf"{re.escape(label)}$", block, re.MULTILINE):
            yield block[: back.end()]


@pytest.mark.parametrize("name", MACHINES)
def test_accumulators_stay_in_the_widest_registers(name, alternatives):
    fields, multiply_add = MACHINES[name]
    names = ("triple", "cpu", "features", "vector_bytes", "registers")
    machine = dataclasses.replace(host.machine(), **dict(zip(names, fields, strict=True)))
    backend = Cpu(machine=machine).backend(alternatives.graph, 2)
    assert backend.lower(extract(alternatives, backend)).program.code.startswith(b"\x7fELF")

    assembly = llvm.assembly([*backend.functions(), *thread_pool.functions()], machine)
    loops = [loop for loop in inner_loops(assembly) if "prf" in loop or "prefetch" in loop]
    hottest = max(loops, key=lambda loop: len(re.findall(multiply_add, loop)))
    assert len(re.findall(multiply_add, hottest)) >= machine.registers // 2
    assert not re.search(r"vmov[au]ps\s+%[yz]mm\d+, .*\(|\bst[rp]\s+q", hottest), "a spill"
