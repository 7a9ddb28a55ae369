"""Nests for a compound operator, such as attention."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from eggfuse.egraph.alternatives import Scheduling
from eggfuse.egraph.operators import contractions, indexing
from eggfuse.egraph.term import Role, Term, subterms
from eggfuse.extract.holding import at_large
from eggfuse.lower.schedule.nests.candidates import (
    CHUNKS,
    LEAST_MASKED,
    MASKED_CHUNK,
    MASKED_TILE,
    SMALL_CHUNK,
    SMALL_TILE,
    Candidates,
    tiled,
)
from eggfuse.lower.schedule.nests.stages import HEAVY
from eggfuse.lower.schedule.nests.tiling import Hoisting, Nest, Parallel
from eggfuse.rules.algebra.axes import along
from eggfuse.runtime import dims

_LEAST_COUNTED = 96  # the same, for a mask that reads no tensor
_TILE_VECTORS = 4
_PLAIN_TILE = 192
_PACKING_TILES = 0.15  # what packing the factors takes, as a share of one tile


def of_a_compound(on: Candidates, few_rows: bool) -> Iterator[Nest]:
    """The rows of its largest stage share their operands, and its other axes share none."""
    (axes, members_of, chunkable, rows), machine = on.linked, on.setting.machine
    outer = [tiled(axis, 1, at) for at, axis in enumerate(x for x in axes if x is not rows)]
    *_, columns = on.anchor.shape
    itemsize = on.anchor.dtype.size
    row = dims.example(columns) * itemsize
    if rows is None:
        yield on.nest(outer, row)
        return
    if few_rows:
        for length in dict.fromkeys((1, math.gcd(*(factor for _, factor in dims.terms(rows[0]))))):
            yield on.nest([*outer, tiled(rows, length, len(outer))], row * length)
        return

    def of_tiles(length: int, chunk: int = 0, in_runs: bool = False) -> Iterator[Nest]:
        parallel = [*outer, tiled(rows, length, len(outer))]
        *_, transposed = on.layouts(parallel, members_of)
        hoisting = _hoisting(on, parallel)
        if not chunk:
            yield replace(on.nest(parallel, row * length, None, transposed), hoisting=hoisting)
        for extent, members in chunkable if chunk else ():
            for chunked in on.chunked(parallel, extent, members, chunk, in_runs):
                nest = on.nest(parallel, length * min(chunk * itemsize, row), chunked, transposed)
                yield nest if chunked.groups > 1 else replace(nest, hoisting=hoisting)

    tile = _TILE_VECTORS * machine.lanes(on.anchor.dtype)
    if Scheduling.SKIP in on.kernel.allows and _may_be_masked(on):
        yield from of_tiles(MASKED_TILE, MASKED_CHUNK, True)
    read = sum(dims.example(x.type.bytes) for x in on.kernel.parameters)
    tasks = math.prod(dims.example(each.tiles.extent) for each in outer)
    if min(read / tasks, 2 * row * SMALL_TILE) > on.cache:
        yield from of_tiles(CHUNKS[0], CHUNKS[0])
    if isinstance(columns, int) and columns > CHUNKS[0] * 2:
        yield from of_tiles(SMALL_TILE, SMALL_CHUNK)
    yield from of_tiles(tile)
    if dims.example(rows[0]) >= CHUNKS[0] and _reads_a_mask(on):
        # It lies along the columns, so a transposed tile would have to gather it.
        parallel = [*outer, tiled(rows, _PLAIN_TILE, len(outer))]
        for extent, members in chunkable:
            for chunked in on.chunked(parallel, extent, members, CHUNKS[0], False):
                yield on.nest(parallel, _PLAIN_TILE * CHUNKS[0] * itemsize, chunked)


def _reads_a_mask(on: Candidates) -> bool:
    """Whether an operand has rows, and as many columns as the largest stage."""
    shapes = (x.shape for x in on.kernel.parameters if x.ndim > 1)
    return any(shape[-1] == on.anchor.shape[-1] and shape[-2] != 1 for shape in shapes)


def _hoisting(on: Candidates, parallel: Sequence[Parallel]) -> Hoisting | None:
    """A view's rows may lie far apart, and crowd into a few cache sets."""
    *outer, last = parallel
    factors, size = dict[Term, list[int | None]](), 0
    for *_, value, product in (*on.inner, *on.last):
        if product and product.op is contractions.matmul and product.shape == value.shape:
            owns = (on.linked.members_of[each.axes[0]].get(value, []) for each in outer)
            axes = [(along(product, own[0]) or [None])[-1] if own else None for own in owns]
            factor = product.operands[1]
            if factor.op is indexing.permute and factor.operands[0].mT is factor:
                factor = factor.operands[0]
            size += dims.example(dims.product(factor.shape[-2:])) * factor.dtype.size
            if factor.operands and not factor.is_constant:
                factors[factor] = axes
    count, threads = dims.example(last.tiles.count), on.setting.threads
    if not factors or count < 2 or size > on.cache:
        return None
    tasks = math.prod(dims.example(each.tiles.extent) for each in outer)

    def elapsed(shares: int) -> float:
        return math.ceil(tasks * shares / threads) * (math.ceil(count / shares) + _PACKING_TILES)

    return Hoisting(factors, min((1, threads, 2 * threads), key=elapsed))


def _may_be_masked(on: Candidates) -> bool:
    """Whether a term that is as large as the largest stage, and is no product, goes into it."""
    face, light = on.anchor.shape[-2:], set[Term]()
    terms = subterms([on.anchor])
    for term in terms:
        if term.op.role not in HEAVY and light.issuperset(term.operands):
            light.add(term)
    masks = [
        x
        for each in terms
        if each not in light and each.op.role not in HEAVY
        for x in each.operands
        if x in light and x.shape[-2:] == face
    ]
    reads = any(x.op.role is Role.SOURCE for x in subterms(masks))
    return bool(masks) and at_large(face[1]) >= (LEAST_MASKED if reads else _LEAST_COUNTED)
