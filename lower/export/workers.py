"""Starts an exported model's worker threads. All the models in a program share one pool."""

from eggfuse.lower.builder import Builder
from eggfuse.lower.export.linkage import call, cast, symbol
from eggfuse.lower.ir import INDEX, Function, Type, Value
from eggfuse.lower.scheduler import BYTES, MASK_WORDS, WORDS, atomic, libc, peek
from eggfuse.runtime import abi
from eggfuse.runtime.types import DType

POOL = f"eggfuse_pool_{abi.VERSION}"
LIMIT = "thread_limit"  # a word, which is 0 until it is set or the cores have been counted

# These words follow the pool's record. A fork's child clears all but the last.
_STARTED, _STARTING, _WATCHES_FORKS = range(abi.POOL_WORDS, abi.POOL_WORDS + 3)
POOL_BYTES = 8 * (_WATCHES_FORKS + 1)

_START, _FORGET = "start_workers", "forget_workers"


def start(b: Builder, most: Value, worker: str) -> Value:
    """How many threads a job may use. Those that the pool lacks start in the routine `worker`."""
    return call(b, _START, most, symbol(b, worker))


def functions() -> list[Function]:
    return [_start(), _forget()]


def _start() -> Function:
    b = Builder(_START)
    most, routine = b.parameter(INDEX), b.parameter(BYTES)
    pool, limit = symbol(b, POOL, WORDS), symbol(b, LIMIT, WORDS)
    for _ in b.only_if(b.op("eq", peek(b, limit, 0), 0)):
        b.effect("release", limit, _cores(b))
    allowed = peek(b, limit, 0)
    threads = b.select(b.op("lt", allowed, most), allowed, most)
    for _ in b.only_if(b.op("lt", b.op("add", peek(b, pool, _STARTED), 1), threads)):
        # A call need not wait for another to start them: it does the absent threads' tasks.
        for _ in b.only_if(b.op("eq", atomic(b, "xchg", pool, _STARTING, 1), 0)):
            for _ in b.only_if(b.op("eq", atomic(b, "xchg", pool, _WATCHES_FORKS, 1), 0)):
                libc(b, "pthread_atfork", b.index(0), b.index(0), symbol(b, _FORGET))
            started, end = (b.name(x, 0, None) for x in (peek(b, pool, _STARTED), threads))
            with b.loop(started + 1, end) as thread:
                record = b.offset(pool, thread * abi.WORKER_WORDS + abi.Pool.WORKERS)
                b.store(record, abi.Worker.POOL, cast(b, pool))
                b.store(record, abi.Worker.THREAD, b.index(thread))
                libc(b, "sem_init", b.offset(record, abi.Worker.SEMAPHORE), b.index(0), b.index(0))
                libc(b, "pthread_create", b.local(DType.int64), b.index(0), routine, record)
                b.effect("release", b.offset(pool, _STARTED), b.index(thread))
            b.effect("release", b.offset(pool, _STARTING), b.index(0))
    b.effect("return", threads)
    return b.function()


def _cores(b: Builder) -> Value:
    mask, count = b.local(DType.int64, MASK_WORDS), b.variable(b.index(0))
    arguments = b.constant(0, DType.int32), b.index(8 * MASK_WORDS), mask
    for _ in b.only_if(b.op("eq", libc(b, "sched_getaffinity", *arguments), 0)):
        for cpu in b.range(64 * MASK_WORDS):
            bits = b.op("shift_right", b.load(mask, cpu // 64), b.index(cpu % 64))
            count.set(b.op("add", count.get(), b.op("and", bits, 1)))
    return b.select(b.op("eq", count.get(), 0), abi.MAX_THREADS, count.get())


def _forget() -> Function:
    b = Builder(_FORGET)
    for word in b.range(_WATCHES_FORKS):
        b.store(symbol(b, POOL, WORDS), word, b.index(0))
    return b.function()


def set_threads(name: str) -> Function:
    b = Builder(f"{name}_set_threads")
    threads = b.convert(b.parameter(Type(DType.int32)), DType.int64)
    b.effect("release", symbol(b, LIMIT, WORDS), b.select(b.op("lt", threads, 0), 0, threads))
    return b.function()
