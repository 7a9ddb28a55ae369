"""Which formulas a cluster can compute, and what each elementwise operator takes on it."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from eggfuse.egraph.formula import Apply, Formula, Literal, Node, Position, Read, Reduce
from eggfuse.egraph.operators import elementwise
from eggfuse.egraph.term import Operator
from eggfuse.lower.devices.scratchpad.cluster import Cluster
from eggfuse.lower.ir import primitives
from eggfuse.lower.ir.builder import Builder
from eggfuse.lower.ir.code import Instruction, Type, Value
from eggfuse.runtime import dims
from eggfuse.runtime.types import DType

_IN_A_LANE = (DType.float32, DType.bool)
_OF_POSITIONS = (elementwise.eq, elementwise.ne, elementwise.lt, elementwise.le, elementwise.cast)
_MEANINGS = {"convert": "to float", "bitcast": "move", "select": "select"}


class Work(NamedTuple):
    """For one scalar or vector."""

    operations: int
    divisions: int
    latency: int


def apply(b: Builder, op: Operator, dtype: DType, operands: Sequence[Value]) -> Value:
    """`dtype` is the result's."""
    if op is elementwise.cast:
        return b.op("ne", operands[0], 0) if dtype is DType.bool else b.convert(operands[0], dtype)
    if op in (elementwise.maximum, elementwise.minimum) and dtype.is_float:
        return b.op(op.name, *operands)
    return primitives.primitive(op, operands[-1].dtype).emit(b, *operands)


def work_of(cluster: Cluster, node: Apply) -> Work | None:
    """None if the cluster lacks an instruction that it needs."""
    return _work(cluster, node.op, node.dtype, tuple(each.dtype for each in node.operands))


@functools.lru_cache(maxsize=1 << 10)
def _work(cluster: Cluster, op: Operator, dtype: DType, given: tuple[DType, ...]) -> Work | None:
    b = Builder("count")
    result = apply(b, op, dtype, [b.parameter(Type(each)) for each in given])
    ready: dict[Value | None, int] = {}
    operations = divisions = 0
    for each in b.function().body:
        if not isinstance(each, Instruction) or each.opcode in ("variable", "set"):
            return None
        floats = any(operand.dtype.is_float for operand in each.operands)
        meaning = _MEANINGS.get(each.opcode, "float " * floats + each.opcode)
        if not cluster.has(meaning, True) or (each.opcode == "convert" and floats):
            return None
        operation, is_free = cluster.operation(meaning, True), meaning == "move"
        is_slow = operation.unit is not cluster.operation("float fmuladd", True).unit
        operations, divisions = operations + (not is_free and not is_slow), divisions + is_slow
        start = max(ready.get(operand, 0) for operand in each.operands)
        ready[each.result] = start + operation.latency * (not is_free)
    return Work(operations, divisions, ready.get(result, 0))


def computed(formula: Formula) -> list[Node]:
    """The nodes that make the result's values, as against the indices that are looked up."""
    wanted, found = {formula.root}, []
    for node in reversed(formula.nodes):
        if node in wanted:
            found.append(node)
            wanted.update(node.operands)
    return found[::-1]


def unsuitable(cluster: Cluster, formula: Formula) -> str | None:
    """Why the cluster cannot compute it, if it cannot."""
    if formula.root.dtype is not DType.float32:
        return f"its result is {formula.root.dtype}, and the device makes only float32"
    values = computed(formula)
    indices = [x for node in values for x in formula.children(node) if x not in node.operands]
    for node in values:
        tested = node.guards if isinstance(node, Read) else node.indices
        if any(symbol in formula.lookups for at in tested for symbol in dims.symbols(at)):
            return "it looks up elements of a tensor that is not stored"
        reads_positions = isinstance(node, Apply) and node.op in _OF_POSITIONS
        for each in (node, *node.operands):
            if each.dtype not in _IN_A_LANE and not (
                _is_position(each) and (each is node or reads_positions)
            ):
                return f"it computes with {each.dtype}"
    for node in formula.below(*indices):
        narrow = isinstance(node, Read) and node.dtype is DType.int32
        if isinstance(node, Reduce) or not (narrow or node.dtype in (DType.int64, DType.bool)):
            return "it looks up elements by indices that take more than integer arithmetic"
    for node in formula.nodes:
        if isinstance(node, Apply) and work_of(cluster, node) is None:
            return f"the device has no instructions for {node.op.name}"
    return None


def _is_position(node: Node) -> bool:
    """An integer that is known to fit a lane."""
    if isinstance(node, Position):
        return max(map(abs, dims.interval(node.index))) < 2**31
    return isinstance(node, Literal) and node.dtype is DType.int64 and abs(node.value) < 2**31
