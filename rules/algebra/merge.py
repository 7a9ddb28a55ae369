"""Contractions that share an input become one, and each result is a slice of it.

Any number of siblings merge in one step. Merging them pair by pair would add every subset.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

from eggfuse.egraph import ops
from eggfuse.egraph.graph import Graph
from eggfuse.egraph.operators import contractions, elementwise, sources
from eggfuse.egraph.patterns import Head, HeadVariable, Match, variable
from eggfuse.egraph.term import Term, subterms
from eggfuse.rules.algebra.folding import by_channel, channel_axis
from eggfuse.rules.algebra.slices import AxisSlice
from eggfuse.rules.rewrite import Equality, Equation
from eggfuse.rules.samples import given, weight
from eggfuse.runtime.dims import Dim

_X, _W, _BIAS = map(variable, ("x", "w", "bias"))
_CONTRACTIONS = (contractions.conv, contractions.matmul)
_PRODUCT = HeadVariable("contract", _CONTRACTIONS)(_X, _W)
_BIASED = _PRODUCT + _BIAS
_AFFINE = (elementwise.add, elementwise.sub, elementwise.mul, elementwise.div)


class _Sibling(NamedTuple):
    result: Term
    product: Term
    bias: Term | None  # one value for each channel


@dataclass(frozen=True, eq=False, kw_only=True)
class Merge(Equation):
    def equalities(self, fresh: Sequence[Match], earlier: Sequence[Match]) -> Iterator[Equality]:
        inputs = {match.terms[_X] for match in fresh}
        families: dict[object, dict[Term, _Sibling]] = defaultdict(dict)
        for match in (*earlier, *fresh):
            if match.terms[_X] in inputs and (sibling := self._sibling(match)):
                (x, w), is_conv = sibling.product.operands, sibling.product.op is contractions.conv
                depth = w.shape[1:] if is_conv else w.shape[:-1]
                key = x, sibling.product.label, depth, sibling.bias is None
                families[key].setdefault(sibling.result, sibling)
        for family in families.values():
            if len(family) > 1 and len(siblings := _unrelated(family.values())) > 1:
                yield from _merged(siblings)

    def _sibling(self, match: Match) -> _Sibling | None:
        contract, x, w = match.heads[_PRODUCT], match.terms[_X], match.terms[_W]
        if not w.is_constant or contract.attrs.get("groups", 1) != 1:
            return None
        result, product, bias = _root(match), contract(x, w), None
        if _BIAS in match.terms:
            bias = by_channel(match.terms[_BIAS], contract)
            if bias is None or not bias.is_constant or result.shape != product.shape:
                return None
            bias = bias.expand(product.shape[channel_axis(contract)])
        return _Sibling(result, product, bias)


def _unrelated(siblings: Iterable[_Sibling]) -> list[_Sibling]:
    """Leaves out a later layer that reads the input only because it was composed with a sibling."""
    found, seen = [], set[Term]()
    for sibling in siblings:
        recipe = subterms([sibling.product.operands[1]])
        matrices = {term for term in recipe if term.op is sources.weight and term.ndim > 1}
        if seen.isdisjoint(matrices):
            found.append(sibling)
            seen |= matrices
    return found


def _merged(siblings: Sequence[_Sibling]) -> Iterator[Equality]:
    first = siblings[0].product
    contract = Head(first.op, first.attrs)
    axis = channel_axis(contract)
    weights = [sibling.product.operands[1] for sibling in siblings]
    merged = contract(
        first.operands[0], ops.cat(weights, 0 if first.op is contractions.conv else -1)
    )
    if biases := [sibling.bias for sibling in siblings if sibling.bias]:
        merged += ops.cat(biases).reshape((-1, *[1] * (-1 - axis)))
    start: Dim = 0
    for result, product, _ in siblings:
        yield result, AxisSlice(axis, start, product.shape[axis])(merged)
        start += product.shape[axis]


def _root(match: Match) -> Term:
    return match.terms[_BIASED if _BIAS in match.terms else _PRODUCT]


def _finished_layers(graph: Graph) -> Callable[[Match], bool]:
    """A layer merges in one form only: after all of its scales and shifts have been folded."""
    terms, finished = subterms(graph.roots), set(graph.roots)
    for term in terms:
        is_folded = any(x.is_constant and x.ndim != term.ndim for x in term.operands)
        if term.op not in _AFFINE or not is_folded:
            finished.update(term.operands)
    # Where one sibling lacks a bias, the others must merge without theirs.
    inputs = {term.operands[0] for term in finished if term.op in _CONTRACTIONS}
    sums = (term for term in finished if term.op is elementwise.add)
    bare = {
        x
        for each in sums
        for x in each.operands
        if x.op in _CONTRACTIONS and x.operands[0] in inputs
    }
    return lambda match: (
        _root(match) in finished or (_BIAS not in match.terms and _root(match) in bare)
    )


def _siblings(random: Random) -> list[Term]:
    x, taps = given("x", 2, 3, 4, 3), random.choice([(), (1, 1), (3, 2)])
    layer, biased = ops.conv2d if taps else ops.linear, random.random() < 0.5
    widths = [random.randint(1, 5) for _ in range(random.randint(2, 4))]
    return [
        layer(x, weight(f"w{at}", width, 3, *taps), weight(f"b{at}", width) if biased else None)
        for at, width in enumerate(widths)
    ]


merge_products = Merge(
    name="merge_products",
    family="merge",
    doc="`x @ a` and `x @ b` are slices of `x @ cat(a, b)`; so with biases, and convolutions.",
    patterns=(_PRODUCT,),
    other_spellings=((_BIASED,),),
    scope=_finished_layers,
    examples=_siblings,
)

RULES = (merge_products,)
