"""A cluster as the scheduler sees it: its cores and memories, and the generator of one stage.

A nest deals its tiles to the cores, and keeps each core's buffers in a share of the shared memory.
"""

import dataclasses
import functools
import math

from eggfuse.extract.plan import Kernel, Room
from eggfuse.lower.devices.scratchpad import direct, operators, pipeline, search
from eggfuse.lower.devices.scratchpad.cluster import WORD, Cluster, Port
from eggfuse.lower.machine import Machine, Rates, Technique
from eggfuse.lower.schedule.addresses import Addresses, in_result_order
from eggfuse.lower.schedule.evaluator import is_product
from eggfuse.lower.schedule.schedule import Schedule, Setting
from eggfuse.runtime import dims

_CACHED = 1 << 16  # a smaller tensor takes less time to move than stages take to start
_CHEAP = 1 << 23
_TASK_CYCLES = 30


def setting_of(cluster: Cluster, without: frozenset[Technique]) -> Setting:
    """No cache moves anything. Each stage prices its own transfers, so the rates charge nothing."""
    rates = Rates(cluster.hertz, l2=math.inf, l3=math.inf, memory=math.inf)
    rates = dataclasses.replace(rates, launch=0, barrier=cluster.barrier_cycles, task=_TASK_CYCLES)
    scratch = 0 if Technique.TILING in without else cluster.scratch_bytes
    sizes = cluster.lanes * WORD, cluster.registers, 0, max(scratch, 1), 0
    generator = functools.partial(_propose, cluster, _one_core(cluster))
    machine = Machine("", "", "", *sizes, rates, without)
    return Setting(machine, cluster.cores, 0, [generator], Room(_CACHED, _CHEAP), scratch)


def _one_core(cluster: Cluster) -> Cluster:
    """What a stage has to itself, while every other core runs the same stage."""

    def shared(port: Port) -> Port:
        return port._replace(bytes_a_cycle=port.bytes_a_cycle / cluster.cores)

    ports = {"main_port": shared(cluster.main_port), "shared_port": shared(cluster.shared_port)}
    return dataclasses.replace(cluster, cores=1, shared_bytes=0, **ports)  # type: ignore[arg-type]


def _propose(whole: Cluster, core: Cluster, kernel: Kernel, setting: Setting) -> Schedule | None:
    is_stage, without = bool(kernel.in_scratch), setting.machine.without
    cluster, formula = core if is_stage else whole, setting.formula(kernel)
    if not kernel.body.type.is_static or operators.unsuitable(cluster, formula):
        return None
    chosen = None if Technique.TILING in without else search.best(cluster, formula, kernel, without)
    if chosen:
        cycles, traffic, tiling, estimator = chosen
        emit = functools.partial(pipeline.write, tiling=tiling, estimator=estimator)
        is_pass = not any(map(is_product, tiling.arrangement.reductions))
        found = Schedule(cycles, str(tiling), cluster.cores, emit, tiling.outline)
        return found._replace(is_pass=is_pass, traffic=traffic)
    if is_stage:
        return None
    # No tile fits. This is so slow that smaller kernels are then preferred.
    order = in_result_order(formula, kernel)
    addresses = Addresses(formula, kernel, order)
    return Schedule(
        direct.cycles(cluster, addresses, order),
        "scalar loops over main memory",
        cluster.cores,
        lambda signature: direct.write(signature, addresses, order, cluster.cores),
        lambda: direct.outline_of(addresses, order, cluster.cores),
        traffic=sum(dims.example(x.type.bytes) for x in (kernel.body, *kernel.parameters)),
    )
