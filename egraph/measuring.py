"""Gives names to the sizes that a model computes from its data."""

from collections.abc import Mapping
from typing import Any

from eggfuse.egraph import ops
from eggfuse.egraph.graph import Check
from eggfuse.egraph.operators import control
from eggfuse.egraph.term import Term, subterms
from eggfuse.runtime import capacity, dims
from eggfuse.runtime.dims import Dim, Symbol
from eggfuse.runtime.program import Failure
from eggfuse.runtime.types import DType

_TYPICAL, _TYPICAL_SHARE = 128, 4  # costs need an example: so many, or a part of the bound
_FEW = 16


class Measurer:
    """One for each model. Equal counts are one size."""

    def __init__(self) -> None:
        self._made = 0
        self._known: dict[Term, Dim] = {}

    def size(
        self,
        count: Term,
        most: Dim | None,
        effects: list[Check | Term],
        least: int = 0,
        typical: int | None = None,
    ) -> Dim:
        """Adds to `effects` the step that measures it. A count out of range raises an error."""
        count = count.to(DType.int64).reshape(())
        if count in self._known or most == 0:
            return self._known.get(count, 0)
        if typical is None:
            bound = _TYPICAL * _TYPICAL_SHARE if most is None else dims.example(most)
            typical = max(bound // _TYPICAL_SHARE, min(bound, _FEW))
        size = dims.symbol(f"{capacity.MARK}{self._made}", least, most, max(typical, least, 1))
        kept = count.maximum(least) if most is None else count.maximum(least).minimum(most)
        allowed = f"at least {least}" if most is None else f"from {least} to {most}"
        failure = Failure(RuntimeError, f"a size that is computed from data must be {allowed}")
        effects += [Check(kept.ne(count), failure), control.measure(kept, size=size)]
        self._made += 1
        self._known[count] = size
        return size

    def mark(self) -> int:
        return len(self._known)

    def forget(self, mark: int) -> None:
        """Those since the mark, whose steps are dropped or lie inside a loop or a branch."""
        for count in list(self._known)[mark:]:
            del self._known[count]


def require(holds: Dim, failure: Failure) -> list[Check]:
    """A check that a size is not negative."""
    return [] if dims.at_most(0, holds) else [Check(ops.to(holds, DType.int64) < 0, failure)]


def renamed(roots: list[Term], names: Mapping[Symbol, Dim]) -> list[Term]:
    """The same terms, of other sizes."""

    def changed(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(changed, value))
        return dims.substitute(value, names) if isinstance(value, dims.Expr) else value

    made: dict[Term, Term] = {}
    for term in subterms(roots):
        attributes = {name: changed(value) for name, value in term.attrs.items()}
        made[term] = term.op(*map(made.__getitem__, term.operands), **attributes)
    return [made[each] for each in roots]
