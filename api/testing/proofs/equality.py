"""Shows that two terms are equal at every index, for all values and for the sizes of one path.

It splits on where an element comes from, and finds which reads and reductions are the same. What
is left is a question about scalars, for their normal form as polynomials or else for z3.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from eggfuse.egraph.operators import reductions
from eggfuse.egraph.term import Role, Term, subterms
from eggfuse.rules.rule import Numerics, Rule
from eggfuse.runtime.types import DType, Kind
from eggfuse.testing.proofs import formulas as f
from eggfuse.testing.proofs.elements import Elements, Facts, finds_rows, given, leaves_of, shape_of
from eggfuse.testing.proofs.formulas import INT, Formula, Int
from eggfuse.testing.proofs.solver import Solver, Unsolved
from eggfuse.testing.proofs.sums import Monomial, Ranges

_ATOMS = ("read", "reduce", "scalar")
_MOST_MONOMIALS = 200
_MOST_COUNTERS = 5


class Doubt(NamedTuple):
    """Where a proof failed: the likely place of a counterexample."""

    facts: Facts
    numbers: dict[str, Any]  # for the rule's own variables
    elements: dict[str, list[Any]]  # by the name of a leaf


def is_over_reals(rule: Rule, left: Term, right: Term) -> bool:
    """Whether that is all that the rule's numerics class asks of a proof."""
    has_floats = any(x.dtype.is_float for x in subterms([left, right]))
    return has_floats and rule.numerics is not Numerics.exact


def _is_inner(x: Formula) -> bool:
    return isinstance(x.sort, DType) and x.op not in _ATOMS


def _differing(a: Formula, b: Formula) -> list[tuple[Formula, Formula]]:
    """Ever larger parts, any of which makes the wholes equal if it is. Small ones are quick."""
    if not _is_inner(a) or (a.op, a.sort) != (b.op, b.sort) or a.op in ("literal", "copysign"):
        return [(a, b)]
    for order in (b.args, b.args[::-1]) if a.op in f.COMMUTATIVE else (b.args,):
        pairs = [(x, y) for x, y in zip(a.args, order, strict=True) if x != y]
        if len(pairs) == 1 and pairs[0][0].sort is pairs[0][1].sort:
            return [*_differing(*pairs[0]), (a, b)]
    return [(a, b)]


def _counters(reduction: Formula) -> tuple[tuple[Formula, Int], ...]:
    rest = reduction.args[2:]
    return tuple(zip(rest[: len(rest) // 2], rest[len(rest) // 2 :], strict=True))


class Prover:
    """Floats are IEEE's, bit for bit, or else `reals`. A reduction's terms have no order."""

    def __init__(self, solver: Solver, reals: bool) -> None:
        self._solver, self._reals = solver, reals
        self._names = itertools.count()
        self.doubts: list[Doubt] = []
        self.reason = "the sides could be shown neither equal nor different"

    def proves(self, left: Term, right: Term, facts: Facts) -> bool:
        index = [f.position(f"i{axis}") for axis in range(left.ndim)]
        if left is right or 0 in (shape := shape_of(left)) or not finds_rows(left):
            return True
        facts = given(facts, finds_rows(left), *map(f.below, index, shape))
        # Most rules hold whatever a function such as GELU is, and its definition may be long.
        terms = subterms([left, right])
        has_definitions = any(x.op.role is Role.ELEMENTWISE and not x.op.meaning for x in terms)
        for unfolds in (False, True)[not has_definitions :]:
            self.doubts.clear()
            elements = Elements(self._solver, leaves_of([left]), self._reals, unfolds)
            a, b = (elements.at(each, index, facts) for each in (left, right))
            if self._equal(a, b, facts) or (a.op == "reduce" and self._same_terms(a, b, facts)):
                return True
        return False

    def _same_terms(self, whole: Formula, parts: Formula, facts: Facts) -> bool:
        """Whether a reduction has the same terms as some others together, in whatever order."""
        kind = whole.args[0]
        if kind not in reductions.COMBINE:
            return False

        def terms(x: Formula, sign: int, opens: bool) -> Monomial:
            counters: list[tuple[Formula, Int]] = []
            while x.op == "reduce" and x.args[0] == kind and (opens or not counters):
                names = {k: self._fresh() for k, _ in _counters(x)}
                counters += [(names[k], n) for k, n in _counters(x)]
                x = f.substituted(x.args[1], names)
            return Monomial(Fraction(sign), tuple(counters), (x,))

        pending, found = [parts], [terms(whole, 1, False)]
        while pending:
            if (x := pending.pop()).op == reductions.COMBINE[kind].name:
                pending += x.args
            elif x.op == "reduce" and x.args[0] == kind:
                found.append(terms(x, -1, found[0].factors[0].op != "reduce"))
            else:
                return False
        return self._cancel(found, facts, lambda each: [each])

    def _cancel(
        self,
        monomials: Sequence[Monomial],
        facts: Facts,
        expanded: Callable[[Monomial], Sequence[Monomial]],
    ) -> bool:
        mark = len(self.doubts)
        ranges = Ranges(self._solver, self._fresh, expanded, self._same_factors)
        gaps = ranges.uncancelled(monomials, facts)
        del self.doubts[mark:]
        self.doubts += [Doubt(given(facts, each), {}, {}) for each in gaps]
        return not gaps

    def _multiplied_out(self, x: Monomial) -> list[Monomial]:
        """Its factors may have become sums or literals, now that a choice is made."""
        found = [x._replace(factors=())]
        for factor in x.factors:
            terms = self._expanded(factor) or [Monomial(Fraction(1), (), (factor,))]
            found = [_product(p, q) for p in found for q in terms]
        return found

    def _equal(self, a: Formula, b: Formula, facts: Facts) -> bool:
        if a == b:
            return True
        inner = list(f.walk((a, b), _is_inner))
        if choice := next((x for x in inner if x.op == "select" and _is_inner(x)), None):
            return all(self._equal(*case) for case in self._cases(choice.args[0], a, b, facts))
        mark = len(self.doubts)
        x, y, reads = self._abstracted(a, b, [x for x in inner if x.op in _ATOMS], facts)
        if x == y or self._same_polynomial(a, b, facts):
            return True
        for pair in [(x, y)] if self._reals else _differing(x, y):
            if isinstance(found := self._solver.distinguish(*pair, facts, self._reals), Unsolved):
                break
        if found is Unsolved.IMPOSSIBLE or self._solver.satisfy(facts) is Unsolved.IMPOSSIBLE:
            del self.doubts[mark:]
            return True
        if found is Unsolved.UNKNOWN:
            self.reason = "z3 ran out of steps"
        values = found if isinstance(found, dict) else {}
        elements: dict[str, list[Any]] = {}
        for name, read in reads.items():
            elements.setdefault(read.args[0].split(" ", 1)[1], []).append(values.get(name, 0))
        self.doubts.append(Doubt(facts, values, elements))
        return False

    def _cases(
        self, condition: Formula, a: Formula, b: Formula, facts: Facts
    ) -> Iterator[tuple[Formula, Formula, Facts]]:
        atom = condition.args[0] if condition.op == "not" else condition
        for holds in (True, False):
            fact = atom if holds else f.negation(atom)
            if self._solver.solve(facts, fact) is not Unsolved.IMPOSSIBLE:
                x, y = (f.substituted(each, {atom: holds}) for each in (a, b))
                yield x, y, given(facts, *(atom.args if holds and atom.op == "and" else [fact]))

    def _abstracted(
        self, a: Formula, b: Formula, atoms: Sequence[Formula], facts: Facts
    ) -> tuple[Formula, Formula, dict[Formula, Formula]]:
        """With one variable for the atoms that are the same; and the read that each stands for."""
        names: dict[Formula, Formula] = {}
        distinct: list[Formula] = []
        for atom in atoms:
            if twin := next((x for x in distinct if self._same(atom, x, facts)), None):
                names[atom] = names[twin]
                continue
            unknown = f.variable(f"@v{len(distinct)}.{atom.sort}", atom.sort)
            names[atom] = atom if atom.op == "scalar" else unknown
            distinct.append(atom)
        reads = {names[x]: x for x in distinct if x.op == "read"}
        return f.substituted(a, names), f.substituted(b, names), reads

    def _same(self, a: Formula, b: Formula, facts: Facts) -> bool:
        """By congruence alone."""
        if a == b:
            return True
        if (a.op, a.sort, len(a.args)) != (b.op, b.sort, len(b.args)) or a.op == "literal":
            return False
        if a.op == "read":
            return a.args[0] == b.args[0] and self._same_integers(a.args[1:], b.args[1:], facts)
        if a.op == "scalar":
            are_integers = a.args[0].sort == b.args[0].sort == INT
            return are_integers and self._same_integers(a.args, b.args, facts)
        if a.op == "reduce":
            return a.args[0] == b.args[0] and any(
                self._equal(
                    f.substituted(a.args[1], ours), f.substituted(b.args[1], theirs), inside
                )
                for ours, theirs, inside in self._pairings(_counters(a), _counters(b), facts)
            )
        if a.op == "select":
            return self._equal(a, b, facts)
        orders = (b.args, b.args[::-1]) if a.op in f.COMMUTATIVE else (b.args,)
        return any(
            all(
                x.sort is y.sort and self._equal(x, y, facts)
                for x, y in zip(a.args, each, strict=True)
            )
            for each in orders
        )

    def _same_integers(self, a: Sequence[Int], b: Sequence[Int], facts: Facts) -> bool:
        for claim in map(f.equal, a, b):
            if not self._solver.follows(facts, claim):
                self.doubts.append(Doubt(given(facts, f.negation(claim)), {}, {}))
                return False
        return True

    def _fresh(self) -> Formula:
        return f.position(f"j{next(self._names)}")

    def _pairings(
        self,
        ours: Sequence[tuple[Formula, Int]],
        theirs: Sequence[tuple[Formula, Int]],
        facts: Facts,
    ) -> Iterator[tuple[dict[Formula, Formula], dict[Formula, Formula], Facts]]:
        """The ways to give two reductions' counters common names, with the facts inside them."""
        if len(ours) > _MOST_COUNTERS:
            return
        names = [self._fresh() for _ in ours]
        for order in itertools.permutations(theirs):
            a, b = ({k: j for (k, _), j in zip(x, names, strict=True)} for x in (ours, order))
            extents = [f.substituted(n, a) for _, n in ours]  # a scan's may read another counter
            if self._same_integers(extents, [f.substituted(n, b) for _, n in order], facts):
                yield a, b, given(facts, *map(f.below, names, extents))

    def _same_polynomial(self, a: Formula, b: Formula, facts: Facts) -> bool:
        """Integers form a ring although they wrap, and floats only as reals."""
        if not self._is_ring(a.sort):
            return False
        ours, theirs = self._expanded(a), self._expanded(b)
        if ours is None or theirs is None:
            return False
        if [x.factors for x in (*ours, *theirs)] == [(a,), (b,)]:
            return False  # nothing was expanded, and the factors would ask the same again
        totals: list[Monomial] = []
        for each in (*ours, *(x._replace(coefficient=-x.coefficient) for x in theirs)):
            like = (at for at, x in enumerate(totals) if self._same_monomial(each, x, facts))
            if (at := next(like, None)) is None:
                totals.append(each)
            else:
                totals[at] = each._replace(coefficient=each.coefficient + totals[at].coefficient)
        if not (rest := [x for x in totals if x.coefficient]):
            return True
        return any(x.counters for x in rest) and self._cancel(rest, facts, self._multiplied_out)

    def _is_ring(self, dtype: DType) -> bool:
        return dtype.kind is Kind.INTEGER or (dtype.is_float and self._reals)

    def _expanded(self, x: Formula) -> list[Monomial] | None:
        """None if it has too many terms."""
        one = Fraction(1)
        if x.op == "literal" and math.isfinite(x.args[0]):
            return [Monomial(f.fraction_for(x.args[0], x.sort), (), ())]
        if x.op == "reduce" and x.args[0] == "sum":
            counters = [(k, self._fresh() if n != 1 else 0, n) for k, n in _counters(x)]
            body = self._expanded(f.substituted(x.args[1], {k: j for k, j, _ in counters}))
            kept = [(j, n) for _, j, n in counters if isinstance(j, Formula)]
            return body and [_summed(each, kept, x.sort) for each in body]
        if x.op not in f.ARITHMETIC:
            return [Monomial(one, (), (x,))]
        if (first := self._expanded(x.args[0])) is None or x.op == "retyped":
            return first
        if x.op == "neg":
            return [each._replace(coefficient=-each.coefficient) for each in first]
        second = _inverse(x.args[1]) if x.op == "div" else self._expanded(x.args[1])
        if second is None or len(first) * len(second) > _MOST_MONOMIALS:
            return None
        if x.op == "add":
            return first + second
        return [_product(p, q) for p in first for q in second]

    def _same_monomial(self, a: Monomial, b: Monomial, facts: Facts) -> bool:
        if (len(a.counters), len(a.factors)) != (len(b.counters), len(b.factors)):
            return False
        return any(
            self._same_factors(a.substituted({**ours}), b.substituted({**theirs}), inside)
            for ours, theirs, inside in self._pairings(a.counters, b.counters, facts)
        )

    def _same_factors(self, a: Monomial, b: Monomial, facts: Facts) -> bool:
        unpaired = list(b.factors)
        for factor in a.factors:
            if not (twin := next((x for x in unpaired if self._same(factor, x, facts)), None)):
                return False
            unpaired.remove(twin)
        return not unpaired


def _product(p: Monomial, q: Monomial) -> Monomial:
    counters, factors = p.counters + q.counters, p.factors + q.factors
    return Monomial(p.coefficient * q.coefficient, counters, factors, p.domain + q.domain)


def _inverse(x: Formula) -> list[Monomial]:
    if x.op == "literal" and math.isfinite(x.args[0]) and x.args[0]:
        return [Monomial(1 / f.fraction_for(x.args[0], x.sort), (), ())]
    return [Monomial(Fraction(1), (), (f.node("inverse", x.sort, x),))]


def _summed(each: Monomial, counters: Sequence[tuple[Formula, Int]], dtype: DType) -> Monomial:
    """A sum over a counter that nothing reads is a product with its extent."""
    read = {
        k
        for x in (*each.factors, *(n for _, n in each.counters))
        if isinstance(x, Formula)
        for k in x.variables
    }
    for k, n in counters:
        if k in read:
            each = each._replace(counters=(*each.counters, (k, n)))
        elif isinstance(n, Formula):
            each = each._replace(factors=(*each.factors, f.scalar(n, dtype)))
        else:
            each = each._replace(coefficient=each.coefficient * n)
    return each
