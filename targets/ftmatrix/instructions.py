"""A small instruction set in the shape of an FT-Matrix core: five scalar slots and six vector ones.

Scalar registers have 64 bits, and hold a float in the low 32. A vector lane has 32 bits. A truth
value is 0 or 1.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from eggfuse.lower.devices.accelerator.isa import Field, Unit
from eggfuse.lower.devices.accelerator.symbolic import Symbolic
from eggfuse.lower.devices.scratchpad.cluster import SCALAR, VECTOR, Encoding, File, Operation
from eggfuse.lower.devices.scratchpad.cores import Core
from eggfuse.lower.devices.scratchpad.engine import Mode
from eggfuse.runtime.types import DType

ENCODING = Encoding(
    opcode=Field(6, 0),
    parallel=Field(7, 7),
    registers=(Field(13, 8), Field(19, 14), Field(25, 20), Field(31, 26)),
    immediate=Field(63, 32, signed=True),
)

S, V = File.SCALAR, File.VECTOR
I32, I64, U8 = DType.int32, DType.int64, DType.uint8

_CONTROL = Unit("control", in_flight=1)
_SCALAR_ALU = Unit("scalar arithmetic", in_flight=2)
_SCALAR_MEMORY = Unit("scalar memory", in_flight=2)  # which also broadcasts
_VECTOR_MEMORY = Unit("vector memory", in_flight=2)
_VECTOR_SLOW = Unit("vector division", in_flight=1)

_LOAD, _BROADCAST, _FOLD = 5, 2, 12  # latencies


def _float(bits: Symbolic) -> Symbolic:
    return bits.to(I32).view(DType.float32)


def _builtin(opcode: str) -> Callable[..., Symbolic]:
    """What the loop IR means by `opcode`."""
    return lambda *x: Symbolic(x[0].builder, x[0].builder.op(opcode, *[each.value for each in x]))


def _maximum(a: Symbolic, b: Symbolic) -> Symbolic:
    return ((a < b) | (b != b)).choose(b, a)


def _minimum(a: Symbolic, b: Symbolic) -> Symbolic:
    return ((b < a) | (b != b)).choose(b, a)


def _quotient(a: Symbolic, b: Symbolic) -> Symbolic:
    """Towards zero. Dividing by zero gives zero."""
    safe = _builtin("quotient")(a, ((b == 0) | (b == -1)).choose(a * 0 + 1, b))
    return (b == 0).choose(0, (b == -1).choose(-safe, safe))


def _shift(opcode: str) -> Callable[..., Symbolic]:
    return lambda a, count: _builtin(opcode)(a, count & 8 * a.dtype.size - 1)


# A name, the loop IR's opcode, the number of sources, the latency, and any effect of its own.
_FLOAT: list[tuple[Any, ...]] = [
    ("fma", "fmuladd", 3, 6),
    ("fadd", "add", 2, 4),
    ("fsub", "sub", 2, 4),
    ("fmul", "mul", 2, 4),
    ("fdiv", "div", 2, 16),
    ("fsqrt", "sqrt", 1, 16),
    ("fmax", "maximum", 2, 2, _maximum),
    ("fmin", "minimum", 2, 2, _minimum),
    ("fneg", "negate", 1, 1),
    ("fabs", "fabs", 1, 1),
    ("fsign", "copysign", 2, 1),
    *((f"f{name}", name, 1, 4) for name in ("floor", "ceil", "trunc")),
    ("frint", "roundeven", 1, 4),
    *((f"f{name}", name, 2, 2) for name in ("eq", "ne", "lt", "le")),
]
_INTEGER: list[tuple[Any, ...]] = [
    *((name, name, 2, 1) for name in ("add", "sub", "and", "or", "xor", "eq", "ne", "lt", "le")),
    ("mul", "mul", 2, 3),
    ("div", "quotient", 2, 16, _quotient),
    ("shl", "shift_left", 2, 1, _shift("shift_left")),
    ("shr", "shift_right", 2, 1, _shift("shift_right")),
    ("select", "select", 3, 1, lambda condition, a, b: condition.choose(a, b)),
    ("move", "move", 1, 1, lambda a: a),
    ("tofloat", "to float", 1, 4, lambda a: a.to(DType.float32)),
]


def _arithmetic(file: File, unit: Unit, slow: Unit) -> Iterator[Operation]:
    def apply(does: Callable[..., Symbolic], floats: bool, _: Core, *bits: Symbolic) -> Symbolic:
        return does(*map(_float, bits)) if floats else does(*bits)

    for table in (_FLOAT, _INTEGER):
        for name, opcode, sources, latency, *own in table:
            effect = functools.partial(apply, own[0] if own else _builtin(opcode), table is _FLOAT)
            yield Operation(
                "v" * (file is V) + name,
                f"float {opcode}" if table is _FLOAT else opcode,
                slow if latency > _FOLD else unit,
                latency,
                file,
                (file,) * sources,
                effect,
            )


def _folds() -> Iterator[Operation]:
    def fold(combine: Callable[..., Symbolic], m: Core, bits: Symbolic) -> Symbolic:
        return _float(bits).fold(m.lanes, combine)

    for name, combine in ("add", _builtin("add")), ("maximum", _maximum), ("minimum", _minimum):
        effect = functools.partial(fold, combine)
        yield Operation(f"vfold.{name[:3]}", f"fold {name}", _VECTOR_SLOW, _FOLD, S, (V,), effect)


def _with_immediates(far_latency: int) -> Iterator[Operation]:
    def load(dtype: DType) -> Callable[..., Symbolic]:
        return lambda m, base, offset: m.load(SCALAR, base + offset, dtype)

    def load_far(dtype: DType) -> Callable[..., Symbolic]:
        return lambda m, base, offset: m.load_far(base + offset, dtype)

    def store(space: str, dtype: DType) -> Callable[..., None]:
        return lambda m, value, base, offset: m.store(space, base + offset, value.to(dtype))

    def store_far(m: Core, value: Symbolic, base: Symbolic, offset: Symbolic) -> None:
        m.store_far(base + offset, value.to(I32))

    def load_vector(m: Core, base: Symbolic, offset: Symbolic) -> Symbolic:
        return m.load(VECTOR, base + offset, I32, m.lanes)

    def transfer(mode: Mode) -> Callable[..., None]:
        return lambda m, *operands: m.transfer(mode, *operands)

    def describe(m: Core, count: Symbolic, *rest: Symbolic) -> None:
        m.describe(rest[2], count, *rest[:2])

    alu, memory = _SCALAR_ALU, _SCALAR_MEMORY
    table: list[tuple[Any, ...]] = [
        ("addi", "add immediate", alu, 1, S, (S,), lambda m, a, n: a + n),
        ("scale", "add multiple", alu, 2, S, (S, S), lambda m, a, b, n: a + b * n),
        ("high", "high half", alu, 1, S, (), lambda m, n: n << 32),
        ("load", "load 4", memory, _LOAD, S, (S,), load(I32)),
        ("load.8", "load 8", memory, _LOAD, S, (S,), load(I64)),
        ("store", "store 4", memory, 1, None, (S, S), store(SCALAR, I32)),
        ("store.8", "store 8", memory, 1, None, (S, S), store(SCALAR, I64)),
        ("load.far", "load far 4", memory, far_latency, S, (S,), load_far(I32)),
        ("load.far1", "load far 1", memory, far_latency, S, (S,), load_far(U8)),
        ("load.far8", "load far 8", memory, far_latency, S, (S,), load_far(I64)),
        ("store.far", "store far 4", memory, 1, None, (S, S), store_far),
        ("vload", "load 4", _VECTOR_MEMORY, _LOAD, V, (S,), load_vector),
        ("vstore", "store 4", _VECTOR_MEMORY, 1, None, (V, S), store(VECTOR, I32)),
        ("vbroadcast", "broadcast", memory, _LOAD + _BROADCAST, V, (S,), load(I32)),
        ("vconst", "constant", memory, _BROADCAST, V, (), lambda m, n: n),
        ("vlanes", "lanes", memory, _BROADCAST, V, (), lambda m, n: m.lane_numbers() + n),
        ("blt", "branch lt", _CONTROL, 1, None, (S, S), lambda m, a, b, to: m.branch(a < b, to)),
        ("bge", "branch ge", _CONTROL, 1, None, (S, S), lambda m, a, b, to: m.branch(a >= b, to)),
        ("dma.shape", "describe", _CONTROL, 1, None, (S, S, S), describe),
    ]
    for mode in Mode:
        name = mode.name.lower()
        table.append((f"dma.{name}", name, _CONTROL, 1, None, (S, S, S), transfer(mode)))
    return (Operation(*row, immediate=True) for row in table)  # type: ignore[misc]


def operations(multipliers: int, far_latency: int) -> list[Operation]:
    return [
        Operation("halt", "halt", _CONTROL, 1, None, (), Core.halt),
        Operation("barrier", "barrier", _CONTROL, 1, None, (), Core.barrier),
        Operation("dma.wait", "wait", _CONTROL, 1, None, (S,), Core.wait),
        Operation("core", "core", _SCALAR_ALU, 1, S, (), lambda m: m.number),
        Operation("vsplat", "splat", _SCALAR_MEMORY, _BROADCAST, V, (S,), lambda m, a: a),
        *_with_immediates(far_latency),
        *_arithmetic(S, _SCALAR_ALU, _SCALAR_ALU),
        *_arithmetic(V, Unit("vector arithmetic", in_flight=multipliers), _VECTOR_SLOW),
        *_folds(),
    ]
