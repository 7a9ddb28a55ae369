"""Takes one kernel from its schedule, through loop IR, to encoded packets."""

from dataclasses import dataclass, field

from eggfuse.egraph.term import Term
from eggfuse.extract.plan import Kernel
from eggfuse.lower.devices.scratchpad import direct, listing, operators
from eggfuse.lower.devices.scratchpad.allocation import allocate
from eggfuse.lower.devices.scratchpad.cluster import ON_CHIP, WINDOW_BITS, Cluster
from eggfuse.lower.devices.scratchpad.packing import pack
from eggfuse.lower.devices.scratchpad.rotation import rotate
from eggfuse.lower.devices.scratchpad.selection import select
from eggfuse.lower.devices.scratchpad.transfers import here
from eggfuse.lower.ir.code import Function
from eggfuse.lower.machine import Technique
from eggfuse.lower.schedule import best_schedule
from eggfuse.lower.schedule.schedule import Schedule, Setting
from eggfuse.runtime import dims
from eggfuse.runtime.types import Array


@dataclass(frozen=True)
class DeviceKernel:
    """The program that every core runs. Its buffers are the result, and then `reads`."""

    name: str
    kernel: Kernel
    method: str
    reads: tuple[Term, ...] = field(repr=False)
    function: Function = field(repr=False)  # its loop IR
    words: Array = field(repr=False)
    footprint: tuple[int, ...]  # bytes of the scalar, vector and shared memories
    formula: tuple[str, ...] = field(repr=False)
    nest: tuple[str, ...] = field(repr=False)


def propose(cluster: Cluster, kernel: Kernel, setting: Setting) -> Schedule | str:
    """Or else why the device cannot run it."""
    if kernel.is_fallback:
        return "PyTorch runs it"
    if kernel.is_control:
        return "it decides which kernels run"
    if not all(term.type.is_static for term in kernel.terms) or any(
        isinstance(value, dims.Expr) for term in kernel.terms for value in term.attrs.values()
    ):
        return "its sizes are not known until the call"
    tensors = [*(root for root, _ in kernel.results), *kernel.parameters]
    if max(dims.example(each.type.bytes) for each in tensors) >> WINDOW_BITS:
        return "one of its tensors is too large for the device's addresses"
    if schedule := best_schedule(kernel, setting):
        return schedule
    try:
        reason = operators.unsuitable(cluster, setting.formula(kernel))
    except NotImplementedError:
        return "its elements must be made in turn, as in a scan, a sort or a scatter"
    return reason or "its stages cannot share tiles that fit on the chip"


def _write(signature: direct.DeviceSignature, schedule: Schedule, cores: int) -> None:
    """The cores take the tasks in turn."""
    b, core, tasks = signature.builder, signature.core, dims.example(schedule.tasks)
    for turn in b.range(dims.ceildiv(tasks - core, cores) if tasks != cores else 1):
        signature.task = core if tasks == cores else here(b, turn * cores + core, tasks)
        signature.scratch_bytes = 0
        schedule.emit(signature)
    if schedule.then:
        b.effect("barrier")
        _write(signature, schedule.then, cores)


def compile_kernel(
    cluster: Cluster, name: str, kernel: Kernel, schedule: Schedule, without: frozenset[Technique]
) -> DeviceKernel:
    signature = direct.DeviceSignature(name, cluster)
    _write(signature, schedule, cluster.cores)
    function = signature.builder.function()
    blocks, footprint = select(function, cluster)
    allocate(blocks, cluster, footprint)
    if Technique.SCHEDULING not in without:
        rotate(blocks)
    sizes = tuple(footprint[space] for space in ON_CHIP)
    assert all(size <= room for size, room in zip(sizes, cluster.capacities, strict=True))
    words = listing.encode(cluster, pack(blocks, Technique.SCHEDULING not in without))
    shown = kernel.formula, tuple(schedule.outline())
    return DeviceKernel(
        name, kernel, schedule.method, signature.reads, function, words, sizes, *shown
    )
