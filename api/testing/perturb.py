"""Changes one thing in a program, to find what lies just outside the cases that a rule is for."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from eggfuse.egraph.operators import elementwise, indexing, sources
from eggfuse.egraph.proposals import Proposer
from eggfuse.egraph.repairs import overlapping
from eggfuse.egraph.solving import edited_leaf
from eggfuse.egraph.term import Role, Term, subterms
from eggfuse.runtime.types import DType

_RELATED = (elementwise.add, elementwise.sub, elementwise.mul, elementwise.div)

Change = Callable[[Term, list[Term]], Term | None]  # remakes a term from its new operands


def rebuilt(program: Sequence[Term], leaves: Mapping[Term, Term], change: Change) -> list[Term]:
    """Raises if it is left ill typed."""
    made = dict(leaves)
    for term in subterms(program):
        if term not in made:
            operands = [made[each] for each in term.operands]
            made[term] = change(term, operands) or _following(term, operands)
    return [made[each] for each in program]


def _following(term: Term, operands: list[Term]) -> Term:
    """A shape among its attributes grows with the operand, as if it had been computed from that."""
    if term.op not in (indexing.reshape, indexing.broadcast):
        return term.with_operands(operands)
    shapes: list[Any] = [term.operands[0].shape, operands[0].shape, list(term.shape), term.shape]
    old, new, shape, written = shapes
    for axis in range(-len(old), 0) if len(old) == len(new) else ():
        if old[axis] == new[axis] or 0 in old:
            continue
        if term.op is indexing.broadcast:
            shape[axis] = new[axis] if old[axis] == shape[axis] else shape[axis]
        elif held := overlapping(old, axis % len(old), written):
            shape[held[0]] = shape[held[0]] * new[axis] // old[axis]
    return term.op(*operands, shape=shape)


def of_anything(program: Sequence[Term], p: Proposer) -> Change:
    # What has more attributes has more ways to go wrong.
    chosen = p.draw.of([x for x in subterms(program) for _ in range(max(len(x.attrs), 1))])
    if chosen.op.role is Role.SOURCE:
        return of_leaf(chosen, p)
    return _of_attribute(chosen, p) if chosen.attrs else _of_operator(chosen, p)


def of_axis(leaf: Term, axis: int, extent: int) -> Change:
    other = edited_leaf(leaf, axis, extent)
    return lambda term, _: other if term is leaf else None


def of_every_extent(extent: int) -> Change:
    """A confusion of two axes is ill typed, and so does no harm, unless they are as long."""

    def change(term: Term, _: list[Term]) -> Term | None:
        if term.operands or "shape" not in term.attrs:
            return None
        return edited_leaf(term, "shape", tuple(n if n in (0, 1) else extent for n in term.shape))

    return change


def of_rank(rank: int) -> Change:
    def change(term: Term, _: list[Term]) -> Term | None:
        is_highest = not term.operands and "shape" in term.attrs and term.ndim == rank
        return edited_leaf(term, "shape", term.shape[1:]) if is_highest else None

    return change


def of_leaf(leaf: Term, p: Proposer) -> Change:
    if leaf.op is sources.full:
        return _of_attribute(leaf, p)
    draw, op, dtype, shape = p.draw, leaf.op, leaf.dtype, list[Any](leaf.shape)
    way, axis = draw.below(9), draw.below(len(shape) or 1)
    if way == 0 and shape:  # an extent changes wherever it occurs
        old, new = shape[axis], draw.of((1, 0, p.extent(), shape[axis] + 1, *shape))
        return lambda term, operands: _resized(term, operands, old, new)
    if way < 3 or way > 6:
        shape[axis : axis + 1] = [draw.of((1, p.extent(), p.extent(), *shape))]
    elif way == 3:
        shape = draw.of((shape[1:], [p.extent(), *shape], [*shape, 1]))
    elif way == 4:
        shape = draw.shuffled(shape)
    elif way == 5:
        op = sources.weight if op is sources.input_ else sources.input_
    else:
        return of_dtype(dtype, p.any_dtype())
    other = op(name=leaf.attrs["name"], dtype=dtype, shape=tuple(shape))
    return lambda term, _: other if term is leaf else None


def _resized(term: Term, operands: list[Term], old: int, new: int) -> Term | None:
    def resized(value: Any) -> Any:
        return (
            tuple(map(resized, value)) if type(value) is tuple else new if value == old else value
        )

    sizes = {name: resized(term.attrs[name]) for name in ("shape", "length") if name in term.attrs}
    return term.op(*operands, **{**term.attrs, **sizes})


def of_dtype(old: DType, new: DType) -> Change:
    def change(term: Term, operands: list[Term]) -> Term | None:
        is_old = term.attrs.get("dtype") is old
        return term.op(*operands, **{**term.attrs, "dtype": new}) if is_old else None

    return change


def _of_attribute(chosen: Term, p: Proposer) -> Change:
    """In that term alone, or in all that are like it, as those of one operator variable are."""
    draw, attributes = p.draw, dict(chosen.attrs)
    name = "value" if chosen.op is sources.full else draw.of(list(attributes))
    if draw.below(2):
        attributes[name] = nudged(attributes[name], p)
    else:
        attributes[name] = p.attributes(chosen.op, [x.type for x in chosen.operands])[name]
    everywhere = draw.below(3) > 0

    def change(term: Term, operands: list[Term]) -> Term | None:
        alike = everywhere and (term.op, term.label) == (chosen.op, chosen.label)
        return term.op(*operands, **attributes) if alike or term is chosen else None

    return change


def nudged(value: Any, p: Proposer) -> Any:
    if isinstance(value, tuple) and value:
        at = p.draw.below(len(value))
        return (*value[:at], nudged(value[at], p), *value[at + 1 :])
    if isinstance(value, bool):
        return not value
    return value + p.draw.of((1, -1, 2)) if isinstance(value, int | float) else value


def _of_operator(chosen: Term, p: Proposer) -> Change:
    op = p.draw.of(_RELATED) if chosen.op in _RELATED else chosen.op
    step = p.draw.of((1, -1)) if op is not chosen.op else -1
    return lambda term, operands: op(*operands[::step]) if term is chosen else None
