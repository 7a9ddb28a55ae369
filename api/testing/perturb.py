"""Changes one thing in a program, to find what lies just outside the cases that a rule is for."""

from collections.abc import Callable, Sequence
from typing import Any

from eggfuse.egraph.operators import elementwise, sources
from eggfuse.egraph.proposals import Proposer
from eggfuse.egraph.term import Role, Term, subterms
from eggfuse.runtime.types import DType

_RELATED = (elementwise.add, elementwise.sub, elementwise.mul, elementwise.div)

Change = Callable[[Term, list[Term]], Term | None]  # remakes a term from its new operands


def perturbed(program: Sequence[Term], p: Proposer) -> list[Term]:
    """Raises if the change leaves the program ill typed."""
    terms = subterms(program)
    # What has more attributes has more ways to go wrong.
    chosen = p.draw.of([x for x in terms for _ in range(max(len(x.attrs), 1))])
    if chosen.op.role is Role.SOURCE:
        change = _of_leaf(chosen, p)
    elif chosen.attrs:
        change = _of_attribute(chosen, p)
    else:
        change = _of_operator(chosen, p)
    made: dict[Term, Term] = {}
    for term in terms:
        operands = [made[each] for each in term.operands]
        made[term] = change(term, operands) or term.with_operands(operands)
    return [made[each] for each in program]


def _of_leaf(leaf: Term, p: Proposer) -> Change:
    draw, op, dtype, shape = p.draw, leaf.op, leaf.dtype, list[Any](leaf.shape)
    way, axis = draw.below(7), draw.below(len(shape) or 1)
    if way < 2 and shape:  # an extent changes wherever it occurs
        old, new = shape[axis], draw.of((1, 0, p.extent(), shape[axis] + 1, *shape))
        return lambda term, operands: _resized(term, operands, old, new)
    if way == 2:
        shape[axis : axis + 1] = [draw.of((1, p.extent(), *shape))]
    elif way == 3:
        shape = draw.of((shape[1:], [p.extent(), *shape], [*shape, 1]))
    elif way == 4:
        shape = draw.shuffled(shape)
    elif way == 5:
        op = sources.weight if op is sources.input_ else sources.input_
    else:
        dtype, old_dtype = draw.of((DType.int64, DType.float64, DType.uint8)), dtype
        return lambda term, operands: _retyped(term, operands, old_dtype, dtype)
    other = op(name=leaf.attrs["name"], dtype=dtype, shape=tuple(shape))
    return lambda term, _: other if term is leaf else None


def _resized(term: Term, operands: list[Term], old: int, new: int) -> Term | None:
    def resized(value: Any) -> Any:
        return (
            tuple(map(resized, value)) if type(value) is tuple else new if value == old else value
        )

    sizes = {name: resized(term.attrs[name]) for name in ("shape", "length") if name in term.attrs}
    return term.op(*operands, **{**term.attrs, **sizes})


def _retyped(term: Term, operands: list[Term], old: DType, new: DType) -> Term | None:
    is_old = term.attrs.get("dtype") is old
    return term.op(*operands, **{**term.attrs, "dtype": new}) if is_old else None


def _of_attribute(chosen: Term, p: Proposer) -> Change:
    """In that term alone, or in all that are like it, as those of one operator variable are."""
    draw, attributes = p.draw, dict(chosen.attrs)
    name = "value" if chosen.op is sources.full else draw.of(list(attributes))
    if draw.below(2):
        attributes[name] = _nudged(attributes[name], p)
    else:
        attributes[name] = p.attributes(chosen.op, [x.type for x in chosen.operands])[name]
    everywhere = draw.below(3) > 0

    def change(term: Term, operands: list[Term]) -> Term | None:
        alike = everywhere and (term.op, term.label) == (chosen.op, chosen.label)
        return term.op(*operands, **attributes) if alike or term is chosen else None

    return change


def _nudged(value: Any, p: Proposer) -> Any:
    if isinstance(value, tuple) and value:
        at = p.draw.below(len(value))
        return (*value[:at], _nudged(value[at], p), *value[at + 1 :])
    if isinstance(value, bool):
        return not value
    return value + p.draw.of((1, -1, 2)) if isinstance(value, int | float) else value


def _of_operator(chosen: Term, p: Proposer) -> Change:
    op = p.draw.of(_RELATED) if chosen.op in _RELATED else chosen.op
    step = p.draw.of((1, -1)) if op is not chosen.op else -1
    return lambda term, operands: op(*operands[::step]) if term is chosen else None
