"""Proposes operands and attributes that are likely to suit an operator.

Its type rule has the last word. Attributes go by their names, so a new operator that uses the
usual names needs nothing here.
"""

import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from eggfuse.egraph.draws import Draw
from eggfuse.egraph.operators import contractions, elementwise, indexing, reductions
from eggfuse.egraph.term import Operator
from eggfuse.runtime.errors import IllTyped
from eggfuse.runtime.types import DType, TensorType

Sizes = tuple[int, ...]
Attributes = dict[str, Any]

_DTYPES = (
    *[DType.float32] * 9,
    *(DType.int64, DType.int32, DType.int64, DType.float64, DType.bool, DType.uint8),
    *(DType.float16, DType.bfloat16, DType.int8, DType.int16, DType.float32, DType.float32),
)
_NUMBERS = (2, 1, 0, -1, 0.5, 3, 0.1, -2.5, -0.0, 0.25, 1e-5, 1e4, -math.inf)
_ROUNDED_SCORES = (("mask", -2.0), ("cast", DType.float16), ("cast", DType.float32))


class Proposer:
    """One instance's worth of choices. It has few extents, so that coincidences are common."""

    def __init__(self, draw: Draw, notable: Sequence[float] = (), large: bool = False) -> None:
        self.draw, self._notable = draw, notable
        extents = [2, 3, 1, 4, 5, 2, 3, 4, 6, 7, 8, *((16, 32, 64, 9, 12, 128) * 2 * large)]
        extents += [int(n) + more for n in notable if 4 < n <= 4096 for more in (0, 0, 1) * large]
        self._extents = [draw.of(extents) for _ in range(draw.of((2, 1, 3, 4, 1, 3, 5)))]
        self._extents += [0] if draw.one_in(12) else []
        self.rank = draw.of((1, 2, 0, 2, 3, 4, 2, 3, 4, 4))
        self.dtype = draw.of(_DTYPES)

    def extent(self) -> int:
        return self.draw.of(self._extents)

    def any_dtype(self) -> DType:
        return self.draw.of(_DTYPES[8:])

    def number(self) -> Any:
        return self.draw.of((*_NUMBERS, *self._notable, *self._notable))

    def shape(self, rank: int | None = None) -> Sizes:
        return tuple(self.extent() for _ in range(self.rank if rank is None else rank))

    def axis(self, rank: int) -> int:
        axes: list[int] = [*range(rank), *range(-rank, 0)]
        return self.draw.of(axes or [0])

    def beside(self, shape: Sizes) -> Sizes:
        """A shape that broadcasts against this one."""
        way = self.draw.below(8)
        if way < 3:
            return shape
        if way == 3:
            return (
                *self.shape(self.draw.below(2)),
                *(n if n != 1 else self.extent() for n in shape),
            )
        kept = self.draw.below(len(shape) + 1)
        thin = [
            n if a == kept or (way == 4 and self.draw.below(2)) else 1 for a, n in enumerate(shape)
        ]
        return tuple(thin[self.draw.of((kept, 0, max(kept - 1, 0))) :])

    def operands(self, op: Operator, known: Sequence[TensorType | None]) -> list[TensorType]:
        """Fills in the types that are None."""
        shapes: list[Any] = [each and each.shape for each in known]
        data = [x.dtype for at, x in enumerate(known) if x and self._dtype(op, at) is None]
        shapes = _OPERANDS.get(op, _broadcasting)(self, shapes)
        dtype = data[0] if data else self.dtype
        if not data and dtype.is_half and op is not elementwise.cast and self.draw.below(4):
            dtype = DType.float32
        return [
            given or TensorType(self._dtype(op, place) or dtype, shape)
            for place, (given, shape) in enumerate(zip(known, shapes, strict=True))
        ]

    def _dtype(self, op: Operator, place: int) -> DType | None:
        """The dtype of an operand that does not hold data."""
        if op is elementwise.where and place == 0:
            return DType.bool
        if op is contractions.attention and place > 2 and self.draw.one_in(3):
            return DType.bool
        return DType.int64 if op is indexing.gather and place else None

    def attributes(self, op: Operator, types: Sequence[TensorType]) -> Attributes:
        shapes: list[Any] = [each.shape for each in types] or [self.shape()]
        found = _TOGETHER[op](self, *shapes) if op in _TOGETHER else {}
        for name, parameter in _attributes_of(op).items():
            optional = parameter.default is not parameter.empty
            if name not in found and not (optional and self.draw.one_in(2)):
                found[name] = self.attribute(name, str(parameter.annotation), shapes[0])
        return found

    def attribute(self, name: str, annotation: str, shape: Sizes) -> Any:
        rank, draw = len(shape), self.draw
        match name:
            case "axis":
                return self.axis(rank)
            case "axes":
                return tuple(draw.shuffled(range(-rank, 0))[: draw.of((1, 1, 2, 3))])
            case "order":
                return tuple(draw.shuffled(range(rank)))
            case "kind":
                return draw.of(("sum", "max", "sum", *reductions.COMBINE))
            case "dtype":
                return draw.of(_DTYPES[6:])
            case "eps":
                return draw.of((1e-5, 0.1))
            case "scale":
                return draw.of((1, 0.5, 0.3, 2))
            case "fill":
                return draw.of((-math.inf, -1e9, -2))
            case "steps":
                return draw.of(((), (), (("tanh", None), ("mul", 3.0)), _ROUNDED_SCORES))
            case "narrowed":
                return draw.of((None, None, None, DType.float16))
            case "shape":
                return shape
            case "padding":
                return self.padding(draw.below(rank + 1))
            case "length":
                return self.extent()
        if "bool" in annotation:
            return draw.one_in(2)
        return draw.of((1, 2, 0, 3, -1)) if "int" in annotation else self.number()

    def each(self, count: int, *options: int) -> Sizes:
        """A value for each image axis, mostly the same."""
        if self.draw.one_in(4):
            return tuple(self.draw.of(options) for _ in range(count))
        return (self.draw.of(options),) * count

    def padding(self, count: int) -> tuple[tuple[int, int], ...]:
        before = self.each(count, 0, 1, 1, 2)
        after = self.each(count, 0, 1, 2) if self.draw.one_in(5) else before
        return tuple(zip(before, after, strict=True))

    def geometry(self, count: int) -> Attributes:
        plain = self.draw.below(2) == 0
        return {
            "stride": (1,) * count if plain else self.each(count, 2, 1, 3),
            "dilation": (1,) * count if plain else self.each(count, 1, 1, 2),
        }


@functools.cache
def _attributes_of(op: Operator) -> Mapping[str, inspect.Parameter]:
    parameters = inspect.signature(op.infer).parameters.items()
    return {name: each for name, each in parameters if each.kind is each.KEYWORD_ONLY}


def _first(p: Proposer, shape: Sizes | None, least_rank: int) -> Sizes:
    if shape is not None and len(shape) < least_rank:
        raise IllTyped("too few axes")
    return p.shape(max(p.rank, least_rank)) if shape is None else shape


def _broadcasting(p: Proposer, shapes: list[Sizes | None]) -> list[Sizes]:
    first = _first(p, next((each for each in shapes if each is not None), None), 0)
    if all(each is None for each in shapes) and shapes:
        shapes[p.draw.below(len(shapes))] = first
    return [p.beside(first) if each is None else each for each in shapes]


def _matmul(p: Proposer, shapes: list[Sizes | None]) -> list[Sizes]:
    a, b = shapes
    if a is None and b is not None:
        return [(*p.beside(b[:-2]), p.extent(), _first(p, b, 2)[-2]), b]
    a = _first(p, a, 2)
    return [a, (*(p.beside(a[:-2]) if p.draw.one_in(2) else ()), a[-1], p.extent())]


def _conv(p: Proposer, shapes: list[Sizes | None]) -> list[Sizes]:
    x, w = shapes
    if x is None:
        rank = len(w) - 2 if w else p.draw.of((2, 2, 2, 1))
        image = [n + p.draw.below(3) for n in p.shape(rank)]
        x = (p.draw.of((1, 2, p.extent())), w[1] if w else p.extent(), *image)
    channels = _first(p, x, 3)[1]
    groups = p.draw.of((1, 1, 1, channels or 1, 2 - channels % 2))
    taps = p.each(len(x) - 2, 1, 3, 3, 2, min(channels or 1, 3))
    return [
        x,
        (p.extent() if groups == 1 else groups * p.draw.of((1, 2)), channels // groups, *taps),
    ]


def _attention(p: Proposer, shapes: list[Sizes | None]) -> list[Sizes]:
    *batch, queries, width = q = _first(p, shapes[0], 2)
    k = _first(p, shapes[1] or (*batch, p.extent(), width), 2)
    masks = [p.beside((*batch, queries, k[-2])) for _ in shapes[3:]]
    return [q, k, (*k[:-1], p.extent()), *masks]


def _concat(p: Proposer, shapes: list[Sizes | None]) -> list[Sizes]:
    first = _first(p, next(filter(None, shapes), None), 1)
    axis = p.draw.below(len(first))
    return [(*first[:axis], p.extent(), *first[axis + 1 :]) for _ in shapes]


def _gather(p: Proposer, shapes: list[Sizes | None]) -> list[Sizes]:
    positions = p.shape(p.draw.of((1, 2, 0)))
    return [_first(p, shapes[0], len(shapes) - 1), *[positions] * (len(shapes) - 1)]


def _reshaped(p: Proposer, shape: Sizes) -> Attributes:
    found = list(shape)
    for _ in range(p.draw.of((1, 1, 2))):
        at, way = p.draw.below(len(found) + 1), p.draw.below(4)
        if way == 0 or at == len(found):
            found.insert(at, 1)
        elif way == 1:
            found[at : at + 2] = [math.prod(found[at : at + 2])]
        elif way == 2:
            part = p.draw.of([n for n in (2, 3, 4, 1) if found[at] % n == 0])
            found[at : at + 1] = [part, found[at] // part]
        else:
            found = p.draw.shuffled([n for n in found if n != 1])
    return {"shape": tuple(found)}


def _sliced(p: Proposer, shape: Sizes) -> Attributes:
    axis = p.axis(len(_first(p, shape, 1)))
    extent, step = shape[axis], p.draw.of((1, 1, 1, 2, -1, 3))
    start = p.draw.of((-(step < 0), p.extent(), p.draw.below(extent or 1))) % (extent or 1)
    room = len(range(start, extent if step > 0 else -1, step)) if extent else 0
    length = p.draw.of((room, min(p.extent(), room), room and 1 + p.draw.below(room)))
    return {"axis": axis, "start": start, "length": length, "step": step}


def _windowed(p: Proposer, shape: Sizes) -> Attributes:
    count = min(len(shape), p.draw.of((2, 1)))
    return {"size": p.each(count, 2, 1, 3), **p.geometry(count)}


def _pooled(p: Proposer, shape: Sizes) -> Attributes:
    found = _windowed(p, shape)
    return {**found, "padding": p.padding(len(found["size"])), "kind": p.draw.of(("max", "sum"))}


def _convolved(p: Proposer, x: Sizes, w: Sizes) -> Attributes:
    groups = _first(p, x, 3)[1] // (_first(p, w, 3)[1] or 1) or 1
    return {**p.geometry(len(x) - 2), "padding": p.padding(len(x) - 2), "groups": groups}


def _expanded(p: Proposer, shape: Sizes) -> Attributes:
    grown = (p.extent() if n == 1 and p.draw.below(3) < 2 else n for n in shape)
    return {"shape": (*p.shape(p.draw.below(2)), *grown)}


def _joined(p: Proposer, *shapes: Sizes) -> Attributes:
    differing = [at for at, each in enumerate(zip(*shapes, strict=False)) if len(set(each)) > 1]
    return {"axis": differing[0] - p.draw.of((0, len(shapes[0])))} if differing else {}


_OPERANDS: dict[Operator, Callable[[Proposer, list[Sizes | None]], list[Sizes]]] = {
    contractions.matmul: _matmul,
    contractions.conv: _conv,
    contractions.attention: _attention,
    indexing.concat: _concat,
    indexing.gather: _gather,
}
# Attributes that depend on one another, or mean something of their own.
_TOGETHER: dict[Operator, Callable[..., Attributes]] = {
    indexing.reshape: _reshaped,
    indexing.broadcast: _expanded,
    indexing.slice_: _sliced,
    indexing.window: _windowed,
    indexing.concat: _joined,
    reductions.pool: _pooled,
    contractions.conv: _convolved,
}
