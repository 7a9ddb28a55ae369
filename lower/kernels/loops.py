"""The general kernel: a loop nest over the result, vectorised along one loop and cut into tasks.

It serves elementwise chains, copies, padding, pooling, depthwise convolution, softmax and the
norms, and is correct, if slow, for anything else that has a formula.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from eggfuse.extract.plan import Kernel
from eggfuse.lower.kernels import vectors
from eggfuse.lower.kernels.addresses import Access, Addresses, Nest, in_result_order
from eggfuse.lower.kernels.effort import Effort
from eggfuse.lower.kernels.evaluator import ACCUMULATORS, Evaluator, Point
from eggfuse.lower.kernels.formula import Choice, Formula, Read, Reduce
from eggfuse.lower.kernels.schedule import Schedule, Setting, overlapped
from eggfuse.lower.kernels.signature import Signature
from eggfuse.runtime import dims
from eggfuse.runtime.dims import Dim, Symbol

_TASKS_A_THREAD = 8
_LEAST_TASK_CYCLES = 8000
_MOST_PIECES = 128  # copies of the body, for the places where guards change


@dataclass(frozen=True)
class _Nesting:
    effort: Effort
    nests: tuple[Nest, ...]
    vector: Nest | None
    lanes: int
    cycles: float


def propose(kernel: Kernel, setting: Setting) -> Schedule | None:
    formula = setting.formula(kernel)
    stored = in_result_order(formula, kernel)
    reductions = [node for node in formula.nodes if isinstance(node, Reduce)]
    # A reduction runs once for each point of the loops around it, so its own variables go outside.
    by_reuse = sorted(stored, key=lambda v: -sum(v in each.free for each in reductions))
    effort = Effort(Addresses(formula, kernel, stored), setting.machine)
    orders = dict.fromkeys([tuple(stored), tuple(by_reuse)])
    best = min(
        (each for order in orders for each in _nestings(effort, order)),
        key=lambda each: each.cycles,
    )

    activations, weights = effort.bytes_read(formula.nodes)
    traffic = setting.traffic(activations + dims.example(kernel.body.type.bytes), weights)
    cycles = overlapped(best.cycles, traffic)
    level, chunks = _cut(
        best,
        reductions,
        min(cycles / _LEAST_TASK_CYCLES, _TASKS_A_THREAD * setting.threads),
        setting.threads,
    )
    shape = (*(nest.extent for nest in best.nests[:level]), chunks)
    tasks = dims.product(shape)

    def emit(signature: Signature) -> None:
        *outer, chunk = dims.unflatten(signature.task, shape)
        point = {
            v: at
            for nest, flat in zip(best.nests, outer, strict=False)
            for v, at in nest.at(flat).items()
        }
        _Writer(Evaluator(signature, effort), best).loops(level, point, chunk, chunks, _MOST_PIECES)

    method = "loops" + (f", vectors of {min(best.lanes, best.vector.size)}" if best.vector else "")
    return Schedule(setting.elapsed(cycles, dims.example(tasks)), method, tasks, emit)


def _nestings(effort: Effort, order: Sequence[Symbol]) -> list[_Nesting]:
    addresses, formula = effort.addresses, effort.formula
    nests = tuple(addresses.merged(order, formula.nodes, addresses.result))
    lanes = effort.machine.lanes(formula.root.dtype)
    indices = [
        addresses.result,
        *(addresses.of(n).address for n in formula.nodes if isinstance(n, Read)),
    ]
    found = []
    for vector in (*reversed(nests), None):
        if vector and all(
            addresses.access(at, vector, lanes) is not Access.CONTIGUOUS for at in indices
        ):
            continue
        trips = [math.ceil(nest.size / lanes) if nest == vector else nest.size for nest in nests]
        stores = math.prod(trips) * (effort.moving(addresses.result, vector, lanes) + 0.5)
        entering = 4 * math.prod(trips[:-1])
        cycles = effort.cycles(formula.root, nests, vector, lanes) + stores + entering
        found.append(_Nesting(effort, nests, vector, lanes, cycles))
    return found


def _cut(
    nesting: _Nesting, reductions: Sequence[Reduce], wanted: float, threads: int
) -> tuple[int, int]:
    """Tasks are the points of the outer loops, times some chunks of the loop at the level returned."""
    if threads == 1 or wanted < 2:
        return 0, 1
    best, outer = (0, 1), 1
    for level, nest in enumerate(nesting.nests):
        if any(not set(nest) & set(each.free) and not _is_short(each) for each in reductions):
            break  # every task would repeat that reduction
        steps = (
            math.ceil(nest.size / (nesting.lanes * ACCUMULATORS))
            if nest == nesting.vector
            else nest.size
        )
        chunks = math.ceil(wanted / outer / threads) * threads
        best = level, min(chunks, steps)
        outer *= nest.size
        if steps >= chunks or outer >= wanted / 2 or nest == nesting.vector:
            break
    return best


def _is_short(reduction: Reduce) -> bool:
    return Nest(reduction.variables).size < _LEAST_TASK_CYCLES / 64 and not reduction.free


def _cuts(formula: Formula, nest: Nest, bound: frozenset[Symbol]) -> tuple[list[int], bool]:
    """Where guards come to hold, or cease to, whatever the reductions' variables; and if exactly."""
    cuts, exact = set(), True
    guards = {
        guard for node in formula.nodes if isinstance(node, Read | Choice) for guard in node.guards
    }
    for guard in guards if len(nest) == 1 else ():
        step = dims.coefficient(guard, nest[0])
        if isinstance(step, int) and step and dims.symbols(guard) <= bound | {nest[0]}:
            low, high = dims.interval(guard - step * dims.of(nest[0]))
            if math.isfinite(low):
                cuts.add(-(int(low) // step) if step > 0 else int(low) // -step + 1)
                exact &= low == high
    return sorted(cut for cut in cuts if cut > 0 and dims.at_most(cut + 1, nest.extent)), exact


class _Writer:
    def __init__(self, evaluator: Evaluator, nesting: _Nesting) -> None:
        self._evaluator, self._nesting = evaluator, nesting
        self._formula = formula = nesting.effort.formula
        reductions = [node for node in formula.nodes if isinstance(node, Reduce)]
        self._bound = frozenset(variable for each in reductions for variable in each.variables)
        self._widths = [nesting.lanes]
        if vector := nesting.vector:
            addresses = evaluator.addresses
            indices = [
                addresses.result,
                *(addresses.of(n).address for n in formula.nodes if isinstance(n, Read)),
            ]
            accumulates = any(variable in each.free for each in reductions for variable in vector)
            wide = nesting.lanes * (ACCUMULATORS if accumulates else 2)
            plain = (Access.SAME, Access.CONTIGUOUS)
            if all(addresses.access(at, vector, wide) in plain for at in indices):
                self._widths.insert(0, wide)

    def loops(self, level: int, point: Point, chunk: Dim, chunks: int, pieces: int) -> None:
        evaluator, nesting = self._evaluator, self._nesting
        if level == len(nesting.nests):
            evaluator.store(evaluator.value(self._formula.root, point), point)
            return
        nest = nesting.nests[level]
        cuts, exact = _cuts(self._formula, nest, self._bound)
        spans: list[tuple[Dim, Dim]] = list(
            itertools.pairwise([0, *(cuts if len(cuts) < pieces else ()), nest.extent])
        )
        widest = max(spans, key=lambda span: dims.example(span[1] - span[0]))
        for start, end in spans:
            # A window's borders are thin, and not worth cutting further.
            budget = pieces // len(spans) if exact or (start, end) == widest else 0
            for run in vectors.runs(end - start, self._widths if nest == nesting.vector else [1]):
                first, stop = chunk * run.count // chunks, (chunk + 1) * run.count // chunks
                with evaluator.builder.loop(first, stop, run.count - 1) as counter:
                    self.loops(
                        level + 1, {**point, **nest.at(start + run.at(counter))}, 0, 1, budget
                    )
