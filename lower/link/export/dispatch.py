"""Finds, in an exported model, the best variant that the CPU can run."""

import functools
import struct
from collections.abc import Sequence

from eggfuse.lower.ir.builder import Builder
from eggfuse.lower.ir.code import INDEX, Function, Value
from eggfuse.lower.link import objects
from eggfuse.lower.link.export.linkage import call, cast, symbol, zeroed
from eggfuse.lower.link.thread_pool import WORDS, atomic, libc, peek
from eggfuse.runtime import abi, elf, features
from eggfuse.runtime.features import Needs

CHOOSE = "choose_variant"  # () -> its number, or -1

_CHOSEN = "chosen_variant"  # a word: 0 until the choice is made, and then that number plus 2
_PROBING = f"eggfuse_probing_{abi.VERSION}"  # a lock, since a signal's handler is the process's
SHARED = (_PROBING,)
_PROBE, _SKIP = "probe_cpu", "skip_instruction"
_PROBES = {
    "x86_64": features.X86_PROBE,
    "riscv64": struct.pack("<III", 0x00000513, 0xC2202573, 0x00008067),  # a0 = 0; a0 = vlenb; ret
}
_SIGILL, _WITH_CONTEXT = 4, 4
_ACTION_WORDS, _ACTION_FLAGS = 19, 17  # of a struct sigaction
_PROGRAM_COUNTER = 22  # the word of a ucontext_t, on RISC-V


def parts(architecture: str) -> list[elf.Object]:
    probes = [_PROBES[architecture]] if architecture in _PROBES else []
    words = [_CHOSEN, *([_PROBING] if architecture == "riscv64" else [])]
    return [
        *(objects.holding(name, 8) for name in words),
        *(objects.holding(_PROBE, code, is_code=True) for code in probes),
    ]


def functions(variants: Sequence[Needs]) -> list[Function]:
    architecture = variants[0].architecture
    b = Builder(CHOOSE)
    chosen = symbol(b, _CHOSEN, WORDS)
    for _ in b.only_if(b.op("eq", peek(b, chosen, 0), 0)):
        words, best = _words(b, architecture), b.index(-1)
        for number, needs in reversed(list(enumerate(variants))):
            pairs = zip(words, needs.masks(), strict=True)
            lacking = [b.op("and", b.op("xor", word, -1), mask) for word, mask in pairs]
            fits = b.op("eq", functools.reduce(functools.partial(b.op, "or"), lacking), 0)
            best = b.select(fits, number, best)
        b.effect("release", chosen, b.op("add", best, 2))
    b.effect("return", b.op("sub", peek(b, chosen, 0), 2))
    return [b.function(), *([_skip()] if architecture == "riscv64" else [])]


def _words(b: Builder, architecture: str) -> list[Value]:
    words = zeroed(b, features.WORDS)
    if architecture == "x86_64":
        call(b, _PROBE, words)
    else:
        for place, kind in enumerate(features.HWCAPS):
            b.store(words, place, call(b, "getauxval", kind))
    if architecture == "riscv64":
        size = _vector_bytes(b, b.load(words, 0))
        bits = b.select(b.op("eq", size, 0), size, b.op("sub", b.op("add", size, size), 1))
        b.store(words, features.RISCV_VECTOR_WORD, bits)
    return [b.load(words, place) for place in range(features.WORDS)]


def _vector_bytes(b: Builder, capabilities: Value) -> Value:
    """Older kernels and emulators do not report V, so then it is tried, with SIGILL caught."""
    for_sure = b.op("ne", b.op("and", capabilities, 1 << ord("v") - ord("a")), 0)
    size, signal = b.variable(b.index(0)), b.index(_SIGILL)
    for _ in b.only_if(for_sure):
        size.set(call(b, _PROBE))
    for _ in b.only_if(b.op("xor", for_sure, True)):
        ours, theirs = zeroed(b, _ACTION_WORDS), zeroed(b, _ACTION_WORDS)
        b.store(ours, 0, cast(b, symbol(b, _SKIP)))
        b.store(ours, _ACTION_FLAGS, b.index(_WITH_CONTEXT))
        lock = symbol(b, _PROBING, WORDS)
        with b.repeat():
            b.break_if(b.op("eq", atomic(b, "xchg", lock, 0, 1), 0))
        libc(b, "sigaction", signal, ours, theirs)
        size.set(call(b, _PROBE))
        libc(b, "sigaction", signal, theirs, ours)
        b.effect("release", lock, b.index(0))
    return size.get()


def _skip() -> Function:
    b = Builder(_SKIP)
    _, _, context = b.parameter(INDEX), b.parameter(INDEX), b.parameter(WORDS)
    b.store(context, _PROGRAM_COUNTER, b.op("add", b.load(context, _PROGRAM_COUNTER), 4))
    return b.function()
