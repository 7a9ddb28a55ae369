"""The records that Python and native code share. Every field is a 64-bit word.

Saved models hold code that reads them. A field may be added at the end of a job, but none may move.
"""

import enum

from eggfuse.runtime.errors import OptionError

VERSION = 1

RUN = "eggfuse_run"  # (job, pool) -> the index of the step that failed, or -1
WORKER = "eggfuse_worker"  # (worker record), a thread's start routine

# Steps on (condition, status) that return the status if, or unless, the condition holds.
JUMP_IF, JUMP_UNLESS = "eggfuse_jump_if", "eggfuse_jump_unless"
JUMP = 2**32  # a status of JUMP + n goes on n steps from this one, within its job; 1 is a failure

# A step on (size, capacity, count) that gives the size its value, and fails if there is no room.
MEASURE = "eggfuse_measure"
ASK = -1  # as a count of tasks: the step's function returns that, if it is given this for a task

CACHE_LINE = 64
WORDS_PER_LINE = CACHE_LINE // 8
MAX_THREADS = 256


class StepField(enum.IntEnum):
    FUNCTION = 0  # (slots, arguments, task, scratch) -> nonzero to stop the run
    TASKS = 1
    ARGUMENTS = 2  # the function's indices into the job's slots


class Job(enum.IntEnum):
    STEPS = 0
    COUNT = 1
    SLOTS = 2  # buffer addresses, then sizes
    COUNTERS = 3  # a row of finished tasks, then a row of claimed tasks for each thread
    COUNTER_ROW = 4
    SCRATCH = 5
    SCRATCH_BYTES = 6
    THREADS = 7
    CLOCK = 8  # null, or room for a timespec before the first step and after each


class Pool(enum.IntEnum):
    """Fields that different threads write lie on different cache lines."""

    TAKEN = 0
    GENERATION = WORDS_PER_LINE
    JOB = WORDS_PER_LINE + 1
    CALLERS_CPU = WORDS_PER_LINE + 2
    WORK = WORDS_PER_LINE + 3  # (job, thread), which does a thread's share of the job
    INSIDE = 2 * WORDS_PER_LINE
    WORKERS = 3 * WORDS_PER_LINE


class Worker(enum.IntEnum):
    POOL = 0
    THREAD = 1
    ASLEEP = 2
    SEMAPHORE = 3


WORKER_WORDS = 2 * WORDS_PER_LINE
POOL_WORDS = Pool.WORKERS + MAX_THREADS * WORKER_WORDS


def check_threads(threads: object) -> int:
    if type(threads) is not int or not 1 <= threads <= MAX_THREADS:
        raise OptionError(
            f"threads must be a whole number from 1 to {MAX_THREADS}, not {threads!r}"
        )
    return threads
