"""Makes an operator's operands agree, where capture spells one size in several ways.

Capture merges two sizes only if it can solve their equation for a symbol, and some of its operators
do not compare sizes at all. The type rules need one spelling.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch.utils import _pytree as pytree

from eggfuse.egraph.term import Term
from eggfuse.frontends.assumptions import Assumption, equal
from eggfuse.runtime import capacity, dims
from eggfuse.runtime.dims import Dim
from eggfuse.runtime.errors import IllTyped

T = TypeVar("T")

_MOST_PAIRS = 32
_COUNTS = (*range(9), 100, 10**6)


def agreeing(translate: Callable[[Any], T], operands: Any) -> tuple[T, list[Assumption]]:
    """If the operands are ill-typed, it equates as few as it can of the sizes that look equal."""
    try:
        return translate(operands), []
    except NotImplementedError as error:
        pairs = _alike([x for x in pytree.tree_leaves(operands) if isinstance(x, Term)])
        if not isinstance(error.__cause__, IllTyped) or not 0 < len(pairs) <= _MOST_PAIRS:
            raise
        failure = error

    def fits(pairs: Sequence[tuple[Dim, Dim]]) -> bool:
        try:
            translate(_respelled(operands, pairs))
        except NotImplementedError:
            return False
        return True

    if not fits(pairs):
        raise failure
    for pair in list(pairs):
        fewer = [each for each in pairs if each is not pair]
        pairs = fewer if fits(fewer) else pairs
    assumed = [each for pair in pairs for each in equal(*pair)]
    return translate(_respelled(operands, pairs)), assumed


def _alike(terms: Sequence[Term]) -> list[tuple[Dim, Dim]]:
    """Pairs that are equal in the example. Those likelier to be so by chance come first."""
    found: dict[frozenset[Dim], bool] = {}
    for one, other in itertools.combinations([*(x.shape[::-1] for x in terms), (1,)], 2):
        for (here, a), (there, b) in itertools.product(enumerate(one), enumerate(other)):
            if a != b and _look_equal(a, b):
                found[frozenset((a, b))] = found.get(frozenset((a, b)), False) or here == there
    ordered = (sorted(pair, key=_complexity) for pair in sorted(found, key=found.__getitem__))
    return [(a, b) for a, b in ordered]


def _look_equal(a: Dim, b: Dim) -> bool:
    """Measured sizes have made-up examples, so they must agree at every count that is tried."""
    measured = capacity.measured_in(a, b)
    counts = _COUNTS if measured else (0,)
    values = ([dims.substitute(x, dict.fromkeys(measured, n)) for x in (a, b)] for n in counts)
    return all(dims.example(x) == dims.example(y) for x, y in values)


def _complexity(size: Dim) -> tuple[bool, int, str]:
    return not isinstance(size, int), len(repr(size)), repr(size)


def _respelled(operands: Any, pairs: Sequence[tuple[Dim, Dim]]) -> Any:
    groups: dict[Dim, set[Dim]] = {}
    for a, b in pairs:
        group = groups.get(a, {a}) | groups.get(b, {b})
        groups |= dict.fromkeys(group, group)

    def respell(x: Term) -> Term:
        for axis, size in enumerate(x.shape):
            if (simplest := min(groups.get(size, [size]), key=_complexity)) != size:
                x = x.narrow(axis, 0, simplest)
        return x

    return pytree.tree_map_only(Term, respell, operands)
