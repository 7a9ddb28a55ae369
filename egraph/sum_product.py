"""The sum-product form of an e-class: one of its elements, as sums of products of other tensors'.

However a product is spelled, its views become indices, and a diagonal, an identity matrix or a
one-hot becomes an equality of two. The analysis keeps, for each class, the region of multilinear
e-nodes that has the most factors. `expand` reads the formula from that.
"""

import enum
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from eggfuse.egraph import ops
from eggfuse.egraph.analysis import Analysis
from eggfuse.egraph.indexed import Axis, Index, Indexed, atoms, unify
from eggfuse.egraph.operators import contractions, elementwise, indexing, ordering, sources
from eggfuse.egraph.operators.reductions import reduce
from eggfuse.egraph.term import Operator, Term
from eggfuse.runtime import dims
from eggfuse.runtime.types import DType

MOST_FACTORS = 20
_MOST_PRODUCTS = 4  # in a sum
_DEEPEST = 120
_REPEATS = 4  # of each row of a table, from which on it may pay to multiply the table itself
_POSITIONS = (DType.int32, DType.int64)

VIEWS = (indexing.reshape, indexing.permute, indexing.broadcast)
ADDITIONS = (elementwise.add, elementwise.sub)


class Region(NamedTuple):
    """An e-node, and the regions of the operands that it is linear in. A factor has none."""

    node: Term
    parts: tuple["Region", ...] = ()
    factors: int = 1
    # It holds a matmul, an equality, or a product that is larger than its factors.
    has_product: bool = False
    is_indicator: bool = False  # it is 1 where two positions are equal, and otherwise 0
    # The elements of its factors: all of them, and those that are not constant.
    elements: int = 0
    varying: int = 0


def _factor(node: Term) -> Region:
    size = 1 if node.op is sources.full else size_of(node)
    return Region(node, elements=size, varying=size * (not node.is_constant))


def size_of(term: Term) -> int:
    return dims.example(term.type.elements)


def is_literal(term: Term, value: float) -> bool:
    return unviewed(term).op is sources.full and unviewed(term).attrs["value"] == value


def unviewed(term: Term) -> Term:
    while term.op in VIEWS:
        (term,) = term.operands
    return term


def _as_made(positions: Term) -> Term:
    """Less the views, and the casts and shifts that change no position."""
    x = unviewed(positions)
    is_cast = x.op is elementwise.cast and x.operands[0].op is sources.iota
    is_same = is_cast and dims.at_most(x.shape[0], 2**31) and x.dtype in _POSITIONS
    is_same = is_same or (x.op is elementwise.add and is_literal(x.operands[1], 0))
    return _as_made(x.operands[0]) if is_same else x


def _is_indicator(node: Term) -> bool:
    if node.op is ordering.scatter:
        zeros, index, ones = node.operands
        is_single = ones.shape[node.attrs["axis"]] == 1 and index.shape == ones.shape
        sets = node.attrs["kind"] in ("set", "sum")
        return is_single and sets and is_literal(zeros, 0) and is_literal(ones, 1)
    is_equality = node.op is elementwise.eq and node.operands[0].dtype in _POSITIONS
    return is_equality and any(_as_made(x).op is sources.iota for x in node.operands)


def _linear_in(node: Term, facts: Sequence[Region]) -> Sequence[Region]:
    op = node.op
    if op in (*VIEWS, *ADDITIONS, elementwise.mul, elementwise.neg, contractions.matmul):
        return facts
    if op is elementwise.div:
        return facts[0], _factor(node.operands[1])
    if op is elementwise.where:
        return facts[:2] if facts[0].is_indicator and is_literal(node.operands[2], 0) else ()
    if op is elementwise.cast:
        return facts if facts[0].is_indicator else ()
    if op is indexing.gather:
        table = node.operands[0]  # one that may grow is small only in the example
        repeats = isinstance(table.shape[0], int) and size_of(node) > _REPEATS * size_of(table)
        return facts[:1] if facts[0].factors > 1 or repeats else ()
    return facts if op is reduce and node.attrs["kind"] == "sum" else ()


def _region(node: Term, facts: Sequence[Region]) -> Region:
    # A convolution's patches count as no factor, and what is made of them has rules of its own.
    if node.op is indexing.window or (node.op in VIEWS and not facts[0].factors):
        return Region(node, factors=0)
    if 0 in node.shape or any(0 in x.shape for x in node.operands):
        return _factor(node)
    if _is_indicator(node):
        return Region(node, factors=2, has_product=True, is_indicator=True)
    parts = list(_linear_in(node, facts))
    if not parts or not all(part.factors for part in parts):
        return _factor(node)
    while sum(part.factors for part in parts) > MOST_FACTORS:
        largest = max(range(len(parts)), key=lambda at: parts[at].factors)
        parts[largest] = _factor(node.operands[largest])
    elements, varying = sum(x.elements for x in parts), sum(x.varying for x in parts)
    grows, is_view = size_of(node) > elements, node.op in VIEWS
    has_product = node.op is contractions.matmul or any(part.has_product for part in parts)
    has_product = has_product or (grows and node.op in (elementwise.mul, elementwise.div))
    # A constant is free, so it is only worth taking apart if its factors are smaller. So is a sum,
    # if a product is on one side.
    if (node.is_constant and not (grows or is_view)) or (node.op in ADDITIONS and not has_product):
        return _factor(node)
    # A sum counts as two factors, or a change anywhere would run down a whole residual network.
    factors = 2 if node.op in ADDITIONS else sum(part.factors for part in parts)
    is_indicator = parts[0].is_indicator and (is_view or node.op is elementwise.cast)
    return Region(node, tuple(parts), factors, has_product, is_indicator, elements, varying)


def factors_in(region: Region) -> list[Term]:
    """What it multiplies, with each addition as one."""
    if not region.parts or region.node.op in ADDITIONS:
        return [region.node]
    return [each for part in region.parts for each in factors_in(part)]


REGIONS = Analysis(_region, lambda old, new: new if new.factors > old.factors > 0 else old)


class Kind(enum.Enum):
    TENSOR = enum.auto()
    DIVISOR = enum.auto()
    EQUALITY = enum.auto()  # 1 where the tensor holds the position of `picked`, and otherwise 0
    LOOKUP = enum.auto()  # the same, but a position out of range counts as the nearest


@dataclass(frozen=True, eq=False)
class Factor:
    term: Term
    axes: tuple[Axis, ...]
    kind: Kind = Kind.TENSOR
    picked: Axis = ()

    @property
    def tensor(self) -> Indexed:
        return Indexed(self.term, tuple(map(atoms, self.axes)))


class Product(NamedTuple):
    factors: tuple[Factor, ...]
    summed: Axis = ()
    is_negated: bool = False


@dataclass
class Form:
    """The element at `axes` is the sum of the products."""

    axes: tuple[Axis, ...]
    products: list[Product] = field(default_factory=list)
    nodes: list[Term] = field(default_factory=list)  # those that it was read from, operands first
    groups: set[frozenset[Factor]] = field(default_factory=set)  # the factors that they multiply
    outline: list[object] = field(default_factory=list)  # the same for forms of one shape
    sums: list[tuple[Term, tuple[Axis, ...]]] = field(default_factory=list)  # each with its indices
    # Each with its two sides.
    additions: list[tuple[Term, list[Product], list[Product]]] = field(default_factory=list)

    @property
    def is_square(self) -> bool:
        """Whether it multiplies a sum by itself, row by row or column by column."""
        pairs = (x for x in itertools.combinations(self.sums, 2) if x[0][0] is x[1][0])
        axes = (both for (_, a), (_, b) in pairs for both in zip(a, b, strict=True))
        return any({*atoms(ours)} & {*atoms(theirs)} for ours, theirs in axes)


def expand(root: Region, opens: Callable[[Region, Sequence[Term]], bool]) -> Form:
    """`opens(region, path)` says whether to look inside a region that those e-nodes lead to."""
    form = Form(_fresh(root.node))
    form.products = _Expansion(form, opens).of(root, form.axes, (), _MOST_PRODUCTS)
    return form


def operand_of(factor: Factor, place: int) -> Factor:
    """Of an elementwise factor, and without its views."""
    term = factor.term.operands[place]
    return Factor(*_beneath(term, factor.axes, unviewed(term)))


def _fresh(term: Term) -> tuple[Axis, ...]:
    return tuple((Index(size),) for size in term.shape)


def _broadcast(axes: Sequence[Axis], operand: Term) -> tuple[Axis, ...]:
    own = zip(axes[len(axes) - operand.ndim :], operand.shape, strict=True)
    return tuple(() if size == 1 else axis for axis, size in own)


def _viewed(view: Term, axes: Sequence[Axis]) -> tuple[Axis, ...] | None:
    """The indices of its operand."""
    source = view.operands[0]
    if view.op is indexing.permute:
        return tuple(axes[view.attrs["order"].index(axis)] for axis in range(view.ndim))
    if view.op is not indexing.reshape:
        return _broadcast(axes, source)
    own = _fresh(source)
    return own if unify(sum(axes, ()), sum(own, ())) else None


def _positions(term: Term, axes: Sequence[Axis]) -> tuple[Term, tuple[Axis, ...]]:
    """An integer operand, less the views that place it."""
    return _beneath(term, axes, _as_made(term))


def _beneath(term: Term, axes: Sequence[Axis], base: Term) -> tuple[Term, tuple[Axis, ...]]:
    own = _broadcast(axes, term)
    while term is not base and (inner := _viewed(term, own)) is not None:
        term, own = term.operands[0], inner
    return term, own


@dataclass
class _Expansion:
    form: Form
    opens: Callable[[Region, Sequence[Term]], bool]
    factors: int = 1

    def of(
        self, region: Region, axes: tuple[Axis, ...], path: tuple[Term, ...], room: int
    ) -> list[Product]:
        """At most `room` products."""
        node, found = region.node, None
        if node.op is sources.full and node.shape:
            return [Product((Factor(ops.full((), node.attrs["value"], dtype=node.dtype), ()),))]
        more = max(len(region.parts) - 1, 0)
        has_room = self.factors + more <= MOST_FACTORS and (room > 1 or node.op not in ADDITIONS)
        is_open = region.is_indicator or (region.parts and has_room and len(path) < _DEEPEST)
        if is_open and (not path or self.opens(region, path)):
            self.factors += more
            found = self._opened(region, axes, (*path, node), room)
        self.form.outline.append((node.type, node.stage, found and (node.op, node.label)))
        if found is None:
            return [Product((Factor(node, axes),))]
        self.form.nodes.append(node)
        self.form.sums += [(node, axes)] * (node.op in (contractions.matmul, reduce))
        self.form.groups.update(frozenset(each.factors) for each in found)
        return found

    def _opened(
        self, region: Region, axes: tuple[Axis, ...], path: tuple[Term, ...], room: int
    ) -> list[Product] | None:
        node, parts, op = region.node, region.parts, region.node.op
        if not parts:
            return [Product((_indicator(node, axes),))]
        if op in ADDITIONS:
            first = self.of(parts[0], _broadcast(axes, node.operands[0]), path, room - 1)
            second = self.of(parts[1], _broadcast(axes, node.operands[1]), path, room - len(first))
            self.form.additions.append((node, first, second))
            return first + (_negated(second) if op is elementwise.sub else second)
        read = _READS.get(op, _elementwise)(node, axes)
        if read is None:
            return None
        found = [Product(read.factors, read.summed, op is elementwise.neg)]
        pairs = list(zip(parts, read.operands, strict=False))
        if op is elementwise.div:
            found = [Product((Factor(node.operands[1], pairs.pop()[1], Kind.DIVISOR),))]
        # Only one operand may be a sum: the product of two can cancel where neither of them does.
        expanded: dict[int, list[Product]] = {}
        for at in sorted(range(len(pairs)), key=lambda at: -size_of(node.operands[at])):
            expanded[at] = self.of(*pairs[at], path, room)
            room = 1 if len(expanded[at]) > 1 else room
        for _, products in sorted(expanded.items()):
            found = [
                Product(a.factors + b.factors, a.summed + b.summed, a.is_negated != b.is_negated)
                for a in found
                for b in products
            ]
        return found


def _negated(products: Sequence[Product]) -> list[Product]:
    return [each._replace(is_negated=not each.is_negated) for each in products]


def _indicator(node: Term, axes: tuple[Axis, ...]) -> Factor:
    if node.op is ordering.scatter:
        index = _positions(node.operands[1], axes)
        return Factor(*index, Kind.EQUALITY, axes[node.attrs["axis"]])
    sides = [_positions(x, axes) for x in node.operands]
    index, (counter, own) = sorted(sides, key=lambda side: side[0].op is sources.iota)
    if counter.op is not sources.iota:
        return Factor(node, axes)
    return Factor(*index, Kind.EQUALITY, own[0])


class _Read(NamedTuple):
    """How an operator reads the operands that it is linear in."""

    operands: Sequence[tuple[Axis, ...]]
    summed: Axis = ()
    factors: tuple[Factor, ...] = ()


def _elementwise(node: Term, axes: tuple[Axis, ...]) -> _Read | None:
    return _Read([_broadcast(axes, x) for x in node.operands])


def _view(node: Term, axes: tuple[Axis, ...]) -> _Read | None:
    own = _viewed(node, axes)
    return None if own is None else _Read([own])


def _matmul(node: Term, axes: tuple[Axis, ...]) -> _Read:
    (a, b), (*batch, rows, columns) = node.operands, axes
    steps = (Index(a.shape[-1]),)
    left, right = _broadcast([*batch, rows, steps], a), _broadcast([*batch, steps, columns], b)
    return _Read([left, right], steps)


def _sum(node: Term, axes: tuple[Axis, ...]) -> _Read:
    over, fresh = node.attrs["axes"], _fresh(node.operands[0])
    kept = (axis for at, axis in enumerate(axes) if not (node.attrs["keep"] and at in over))
    own = tuple(axis if at in over else next(kept) for at, axis in enumerate(fresh))
    return _Read([own], tuple(fresh[at][0] for at in over))


def _gather(node: Term, axes: tuple[Axis, ...]) -> _Read:
    table, *indices = node.operands
    front = node.ndim - table.ndim + len(indices)
    picked = _fresh(table)[: len(indices)]
    lookups = tuple(
        Factor(*_positions(index, axes[:front]), Kind.LOOKUP, axis)
        for index, axis in zip(indices, picked, strict=True)
    )
    return _Read([picked + axes[front:]], sum(picked, ()), lookups)


_READS: dict[Operator, Callable[[Term, tuple[Axis, ...]], _Read | None]] = {
    **dict.fromkeys(VIEWS, _view),
    contractions.matmul: _matmul,
    reduce: _sum,
    indexing.gather: _gather,
}
