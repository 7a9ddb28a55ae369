"""Any features may be asked for. LLVM ends the process on an instruction that it cannot select."""

import itertools
import multiprocessing

import torch

import eggfuse
from eggfuse.lower.ir import llvm
from eggfuse.lower.ir.builder import Builder, lane
from eggfuse.lower.ir.code import MAIN, Type
from eggfuse.lower.micro import dots
from eggfuse.runtime import features
from eggfuse.targets.cpu import levels


def survives(function):
    process = multiprocessing.get_context("fork").Process(target=function)
    process.start()
    process.join()
    return process.exitcode == 0


def using(dot, machine, name):
    b, at = Builder(name), lane(machine.lanes())
    pointers = [b.parameter(Type(dtype, 1, MAIN)) for dtype in (dot.total, dots.WORD, dots.WORD)]
    total, *words = (b.load(each, at) for each in pointers)
    b.store(pointers[0], at, dot.emit(b, total, [words] * dot.words))
    return b.function()


def test_every_dot_product_that_is_offered_can_be_selected():
    """More features take no instruction away, so each is tried with the fewest that offer it."""
    offered = {}
    for level, base in levels.LEVELS.items():
        for pair in itertools.combinations(features.KNOWN[base.needs.architecture], 2):
            machine = levels.machine(level, pair)
            for each in dots.DOTS:
                if dot := dots.find(machine, each.total, each.left, each.right, each.short):
                    key = dot.name, dot.short, machine.vector_bytes
                    offered.setdefault(key, {})[frozenset(machine.needs.features)] = dot, machine
    assert {name for name, *_ in offered} == {each.name for each in dots.DOTS}

    def select_all():
        for ways in offered.values():
            for names, (dot, machine) in ways.items():
                if not any(others < names for others in ways):
                    llvm.object_code([using(dot, machine, "dot")], machine)

    assert survives(select_all)


def test_narrow_vectors_take_avx512_vnni_only_with_vl():
    def method(*names):
        target = eggfuse.targets.get("x86-64-v3", features=names)
        fast = eggfuse.optimize(layer, torch.randn(64, 256), target=target, precision="int8")
        return " ".join(kernel.method for kernel in fast.report.kernels)

    layer = torch.nn.Linear(256, 256)
    assert "by pmaddubsw" in method("avx512vnni")
    assert "by vpdpbusd" in method("avx512vnni", "avx512vl")
