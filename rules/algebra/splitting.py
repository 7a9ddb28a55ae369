"""One long reduction as many short ones, which threads can share."""

from random import Random

from eggfuse.egraph import ops
from eggfuse.egraph.operators import reductions, sources
from eggfuse.egraph.term import Term
from eggfuse.rules.heads import Reduce
from eggfuse.rules.rewrite import Sides, rule
from eggfuse.runtime import dims
from eggfuse.runtime.dims import Dim
from eggfuse.runtime.types import DType

_PARTS = 32
_LEAST_PART = 1024
_FEW_RESULTS = 8


def _long_reduction(random: Random) -> list[Term]:
    length = _PARTS * _LEAST_PART + random.choice((0, 1, 37))
    x = sources.input_(name="x", dtype=DType.float32, shape=(random.randint(1, 2), length))
    return [random.choice((ops.sum, ops.amax))(x, -1, random.random() < 0.5)]


@rule(family="algebra", examples=_long_reduction)
def split_reduction(x: Term, reduce: Reduce) -> Sides:
    """With few results there is little to share out, unless each is reduced in parts first."""

    def in_parts() -> Term | None:
        whole, first = reduce(x), x.ndim - len(reduce.axes)
        length = dims.product(x.shape[first:])
        if reduce.axes != tuple(range(first, x.ndim)) or not _is_long(length, whole):
            return None
        rows = ops.reshape(x, (*x.shape[:first], length))
        even = length // (_PARTS * _LEAST_PART) * _PARTS * _LEAST_PART
        parts = rows.narrow(-1, 0, even).reshape((*x.shape[:first], _PARTS, even // _PARTS))
        total = reduce(reduce(parts, axes=(-1,), keep=False), axes=(-1,), keep=False)
        if even != length:
            rest = reduce(rows.narrow(-1, even, length - even), axes=(-1,), keep=False)
            total = reductions.COMBINE[reduce.kind](total, rest)
        return total.reshape(whole.shape)

    return reduce(x), in_parts


def _long_product(random: Random) -> list[Term]:
    length = _PARTS * _LEAST_PART + random.choice((0, 5))
    shapes = (random.randint(1, 2), length), (length, 1)
    a, b = (
        sources.input_(name=str(at), dtype=DType.float32, shape=each)
        for at, each in enumerate(shapes)
    )
    return [a @ b]


def _is_long(length: Dim, result: Term) -> bool:
    few = dims.at_most(result.type.elements, _FEW_RESULTS)
    return few and isinstance(length, int) and length >= _PARTS * _LEAST_PART


@rule(family="algebra", when=lambda a, b: _is_long(a.shape[-1], a @ b), examples=_long_product)
def product_as_sum(a: Term, b: Term) -> Sides:
    """A long dot product is a sum, which can then be split."""

    def summed() -> Term:
        return reductions.reduce(
            a.unsqueeze(-2) * b.mT.unsqueeze(-3), kind="sum", axes=(-1,), keep=False
        )

    return a @ b, summed


RULES = (split_reduction, product_as_sum)
