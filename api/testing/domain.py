"""The values on which PyTorch raises. No operator here fails, so the terms do not say so."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from eggfuse.egraph import interpreter
from eggfuse.egraph.operators import elementwise, indexing, sources
from eggfuse.egraph.term import Term, subterms
from eggfuse.rules.equation import Equation, Rewrite
from eggfuse.runtime import dims
from eggfuse.runtime.types import Array, Kind
from eggfuse.testing.values import fitted

Values = Mapping[Term, Array]


def fallible(rule: Equation, lefts: Sequence[Term]) -> list[Term]:
    """Lookups and integer divisions. In the tensor language's own terms, a rule must keep even what
    those give where PyTorch raises, since importers rely on it.
    """
    if not isinstance(rule, Rewrite) or any(each.native for each in rule.variables.values()):
        return []
    return [x for x in subterms(lefts) if x.op is indexing.gather or _divides_integers(x)]


def _divides_integers(x: Term) -> bool:
    return x.op in (elementwise.quotient, elementwise.fmod) and x.dtype.kind is Kind.INTEGER


def refused(terms: Sequence[Term], given: Values) -> Iterator[tuple[Term, int | None]]:
    """Each index that is out of range, with its axis's extent; and each divisor that has a zero."""
    for term in terms:
        first, *others = term.operands
        with np.errstate(all="ignore"):
            found = list(interpreter.evaluate(others, given))
        if term.op is not indexing.gather:
            yield from [(others[0], None)] if 0 not in term.shape and not found[0].all() else ()
            continue
        for index, places, extent in zip(others, found, first.shape, strict=False):
            if ((places < 0) | (places >= extent)).any():
                yield index, dims.example(extent)


def within(terms: Sequence[Term], given: Values, random: np.random.Generator) -> dict[Term, Array]:
    """Values like these, which are more often accepted. Vast indices often become the last."""
    found = dict(given)
    for operand, extent in refused(terms, given):
        leaves = (x for x in subterms([operand]) if x.op in (sources.input_, sources.weight))
        for leaf in (x for x in leaves if x.dtype.kind is Kind.INTEGER and extent != 0):
            x = found[leaf].astype(np.int64)
            if extent is None:
                x = np.where(x == 0, 1, x)
            else:
                x = np.where(random.random(x.shape) < 0.5, x % extent, x.clip(0, extent - 1))
            found[leaf] = fitted(x, leaf.dtype)
    return found
