"""Starts an exported model's worker threads. All the models in a program share one pool."""

import contextlib
from collections.abc import Iterator

from eggfuse.lower.ir.builder import Builder
from eggfuse.lower.ir.code import INDEX, Function, Type, Value
from eggfuse.lower.link.export.linkage import call, cast, symbol, zeroed
from eggfuse.lower.link.thread_pool import BYTES, MASK_WORDS, WORDS, atomic, libc, peek
from eggfuse.runtime import abi
from eggfuse.runtime.dims import Dim
from eggfuse.runtime.types import DType

POOL = f"eggfuse_pool_{abi.VERSION}"
LIMIT = "thread_limit"  # a word, which is 0 until it is set or the cores have been counted

# These words follow the pool's record. A fork's child clears all but the last.
_STARTED, _STARTING, _WATCHES_FORKS = range(abi.POOL_WORDS, abi.POOL_WORDS + 3)
POOL_BYTES = 8 * (_WATCHES_FORKS + 1)

_START, _FORGET, _ALLOWED = "start_workers", "forget_workers", "allowed_cores"
_OPENMP = ("omp_get_num_places", "omp_get_place_num_procs", "omp_get_place_proc_ids")
_CPUS = 64 * MASK_WORDS
_INT = DType.int32


def start(b: Builder, most: Value, worker: str) -> Value:
    """How many threads a job may use. Those that the pool lacks start in the routine `worker`."""
    return call(b, _START, most, symbol(b, worker))


def functions() -> list[Function]:
    return [_start(), _allowed(), _forget()]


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
            with _unpinned(b), b.loop(started + 1, end) as thread:
                record = b.offset(pool, thread * abi.WORKER_WORDS + abi.Pool.WORKERS)
                b.store(record, abi.Worker.POOL, cast(b, pool))
                b.store(record, abi.Worker.THREAD, b.index(thread))
                libc(b, "sem_init", b.offset(record, abi.Worker.SEMAPHORE), b.index(0), b.index(0))
                libc(b, "pthread_create", b.local(DType.int64), b.index(0), routine, record)
                b.effect("release", b.offset(pool, _STARTED), b.index(thread))
            b.effect("release", b.offset(pool, _STARTING), b.index(0))
    b.effect("return", threads)
    return b.function()


def _affinity(b: Builder, function: str, mask: Value) -> Value:
    """Gets or sets this thread's mask, and tells whether that worked."""
    return b.op("eq", libc(b, function, b.constant(0, _INT), b.index(8 * MASK_WORDS), mask), 0)


@contextlib.contextmanager
def _unpinned(b: Builder) -> Iterator[None]:
    """New threads inherit the mask of the one that starts them."""
    own, wider = b.local(DType.int64, MASK_WORDS), b.local(DType.int64, MASK_WORDS)
    known = b.op(
        "and", _affinity(b, "sched_getaffinity", own), b.op("eq", call(b, _ALLOWED, wider), 0)
    )
    for _ in b.only_if(known):
        _affinity(b, "sched_setaffinity", wider)
    yield
    for _ in b.only_if(known):
        _affinity(b, "sched_setaffinity", own)


def _allowed() -> Function:
    """Fills in this thread's mask, or all OpenMP's places if it is bound to one. 1 is a failure."""
    b = Builder(_ALLOWED)
    mask = b.parameter(WORDS)
    for _ in b.only_if(b.op("xor", _affinity(b, "sched_getaffinity", mask), True)):
        b.effect("return", b.index(1))
    count, size, members = (b.pure("weak_symbol", BYTES, detail=name) for name in _OPENMP)
    for function in (count, size, members):
        for _ in b.only_if(b.op("eq", cast(b, function), 0)):
            b.effect("return", b.index(0))

    def ask(function: Value, *arguments: Value) -> Dim:
        answer = b.ordered("call_address", Type(_INT), function, *arguments)
        return b.name(b.convert(answer, DType.int64), 0, None)

    cpus, every = b.local(_INT, _CPUS), zeroed(b, MASK_WORDS)
    is_bound = b.variable(b.constant(False, DType.bool))
    for number in b.range(ask(count)):
        place, bits = b.convert(b.index(number), _INT), zeroed(b, MASK_WORDS)
        length = ask(size, place)
        for _ in b.only_if(b.holds(_CPUS - length)):
            ask(members, place, cpus)
            for at in b.range(length):
                cpu = b.op("and", b.convert(b.load(cpus, at), DType.int64), _CPUS - 1)
                word = b.name(b.op("shift_right", cpu, 6), 0, MASK_WORDS - 1)
                bit = b.op("shift_left", 1, b.op("and", cpu, 63))
                for each in (bits, every):
                    b.store(each, word, b.op("or", b.load(each, word), bit))
        differs = b.variable(b.index(0))
        for word in b.range(MASK_WORDS):
            differs.set(
                b.op("or", differs.get(), b.op("xor", b.load(bits, word), b.load(mask, word)))
            )
        is_bound.set(b.op("or", is_bound.get(), b.op("eq", differs.get(), 0)))
    for _ in b.only_if(is_bound.get()):
        for word in b.range(MASK_WORDS):
            b.store(mask, word, b.load(every, word))
    return b.function()


def _cores(b: Builder) -> Value:
    mask, count = b.local(DType.int64, MASK_WORDS), b.variable(b.index(0))
    for _ in b.only_if(b.op("eq", call(b, _ALLOWED, mask), 0)):
        for cpu in b.range(_CPUS):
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
