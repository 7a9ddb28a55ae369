"""Proves what a rule claims on one path of its Python, for all the sizes that take that path."""

from collections.abc import Callable, Sequence

from eggfuse.egraph.matching import matches_in
from eggfuse.egraph.term import Role, Term, flat, subterms
from eggfuse.rules.equation import Equation, Rewrite
from eggfuse.runtime import dims
from eggfuse.testing.proofs import counterexamples
from eggfuse.testing.proofs.equality import Prover, is_over_reals
from eggfuse.testing.proofs.formulas import INT, Model, OutOfReach
from eggfuse.testing.proofs.left_sides import Outcome, at_values
from eggfuse.testing.proofs.solver import Solver
from eggfuse.testing.proofs.tracing import Integer, Path, Run, formula_of

_SMALL = 2**16
_MOST_DOUBTS = 6

Outcomes = Callable[[Run], Outcome]


class Unproved(OutOfReach):
    """A path on which the sides could be shown neither equal nor different."""

    def __init__(self, reason: str, suspects: Sequence[Sequence[Term]]) -> None:
        super().__init__(reason)
        self.suspects = suspects  # left sides


class PathProver:
    def __init__(self, rule: Equation, solver: Solver) -> None:
        self._rule, self._solver = rule, solver
        self.over_reals = self.reduces = False  # of any path so far

    def fires(self, outcomes: Outcomes, path: Path) -> bool:
        """Raises `Refuted` or `OutOfReach` unless the rule declines, or is proved."""
        outcome = outcomes(path)
        _replay(outcomes, path, outcome)
        if isinstance(outcome.error, IndexError):
            path.overran(outcome.error)
        if not outcome.equalities:
            return False
        if (failed := self._failed(path, outcome)) and not self._is_never_bound(path, outcome):
            self._give_up(outcomes, path, failed)
        terms = subterms(flat(outcome.equalities))
        self.reduces |= any(Role.REDUCTION <= x.op.role <= Role.COMPOUND for x in terms)
        return True

    def _failed(self, path: Path, outcome: Outcome) -> Prover | None:
        for left, right in outcome.equalities:
            for term in subterms([left, right]):  # so that the facts are all in before the proof
                for axis in flat(term.attrs.get(name, ()) for name in ("axis", "axes", "order")):
                    path.pin(formula_of(axis))
            prover = Prover(self._solver, reals := is_over_reals(self._rule, left, right))
            if not prover.proves(left, right, path.facts):
                return prover
            self.over_reals |= reals
        return None

    def _is_never_bound(self, path: Path, outcome: Outcome) -> bool:
        """An axis is counted from the front wherever that matches."""
        if not isinstance(rule := self._rule, Rewrite):
            return False
        pinned = {name for formula in path.pinned for name in formula.variables}
        negative = [
            name
            for name, value in outcome.bindings.items()
            for each in flat([value])
            if type(each) is Integer and each.written in pinned and each.value < 0
        ]
        lefts = at_values([left for left, _ in outcome.equalities])
        for match in (x for roots in rule.spellings for x in matches_in(roots, lefts)):
            is_whole = [match.terms[root] for root in rule.spelling_of(match)] == lefts
            if negative and is_whole and (bound := rule.bindings(match)):
                return any(min(flat([bound[name]]), default=0) >= 0 for name in negative)
        return False

    def _give_up(self, outcomes: Outcomes, path: Path, failed: Prover) -> None:
        suspects = []
        # The last are about whole sums, and those with the most facts about single elements.
        deepest = sorted(failed.doubts, key=lambda each: -len(each.facts))
        for doubt in (*failed.doubts[::-1][:_MOST_DOUBTS], *deepest[:_MOST_DOUBTS]):
            facts = [*dict.fromkeys((*path.facts, *doubt.facts))]
            wanted = {**path.model, **doubt.numbers}
            # z3's own values may be vast.
            numbers = sorted({x for fact in facts for x in fact.variables if x.sort == INT})
            wanted |= {x: 1 for x in numbers if abs(wanted.get(x, 0)) > _SMALL}
            wanted |= {x: 2 + at % 2 for at, x in enumerate(path.model) if ".shape[" in x}
            model = self._solver.nearest(facts, wanted) or path.model
            lefts = _lefts(outcomes, model)
            if _elements(lefts) > _SMALL:  # z3 may have made several axes long, where one would do
                nearer = self._solver.nearest(facts, path.model) or model
                lefts = min(lefts, _lefts(outcomes, nearer) or lefts, key=_elements)
            if lefts not in suspects or doubt.elements:
                suspects.append(lefts)
                counterexamples.search(self._rule, lefts, doubt.elements)
        where = counterexamples.described(next(filter(None, suspects), []))
        raise Unproved(f"{failed.reason}, for {where}", suspects)


def _lefts(outcomes: Outcomes, model: Model) -> list[Term]:
    return at_values([left for left, _ in outcomes(Run(model)).equalities])


def _elements(terms: Sequence[Term]) -> int:
    return max((dims.example(x.type.elements) for x in subterms(terms)), default=0)


def _replay(outcomes: Outcomes, path: Path, outcome: Outcome) -> None:
    """A check on the tracing: plain numbers must give the same terms."""
    again = outcomes(Run(path.model))
    plain, traced = (at_values([*flat(x.equalities)]) for x in (again, outcome))
    if plain != traced or type(again.error) is not type(outcome.error):
        raise OutOfReach("its Python treats symbolic sizes unlike plain ones")
