"""How the benchmarks measure: errors, times on a noisy machine, and peak memory."""

import contextlib
import ctypes
import gc
import math
import re
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

ERROR_LIMIT = 1e-4
PAUSE_SECONDS = 0.3  # long enough for every contender's spinning threads to go to sleep


def error(got: object, want: torch.Tensor) -> float:
    """The largest difference, as a share of the largest output. Infinite if either is unsound."""
    result = torch.as_tensor(got)
    if result.shape != want.shape:
        return math.inf
    share = float((result.double() - want.double()).abs().max() / want.abs().max())
    return math.inf if math.isnan(share) else share


def median_seconds(
    contenders: Mapping[str, Callable[[], object]], rounds: int = 7, block_seconds: float = 0.3
) -> dict[str, float]:
    """Times short blocks of each contender in turn, so that they all meet the same noise."""
    blocks: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            time.sleep(PAUSE_SECONDS)
            blocks[name].append(_block(call, block_seconds))
    return {name: statistics.median(medians) for name, medians in blocks.items()}


def _block(call: Callable[[], object], seconds: float) -> float:
    call()  # wakes its threads, and refills the caches that the last contender used
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


@dataclass
class Usage:
    seconds: float = 0.0
    peak_bytes: int = 0  # resident, above what the process held at the start


@contextlib.contextmanager
def usage() -> Iterator[Usage]:
    """The time and memory that a block takes, filled in when it ends."""
    # Resets the high-water mark. Where that is refused, an earlier peak can only overstate ours.
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
    used, before, start = Usage(), _status_bytes("VmRSS"), time.perf_counter()
    yield used
    used.seconds = time.perf_counter() - start
    used.peak_bytes = _status_bytes("VmHWM") - before


def release_free_memory() -> None:
    """Or a block could reuse memory that is resident though freed, and seem to take none."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _status_bytes(field: str) -> int:
    (kilobytes,) = re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(kilobytes) << 10


def processor() -> str:
    import llvmlite.binding as llvm

    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return " ".join([*names[:1], f"({llvm.get_host_cpu_name()})"])


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A table of figures, each row under the name in its first cell."""
    alignment = ["---", *["--:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, alignment, *rows))
