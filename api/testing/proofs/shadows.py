"""A drawn case with its sizes, strides and other whole numbers left open."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from eggfuse.egraph.operators import indexing
from eggfuse.egraph.patterns import Head
from eggfuse.egraph.term import Term, subterms
from eggfuse.rules.equation import Equation, Rewrite, several
from eggfuse.runtime import dims
from eggfuse.testing.proofs import counterexamples
from eggfuse.testing.proofs.left_sides import Outcome, applied
from eggfuse.testing.proofs.tracing import Run

_SIZES = ("shape", "start", "length", "padding", "size", "count", "stride", "dilation", "groups")


class Shadow(NamedTuple):
    """One case, whose sizes come from a run."""

    program: Callable[[Run], Sequence[Term]]
    outcome: Callable[[Run], Outcome]
    form: str  # which is the same for cases that differ only in what is left open


class _Blank(Run):
    """It leaves every number out, but for its sign."""

    def size(self, name: str, usual: int = 2) -> Any:
        return "size"

    def integer(self, name: str, usual: int = 0) -> Any:
        return "integer"


def _resized(value: Any, name: str, run: Run) -> Any:
    if isinstance(value, tuple):
        return tuple(_resized(each, f"{name}[{at}]", run) for at, each in enumerate(value))
    if type(value) is not int:
        return value
    return run.size(name, value) if value >= 0 else run.integer(name, value)


def _with_sizes(attributes: Mapping[str, Any], owner: str, run: Run) -> dict[str, Any]:
    return {
        name: _resized(x, f"{owner}.{name}", run) if name in (*_SIZES, "step") else x
        for name, x in attributes.items()
    }


def _rebuilt(roots: Sequence[Term], run: Run) -> dict[Term, Term]:
    made: dict[Term, Term] = {}
    for at, term in enumerate(subterms(roots)):
        operands = [made[each] for each in term.operands]
        if (groups := _merged_axes(term)) is not None:
            shape = [dims.product(operands[0].shape[axis] for axis in each) for each in groups]
            made[term] = term.op(*operands, shape=shape)
        else:
            made[term] = term.op(*operands, **_with_sizes(term.attrs, f"t{at}", run))
    return made


def _merged_axes(term: Term) -> list[range] | None:
    """For each axis of a reshape, those of its operand that it joins. None if it splits one.

    Such a reshape keeps doing that. Any two shapes of one size would be far harder for z3.
    """
    if term.op is not indexing.reshape or 0 in term.shape:
        return None
    source, groups, start = term.operands[0].shape, list[range](), 0
    for extent in term.shape:
        ends = (*range(start + 1, len(source) + 1), start)
        end = next((end for end in ends if dims.product(source[start:end]) == extent), None)
        if end is None:
            return None
        groups.append(range(start, end))
        start = end
    return groups


def _form(roots: Sequence[Term]) -> str:
    places = {term: at for at, term in enumerate(subterms(roots))}
    blanks = (_with_sizes({**x.attrs, "name": ""}, "", _Blank({})) for x in places)
    nodes = [
        (x.op, attributes, _merged_axes(x), [places[each] for each in x.operands])
        for x, attributes in zip(places, blanks, strict=True)
    ]
    return repr((nodes, [places[x] for x in roots]))


def shadow_of(rule: Equation, program: Sequence[Term]) -> Shadow | None:
    if not isinstance(rule, Rewrite):

        def rebuilt(run: Run) -> list[Term]:
            return list(map(_rebuilt(program, run).__getitem__, program))

        def fired(run: Run) -> Outcome:
            return Outcome({}, counterexamples.fired(rule, rebuilt(run))[0])

        return Shadow(rebuilt, _excusing(fired), _form(program))
    used = (each for _, each in rule.derivations(counterexamples.fired(rule, program)[1], []))
    if not (matches := next(used, None)):
        return None
    bindings = rule.bindings(matches[0])
    tensors = [x for x in bindings.values() if isinstance(x, Term)]

    def others(run: Run) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, x in bindings.items():
            if isinstance(x, Head):
                found[name] = Head(x.op, _with_sizes(x.attrs, name, run))
            elif isinstance(x, float) and x % 1 == 0 and x > 0:
                whole = run.integer(name, int(x))
                found[name] = whole if isinstance(run, _Blank) else whole + 0.0
            elif not isinstance(x, Term):
                found[name] = _resized(x, name, run)
        return found

    def bound(run: Run) -> dict[str, Any]:
        made = _rebuilt(tensors, run)
        return {k: made[x] for k, x in bindings.items() if isinstance(x, Term)} | others(run)

    blanks = {k: (x.op, x.attrs) if type(x) is Head else x for k, x in others(_Blank({})).items()}
    return Shadow(
        lambda run: several(rule.sides(**bound(run))[0]),
        _excusing(lambda run: applied(rule, bound(run), run)),
        f"{_form(tensors)} {blanks}",
    )


def _excusing(outcome: Callable[[Run], Outcome]) -> Callable[[Run], Outcome]:
    def excused(run: Run) -> Outcome:
        try:
            return outcome(run)
        except Exception as error:  # the sizes suit no left side
            return Outcome({}, error=error)

    return excused
