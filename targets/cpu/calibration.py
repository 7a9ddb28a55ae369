"""Fits the cost model's rates to the host, by timing a few small programs kernel by kernel."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from eggfuse.egraph import ops
from eggfuse.egraph.graph import Graph
from eggfuse.egraph.operators import sources
from eggfuse.egraph.term import Role, Term, subterms
from eggfuse.extract.choose import extract
from eggfuse.extract.plan import Kernel
from eggfuse.lower.link.stopwatch import Stopwatch
from eggfuse.lower.machine import Machine, Rates
from eggfuse.lower.native import NativeBackend, setting_for
from eggfuse.lower.schedule.schedule import Setting
from eggfuse.rules import BUILTIN
from eggfuse.rules.saturate import saturate
from eggfuse.runtime import dims
from eggfuse.runtime.types import Array, DType

# The rest describe the instruction set rather than this host's speed.
_FITTED = ("hertz", "memory", "l3", "l2", "launch", "barrier")
_STEPS, _NUDGE = 5, 0.1
_ROUNDS, _BLOCK_SECONDS = 5, 0.05
_MOST_BYTES = 256 << 20
_RESTRAINT = 0.3  # a rate that the probes say little about stays near its default


class Sample(NamedTuple):
    kernel: Kernel
    setting: Setting
    seconds: float


def measure(machine: Machine, threads: int) -> list[Sample]:
    timed = []
    random = np.random.default_rng(0)
    for result in _probes(machine, threads):
        given = [term for term in subterms([result]) if term.op.role is Role.SOURCE]
        graph = Graph(tuple(term for term in given if not term.is_constant), (result,))
        setting = setting_for(graph, machine, threads)
        backend = NativeBackend(setting)
        plan = extract(saturate(graph, BUILTIN).alternatives, backend)
        values = {
            x: random.random(tuple(map(dims.example, x.shape)), np.float32) - 0.5 for x in given
        }
        timed.append((plan, setting, Stopwatch(graph, backend.lower(plan), values)))
    for _, (*_, stopwatch) in itertools.product(range(_ROUNDS), timed):
        stopwatch.run(_BLOCK_SECONDS)
    samples: dict[Kernel, Sample] = {}
    for plan, setting, stopwatch in timed:
        for place, seconds in stopwatch.medians().items():
            samples[plan.steps[place].kernel] = Sample(plan.steps[place].kernel, setting, seconds)
    return list(samples.values())


def fit(samples: Sequence[Sample], start: Rates) -> Rates:
    """Least squares on the logarithm of time, by Gauss-Newton steps."""
    # Long kernels are most of a model's time, and the least noisy.
    weights = [2 if sample.seconds > 1e-4 else 1 for sample in samples]

    def scaled(logs: Array) -> Rates:
        changes = zip(_FITTED, np.exp(logs).tolist(), strict=True)
        return dataclasses.replace(
            start, **{name: getattr(start, name) * by for name, by in changes}
        )

    def errors(logs: Array) -> Array:
        found = []
        for kernel, setting, seconds in samples:
            machine = dataclasses.replace(setting.machine, rates=scaled(logs))
            predicted = NativeBackend(dataclasses.replace(setting, machine=machine)).price(kernel)
            found.append(math.log(predicted / max(seconds, 1e-9)))
        return np.concatenate([np.multiply(found, weights), _RESTRAINT * logs[1:]])

    logs = np.zeros(len(_FITTED))
    tried = []
    for _ in range(_STEPS):
        here = errors(logs)
        tried.append((here @ here, logs.tolist()))
        slopes = [(errors(logs + _NUDGE * unit) - here) / _NUDGE for unit in np.eye(len(logs))]
        logs = logs - np.linalg.lstsq(np.transpose(slopes), here)[0].clip(-1, 1)
    return scaled(np.array(min(tried)[1]))


def _probes(machine: Machine, threads: int) -> Iterator[Term]:
    names = map(str, itertools.count())

    def given(*shape: int) -> Term:
        return sources.input_(name=next(names), dtype=DType.float32, shape=shape)

    def weight(*shape: int) -> Term:
        return sources.weight(name=next(names), dtype=DType.float32, shape=shape)

    def block(x: Term, hidden: int) -> Term:
        inner = ops.gelu(x @ weight(dims.example(x.shape[-1]), hidden))
        return ops.layer_norm(x + inner @ weight(hidden, dims.example(x.shape[-1])), x.shape[-1:])

    for rows, width in ((4, 16), (16, 64), (48, 128), (128, 512)):
        yield block(block(given(rows, width), 4 * width), 2 * width)
    # Matrix-vector products read each weight once, from wherever that many bytes live.
    for size in (machine.l3_bytes // 4, min(4 * machine.l3_bytes, _MOST_BYTES)):
        yield block(given(1, 1024), max(size // 8192, 1))
    for size in (
        machine.l2_bytes * threads // 8,
        machine.l3_bytes // 16,
        min(machine.l3_bytes, _MOST_BYTES // 4),
    ):
        rows = max(size // 2048, 1)
        yield given(rows, 512) * given(rows, 512) + 1
    for channels, side in ((64, 56), (192, 14)):
        x = ops.conv2d(given(1, 16, side, side), weight(channels, 16, 1, 1)).relu()
        x = ops.conv2d(x, weight(channels, 1, 3, 3), padding=1, groups=channels).relu()
        yield ops.max_pool2d(ops.conv2d(x, weight(64, channels, 3, 3), padding=1).relu(), 2)
