"""Cuts a kernel into stages, each with one reduction or contraction at most; links their axes."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from eggfuse.egraph.alternatives import ROW_MAJOR, Layout
from eggfuse.egraph.formula import Read
from eggfuse.egraph.operators import (
    contractions,
    elementwise,
    indexing,
    narrow,
    reductions,
    sources,
    winograd,
)
from eggfuse.egraph.term import Role, Term, replace, subterms
from eggfuse.lower.ir import primitives
from eggfuse.lower.schedule import sorting
from eggfuse.lower.schedule.schedule import Setting
from eggfuse.runtime import dims
from eggfuse.runtime.dims import Dim
from eggfuse.runtime.types import DType

HEAVY = (Role.REDUCTION, Role.CONTRACTION, Role.COMPOUND, Role.WHOLE)

_SPELLED_OUT = (reductions.softmax, reductions.log_softmax)
_REARRANGING = (indexing.reshape, indexing.permute)
_READ_IMAGES = (*narrow.CONVOLUTIONS, reductions.pool, winograd.to_tiles)
_DEAR = 4  # cycles for a vector; such an operator is stored rather than computed twice

Axis = tuple[Term, int]  # of a stage's value; or, below zero, one that its heavy operator reduces


class Stage(NamedTuple):
    tensor: Term  # as later stages read it
    body: Term  # over the kernel's parameters and earlier stages' tensors
    layout: Layout
    value: Term  # over the kernel's parameters alone
    heavy: Term | None = None  # the reduction or contraction in that value which it computes


def plain(tensor: Term, body: Term) -> Stage:
    return Stage(tensor, body, ROW_MAJOR, body)


def placeholder(name: str, like: Term) -> Term:
    return sources.input_(name=name, dtype=like.dtype, shape=like.shape)


def spelled_out(roots: Sequence[Term]) -> list[Term]:
    """With compounds and softmax in the reductions that define them, which can then be stages."""
    made: dict[Term, Term] = {}
    for term in subterms(roots):
        made[term] = term.with_operands(map(made.__getitem__, term.operands))
        if term.op.role is Role.COMPOUND:
            made[term] = _flushing(contractions.in_stages(made[term]), made[term].operands)
        elif term.op in _SPELLED_OUT:
            made[term] = _defined(made[term], flushes=term.op is reductions.log_softmax)
    return [made[root] for root in roots]


def _flushing(root: Term, operands: Sequence[Term]) -> Term:
    """Spelled out, with no subnormal powers: they would slow the product that reads them."""
    for term in subterms([root], down_to=operands):
        if term.op is reductions.softmax and term not in operands:
            return replace(root, {term: _defined(term, flushes=True)})
    return root


def _defined(softmax: Term, flushes: bool) -> Term:
    """If it `flushes`, powers that would be subnormal are zero, which is quicker."""
    root = softmax.defined()
    if not flushes or root.dtype is not DType.float32:
        return root
    own = subterms([root], down_to=softmax.operands)
    powers = next(x for x in reversed(own) if x.op is elementwise.exp)
    return replace(root, {powers: primitives.exp_of_negative(*powers.operands)})


def cut(
    results: Sequence[tuple[Term, Layout]], prefix: str, kept: Sequence[Term] = ()
) -> tuple[list[Stage], list[Stage]]:
    """The inner stages in order, `kept` among them; and one for each result, which none reads."""
    roots = [root for root, _ in results]
    terms = subterms([*roots, *kept])
    readers: dict[Term, set[Term | None]] = {term: set() for term in terms}
    for term in terms:
        for operand in term.operands:
            readers[operand].add(term)
    alone = {root for root in roots if not readers[root] and [*roots, *kept].count(root) == 1}
    for root in (*roots, *kept):
        readers[root].add(None)
    heavy = _epilogues(terms, readers, alone)
    inner = _stored(terms, readers, {*heavy, *kept}, alone)
    bodies: dict[Term, Term] = {}
    made: dict[Term, Term] = {}
    stages: list[Stage] = []
    for term in terms:
        made[term] = bodies[term] = term.with_operands(map(made.__getitem__, term.operands))
        if term in inner:
            made[term] = placeholder(f"{prefix}{len(stages)}", term)
            layout = _layout(term, readers)
            stages.append(Stage(made[term], bodies[term], layout, term, heavy.get(term)))
    last = [
        Stage(
            placeholder(f"{prefix}{len(stages) + at}", root),
            made[root],
            layout,
            root,
            None if root in inner else heavy.get(root),
        )
        for at, (root, layout) in enumerate(results)
    ]
    return stages, last


_Readers = Mapping[Term, set[Term | None]]


def _epilogues(terms: Sequence[Term], readers: _Readers, alone: set[Term]) -> dict[Term, Term]:
    """For the last term of each heavy operator's epilogue, that operator.

    An epilogue ends at a term through which everything else reads it. Where two would meet, the
    later one takes the rest.
    """
    ends: dict[Term, Term] = {}
    taken: set[Term] = set()
    for place in reversed(range(len(terms))):
        if (heavy := terms[place]).op.role not in HEAVY:
            continue
        inside, waiting, end = [heavy], set(readers[heavy]), heavy
        for term in terms[place + 1 :] if heavy.op.role is not Role.WHOLE else ():
            if term not in waiting:
                continue
            is_view = term.op in _REARRANGING and waiting == {term}
            keeps_shape = term.op.role is Role.ELEMENTWISE and term.shape == inside[-1].shape
            if term in taken or not (is_view or keeps_shape):
                break
            waiting.remove(term)
            inside.append(term)
            if not waiting and (not is_view or term in alone or _tiles_better(term, end)):
                end = term
            waiting |= readers[term]
        taken.update(inside[: inside.index(end) + 1])
        ends[end] = heavy
    return ends


def _tiles_better(view: Term, source: Term) -> bool:
    """Axes that a view parts can be tiled apart, and rows that it joins can be tiled as one."""
    ours, theirs = ([size for size in each.shape if size != 1] for each in (view, source))
    joins_rows = view.op is indexing.reshape and view.operands[0] is source
    return len(ours) > len(theirs) or (joins_rows and ours != theirs and ours[-1:] == theirs[-1:])


def _stored(
    terms: Sequence[Term], readers: _Readers, ends: set[Term], alone: set[Term]
) -> set[Term]:
    """The terms that go to scratch memory."""
    derived = {*ends}  # from the result of a heavy operator
    for term in terms:
        if not derived.isdisjoint(term.operands):
            derived.add(term)
    stored: set[Term] = set()
    users: dict[Term | None, set[Term | None]] = {None: {None}}  # the stages that would compute it
    for term in reversed(terms):
        role, direct = term.op.role, readers[term] - {None}
        users[term] = set().union(*map(users.__getitem__, readers[term]))
        if role is Role.WHOLE or any(x and x.op.role is Role.WHOLE for x in direct):
            stored.add(term)
        elif term in alone:
            users[term] = {term}
        elif term in ends:
            stored.add(term)
        elif role is Role.ELEMENTWISE:
            is_factor = term in derived and any(map(_is_contraction, _through(term, readers)))
            if is_factor or (len(users[term]) > 1 and _is_dear(term)):
                stored.add(term)
        if term in stored:
            users[term] = {term}
    return stored


def _is_contraction(term: Term) -> bool:
    return term.op.role is Role.CONTRACTION


def _is_dear(term: Term) -> bool:
    if term.op.definition:
        return term.dtype.is_float and term.op.name != "relu"
    return primitives.cycles(term.op, term.operands[-1].dtype) >= _DEAR


def _through(term: Term, readers: _Readers) -> Iterator[Term]:
    """Its readers, beyond any views and padding."""
    for reader in filter(None, readers[term]):
        if reader.op.role is Role.VIEW or reader.op in (indexing.pad, contractions.triangle):
            yield from _through(reader, readers)
        else:
            yield reader


def _layout(term: Term, readers: _Readers) -> Layout:
    after = list(_through(term, readers))
    if term.ndim == 3 and (
        term.op is winograd.to_tiles or any(x.op is winograd.from_tiles for x in after)
    ):
        return Layout.of((1, 0, 2), term.shape)
    if any(x.op in _READ_IMAGES and term.ndim == x.operands[0].ndim > 2 for x in after):
        return Layout.of((0, *range(2, term.ndim), 1), term.shape)
    return ROW_MAJOR


class Axes:
    """Sets of the stages' axes along which they move together."""

    def __init__(self, stages: Sequence[Stage], setting: Setting) -> None:
        self._setting, self._values = setting, {stage.tensor: stage.value for stage in stages}
        self._sets: dict[Axis, set[Axis]] = {}
        for stage in stages:
            if stage.body.op.role is Role.WHOLE:
                (x,) = stage.body.operands
                for axis in set(range(x.ndim)) - {stage.body.attrs.get("axis", x.ndim - 1)}:
                    self._join((stage.value, axis), (self._values[x], axis))
                if sorting.takes_chunks(stage.body):
                    self._join((stage.value, ~0), (self._values[x], x.ndim - 1))
                continue
            for axis, read in self._reads(stage.body):
                self._join((stage.value, axis), read)
            heavy = [x for x in subterms([stage.body]) if x.op.role in HEAVY]
            for number, operands in reduced_axes(heavy[0]).items() if heavy else ():
                for operand, wanted in operands:
                    for axis, read in self._reads(operand):
                        if axis == wanted:
                            self._join((stage.value, ~number), read)

    def with_(self, value: Term, axis: int) -> dict[Term, list[int]]:
        """For each stage's value, those of its axes that go with this one."""
        found = defaultdict(list)
        for other, own in self._sets.get((value, axis), [(value, axis)]):
            found[other].append(own)
        return dict(found)

    def _reads(self, term: Term) -> Iterator[tuple[int, Axis]]:
        formula = self._setting.formula_of(term)
        axes = {v: axis for axis, variables in enumerate(formula.variables) for v in variables}
        for node in formula.nodes:
            if isinstance(node, Read) and node.parameter in self._values:
                for place, index in enumerate(node.index):
                    for variable in dims.symbols(index) & axes.keys():
                        yield axes[variable], (self._values[node.parameter], place)

    def _join(self, *axes: Axis) -> None:
        joined = set(axes).union(*(self._sets.get(axis, ()) for axis in axes))
        self._sets.update(dict.fromkeys(joined, joined))


def reduced_axes(heavy: Term) -> dict[int, list[Axis]]:
    """The axes that it could reduce a piece at a time, each as its operands have it."""
    if heavy.op is reductions.reduce:
        return {axis: [(heavy.operands[0], axis)] for axis in heavy.attrs["axes"]}
    if heavy.op is contractions.matmul:
        a, b = heavy.operands
        return {0: [(a, a.ndim - 1), (b, b.ndim - 2)]}
    return {0: [(heavy.operands[0], heavy.ndim - 1)]} if sorting.takes_chunks(heavy) else {}


def unviewed(root: Term, layout: Layout) -> tuple[Term, Layout]:
    """What fills the same memory, before a last view has merged or moved its axes."""
    while root.op is indexing.permute or (root.op is indexing.reshape and layout == ROW_MAJOR):
        if root.op is indexing.permute:
            order = tuple(root.attrs["order"][axis] for axis in layout.axes(root.ndim))
            layout = Layout.of(order, root.operands[0].shape)
        (root,) = root.operands
    return root, layout


def sliced(term: Term, axis: int, start: Dim, length: Dim) -> Term:
    if length == term.shape[axis]:
        return term
    return indexing.slice_(term, axis=axis, start=start, length=length)
