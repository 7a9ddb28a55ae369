"""One element of a term, as a formula in its index and in the elements of the term's leaves."""

from collections.abc import Callable, Sequence
from typing import Any

from eggfuse.egraph import ops
from eggfuse.egraph.operators import (
    contractions,
    elementwise,
    indexing,
    ordering,
    reductions,
    sources,
)
from eggfuse.egraph.term import Operator, Role, Term, subterms
from eggfuse.runtime.types import DType
from eggfuse.testing.proofs import formulas as f
from eggfuse.testing.proofs.formulas import INT, Formula, Int, OutOfReach, Truth
from eggfuse.testing.proofs.solver import Solver
from eggfuse.testing.proofs.tracing import formula_of

Index = tuple[Int, ...]
Facts = tuple[Formula, ...]

_COMPARISONS: dict[str, Callable[[Int, Int], Truth]] = {
    "lt": f.below,
    "le": f.at_most,
    "eq": f.equal,
    "ne": lambda a, b: f.negation(f.equal(a, b)),
}
_FAR_FROM_WRAPPING = 2**40


def given(facts: Facts, *more: Truth) -> Facts:
    """A falsehood is left out: assuming less is safe."""
    return (*facts, *(each for each in more if isinstance(each, Formula)))


def shape_of(term: Term) -> Index:
    return tuple(map(formula_of, term.shape))


def leaves_of(terms: Sequence[Term]) -> list[Term]:
    return [x for x in subterms(terms) if x.op in (sources.input_, sources.weight)]


def finds_rows(left: Term) -> Truth:
    """That it looks nothing up in an empty table. PyTorch raises there, and so does a program."""
    tests = []
    for term in subterms([left]):
        if term.op is indexing.gather:
            table, *indices = map(shape_of, term.operands)
            filled = f.conjunction(*(f.below(0, n) for n in table[: len(indices)]))
            tests.append(f.disjunction(filled, *map(f.equal, shape_of(term))))
    return f.conjunction(*tests)


def is_mere_rounding(cast: Term, leaves: Sequence[Term]) -> bool:
    """Whether a cast is nothing over the reals. One below its leaves' precision is meant."""
    (x,) = cast.operands
    is_kept = cast.dtype.size > x.dtype.size or any(cast.dtype is each.dtype for each in leaves)
    return x.dtype.is_float and cast.dtype.is_float and is_kept


def definition_of(term: Term, reals: bool) -> Term:
    if term.op is reductions.normalize and reals:  # where there is no error to correct
        (x,), axes = term.operands, term.attrs["axes"]
        centred = x - ops.mean(x, axes, True)
        variance = ops.mean(centred * centred, axes, True)
        return ops.mul(centred, ops.rsqrt(variance + term.attrs["eps"]))
    if term.op.definition is None:
        what = term.attrs["call"] if term.op is sources.opaque else term.op.name
        raise OutOfReach(f"the prover has no meaning for {what}")
    return term.defined()


class Elements:
    """The facts hold wherever an element is read. Elsewhere its formula may mean nothing."""

    def __init__(
        self, solver: Solver, leaves: Sequence[Term], reals: bool, unfolds: bool = True
    ) -> None:
        self._unfolds = unfolds  # the definitions of elementwise operators
        self._solver, self._leaves, self._reals = solver, leaves, reals
        self._made: dict[tuple[Term, Index, Facts, int], Formula] = {}
        self._depth = 0  # of reductions, whose variables it names

    def at(self, term: Term, index: Sequence[Int], facts: Facts) -> Formula:
        key = term, tuple(index), facts, self._depth
        if key not in self._made:
            if meaning := _MEANINGS.get(term.op):
                self._made[key] = meaning(self, term, key[1], facts)
            elif _is_function(term) and (term.op.meaning or not self._unfolds):
                self._made[key] = self._elementwise(term, key[1], facts)
            else:
                self._made[key] = self.at(definition_of(term, self._reals), index, facts)
        return self._made[key]

    def _spread(self, x: Term, shape: Index, index: Index, facts: Facts) -> Formula:
        """Of `x`, as it is broadcast to the shape."""
        skipped = len(shape) - x.ndim
        axes = zip(shape_of(x), shape[skipped:], index[skipped:], strict=True)
        own = [i if n == whole != 1 else f.select(f.equal(n, 1), 0, i) for n, whole, i in axes]
        return self.at(x, own, facts)

    def _leaf(self, term: Term, index: Index, facts: Facts) -> Formula:
        return f.node("read", term.dtype, f"{term.op.name} {term.attrs['name']}", *index)

    def _full(self, term: Term, index: Index, facts: Facts) -> Formula:
        return f.scalar(formula_of(term.attrs["value"]), term.dtype)

    def _iota(self, term: Term, index: Index, facts: Facts) -> Formula:
        return f.scalar(index[0], DType.int64)

    def _elementwise(self, term: Term, index: Index, facts: Facts) -> Formula:
        name, shape = term.op.name, shape_of(term)
        operands = [self._spread(x, shape, index, facts) for x in term.operands]
        if term.op is elementwise.cast:
            is_idle = operands[0].sort is term.dtype
            if is_idle or (self._reals and is_mere_rounding(term, self._leaves)):
                return operands[0] if is_idle else f.node("retyped", term.dtype, *operands)
        positions = list(map(_position, operands))
        if None not in positions and any(x.op == "scalar" for x in operands):
            a, b = positions[0], positions[-1]
            assert a is not None and b is not None
            if name in _COMPARISONS:
                truths = (f.scalar(each, DType.bool) for each in (True, False))
                return f.select(_COMPARISONS[name](a, b), *truths)
            if name in ("add", "sub"):
                return f.scalar((f.plus if name == "add" else f.minus)(a, b), DType.int64)
        if name == "where" and operands[0].op == "select":
            condition, yes, no = operands[0].args
            if (yes.args, no.args) == ((True,), (False,)):
                return f.select(condition, *operands[1:])
        if name == "sub":  # so that z3 need not find out that two adders agree
            return f.node("add", term.dtype, operands[0], f.node("neg", term.dtype, operands[1]))
        return operands[0] if term.op is elementwise.watch else f.node(name, term.dtype, *operands)

    def _broadcast(self, term: Term, index: Index, facts: Facts) -> Formula:
        return self._spread(term.operands[0], shape_of(term), index, facts)

    def _permute(self, term: Term, index: Index, facts: Facts) -> Formula:
        order = list(map(int, term.attrs["order"]))
        return self.at(term.operands[0], [index[order.index(a)] for a in range(term.ndim)], facts)

    def _reshape(self, term: Term, index: Index, facts: Facts) -> Formula:
        """It keeps each element's row-major position, as does any reshape beneath it."""
        (x,) = term.operands
        while x.op is indexing.reshape:
            (x,) = x.operands
        source, target = shape_of(x), shape_of(term)
        own: list[Int] = [0] * len(source)
        for ours, theirs in self._runs(source, target, facts):
            position: Int = 0
            for axis in theirs:
                position = f.plus(f.times(position, target[axis]), index[axis])
            for axis in ours[:0:-1]:
                whole = self._quotient(position, source[axis], facts)
                own[axis], position = f.minus(position, f.times(whole, source[axis])), whole
            for axis in ours[:1]:
                own[axis] = position
        return self.at(x, own, facts)

    def _runs(self, a: Index, b: Index, facts: Facts) -> list[tuple[list[int], list[int]]]:
        """Cuts two shapes of one size into runs of axes that have equal sizes."""
        ours, theirs = ([axis for axis, n in enumerate(x) if n != 1] for x in (a, b))
        runs: list[tuple[list[int], list[int]]] = []
        while True:
            ends = (
                (i, j)
                for i in range(1, len(ours))
                for j in range(1, len(theirs))
                if self._solver.follows(
                    facts,
                    f.equal(
                        f.times(*[a[x] for x in ours[:i]]), f.times(*[b[x] for x in theirs[:j]])
                    ),
                )
            )
            if not (end := next(ends, None)):
                return [*runs, (ours, theirs)]
            runs.append((ours[: end[0]], theirs[: end[1]]))
            ours, theirs = ours[end[0] :], theirs[end[1] :]

    def _quotient(self, x: Int, divisor: Int, facts: Facts) -> Int:
        whole, rest = f.split(x, divisor)
        fits = f.conjunction(f.at_most(0, rest), f.below(rest, divisor))
        return whole if whole != 0 and self._solver.follows(facts, fits) else f.quotient(x, divisor)

    def _slice(self, term: Term, index: Index, facts: Facts) -> Formula:
        own, axis = list(index), int(term.attrs["axis"])
        start, step = (formula_of(term.attrs[name]) for name in ("start", "step"))
        own[axis] = f.plus(start, f.times(step, index[axis]))
        return self.at(term.operands[0], own, facts)

    def _window(self, term: Term, index: Index, facts: Facts) -> Formula:
        (x,), count = term.operands, len(term.attrs["size"])
        stride, dilation = (map(formula_of, term.attrs[name]) for name in ("stride", "dilation"))
        axes = zip(index[x.ndim - count : x.ndim], stride, index[x.ndim :], dilation, strict=True)
        image = [f.plus(f.times(at, step), f.times(tap, gap)) for at, step, tap, gap in axes]
        return self.at(x, (*index[: x.ndim - count], *image), facts)

    def _affine(self, term: Term, index: Index, facts: Facts) -> Formula:
        moves = list(zip(index, term.attrs["steps"], strict=True))
        own = [
            f.plus(formula_of(first), *[f.times(i, formula_of(step[axis])) for i, step in moves])
            for axis, first in enumerate(term.attrs["start"])
        ]
        return self.at(term.operands[0], own, facts)

    def _pad(self, term: Term, index: Index, facts: Facts) -> Formula:
        (x,), own, tests = term.operands, [], []
        for i, n, pair in zip(index, shape_of(x), term.attrs["padding"], strict=True):
            before, after = map(formula_of, pair)
            own.append(f.minus(i, before))
            tests += [before == 0 or f.at_most(before, i), after == 0 or f.below(own[-1], n)]
        inside = self.at(x, own, given(facts, *tests))
        return f.select(f.conjunction(*tests), inside, self._full(term, index, facts))

    def _concat(self, term: Term, index: Index, facts: Facts) -> Formula:
        axis = int(term.attrs["axis"])

        def among(pieces: Sequence[Term], place: Int, facts: Facts) -> Formula:
            own, length = (*index[:axis], place, *index[axis + 1 :]), shape_of(pieces[0])[axis]
            if len(pieces) == 1:
                return self.at(pieces[0], own, facts)
            is_here = f.below(place, length)
            later = among(pieces[1:], f.minus(place, length), given(facts, f.negation(is_here)))
            return f.select(is_here, self.at(pieces[0], own, given(facts, is_here)), later)

        return among(term.operands, index[axis], facts)

    def _gather(self, term: Term, index: Index, facts: Facts) -> Formula:
        table, *indices = term.operands
        shared, extents = term.ndim - table.ndim + len(indices), shape_of(table)[: len(indices)]
        own = []
        for x, n in zip(indices, extents, strict=True):
            element = self._spread(x, shape_of(term)[:shared], index[:shared], facts)
            i = f.node("index", INT, element) if (known := _position(element)) is None else known
            own.append(f.select(f.below(i, 0), 0, f.select(f.below(i, n), i, f.minus(n, 1))))
        filled = [f.below(0, n) for n in extents]
        picked = self.at(table, (*own, *index[shared:]), given(facts, *filled))
        return f.select(f.conjunction(*filled), picked, f.scalar(0, term.dtype))

    def _reduced(
        self, kind: str, extents: Index, facts: Facts, body: Callable[[Index, Facts], Formula]
    ) -> Formula:
        counters = tuple(f.position(f"k{self._depth}_{at}") for at in range(len(extents)))
        self._depth += 1
        each = body(counters, given(facts, *map(f.below, counters, extents)))
        self._depth -= 1
        return f.node("reduce", each.sort, kind, each, *counters, *extents)

    def _reduce(self, term: Term, index: Index, facts: Facts) -> Formula:
        (x,), axes = term.operands, list(map(int, term.attrs["axes"]))
        kept = [i for a, i in enumerate(index) if not (term.attrs["keep"] and a in axes)]

        def each(counters: Index, facts: Facts) -> Formula:
            outer, inner = iter(kept), iter(counters)
            return self.at(x, [next(inner if a in axes else outer) for a in range(x.ndim)], facts)

        extents = tuple(shape_of(x)[axis] for axis in axes)
        return self._reduced(term.attrs["kind"], extents, facts, each)

    def _scan(self, term: Term, index: Index, facts: Facts) -> Formula:
        """Its order is fixed, so on floats it is no reduction, whose order is free."""
        axis, kind = int(term.attrs["axis"]), term.attrs["kind"]

        def each(counters: Index, facts: Facts) -> Formula:
            return self.at(term.operands[0], (*index[:axis], *counters, *index[axis + 1 :]), facts)

        kind = f"running {kind}" if term.dtype.is_float and not self._reals else kind
        return self._reduced(kind, (f.plus(index[axis], 1),), facts, each)

    def _matmul(self, term: Term, index: Index, facts: Facts) -> Formula:
        (a, b), (*batch, rows, columns) = term.operands, shape_of(term)
        depth, (*outer, i, j) = shape_of(a)[-1], index

        def each(counters: Index, facts: Facts) -> Formula:
            first = self._spread(a, (*batch, rows, depth), (*outer, i, *counters), facts)
            second = self._spread(
                b, (*batch, shape_of(b)[-2], columns), (*outer, *counters, j), facts
            )
            return f.node("mul", term.dtype, first, second)

        return self._reduced("sum", (depth,), facts, each)

    def _conv(self, term: Term, index: Index, facts: Facts) -> Formula:
        (x, w), (batch, output, *positions) = term.operands, index
        (outputs, inputs, *taps), groups = shape_of(w), formula_of(term.attrs["groups"])
        is_dense = self._solver.follows(facts, f.equal(groups, 1))
        group = 0 if is_dense else f.quotient(output, f.quotient(outputs, groups))
        geometry = [term.attrs[name] for name in ("stride", "dilation", "padding")]

        def each(counters: Index, facts: Facts) -> Formula:
            (channel, *own), pixel, tests = counters, [], []
            axes = zip(positions, own, shape_of(x)[2:], *geometry, strict=True)
            for at, tap, n, step, gap, pair in axes:
                before, after = map(formula_of, pair)
                moved = f.plus(f.times(at, formula_of(step)), f.times(tap, formula_of(gap)))
                pixel.append(f.minus(moved, before))
                tests += [
                    before == 0 or f.at_most(0, pixel[-1]),
                    after == 0 or f.below(pixel[-1], n),
                ]
            place = batch, f.plus(f.times(group, inputs), channel), *pixel
            inside = self.at(x, place, given(facts, *tests))
            seen = f.select(f.conjunction(*tests), inside, f.scalar(0, term.dtype))
            return f.node("mul", term.dtype, seen, self.at(w, (output, *counters), facts))

        return self._reduced("sum", (inputs, *taps), facts, each)


def _is_function(term: Term) -> bool:
    """Whether its name and dtype say all that it does with its operands' elements."""
    return term.op.role is Role.ELEMENTWISE and set(term.attrs) <= {"dtype"}


def _position(element: Formula) -> Int | None:
    """An int64 as a plain integer, if it is made of sizes and indices and so does not wrap."""
    if element.sort is not DType.int64 or element.op not in ("scalar", "literal"):
        return None
    (x,) = element.args
    if isinstance(x, Formula) and x.sort != INT:
        return None
    terms = f.monomials(x)
    is_small = all(
        len(atoms) == 1 and atoms[0].op in ("size", "position") and abs(c) == 1
        if atoms
        else abs(c) < _FAR_FROM_WRAPPING
        for atoms, c in terms
    )
    found: Int = x
    return found if is_small and sum(bool(atoms) for atoms, _ in terms) <= 2 else None


_MEANINGS: dict[Operator, Callable[[Elements, Term, Index, Facts], Any]] = {
    sources.input_: Elements._leaf,
    sources.weight: Elements._leaf,
    sources.full: Elements._full,
    sources.iota: Elements._iota,
    indexing.broadcast: Elements._broadcast,
    indexing.permute: Elements._permute,
    indexing.reshape: Elements._reshape,
    indexing.slice_: Elements._slice,
    indexing.window: Elements._window,
    indexing.affine: Elements._affine,
    indexing.pad: Elements._pad,
    indexing.concat: Elements._concat,
    indexing.gather: Elements._gather,
    reductions.reduce: Elements._reduce,
    ordering.scan: Elements._scan,
    contractions.matmul: Elements._matmul,
    contractions.conv: Elements._conv,
}
