"""Reads attention out of a softmax, through the views, masks and functions on the way."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from eggfuse.egraph.analysis import Analysis, Classes
from eggfuse.egraph.operators import contractions, elementwise, indexing, reductions, sources
from eggfuse.egraph.term import Role, Term
from eggfuse.rules.algebra.axes import along
from eggfuse.rules.algebra.folding import is_ordinary
from eggfuse.rules.algebra.slices import sunk
from eggfuse.runtime.dims import Shape

_MOST_STEPS = 8  # of arithmetic between the product and the softmax
_A_CAST = 0.25  # of a step, since a half type has two around each operator
_MOST_VIEWS = 16  # in a row
_REARRANGING = (indexing.reshape, indexing.permute)
_MOST_PATHS = 4
_LONGEST_PATH = 64


class Path(NamedTuple):
    """E-nodes that lead up from a matmul, each reading the class of the one before at its place."""

    nodes: tuple[Term, ...]
    places: tuple[int, ...] = ()
    has_softmax: bool = False
    is_cleared: bool = False  # the weights of a row that is wholly masked become zeros

    def spelled(self, classes: Classes) -> Term | None:
        """The one term that has them all, less any clearing."""
        term, scores = classes.canonical(self.nodes[0]), None
        for node, place in zip(self.nodes[1:], self.places, strict=True):
            operands = list(map(classes.oldest, node.operands))
            if scores and node.op is elementwise.where:
                if not _tests_emptiness(node, scores, classes):
                    return None
                continue
            operands[place] = term
            term = node.with_operands(operands)
            scores = node.operands[0] if node.op is reductions.softmax else scores
        return term


def _tests_emptiness(where: Term, scores: Term, classes: Classes) -> bool:
    """By NaN weights, as ONNX does, or by the greatest score, as attention is defined."""
    test, _, weights = where.operands
    if test.op is elementwise.ne:
        return {*map(classes.oldest, test.operands)} == {classes.oldest(weights)}
    top, least = test.operands
    is_top = top.op is reductions.reduce and top is top.operands[0].amax(-1, True)
    is_own = is_top and classes.oldest(top.operands[0]) is classes.oldest(scores)
    return is_own and weights is scores.softmax(-1) and _literal(least) == -math.inf


def _extended(path: Path, node: Term, place: int) -> Path | None:
    op, has_softmax, is_cleared = node.op, path.has_softmax, path.is_cleared
    if op is reductions.softmax and not has_softmax:
        has_softmax = True
    elif has_softmax and op is elementwise.where and place == 2 and _clears(node):
        is_cleared = True
    elif op.role is Role.ELEMENTWISE:
        if node.operands[place].shape != node.shape or (has_softmax and op is not elementwise.cast):
            return None
    elif op not in (*_REARRANGING, indexing.slice_):
        return None
    return Path((*path.nodes, node), (*path.places, place), has_softmax, is_cleared)


def _clears(where: Term) -> bool:
    test, fill, kept = where.operands
    return (
        test.op in (elementwise.ne, elementwise.eq)
        and _literal(fill) == 0
        and kept.shape == where.shape
    )


def _paths(node: Term, facts: Sequence[tuple[Path, ...]]) -> tuple[Path, ...]:
    if node.is_constant or not node.dtype.is_float:
        return ()
    if node.op is contractions.matmul:
        return (Path((node,)),)
    short = ((x, at) for at, fact in enumerate(facts) for x in fact if len(x.nodes) < _LONGEST_PATH)
    return _shortest((), tuple(filter(None, (_extended(x, node, at) for x, at in short))))


def _shortest(old: tuple[Path, ...], new: tuple[Path, ...]) -> tuple[Path, ...]:
    """One from each matmul. Those with a softmax come first."""
    best: dict[object, Path] = {}
    for path in sorted(old + new, key=lambda each: (not each.has_softmax, len(each.nodes))):
        best.setdefault((path.nodes[0], path.has_softmax), path)
    kept = tuple(best.values())[:_MOST_PATHS]
    return old if kept == old else kept


SCORES = Analysis(_paths, _shortest)


class _Matrices(NamedTuple):
    """A tensor seen as a batch of matrices of queries by keys."""

    term: Term
    queries: int
    keys: int

    @property
    def order(self) -> list[int]:
        batch = [axis for axis in range(self.term.ndim) if axis not in (self.queries, self.keys)]
        return [*batch, self.queries, self.keys]

    @property
    def rows(self) -> Shape:
        return tuple(self.term.shape[axis] for axis in self.order[:-1])

    def framed(self, x: Term) -> Term:
        """What broadcasts against the tensor, with the queries and keys as its last two axes."""
        return x.reshape((1,) * (self.term.ndim - x.ndim) + x.shape).permute(self.order)


class _Move(NamedTuple):
    """What a view does to the batch axes and the queries: it reorders them, or regroups them."""

    before: Shape
    after: Shape
    order: tuple[int, ...] | None

    def by_query(self, x: Term) -> Term:
        """Moves what has a row for each query, or one for them all."""
        if self.before[-1] == self.after[-1]:
            return self.by_key(x)
        return x.expand((*self.before, x.shape[-1])).reshape((*self.after, x.shape[-1]))

    def by_key(self, x: Term) -> Term:
        """Moves keys or values. Queries that are split among heads still share them."""
        matrix, rank = x.shape[-2:], len(self.before) - 1
        x = x.reshape((1,) * (rank + 2 - x.ndim) + x.shape)
        if self.order is not None:
            return x.permute([*self.order, rank, rank + 1])
        if set(x.shape[:-2]) <= {1}:
            return x.reshape(matrix)
        if self.before[-1] != self.after[-1]:
            heads = self.before[-1] // self.after[-1]
            x = x.unsqueeze(-3).expand((*self.before[:-1], heads, *matrix))
        else:
            x = x.expand((*self.before[:-1], *matrix))
        return x.reshape((*self.after[:-1], *matrix))

    def inverse(self) -> "_Move":
        order = self.order and tuple(map(self.order.index, range(len(self.order))))
        return _Move(self.after, self.before, order)


class _Scores(NamedTuple):
    q: Term
    k: Term
    scale: float = 1
    masks: tuple[Term, ...] = ()
    fill: float | None = None  # for the masks that no step takes
    steps: tuple[contractions.ScoreStep, ...] = ()

    def then(self, name: str, given: object) -> "_Scores":
        """The masks so far become steps too, to stay ahead of this one."""
        waiting = len(self.masks) - sum(each == "mask" for each, _ in self.steps)
        masks = [("mask", -math.inf if self.fill is None else self.fill)] * waiting
        return self._replace(fill=None, steps=(*self.steps, *masks, (name, given)))


def attended(weights: Term, v: Term, zero_empty: bool) -> Term | None:
    """`weights @ v` as attention, if the weights are a softmax of scaled and masked products."""
    softmax, moves = _under_views(_Matrices(weights, weights.ndim - 2, weights.ndim - 1))
    narrowed = None
    if softmax.term.op is elementwise.cast:
        narrowed = softmax.term.operands[0].dtype
        for _ in range(2):
            if softmax.term.op is not elementwise.cast or not narrowed.is_half:
                return None
            softmax, earlier = _under_views(softmax._replace(term=softmax.term.operands[0]))
            moves = earlier + moves
    term = softmax.term
    if term.op is not reductions.softmax or term.attrs["axis"] != softmax.keys:
        return None
    scores = _scores(softmax._replace(term=term.operands[0]), _MOST_STEPS)
    shape = (weights @ v).shape
    if scores is None or (moves and shape[:-2] != weights.shape[:-2]):
        return None
    if not scores.q.dtype is term.dtype is v.dtype:
        return None
    for move in reversed(moves):
        v = move.inverse().by_key(v)
    result = contractions.attention(
        scores.q,
        scores.k,
        v,
        *scores.masks,
        scale=scores.scale,
        causal=False,
        zero_empty=zero_empty,
        fill=-math.inf if scores.fill is None else scores.fill,
        steps=scores.steps,
        narrowed=narrowed,
    )
    for move in moves:
        result = move.by_query(result)
    return result.reshape(shape)


def _under_views(matrices: _Matrices) -> tuple[_Matrices, list[_Move]]:
    """What the views are views of, and the moves that lead back from it."""
    moves: list[_Move] = []
    for _ in range(_MOST_VIEWS):
        term = matrices.term
        if term.op is indexing.slice_ and (moved := sunk(term)):
            matrices = matrices._replace(term=moved)
            continue
        if term.op not in _REARRANGING:
            break
        queries, keys = ((along(term, axis) or [None])[0] for axis in matrices[1:])
        if queries is None and keys is not None:
            queries = _regrouped_queries(matrices, keys)
        if queries is None or keys is None or queries == keys:
            break
        source, order = _Matrices(term.operands[0], queries, keys), None
        if term.op is indexing.permute:
            order = tuple(source.order.index(term.attrs["order"][a]) for a in matrices.order[:-2])
        if source.rows != matrices.rows or (order or ()) != tuple(sorted(order or ())):
            moves.insert(0, _Move(source.rows, matrices.rows, order))
        matrices = source
    return matrices, moves


def _regrouped_queries(reshaped: _Matrices, keys: int) -> int | None:
    """Where they were before a reshape that splits them into heads, or joins heads to them."""

    def innermost(shape: Shape, but: int) -> int | None:
        return max((a for a, extent in enumerate(shape) if a != but and extent != 1), default=None)

    term = reshaped.term
    is_innermost = innermost(term.shape, reshaped.keys) == reshaped.queries
    return innermost(term.operands[0].shape, keys) if is_innermost else None


def _scores(matrices: _Matrices, steps: float) -> _Scores | None:
    matrices, moves = _under_views(matrices)
    scores = _unviewed_scores(matrices, steps)
    for move in moves:
        scores = scores and scores._replace(
            q=move.by_query(scores.q),
            k=move.by_key(scores.k),
            masks=tuple(map(move.by_query, scores.masks)),
        )
    return scores


def _unviewed_scores(matrices: _Matrices, steps: float) -> _Scores | None:
    term = matrices.term
    if term.op is contractions.matmul and {*matrices[1:]} == {term.ndim - 2, term.ndim - 1}:
        a, b = term.operands
        b = _turned(b)
        return _Scores(a, b) if matrices.queries < matrices.keys else _Scores(b, a)
    places: Sequence[int] = {
        elementwise.add: (0, 1),
        elementwise.mul: (0, 1),
        elementwise.where: (1, 2),
    }.get(term.op, (0,))
    steps -= _A_CAST if term.op is elementwise.cast else 1
    is_step = term.op.role is Role.ELEMENTWISE and term.dtype.is_float and steps >= 0
    for place in places if is_step else ():
        inner = term.operands[place]
        if inner.shape == term.shape and not inner.is_constant:
            scores = _scores(matrices._replace(term=inner), steps)
            if scores and (found := _applied(matrices, place, scores)):
                return found
    return None


def _turned(x: Term) -> Term:
    """`x.mT`, undoing one if it can: no rule merges a weight's views, and they would pile up."""
    is_turned = x.op is indexing.permute and x.operands[0].mT is x
    return x.operands[0] if is_turned else x.mT


def _applied(matrices: _Matrices, place: int, scores: _Scores) -> _Scores | None:
    """The scores after one more operator, of which they are the operand at `place`."""
    op, operands = matrices.term.op, matrices.term.operands
    if op is elementwise.where:
        fill = _literal(operands[3 - place])
        if fill is None or scores.fill not in (None, fill):
            return None
        keep = matrices.framed(operands[0] if place == 1 else ~operands[0])
        return scores._replace(masks=(*scores.masks, keep), fill=fill)
    if len(operands) == 1:
        return scores.then(op.name, matrices.term.attrs.get("dtype"))
    other = operands[1 - place]
    if op in (elementwise.add, elementwise.sub):
        mask = matrices.framed(other if op is elementwise.add else -other)
        return scores._replace(masks=(*scores.masks, mask))
    is_scale = op in (elementwise.mul, elementwise.div) and not scores.steps
    if not is_scale or scores.masks:
        return None if _literal(other) is None else scores.then(op.name, _literal(other))
    if (value := _literal(other)) is not None:
        if not is_ordinary(other):
            return None
        factor = value if op is elementwise.mul else 1 / value
        scale = scores.scale * factor
        is_first = scores.scale == 1  # several scales together might leave the range of a float
        return scores._replace(scale=scale) if is_first else scores.then(op.name, value)
    temperature = matrices.framed(other)
    if temperature.shape[-1] != 1:
        return None
    return scores._replace(q=op(scores.q, temperature))


def _literal(term: Term) -> float | None:
    return float(term.attrs["value"]) if term.op is sources.full and term.is_constant else None
