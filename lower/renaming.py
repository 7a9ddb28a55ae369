"""Kernels that differ only in the names of their measured sizes are one, as experts' are."""

from collections.abc import Mapping

from eggfuse.egraph.measuring import renamed
from eggfuse.extract.plan import Kernel
from eggfuse.runtime import capacity, dims
from eggfuse.runtime.dims import Dim, Symbol


def canonical(kernel: Kernel) -> tuple[Kernel, dict[Symbol, Dim]]:
    """Also what each of its new sizes stands for."""
    own = [each for each in kernel.sizes if capacity.is_measured(each)]
    if not own:
        return kernel, {}
    names: dict[Symbol, Dim] = {}
    for size in filter(capacity.is_measured, capacity.with_bounds(own)):
        last = None if size.last is None else dims.substitute(size.last, names)
        names[size] = dims.symbol(f"{capacity.MARK}{len(names)}", size.low, last, size.example)
    meant: dict[Symbol, Dim] = {
        new: dims.of(old) for old, each in names.items() for new in dims.symbols(each)
    }
    return with_sizes(kernel, names), meant


def with_sizes(kernel: Kernel, sizes: Mapping[Symbol, Dim]) -> Kernel:
    bodies = [body for body, _ in kernel.results]
    body, *others = renamed([*bodies, *kernel.parameters], sizes)
    more = tuple(zip(others, (layout for _, layout in kernel.more), strict=False))
    return kernel._replace(body=body, more=more, parameters=tuple(others[len(more) :]))
