"""A nest's price, from those of its stages, and its outline."""

import functools
import math
from collections.abc import Iterator, Sequence

from eggfuse.egraph.formula import Read, extent
from eggfuse.egraph.term import Role, Term, subterms
from eggfuse.extract.holding import at_large
from eggfuse.lower.schedule import outline
from eggfuse.lower.schedule.nests import bounds, memory
from eggfuse.lower.schedule.nests.pieces import Piece, Tiles
from eggfuse.lower.schedule.nests.tiling import Nest, Phase, Tile
from eggfuse.lower.schedule.nests.writer import Writer
from eggfuse.lower.schedule.schedule import Schedule, overlapped
from eggfuse.runtime import dims
from eggfuse.runtime.dims import Dim

# A pass over a tile of a few L1s hides its loads and stores behind its arithmetic, and takes about
# this share of what the same loops do as a kernel.
_SMALL_L1S, _SMALL_PASS = 6, 0.6
_TYPICAL = 4096  # the length of a masked axis that has no fixed one


def _repeats(axis: Tiles, piece: Piece, every: bool) -> float:
    """Without `every` piece, whole tiles stand for the last one too."""
    return piece.repeats if every else dims.example(axis.extent) / dims.example(piece.run.length)


def _left(nest: Nest, as_band: bool) -> float:
    """The share of chunks that a mask is taken to leave, since no price may read a weight.

    The price is for a causal one. Nests are compared on a band, which suits both well enough.
    """
    assert nest.chunked
    finest, size = (
        nest.runs.granules if nest.runs else nest.chunked.tiles,
        nest.chunked.tiles.extent,
    )
    edge = finest.length + sum(each.tiles.length for each in nest.parallel[-1:])
    if not as_band:
        return min(0.5 + edge / 2 / dims.example(size), 1)
    return min(0.1 + edge / min(at_large(size), max(dims.example(size), _TYPICAL)), 1)


def _phases(
    nest: Nest, tiles: Sequence[Tile], every: bool, as_band: bool
) -> Iterator[tuple[Phase, float]]:
    """Each, with how often it runs."""
    yield nest.packing, dims.example(dims.product(nest.tasks))
    for tile in tiles if every else tiles[:1]:
        count: float = math.prod(dims.example(size) for size in nest.grid[:-1])
        count *= _repeats(nest.parallel[-1].tiles, tile.piece, every) if tile.piece else 1
        yield tile.before, count * nest.groups
        left = _left(nest, as_band) if tile.follows_pattern else 1
        for piece, phase in tile.chunks if every else tile.chunks[:1]:
            chunks = count * _repeats(nest.axes[-1], piece, every and not nest.runs)
            yield phase, chunks * left
        for gate in tile.gates[:1]:
            chunks = count * dims.example(nest.axes[-1].count)
            yield from zip(gate.verdicts, (chunks, chunks, chunks * (1 - left)), strict=False)
            if nest.runs and gate.verdicts:
                yield gate.verdicts[0], chunks * left * nest.runs.most
        if tile.merge:
            yield tile.merge, count * nest.groups
        yield tile.after, count


def scratch(nest: Nest, tiles: Sequence[Tile]) -> Dim:
    """The bytes that one thread's buffers take."""
    sizes = [
        memory.offsets(nest, phase, totals)[1] + size
        for tile in tiles
        for totals, size in [memory.lasting(nest, tile.before)]
        for phase in (tile.after, *(chunk.phase for chunk in tile.chunks))
    ]
    return functools.reduce(dims.maximum, sizes) + memory.lasting(nest, nest.packing)[1]


def _bytes_read(nest: Nest, phase: Phase, operands: Sequence[Term]) -> float:
    formulas = (
        nest.setting.formula(part.kernel)
        for part in phase.parts
        if part.kernel.body.op.role is not Role.WHOLE
    )
    return sum(
        min(
            dims.example(dims.product(map(extent, node.free))) * node.dtype.size,
            dims.example(node.parameter.type.bytes),
        )
        for formula in formulas
        for node in formula.nodes
        if isinstance(node, Read) and node.parameter in operands
    )


def cycles(nest: Nest, tiles: Sequence[Tile], every: bool, as_band: bool = False) -> float:
    kernel, setting, rates = nest.kernel, nest.outer, nest.outer.machine.rates
    phases = list(_phases(nest, tiles, every, as_band))
    passing = _SMALL_PASS if nest.live <= _SMALL_L1S * setting.machine.l1_bytes else 1
    work = sum(
        count * part.schedule.cycles * (passing if part.schedule.is_pass else 1)
        for phase, count in phases
        for part in phase.parts
    )
    operands = [x for x in kernel.parameters if not x.is_constant]
    once = sum(dims.example(x.type.bytes) for x in operands)
    written = sum(dims.example(root.type.bytes) for root, _ in kernel.results)
    traffic = setting.traffic(once, nest.setting.weight_bytes, written)
    count = dims.example(dims.product(nest.tasks))
    # The stages' prices take their operands to be in L2, which those of a long tile are not.
    read = sum(times * _bytes_read(nest, phase, operands) for phase, times in phases)
    rate = setting.bandwidth(min(read / count, once))
    traffic += max(read - once, 0) * (1 / rate - 1 / rates.l2)
    merging = rates.barrier * (nest.groups > 1)
    return setting.elapsed(overlapped(work, traffic), count * nest.groups) + merging


def schedule(nest: Nest, tiles: Sequence[Tile], every: bool) -> Schedule:
    """Without `every` piece, the others are made only if the kernel is emitted."""
    count, chunked, groups = dims.product(nest.tasks), nest.chunked, nest.groups
    whole = [*(chunk.phase for chunk in tiles[0].chunks[:1]), tiles[0].after]
    lengths = "x".join(str(each.tiles.length) for each in nest.parallel)
    ways = [f"tiles of {lengths}"] if nest.parallel else []
    if chunked:
        ways.append(f"chunks of {chunked.tiles.length}")
        ways += ["rescaled sums"] * any(
            x.peak and not x.missing for x in chunked.split.accumulators
        )
        ways += ["masked chunks skipped"] * bool(tiles[0].gates)
    inside = [part.schedule for phase in whole for part in phase.parts]
    telling = [each for each in inside if not each.is_pass] or inside[:1]
    method = f"stages share {', '.join(ways)}: " + "; ".join(each.method for each in telling)

    phases = _phases(nest, tiles, every, False)
    traffic = sum(n * part.schedule.traffic for phase, n in phases for part in phase.parts)

    def launch(tasks: Dim, price: float, then: Schedule | None) -> Schedule:
        return Schedule(
            price,
            method,
            tasks,
            lambda signature: Writer(
                nest, tiles if every else nest.tiles(True), then is None, signature
            ).task(),
            functools.partial(_outline, nest, tiles[0]),
            then=then,
            traffic=traffic,
        )

    merging = launch(count, 0, None) if groups > 1 else None
    return launch(count * groups, cycles(nest, tiles, every), merging)


def _outline(nest: Nest, tile: Tile) -> list[str]:
    spans = [
        f"axis {axes[0]} < {tiles.extent}" + f" in tiles of {tiles.length}" * (tiles.length > 1)
        for tiles, axes in nest.parallel
    ]
    count, chunked = dims.product(nest.tasks), nest.chunked
    hoisted: list[outline.Block] = []
    if nest.hoisting:
        hoisted = [*_stages(nest.packing), f"for {spans.pop()}:"]
        spans.append(f"{nest.hoisting.shares} shares of the tiles" * (nest.hoisting.shares > 1))
    if chunked is None:
        return outline.lines(outline.parallel(count, *spans), *hoisted, *_stages(tile.after))
    axis, groups, (chunk, *_) = chunked.tiles, chunked.groups, tile.chunks
    totals = ", ".join(f"{each.tensor} ({each.kind})" for each in chunked.split.accumulators)
    accumulating: list[outline.Block] = [
        outline.parallel(count * groups, *spans, f"{groups} groups of chunks" * (groups > 1)),
        *hoisted,
        f"empty {totals}",
        [
            f"for the reduced axis < {axis.extent} in chunks of {axis.length}:",
            "unless the mask discards the chunk:" * bool(tile.gates),
            f"for each run of {nest.runs.granules.length}s that it leaves:" if nest.runs else "",
            *_stages(chunk.phase),
        ],
    ]
    if groups == 1:
        return outline.lines(*accumulating, *_stages(tile.after))
    finishing = [outline.parallel(count, *spans), "merge the groups", *_stages(tile.after)]
    return outline.lines(accumulating, finishing)


def _stages(phase: Phase) -> Iterator[outline.Block]:
    for tensor, kernel, own, _ in phase.parts:
        box, layout, _ = phase.buffers[tensor]
        name = f"result {phase.results[tensor]}" if tensor in phase.results else str(tensor)
        terms = [x for x in subterms([kernel.body]) if x.op.role > Role.VIEW]
        operators = ", ".join(dict.fromkeys(x.op.name for x in terms)) or "copy"
        size = "x".join(map(str, bounds.lengths(box))) or "1"
        sources = " and ".join(map(str, kernel.parameters)) or "constants"
        head = f"{name} ({size}, {layout}) = {operators} of {sources}"
        is_product = any(x.op.role is Role.CONTRACTION for x in terms)
        yield [f"{head}:", own.outline()] if is_product else f"{head}, by {own.method}"
