"""Takes one kernel from its formula, through loop IR, to encoded packets."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from eggfuse.egraph.term import Term, subterms
from eggfuse.extract.plan import Kernel
from eggfuse.lower.devices.scratchpad import direct, listing, operators, pipeline, search
from eggfuse.lower.devices.scratchpad.allocation import allocate
from eggfuse.lower.devices.scratchpad.cluster import ON_CHIP, WINDOW_BITS, Cluster, Technique
from eggfuse.lower.devices.scratchpad.packing import pack
from eggfuse.lower.devices.scratchpad.rotation import rotate
from eggfuse.lower.devices.scratchpad.selection import select
from eggfuse.lower.ir.code import Function
from eggfuse.lower.schedule.addresses import Addresses, in_result_order
from eggfuse.lower.schedule.schedule import Setting
from eggfuse.lower.schedule.signature import Signature
from eggfuse.runtime import dims
from eggfuse.runtime.types import Array


class Proposal(NamedTuple):
    cycles: float
    traffic: float  # bytes to and from main memory
    method: str
    write: Callable[[Signature], None]
    outline: Callable[[], Sequence[str]]  # the nest, as indented lines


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


def propose(
    cluster: Cluster, kernel: Kernel, setting: Setting, without: frozenset[Technique]
) -> Proposal | str:
    """Or else why the device cannot run it."""
    if kernel.is_fallback:
        return "PyTorch runs it"
    if kernel.is_control:
        return "it decides which kernels run"
    if not all(term.type.is_static for term in subterms([kernel.body])) or any(
        isinstance(value, dims.Expr) for t in subterms([kernel.body]) for value in t.attrs.values()
    ):
        return "its sizes are not known until the call"
    tensors = [dims.example(each.type.bytes) for each in (kernel.body, *kernel.parameters)]
    if max(tensors) >> WINDOW_BITS:
        return "one of its tensors is too large for the device's addresses"
    try:
        formula = setting.formula(kernel)
    except NotImplementedError:
        return "its elements must be made in turn, as in a scan, a sort or a scatter"
    if reason := operators.unsuitable(cluster, formula):
        return reason
    chosen = None if Technique.TILING in without else search.best(cluster, formula, kernel, without)
    if chosen is None:  # or no tile fits; this is so slow that smaller kernels are then preferred
        order = in_result_order(formula, kernel)
        addresses = Addresses(formula, kernel, order)
        return Proposal(
            direct.cycles(cluster, addresses, order),
            sum(tensors),
            "scalar loops over main memory",
            lambda signature: direct.write(signature, addresses, order, cluster.cores),
            lambda: direct.outline_of(addresses, order, cluster.cores),
        )
    cycles, traffic, tiling, estimator = chosen
    return Proposal(
        cycles,
        traffic,
        str(tiling),
        lambda each: pipeline.write(each, tiling, estimator),
        tiling.outline,
    )


def compile_kernel(
    cluster: Cluster, name: str, kernel: Kernel, proposal: Proposal, without: frozenset[Technique]
) -> DeviceKernel:
    signature = direct.DeviceSignature(name, cluster.cores)
    proposal.write(signature)
    function = signature.builder.function()
    blocks, footprint = select(function, cluster)
    allocate(blocks, cluster, footprint)
    if Technique.SCHEDULING not in without:
        rotate(blocks)
    sizes = tuple(footprint[space] for space in ON_CHIP)
    assert all(size <= room for size, room in zip(sizes, cluster.capacities, strict=True))
    words = listing.encode(cluster, pack(blocks, Technique.SCHEDULING not in without))
    shown = kernel.formula, tuple(proposal.outline())
    return DeviceKernel(
        name, kernel, proposal.method, signature.reads, function, words, sizes, *shown
    )
