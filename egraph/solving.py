"""Solves for the types of a function's operands, by repairing each complaint in turn."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from eggfuse.egraph.operators import sources
from eggfuse.egraph.proposals import Proposer
from eggfuse.egraph.repairs import Edit, Repair, repairs, with_rank, with_shape
from eggfuse.egraph.term import Misfit, Misshapen, Term
from eggfuse.runtime.errors import IllTyped

Bindings = Mapping[str, Any]  # each a leaf, or anything that is no term
Part = tuple[str, int | str]  # a variable's name, and an edit's part

_MOST_REPAIRS = 40


class Unmet(Exception):
    """What a function raises if it can tell what might satisfy it."""

    def __init__(self, repairs: Sequence[Repair] = ()) -> None:
        self.repairs = repairs


def edited(bindings: Bindings, repair: Repair) -> dict[str, Any]:
    found = dict(bindings)
    for name, (_, part, to) in _named(bindings, repair):
        found[name] = to if part == "value" else edited_leaf(found[name], part, to)
    return found


def edited_leaf(x: Term, part: int | str, to: Any) -> Term:
    if part == "source":
        return to(**x.attrs) if x.op is not sources.full else x
    if isinstance(part, int):
        return edited_leaf(x, "shape", (*x.shape[:part], to, *x.shape[part + 1 :]))
    return x.op(**{**x.attrs, part: to})


def _named(bindings: Bindings, repair: Repair) -> list[tuple[str, Edit]]:
    return [
        (name, edit)
        for edit in repair
        for name, value in bindings.items()
        if value is edit.of or name == edit.of
    ]


def solve(
    attempt: Callable[[Bindings], object],
    bindings: Bindings,
    p: Proposer,
    redrawn: Callable[[str], Any],
    kept: Iterable[Part] = (),
    guesses: int = 4,
) -> Bindings | None:
    """Bindings like these on which `attempt` does not raise, if any are found.

    Of the repairs for a complaint, it takes the one that undoes the oldest decision, so that each
    spreads through the equations and is not taken back. `kept` counts as just decided. Where there
    is no repair, it guesses so many times, and keeps a guess with which `attempt` gets as far.
    `redrawn` gives another value for a variable that is no tensor.
    """
    decided = dict.fromkeys(kept, _MOST_REPAIRS // 4)
    before: tuple[Bindings, list[int]] | None = None
    for step in range(1, _MOST_REPAIRS):
        try:
            attempt(bindings)
            return bindings
        except Exception as error:  # a guess at an attribute may raise anything
            options = [x for x in _repairs(error, p) if _named(bindings, x)]
            reached = [frame.tb_lasti for frame in _frames(error)]
        ages = [_last_decided(decided, bindings, each) for each in options]
        # To undo a decision, again and again, suggests that an attribute is at fault.
        if options and not (min(ages) and p.draw.one_in(4)):
            oldest = [x for x, age in zip(options, ages, strict=True) if age == min(ages)]
            repair, before = p.draw.of(oldest), None
            decided |= {(name, edit.part): step for name, edit in _named(bindings, repair)}
        elif (guesses := guesses - 1) < 0 or not bindings:
            return None
        else:
            if before and reached < before[1]:
                bindings, reached = before
            repair, before = _guess(bindings, p, redrawn), (bindings, reached)
        try:
            bindings = edited(bindings, repair)
        except (IllTyped, OverflowError, ValueError):  # a value may not suit a dtype, or an axis
            return None
    return None


def _frames(error: Exception) -> Iterable[Any]:
    frame = error.__traceback__
    while frame := frame and frame.tb_next:
        yield frame


def _repairs(error: Exception, p: Proposer) -> Sequence[Repair]:
    if isinstance(error, Unmet):
        return error.repairs
    if isinstance(error, Misshapen):
        return with_shape(*error.wanted, p.extent)
    if isinstance(error, Misfit):
        with contextlib.suppress(TypeError, ValueError, LookupError, ZeroDivisionError):
            return repairs(error, p.extent)  # which assumes that the attributes make sense
    return ()


def _last_decided(decided: Mapping[Part, int], bindings: Bindings, repair: Repair) -> int:
    return max(decided.get((name, edit.part), 0) for name, edit in _named(bindings, repair))


def _guess(bindings: Bindings, p: Proposer, redrawn: Callable[[str], Any]) -> Repair:
    names = [name for name, value in bindings.items() if value is not None]
    others = [name for name in names if not isinstance(bindings[name], Term)]
    x = bindings[name := p.draw.of(names + others)]
    if name in others:
        return (Edit(name, "value", redrawn(name)),)
    if x.ndim and p.draw.one_in(3):
        return (Edit(x, p.draw.below(x.ndim), p.draw.of((p.extent(), 1))),)
    return with_rank(x, p.draw.of((x.ndim + 1, 2, 3, 4, 1)), p.extent)[0]
