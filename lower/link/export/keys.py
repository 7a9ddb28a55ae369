"""Gives each run of an exported model the key of its random numbers, as `runtime/keys.py` does."""

from eggfuse.lower.ir.builder import Builder
from eggfuse.lower.ir.code import INDEX, Function, Value
from eggfuse.lower.link.export.linkage import symbol
from eggfuse.lower.link.thread_pool import WORDS, atomic, libc, peek
from eggfuse.runtime.types import DType

RECORD = "random_keys"
_SEED, _CALLS, _IS_SEEDED = range(3)
RECORD_BYTES = 8 * (_IS_SEEDED + 1)


def take(b: Builder) -> Value:
    """Until there is a seed, each run asks the system for one, so that forks differ too."""
    record, key = symbol(b, RECORD, WORDS), b.local(DType.int64, 2)
    is_seeded = peek(b, record, _IS_SEEDED)
    b.store(key, 0, peek(b, record, _SEED))
    b.store(key, 1, atomic(b, "add", record, _CALLS, 1))
    for _ in b.only_if(b.op("eq", is_seeded, 0)):
        for _ in b.only_if(b.op("ne", libc(b, "getentropy", key, b.index(8)), 0)):
            b.store(key, 0, libc(b, "getpid"))
    return key


def seed(name: str) -> Function:
    b = Builder(f"{name}_seed")
    given, record = b.parameter(INDEX), symbol(b, RECORD, WORDS)
    for field, value in ((_SEED, given), (_CALLS, b.index(0)), (_IS_SEEDED, b.index(1))):
        b.effect("release", b.offset(record, field), value)
    return b.function()
