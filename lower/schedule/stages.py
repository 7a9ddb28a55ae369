"""Cuts a chain of contractions and reductions into stages, and those into bands.

A band is a run of the result's outermost axis. Each stage computes, for one band, just the run
of its own result that the next stage reads, halo included.
"""

import itertools
import math
from typing import NamedTuple

from eggfuse.egraph.alternatives import ROW_MAJOR, Layout
from eggfuse.egraph.formula import Read
from eggfuse.egraph.operators import indexing, narrow, reductions, sources, winograd
from eggfuse.egraph.term import Role, Term, in_order, replace, subterms
from eggfuse.extract.plan import Kernel
from eggfuse.lower.schedule.schedule import Setting
from eggfuse.runtime import dims
from eggfuse.runtime.dims import Dim, Symbol

_HEAVY = (Role.REDUCTION, Role.CONTRACTION)
_READ_IMAGES = (*narrow.CONVOLUTIONS, reductions.pool, winograd.to_tiles)


class Stage(NamedTuple):
    body: Term  # reads the stage before it as `source`
    layout: Layout
    source: Term | None

    @property
    def axis(self) -> int:
        """The outermost in memory that has any length."""
        order = self.layout.axes(self.body.ndim)
        return next((axis for axis in order if self.body.shape[axis] != 1), order[0])

    @property
    def stride(self) -> Dim:
        return self.body.type.elements // self.body.shape[self.axis]


class Band(NamedTuple):
    """A stage's kernel for one band, whose result starts at `start` along the stage's axis."""

    stage: Stage
    kernel: Kernel
    start: Dim
    clamps: tuple[tuple[Symbol, Dim], ...]  # the values of symbols that `start` introduces


def split(kernel: Kernel) -> list[Stage] | None:
    """Last stage first. None unless the stages form a simple chain."""
    stages: list[Stage] = []
    body, layout = kernel.body, kernel.layout
    while links := _links(body):
        if len(links) > 1:
            return None
        ((inner, inner_layout),) = links.items()
        source = sources.input_(name=f"stage{len(stages)}", dtype=inner.dtype, shape=inner.shape)
        stages.append(Stage(replace(body, {inner: source}), layout, source))
        body, layout = inner, inner_layout
    return [*stages, Stage(body, layout, None)]


def bands(
    kernel: Kernel, stages: list[Stage], band: Dim, length: int, setting: Setting
) -> list[Band] | None:
    """First stage first. None if some stage needs more than a run of the one before."""
    layouts = dict(zip(kernel.parameters, kernel.layouts, strict=True))
    layouts.update({a.source: b.layout for a, b in itertools.pairwise(stages) if a.source})
    found: list[Band] = []
    start, clamps = band * length, tuple[tuple[Symbol, Dim], ...]()
    for stage, earlier in zip(stages, [*stages[1:], None], strict=True):
        body = indexing.slice_(stage.body, axis=stage.axis, start=start, length=length)
        parameters = tuple(term for term in subterms([body]) if term in layouts)
        part = Kernel(body, parameters, tuple(map(layouts.__getitem__, parameters)), stage.layout)
        found.insert(0, Band(stage, part, start, clamps))
        if earlier is None:
            break
        reads = [
            n
            for n in setting.formula(part).nodes
            if isinstance(n, Read) and n.parameter is stage.source
        ]
        needed = _run([read.index[earlier.axis] for read in reads], dims.symbols(start))
        extent = dims.example(earlier.body.shape[earlier.axis])
        if needed is None or needed[1] >= extent:
            return None
        (start, length), clamps = needed, ()
        if not (dims.at_most(0, start) and dims.at_most(start + length, extent)):
            inside = dims.minimum(dims.maximum(start, 0), extent - length)
            start = dims.symbol(f"start{len(found)}", 0, extent - length)
            clamps = tuple((symbol, inside) for symbol in start.symbols)
    return found


def _run(indices: list[Dim], outer: frozenset[Symbol]) -> tuple[Dim, int] | None:
    """The start and length of what the indices cover, for fixed values of the `outer` symbols."""
    rests = [dims.substitute(index, dict.fromkeys(outer, 0)) for index in indices]
    moving = {index - rest for index, rest in zip(indices, rests, strict=True)}
    if len(moving) != 1 or not dims.symbols(shift := moving.pop()) <= outer:
        return None
    low, high = (
        pick(ends)
        for pick, ends in zip((min, max), zip(*map(dims.interval, rests), strict=True), strict=True)
    )
    return (shift + int(low), int(high - low) + 1) if math.isfinite(high - low) else None


def _links(body: Term) -> dict[Term, Layout]:
    """The outermost terms that must be stored before their reader can run, with good layouts."""
    heaviest: dict[Term, Role] = {}
    for term in subterms([body]):
        own = term.op.role if term.op.role in _HEAVY else Role.SOURCE
        heaviest[term] = max([own, *map(heaviest.__getitem__, term.operands)])
    links: dict[Term, Layout] = {}

    def unlinked(term: Term) -> list[Term]:
        role, rest = term.op.role, []
        for operand in term.operands:
            roles = role, heaviest[operand]
            if all(each in _HEAVY for each in roles) and Role.CONTRACTION in roles:
                inner = _under_views(operand)
                links[inner] = _layout_for(term, inner)
            else:
                rest.append(operand)
        return rest

    in_order([body], unlinked)
    return links


def _under_views(term: Term) -> Term:
    """Padding and windows cost the reader nothing, but would make the writer repeat itself."""
    while term.op in (indexing.pad, indexing.window, indexing.broadcast):
        (term,) = term.operands
    return term


def _layout_for(reader: Term, inner: Term) -> Layout:
    if inner.op is winograd.to_tiles or reader.op is winograd.from_tiles:
        return Layout.of((1, 0, 2), inner.shape)
    if reader.op in _READ_IMAGES and inner.ndim == reader.operands[0].ndim > 2:
        return Layout.of((0, *range(2, inner.ndim), 1), inner.shape)
    return ROW_MAJOR
