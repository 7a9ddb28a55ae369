"""Computes terms with NumPy: the reference for compiled code, and what prepares weights."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from eggfuse.egraph.graph import Check, Graph, measured_by
from eggfuse.egraph.operators.sources import KEY
from eggfuse.egraph.term import Term, in_order
from eggfuse.runtime import dims
from eggfuse.runtime.dims import Symbol
from eggfuse.runtime.types import Array, DType


def evaluate(
    roots: Sequence[Term], given: Mapping[Term, Array], known: Mapping[Symbol, int] | None = None
) -> Iterator[Array]:
    """Yields each root's value in turn, holding no other value longer than it is needed.

    `known` has any sizes that cannot be read from the shapes of what is given. A measured size
    must have its effect among the earlier roots, or be given by `with_sizes`. Unless it is given,
    the random key is that of the first call after seeding with 0.
    """
    given = {KEY: np.zeros(2, np.int64), **given}
    sizes = dict(known or {}) | {
        size: extent
        for term, array in given.items()
        for dim, extent in zip(term.shape, np.shape(array), strict=False)
        if (size := dims.as_symbol(dim))
    }
    sizes |= {size: int(count) for term, count in given.items() if (size := measured_by(term))}
    needs: dict[Term, tuple[Term, ...]] = {}

    def needed(term: Term) -> tuple[Term, ...]:
        if term in given:
            needs[term] = ()
        elif term.op.meaning:
            needs[term] = term.operands
        elif term.op.definition:
            needs[term] = (term.defined(),)
        else:
            raise KeyError(f"No value was given for {term}")
        return needs[term]

    pending = iter(in_order(roots, needed))
    readers = Counter([*roots, *(operand for each in needs.values() for operand in each)])
    values: dict[Term, Array] = {}

    def take(term: Term) -> Array:
        readers[term] -= 1
        return values[term] if readers[term] else values.pop(term)

    for root in roots:
        while root not in values:
            term = next(pending)
            operands = list(map(take, needs[term]))
            if operands and (size := measured_by(term)):
                sizes[size] = int(operands[0])
            values[term] = given[term] if term in given else _apply(term, operands, sizes)
        yield take(root)


def with_sizes(graph: Graph, given: Mapping[Term, Array]) -> dict[Term, Array]:
    """With the sizes that the graph measures, so that any of its terms can be evaluated."""
    measures = graph.measures.values()
    values = list(evaluate([x for each in measures for x in (*each.operands, each)], given))
    return {**given, **dict(zip(measures, values[::2], strict=True))}


def run(
    graph: Graph, given: Mapping[Term, Array], sizes: Mapping[Symbol, int] | None = None
) -> list[Array]:
    """The graph's outputs. Raises if a check fails, and applies the updates to `given`."""
    values = evaluate(graph.roots, given, sizes)
    for effect in graph.effects:
        value = next(values)
        if isinstance(effect, Check) and value:
            raise effect.failure.error(effect.failure.message)
    results = [np.array(value) for value in values]
    for update, value in zip(graph.updates, results[len(graph.outputs) :], strict=True):
        given[update.target][...] = value
    return results[: len(graph.outputs)]


def _apply(term: Term, operands: list[Array], sizes: Mapping[Symbol, int]) -> Any:
    if not term.op.meaning:
        return operands[0]
    attributes = {name: _concrete(value, sizes) for name, value in term.attrs.items()}
    with np.errstate(all="ignore"):
        value = term.op.meaning(*operands, **attributes)
    if term.dtype is DType.object:
        return value
    value = np.asarray(value)
    assert (value.dtype, value.shape) == (term.dtype.numpy, _concrete(term.shape, sizes)), term
    return value


def _concrete(value: Any, sizes: Mapping[Symbol, int]) -> Any:
    if isinstance(value, tuple):
        return tuple(_concrete(each, sizes) for each in value)
    return dims.evaluate(value, sizes) if isinstance(value, dims.Expr) else value
