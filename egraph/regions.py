"""Builds loops and branches from terms, closing their bodies over what they read from outside."""

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from eggfuse.egraph import ops
from eggfuse.egraph.fences import fenced
from eggfuse.egraph.graph import Check, Graph, Origin, Region, Update, sizes_in
from eggfuse.egraph.operators import control, indexing, ordering, sources
from eggfuse.egraph.term import Operator, Role, Term, in_order, subterms
from eggfuse.runtime import capacity, dims
from eggfuse.runtime.dims import Dim
from eggfuse.runtime.types import DType, TensorType

_LOOPS = itertools.count()  # tells apart what nested loops carry, until their bodies are closed


class Body(NamedTuple):
    """Some results, and the checks, loops and branches that lead to them, in program order."""

    results: Sequence[Term]
    effects: Sequence[Check | Term] = ()

    @property
    def graph(self) -> Graph:
        return Graph((), tuple(self.results), tuple(dict.fromkeys(self.effects)))


def loop(
    go: Term,
    initial: Sequence[Term],
    step: Callable[[list[Term]], Body],
    outer: Collection[Term] = (),
    origins: Mapping[Term, Origin] | None = None,
) -> Body:
    """`while go: go, *carried = step(carried).results`, which gives what was last carried.

    `outer` has the terms that the body was given from outside. What does not change from one turn
    to the next is computed before the loop, which is safe because operators never fail.
    """
    number = next(_LOOPS)
    carried = [_parameter(f"loop {number}.{at}", each) for at, each in enumerate(initial)]
    return _loop(go, initial, carried, step(list(carried)), outer, origins or {})


def _loop(
    go: Term,
    initial: Sequence[Term],
    carried: Sequence[Term],
    body: Body,
    outer: Collection[Term],
    origins: Mapping[Term, Origin],
) -> Body:
    (again, *values), effects = body
    updates = [
        Update(*pair) for pair in zip(carried, values, strict=True) if pair[0] is not pair[1]
    ]
    graph = Graph((), (_truth(again),), tuple(dict.fromkeys(effects)), tuple(updates))
    varying = {*carried, *(each for each in effects if isinstance(each, Term))}
    measured = graph.measures.keys()
    for term in _own_terms([graph], outer):
        if not varying.isdisjoint(term.operands) or (measured and measured & sizes_in([term])):
            varying.add(term)

    def is_outside(term: Term) -> bool:
        is_work = term.op.role is not Role.VIEW and bool(term.operands)
        return term not in varying and (is_work or term in outer)

    regions, captured = _closed([graph], carried, is_outside, origins)
    types = [each.type for each in initial]
    return _results(control.loop, [_truth(go), *initial, *captured], regions, types)


def scan(
    length: Dim,
    initial: Sequence[Term],
    step: Callable[[list[Term], Term], Body],
    outer: Collection[Term] = (),
    origins: Mapping[Term, Origin] | None = None,
    backwards: bool = False,
) -> Body:
    """A loop over `range(length)`. `step(carried, at)` gives what to carry, and then some rows.

    The results are what was last carried, and then those rows, each stacked in place.
    """
    zero, count = ops.to(0, DType.int64), len(initial)
    name = f"scan {next(_LOOPS)}"
    place, *given = (_parameter(f"{name}.{at}", x) for at, x in enumerate([zero, *initial]))
    results, effects = step(list(given), place)
    rows = results[count:]
    stacks = [ops.full((length, *each.shape), 0, dtype=each.dtype) for each in rows]
    first, following = (zero + (length - 1), place - 1) if backwards else (zero, place + 1)
    filling = [_parameter(f"{name} stack {at}", each) for at, each in enumerate(stacks)]
    filled = [
        ordering.scatter(stack, place.reshape(1), each.unsqueeze(0), kind="set", axis=0)
        for stack, each in zip(filling, rows, strict=True)
    ]
    again = following >= 0 if backwards else following < length
    body = Body([again, following, *results[:count], *filled], effects)
    start, carried = [first, *initial, *stacks], [place, *given, *filling]
    looped = _loop(zero < length, start, carried, body, outer, origins or {})
    return looped._replace(results=looped.results[1:])


def row(x: Term, at: Term) -> Term:
    """`x[at]`, for a step of a `scan`."""
    return indexing.gather(x, at)


def branch(
    condition: Term,
    then: Body,
    otherwise: Body,
    outer: Collection[Term] = (),
    origins: Mapping[Term, Origin] | None = None,
) -> Body:
    """One of two bodies. `outer` has the terms that they were given from outside.

    If both are pointwise, both are computed: that fuses with what is around, where a jump cannot.
    """
    condition, graphs = _truth(condition), [then.graph, otherwise.graph]
    own = _own_terms(graphs, outer)
    # The condition may be all that keeps a view within a measured size.
    is_measured = any(capacity.measured_in(*x.shape) for term in own for x in term.operands)
    if not is_measured and all(term.op.role <= Role.MOVE or term.is_constant for term in own):
        checks = [
            check._replace(failed=check.failed & taken)
            for body, taken in ((then, condition), (otherwise, ~condition))
            for check in body.effects
            if isinstance(check, Check)
        ]
        pairs = zip(then.results, otherwise.results, strict=True)
        return Body([ops.where(condition, *pair) for pair in pairs], checks)
    inner = {each for graph in graphs for each in graph.effects}

    def is_outside(term: Term) -> bool:
        return term in outer or (term.op is control.result and term.operands[0] not in inner)

    regions, captured = _closed(graphs, [], is_outside, origins or {})
    return _results(control.branch, [condition, *captured], regions, [x.type for x in then.results])


def _truth(condition: Term) -> Term:
    return ops.to(condition, DType.bool).reshape(())


def _parameter(name: str, like: Term, source: Operator = sources.input_) -> Term:
    return source(name=name, dtype=like.dtype, shape=like.shape)


def _own_terms(graphs: Sequence[Graph], outer: Collection[Term]) -> list[Term]:
    roots = [root for graph in graphs for root in graph.roots]
    terms = subterms(roots, down_to=outer)
    own = [term for term in terms if term not in outer]
    for term in own:
        if term.op.role is Role.OPAQUE:
            raise NotImplementedError(f"its body needs {term.attrs['call']}, which PyTorch runs")
    return own


def _closed(
    graphs: Sequence[Graph],
    carried: Sequence[Term],
    is_outside: Callable[[Term], bool],
    origins: Mapping[Term, Origin],
) -> tuple[list[Region], list[Term]]:
    """The graphs as regions, and the terms to pass them after those that are carried.

    Weights are passed as they are, so that a body can fold and pack them as it likes.
    """

    def is_passed(term: Term) -> bool:
        return term.op.role is Role.SOURCE or (not term.is_constant and is_outside(term))

    roots = [root for graph in graphs for root in graph.roots]
    terms = in_order([*carried, *roots], lambda term: () if is_passed(term) else term.operands)
    passed = list(filter(is_passed, terms))
    made = {
        term: _parameter(f"passed {at}", term, term.op if term.is_constant else sources.input_)
        for at, term in enumerate(passed)
    }
    parameters = tuple(made.values())
    for term in terms:
        if term not in made:
            made[term] = term.with_operands(made[x] for x in term.operands)
    inner = {size for graph in graphs for size in graph.measures}
    extents = (n for graph in graphs for root in graph.outputs for n in root.shape)
    if not inner.isdisjoint(capacity.measured_in(*extents)):
        raise NotImplementedError("the size of a result of its body depends on data")
    symbols = set(sizes_in(subterms(made.values()))) - inner
    regions = []
    for graph in (each.with_roots(made) for each in graphs):
        held = set(subterms(graph.roots))
        closed = Graph(
            tuple(each for each in parameters if not each.is_constant),
            graph.outputs,
            graph.effects,
            tuple(each._replace(target=made[each.target]) for each in graph.updates),
            {made[x]: origins[x] for x in terms if x in origins and made[x] in held},
        )
        regions.append(Region(fenced(closed), parameters, tuple(sorted(symbols))))
    return regions, passed[len(carried) :]


def _results(
    op: Operator, operands: Sequence[Term], regions: Sequence[Region], types: Sequence[TensorType]
) -> Body:
    """It is an effect, since it may raise, or never end if the checks before it would have."""
    sizes = tuple(map(dims.of, regions[0].symbols))
    whole = op(*operands, regions=regions, types=types, sizes=sizes)
    results = [
        control.result(whole, place=place, dtype=dtype, shape=shape)
        for place, (dtype, shape) in enumerate(types)
    ]
    return Body(results, [whole])
