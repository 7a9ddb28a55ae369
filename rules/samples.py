"""Parts of the example programs by which rules are tested."""

import itertools
from collections.abc import Callable
from random import Random

from eggfuse.egraph import ops
from eggfuse.egraph.operators import indexing, sources
from eggfuse.egraph.term import Term
from eggfuse.runtime import dims
from eggfuse.runtime.dims import Dim
from eggfuse.runtime.types import DType


def given(name: str, *shape: int, dtype: DType = DType.float32) -> Term:
    return sources.input_(name=name, dtype=dtype, shape=shape)


def weight(name: str, *shape: int) -> Term:
    return sources.weight(name=name, dtype=DType.float32, shape=shape)


def some_product(most: int) -> Callable[[Random], list[Term]]:
    """Up to so many products in a row, each spelled in one of many ways."""

    def example(random: Random) -> list[Term]:
        numbers = itertools.count()

        def new(*shape: Dim) -> Term:
            make = weight if random.random() < 0.3 else given
            return make(f"x{next(numbers)}", *map(dims.example, shape))

        def step(x: Term) -> Term:
            (rows, columns), n = x.shape, random.choice((1, 2, 6, 12))
            square, picks = (columns, columns), given("i", n, 1, dtype=DType.int64) % (rows + 1)
            diagonal = ops.coordinate(square, 0).eq(ops.coordinate(square, 1))
            ways: list[Callable[[], Term]] = [
                lambda: x @ new(columns, n),
                lambda: (new(n, columns) @ x.T).T,
                lambda: (x[:, :, None] * new(columns, n)).sum(1),
                lambda: (x[None] @ new(2, columns, n)).transpose(0, 1).flatten(1),
                lambda: (x / 3 * new(rows, 1)).sum(0, True),
                lambda: x @ new(columns).where(diagonal, 0),
                lambda: x @ (new(*square) - new(columns, 1) @ new(1, columns)),
                lambda: x @ (new(columns, 1, 1) * new(2, n)).flatten(1),
                lambda: picks.eq(sources.iota(length=rows)).to(x.dtype) @ x,
                lambda: (
                    (given("j", dims.example(rows), dtype=DType.int64) % 3)
                    .eq(sources.iota(length=n)[:, None])
                    .to(x.dtype)
                    @ x
                ),
                lambda: (
                    indexing.gather(
                        new(2, columns), given("k", dims.example(rows), 9, dtype=DType.int64) % 2
                    )
                    * x[:, None]
                ).sum(-1),
                lambda: indexing.gather(x, picks, ops.coordinate((1, columns), 1)),
            ]
            return random.choice(ways)()

        x = given("x", *(random.choice((2, 6, 12)) for _ in range(2)))
        for _ in range(random.randint((most + 1) // 2, most)):
            x = step(x)
        return [x]

    return example
