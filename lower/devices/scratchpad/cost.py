"""Predicts the cycles that a core computes a tile for, and says how far its loops are unrolled."""

import functools
from collections import Counter
from collections.abc import Mapping

import numpy as np

from eggfuse.egraph.formula import Apply, Choice, Mix, Node, Position, Read, Reduce
from eggfuse.lower.devices.accelerator.isa import Unit
from eggfuse.lower.devices.scratchpad import operators
from eggfuse.lower.devices.scratchpad.cluster import WORD, Cluster
from eggfuse.lower.devices.scratchpad.operators import Work
from eggfuse.lower.devices.scratchpad.staging import Arrangement
from eggfuse.lower.devices.scratchpad.tiling import RegisterTile, Sizes, ceil
from eggfuse.lower.machine import Technique
from eggfuse.lower.schedule.addresses import Nest
from eggfuse.lower.schedule.evaluator import is_product
from eggfuse.runtime import dims

# The cycles that a round of an unrolled loop should take. Only long kernels are worth long code.
_ROUND, _LONG_ROUND, _LONG_KERNEL = 128, 512, 1 << 27
_MOST_UNROLLED, _MOST_ACROSS, _SUMS_ACROSS = 32, 8, 24
_SPARE_REGISTERS = 6
_SIMPLE = 4  # operations in a loop, beyond which each vector needs more registers


def is_long(node: Reduce) -> bool:
    return Nest((*node.free, *node.variables)).size >= _LONG_KERNEL


class _Loop:
    """What one round of an axis's loop does, for one row and one vector."""

    def __init__(self) -> None:
        self.issues: Counter[tuple[Unit, bool, bool]] = Counter()  # is a vector; is for each row
        self.latency = self.operations = 0


class Estimator:
    def __init__(
        self, cluster: Cluster, arrangement: Arrangement, without: frozenset[Technique]
    ) -> None:
        self._cluster, self._arrangement, self._without = cluster, arrangement, without
        self._loops = {axis: _Loop() for axis in (Nest(), *arrangement.axes)}
        self._kept = arrangement.recomputed.outer if arrangement.recomputed else None
        needed = {arrangement.formula.root, *arrangement.reductions}
        for node in reversed(arrangement.nodes):
            needed.update(node.operands if node in needed and node is not self._kept else ())
        needed -= {node.operands[0] for node in arrangement.reductions if is_product(node)}
        ready: dict[Node, int] = {}
        for node in arrangement.nodes:
            axis = self._home(node)
            inputs = [x for x in node.operands if self._home(x) == axis and node is not self._kept]
            ready[node] = max(map(ready.__getitem__, inputs), default=0)
            ready[node] += self._count(node, self._loops[axis]) if node in needed else 0
            self._loops[axis].latency = max(self._loops[axis].latency, ready[node])
        for node, axis in arrangement.reductions.items():
            vector = axis in arrangement.in_lanes or arrangement.is_vector(node)
            self._issue(self._loops[axis], "float add", vector, self._by_row(node), 1)
        innermost = self._loops[(Nest(), *arrangement.result.axes)[-1]]
        self._issue(innermost, f"store {WORD}", arrangement.vector in arrangement.in_lanes, True, 1)

    def fits(self, rows: int, vectors: int) -> bool:
        """Whether a register tile's sums, and what it works with, stay in registers."""
        arrangement, room = self._arrangement, self._cluster.registers - _SPARE_REGISTERS
        sums = [x for x in arrangement.reductions if arrangement.vector in arrangement.axes_of(x)]
        if rows * vectors == 1:
            return True
        blocks = rows > 1 or bool(sums)
        wanted = Technique.REGISTER_BLOCKING if blocks else Technique.UNROLLING
        if arrangement.lanes == 1 or wanted in self._without:
            return False
        if vectors > 1 and not sums and Technique.UNROLLING in self._without:
            return False
        held = sum(rows if self._by_row(node) else 1 for node in sums)
        working = 4 if max(loop.operations for loop in self._loops.values()) > _SIMPLE else 2
        scalars = rows * (len(arrangement.reductions) - len(sums)) * 3
        return (held + working) * vectors <= room and scalars <= room // 2

    def unrolling(self, node: Reduce, length: Sizes, tile: RegisterTile) -> Sizes:
        """The steps in one round of its loop, or the vectors if it runs along the lanes."""
        arrangement, axis = self._arrangement, self._arrangement.reductions[node]
        nests = any(axis in arrangement.axes_of(each) for each in arrangement.reductions)
        if Technique.UNROLLING in self._without or nests:
            return 1
        if axis in arrangement.in_lanes:
            most = np.minimum(_SUMS_ACROSS // tile.rows, ceil(length, arrangement.lanes))
            return _power_of_two(np.clip(most, 1, _MOST_ACROSS))
        most = np.minimum(
            (_LONG_ROUND if is_long(node) else _ROUND) / self._issuing(axis, *tile), length
        )
        return _power_of_two(np.clip(most, 1, _MOST_UNROLLED))

    def computing(self, lengths: Mapping[Nest, Sizes], tile: RegisterTile) -> tuple[Sizes, Sizes]:
        """For a tile: the cycles of each chunk, and those that it takes once if it is chunked."""
        arrangement, (rows, vectors) = self._arrangement, tile
        widths = {arrangement.rows: rows, arrangement.vector: vectors * arrangement.lanes}
        turning = self._cluster.branch_cycles + 2
        rounds: dict[Nest, Sizes] = {Nest(): 1}
        outer, total = Nest(), 0
        for axis in (Nest(), *arrangement.result.axes):
            if axis:
                rounds[axis] = rounds[outer] * ceil(lengths[axis], widths.get(axis, 1))
            finishing = rounds[axis] * (self._round(axis, tile) + turning)
            outer, total = axis, total + finishing
        for node, axis in arrangement.reductions.items():
            runs, (steps, cycles) = (
                rounds[self._home(node)],
                self._reducing(node, lengths[axis], tile),
            )
            rounds[axis], total = runs * steps, total + runs * cycles
        storing = rounds[outer] * (rows * vectors / 2 + turning)
        chunked = lengths[arrangement.depth] < arrangement.depth.size
        epilogue = arrangement.principal is not arrangement.formula.root
        return total - chunked * (finishing - storing), chunked * (finishing * epilogue + storing)

    def _round(self, axis: Nest, tile: RegisterTile) -> Sizes:
        """Rows overlap only as far as there are registers that they have not both used."""
        loop, issuing = self._loops[axis], self._issuing(axis, *tile)
        at_once = self._cluster.registers / 2 / ((loop.operations + 2) * tile.vectors)
        waiting = loop.latency * np.maximum(tile.rows / np.maximum(at_once, 1.5), 1)
        return np.maximum(issuing, waiting) + np.minimum(issuing, loop.latency) / 3

    def _reducing(self, node: Reduce, length: Sizes, tile: RegisterTile) -> tuple[Sizes, Sizes]:
        """The steps and the cycles of one run of its loop."""
        arrangement, cluster = self._arrangement, self._cluster
        axis, unrolled = arrangement.reductions[node], self.unrolling(node, length, tile)
        rows = tile.rows if self._by_row(node) else 1
        starting: float = self._loops[axis].latency
        adding = cluster.operation("float fmuladd" if is_product(node) else "float add").latency
        if axis in arrangement.in_lanes:
            steps = trips = ceil(length, unrolled * arrangement.lanes)
            issuing = self._round(axis, RegisterTile(rows, unrolled))
            ends = rows * unrolled + 4 * np.log2(unrolled)
            ends, starting = ends + cluster.operation("fold add", True).latency, starting / 2
        else:
            steps, trips = length, ceil(length, unrolled)
            issuing = self._issuing(axis, *tile)
            ends = rows * (tile.vectors if arrangement.is_vector(node) else 1) / 2 + starting
            ends = ends - is_long(node) * rows * tile.vectors * 0.8  # its loop is peeled
            starting -= cluster.operation(f"load {WORD}").latency * (starting > 0)
        turning = trips * (starting + cluster.branch_cycles)
        return steps, steps * np.maximum(issuing, adding) + turning + ends + adding

    def _issuing(self, axis: Nest, rows: Sizes, vectors: Sizes) -> Sizes:
        """The cycles that the busiest unit needs for one round of the loop."""
        by_unit: dict[Unit, Sizes] = {}
        for (unit, vector, by_row), count in self._loops[axis].issues.items():
            copies = (rows if by_row else 1) * (vectors if vector else 1)
            by_unit[unit] = by_unit.get(unit, 0) + count * copies
        if Technique.SCHEDULING in self._without:
            return sum(by_unit.values())
        return functools.reduce(np.maximum, (n / u.in_flight for u, n in by_unit.items()), 0)

    def _home(self, node: Node) -> Nest:
        return (Nest(), *self._arrangement.axes_of(node))[-1]

    def _by_row(self, node: Node) -> bool:
        return self._arrangement.rows in self._arrangement.axes_of(node)

    def _issue(self, loop: _Loop, meaning: str, vector: bool, by_row: bool, count: int) -> int:
        operation = self._cluster.operation(meaning, vector)
        if count:
            loop.issues[operation.unit, vector, by_row] += count
        return operation.latency

    def _count(self, node: Node, loop: _Loop) -> int:
        """Adds its operations to the loop's, and gives its latency."""
        vector, by_row = self._arrangement.is_vector(node), self._by_row(node)
        if isinstance(node, Read) or node is self._kept:
            return self._issue(loop, f"load {WORD}", vector, by_row, 1) + 2 * (not vector)
        work = Work(0, 0, 0)
        if isinstance(node, Apply):
            work = operators.work_of(self._cluster, node) or work
        elif isinstance(node, Choice | Position | Mix):
            divisions = sum(len(list(dims.compounds(at))) for at in node.indices)
            divisions += sum(len(axis) - 1 for axis in self._arrangement.axes_of(node))
            mixing = len(node.matrix) * len(node.operands) if isinstance(node, Mix) else 1
            work = Work(
                3 * len(node.indices) + 2 * divisions + mixing, divisions, 8 + 12 * divisions
            )
        self._issue(loop, "float add", vector, by_row, work.operations)
        self._issue(loop, "float div", vector, by_row, work.divisions)
        loop.operations += work.operations * vector
        return work.latency


def _power_of_two(number: Sizes) -> Sizes:
    """The largest that is not above it."""
    return 1 << np.log2(number).astype(np.int64)
