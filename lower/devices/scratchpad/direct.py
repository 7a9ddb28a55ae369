"""Device code that reaches main memory one element at a time, with the CPU's own evaluator.

It reads the indices of lookups, and is the whole kernel when nothing is to be tiled.
"""

import functools
from collections.abc import Sequence

from eggfuse.egraph.formula import Apply, Read, Reduce
from eggfuse.egraph.term import Operator, Term
from eggfuse.lower.devices.scratchpad import operators
from eggfuse.lower.devices.scratchpad.cluster import SHARED, WORD, Cluster, window
from eggfuse.lower.devices.scratchpad.transfers import OnChip
from eggfuse.lower.ir.builder import Builder
from eggfuse.lower.ir.code import INDEX, MAIN, Type, Value
from eggfuse.lower.machine import Machine, Technique
from eggfuse.lower.schedule import outline
from eggfuse.lower.schedule.addresses import Addresses, Nest
from eggfuse.lower.schedule.cost import Estimator
from eggfuse.lower.schedule.evaluator import Evaluator, Point
from eggfuse.lower.schedule.signature import Signature
from eggfuse.runtime import dims
from eggfuse.runtime.dims import Dim, Symbol
from eggfuse.runtime.types import DType

_SCALAR = Machine("", "", "", WORD, 0, 0, 0, 0, without=frozenset(Technique))
_CYCLES_A_STEP = 4


class DeviceSignature(Signature):
    """Each buffer of a launch lies at the start of its window: the result first."""

    def __init__(self, name: str, cluster: Cluster) -> None:
        self.builder = b = Builder(name)
        self.sizes, self.operands, self.internal, self.streams = (), {}, {}, False
        self.result = b.pure("bitcast", Type(DType.float32, 1, MAIN), self._argument(0))
        self.core = b.name(b.pure("core", INDEX), 0, cluster.cores - 1) if cluster.cores > 1 else 0
        self._cluster = cluster

    @functools.cached_property
    def _scratch(self) -> Value:  # type: ignore[override]
        share = self._cluster.scratch_bytes
        shared = OnChip(self.builder).take(DType.uint8, share * self._cluster.cores, SHARED)
        return self.builder.offset(shared, self.core * share)

    def _argument(self, place: int) -> Value:
        return self.builder.index(window(place))

    @property
    def reads(self) -> tuple[Term, ...]:
        return tuple(self.operands)


class DeviceEvaluator(Evaluator):
    def __init__(self, signature: Signature, addresses: Addresses) -> None:
        super().__init__(signature, Estimator(addresses, _SCALAR))

    def _apply(self, op: Operator, dtype: DType, operands: Sequence[Value]) -> Value:
        return operators.apply(self.builder, op, dtype, operands)

    def _load(self, read: Read, point: Point) -> Value:
        b, inside = self.builder, self.condition(read.guards, point)
        if inside.literal is not None:
            return super()._load(read, point)
        recipe, address = self.addresses.of(read)
        safe = b.select(inside, b.index(self.index(address, point)), 0)
        return b.select(inside, b.load(self.signature.operand(recipe), b.name(safe, 0, None)), 0)


def _nests(addresses: Addresses, order: Sequence[Symbol]) -> list[Nest]:
    return addresses.merged(order, addresses.formula.nodes, addresses.result)


def write(signature: Signature, addresses: Addresses, order: Sequence[Symbol], cores: int) -> None:
    """The cores share out the outermost loop."""
    evaluator, b = DeviceEvaluator(signature, addresses), signature.builder

    def loops(nests: Sequence[Nest], point: Point, start: Dim, stop: Dim) -> None:
        with b.loop(start, stop, nests[0].size - 1) as counter:
            point = {**point, **nests[0].at(counter)}
            if nests[1:]:
                loops(nests[1:], point, 0, nests[1].size)
            else:
                evaluator.store(evaluator.value(addresses.formula.root, point), point)

    nests, core = _nests(addresses, order) or [Nest()], signature.task
    share = dims.ceildiv(nests[0].size, cores)
    loops(nests, {}, core * share, dims.minimum(core * share + share, nests[0].size))


def outline_of(addresses: Addresses, order: Sequence[Symbol], cores: int) -> list[str]:
    first, *rest = _nests(addresses, order) or [Nest()]
    shared = f"parallel for {outline.span(first)} ({cores} cores):" * bool(first)
    return outline.lines(shared, *map(outline.loop, rest), "compute in scalars, in main memory")


def cycles(cluster: Cluster, addresses: Addresses, order: Sequence[Symbol]) -> float:
    """Roughly: every node waits for its operands, in the loops that it cannot leave."""
    formula, nests = addresses.formula, _nests(addresses, order)
    around: dict[Symbol, float] = {}
    trips = 1.0
    for nest in nests:
        trips *= nest.size if around else -(-nest.size // cluster.cores)
        around.update(dict.fromkeys(nest, trips))
    total = trips * _CYCLES_A_STEP
    for node in reversed(formula.nodes):
        runs = max((around[variable] for variable in node.free), default=1.0)
        if isinstance(node, Reduce):
            runs *= Nest(node.variables).size
            around.update(dict.fromkeys(node.variables, runs))
            total += runs * _CYCLES_A_STEP
        elif isinstance(node, Read):
            total += runs * cluster.operation(f"load far {WORD}").latency * 0.6
        elif isinstance(node, Apply) and (work := operators.work_of(cluster, node)):
            total += runs * work.latency
    return total
