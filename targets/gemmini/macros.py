"""The commands that Gemmini's units never see: its loops, and those that change no data."""

import functools
import itertools
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from eggfuse.targets.gemmini.instructions import (
    ACCUMULATOR,
    ADDS,
    COUNTER,
    FULL_WIDTH,
    GARBAGE,
    Gemmini,
    rocc,
    rs1,
    rs2,
)
from eggfuse.targets.hardware import Commands, Instruction, ProgramError

_RAW = {"rs1": rs1(63, 0), "rs2": rs2(63, 0)}
_LOOP_OPERANDS = {
    "bounds": {
        **{f"pad_{axis}": rs1(16 * at + 15, 16 * at) for at, axis in enumerate("ijk")},
        **{axis: rs2(16 * at + 15, 16 * at) for at, axis in enumerate("ijk")},
    },
    "addresses_ab": {"a": rs1(63, 0), "b": rs2(63, 0)},
    "addresses_dc": {"d": rs1(63, 0), "c": rs2(63, 0)},
    "pitches_ab": {"a_pitch": rs1(63, 0), "b_pitch": rs2(63, 0)},
    "pitches_dc": {"d_pitch": rs1(63, 0), "c_pitch": rs2(63, 0)},
}
_LOOP = {"accumulates": rs1(0, 0), "wide_c": rs1(1, 1), "narrow_d": rs1(2, 2), "act": rs1(10, 8)}
_LOOP |= {"b_half": rs1(17, 16), "a_half": rs1(19, 18)}
_LOOP |= {"a_transpose": rs2(0, 0), "b_transpose": rs2(1, 1), "adds": rs2(2, 2)}
_NORM = {"kind": rs1(1, 0, 3), "statistic": rs1(15, 8), "softmax": rs1(16, 16)}
_NORM |= {"statistic_only": rs1(17, 17), "inverse": rs1(18, 18), "q": rs1(63, 32)}
_NORM |= {"qb": rs2(31, 0), "qc": rs2(63, 32)}

_ABSENT = "needs the normalisation unit, which the default configuration lacks"
_CONVOLUTION = (
    "loop_conv_ws is not simulated, because its packing differs between releases; write the"
    " convolution with mvin, preload, compute and mvout"
)
_RTL_ONLY = "clock gating and moves within the scratchpad are only in the RTL, and not simulated"


def macros(g: Gemmini) -> dict[Instruction, Any]:
    def declared(name: str, funct: int, fields: dict[str, Any]) -> Instruction:
        return rocc(name, funct, None, None, **fields)

    found: dict[Instruction, Any] = {
        declared("loop_ws", 8, _LOOP): functools.partial(_loop, g),
        declared("config_norm", 0, _NORM): _config_norm,
        declared("counter", COUNTER, _RAW): _nothing,  # its result is the host's, not memory's
        declared("nop", 127, _RAW): _nothing,
    }
    for funct, (name, fields) in enumerate(_LOOP_OPERANDS.items(), 9):
        found[declared(f"loop_ws_{name}", funct, fields)] = _keep
    names = ["loop_conv_ws", *(f"loop_conv_ws_{number}" for number in range(1, 7))]
    for funct, name in enumerate(names, 15):
        found[declared(name, funct, _RAW)] = functools.partial(_refuse, _CONVOLUTION)
    for funct in range(22, 26):
        found[declared(f"funct_{funct}", funct, _RAW)] = functools.partial(_refuse, _RTL_ONLY)
    return found


def _nothing(*_: Any) -> list[Commands]:
    return []


def _refuse(complaint: str, *_: Any) -> list[Commands]:
    raise ProgramError(complaint)


def _keep(f: Any, kept: dict[str, Any]) -> list[Commands]:
    kept.update(vars(f))
    return []


def _config_norm(f: Any, _: Any) -> list[Commands]:
    """Its constants matter only to commands that are refused."""
    return _refuse(f"softmax {_ABSENT}") if f.softmax and not f.statistic_only else []


def _loop(g: Gemmini, f: Any, kept: dict[str, Any]) -> list[Commands]:
    for name, fields in _LOOP_OPERANDS.items():
        if not fields.keys() <= kept.keys():
            raise ProgramError(f"no loop_ws_{name} has come before it")
    x, dim = SimpleNamespace(**kept, **vars(f)), g.p.dim
    if x.act > 1:
        raise ProgramError(f"activation {x.act} {_ABSENT}")
    if max(x.pad_i, x.pad_j, x.pad_k) >= dim:
        raise ProgramError("its padding must be less than a tile")
    if (
        x.i + x.j
    ) * x.k * dim > g.scratchpad.rows // 2 or x.i * x.j * dim > g.accumulator.rows // 2:
        raise ProgramError("its tiles must fit in half the scratchpad and half the accumulator")
    return list(_Loop(g, x).commands())


class _Loop:
    """Expands as the functional model does: in order, and in the lower halves unless told."""

    def __init__(self, g: Gemmini, x: SimpleNamespace) -> None:
        self._g, self._x, self._dim = g, x, g.p.dim
        half, weights = g.scratchpad.rows // 2, x.k * x.j * self._dim
        self._a, self._b = half * (x.a_half == 2), half * (1 + (x.b_half == 2)) - weights

    def commands(self) -> Iterator[Commands]:
        g, x = self._g, self._x
        for i, j in itertools.product(range(x.i), range(x.j)):
            if x.adds:
                yield self._move(g.mvin[0], "a", 1, ACCUMULATOR, i=i, j=j)
                yield self._move(g.mvin[1], "b", 1, ACCUMULATOR | ADDS, i=i, j=j)
                yield from self._store(i, j)
            elif x.d:
                yield self._move(g.mvin[2], "d", 1 if x.narrow_d else 4, ACCUMULATOR, i=i, j=j)
        for k, j, i in itertools.product(range(0 if x.adds else x.k), range(x.j), range(x.i)):
            yield from self._product(i, j, k)
            if k == x.k - 1:
                yield from self._store(i, j)

    def _product(self, i: int, j: int, k: int) -> Iterator[Commands]:
        g, x = self._g, self._x
        a = {"k": k, "i": i} if x.a_transpose else {"i": i, "k": k}
        b = {"j": j, "k": k} if x.b_transpose else {"k": k, "j": j}
        if x.a and j == 0:
            yield self._move(g.mvin[0], "a", 1, self._a, **a)
        if x.b and i == 0:
            yield self._move(g.mvin[1], "b", 1, self._b, **b)
        rows, cols, depth = self._extents(i=i, j=j, k=k)
        c = ACCUMULATOR | ADDS * bool(k or x.accumulates) | self._row(i=i, j=j)
        weights = GARBAGE if i else self._b + self._row(**b)
        yield g.preload(bd=weights, bd_rows=depth, bd_cols=cols, c=c, c_rows=rows, c_cols=cols)
        left = {"a": self._a + self._row(**a), "a_rows": rows, "a_cols": depth}
        yield g.compute(accumulated=i > 0, **left, bd=GARBAGE, bd_rows=self._dim, bd_cols=self._dim)

    def _store(self, i: int, j: int) -> Iterator[Commands]:
        if self._x.c:
            size, flag = (4, FULL_WIDTH) if self._x.wide_c else (1, 0)
            yield self._move(self._g.mvout, "c", size, ACCUMULATOR | flag, i=i, j=j)

    def _move(self, move: Instruction, matrix: str, size: int, base: int, **tile: int) -> Commands:
        """`tile` is its place along the axis of the stored rows, then along the other."""
        x, (down, across), (rows, cols) = vars(self._x), tile.values(), self._extents(**tile)
        address = x[matrix] + (down * x[f"{matrix}_pitch"] + across) * self._dim * size
        local = base + self._row(**tile)
        return move(address=address % 2**64, local=local, local_rows=rows, local_cols=cols)

    def _row(self, **tile: int) -> int:
        (_, down), (axis, across) = tile.items()
        return int(down * vars(self._x)[axis] + across) * self._dim

    def _extents(self, **tile: int) -> list[int]:
        x = vars(self._x)
        return [self._dim - x[f"pad_{axis}"] * (at == x[axis] - 1) for axis, at in tile.items()]
