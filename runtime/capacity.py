"""Sizes that a call measures from its data, and the room that is laid out for them.

Memory is laid out before a call, for a capacity of each such size. A step that measures a larger
one stops the call, which has changed nothing by then and can be made again with more room.
"""

import functools
from collections.abc import Callable, Iterable, Sequence

from eggfuse.runtime import dims
from eggfuse.runtime.dims import Atom, Compound, Dim, Symbol

MARK = "?"  # the names of such sizes begin with it, and no others do


def is_measured(size: Symbol) -> bool:
    return size.name.startswith(MARK)


def measured_in(*sizes: Dim) -> set[Symbol]:
    return {each for size in sizes for each in dims.symbols(size) if is_measured(each)}


def with_bounds(sizes: Iterable[Symbol]) -> list[Symbol]:
    """These, and those that bound the measured ones, each after what bounds it."""
    found: dict[Symbol, None] = {}

    def add(size: Symbol) -> None:
        if size not in found:
            bound = size.last if is_measured(size) and size.last is not None else 0
            for each in sorted(dims.symbols(bound)):
                add(each)
            found[size] = None

    for size in sizes:
        add(size)
    return list(found)


def capacity_of(size: Symbol) -> Symbol:
    (symbol,) = dims.symbol(f"room for {size.name}", 1, None, 1).symbols
    return symbol


def limited(size: Symbol, limit: Dim) -> Dim:
    """Its capacity, if none is to exceed `limit`. It is never 0, so a clamped index is in range."""
    most = limit if size.last is None else dims.minimum(room(size.last), limit)
    return dims.maximum(most, max(int(size.low), 1))


@functools.lru_cache(maxsize=1 << 14)
def room(dim: Dim) -> Dim:
    """The most that it can be, in terms of capacities."""
    return extremes(dim, lambda size: (int(size.low), dims.of(capacity_of(size))))[1]


def extremes(dim: Dim, span_of: Callable[[Symbol], tuple[Dim, Dim]]) -> tuple[Dim, Dim]:
    """The least and the most that it can be, given those of each measured size."""
    if not measured_in(dim):
        return dim, dim
    lows, highs = [], []
    for monomial, factor in dims.terms(dim):
        span: tuple[Dim, Dim] = factor, factor
        for atom in monomial:
            span = _span([a * b for a in span for b in _of_atom(atom, span_of)])
        lows.append(span[0])
        highs.append(span[1])
    return dims.total(lows), dims.total(highs)


def _of_atom(atom: Atom, span_of: Callable[[Symbol], tuple[Dim, Dim]]) -> tuple[Dim, Dim]:
    if not measured_in(dims.of(atom)):
        return dims.of(atom), dims.of(atom)
    if isinstance(atom, Symbol):
        return span_of(atom)
    assert isinstance(atom, Compound)
    left, right = extremes(atom.left, span_of), extremes(atom.right, span_of)
    if atom.combine is dims.minimum:
        return dims.minimum(left[0], right[0]), dims.minimum(left[1], right[1])
    if atom.combine is dims.mod:
        return 0, right[1]
    return _span([a // dims.maximum(b, 1) for a in left for b in right])


def _span(values: Sequence[Dim]) -> tuple[Dim, Dim]:
    distinct = dict.fromkeys(values)
    return functools.reduce(dims.minimum, distinct), functools.reduce(dims.maximum, distinct)
