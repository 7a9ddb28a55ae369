"""Shows that sums cancel although their ranges differ: in parts, shifted, reversed or reshaped.

Each sum is rewritten to run over the positions that it reads. Sums of the same term then cancel
if, at every position, the coefficients of those that cover it add up to zero.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

from eggfuse.testing.proofs import formulas as f
from eggfuse.testing.proofs.elements import Facts, given
from eggfuse.testing.proofs.formulas import Formula, Int, Truth
from eggfuse.testing.proofs.solver import Solver, Unsolved

Counters = tuple[tuple[Formula, Int], ...]  # each with its extent

_MOST_PIECES = 64


class Monomial(NamedTuple):
    """`coefficient * sum(product(factors))`, over those `counters` that are in the `domain`."""

    coefficient: Fraction
    counters: Counters
    factors: tuple[Formula, ...]
    domain: tuple[Truth, ...] = ()

    def substituted(self, replacements: dict[Formula, Int | Truth]) -> "Monomial":
        return Monomial(
            self.coefficient,
            tuple((k, f.substituted(n, replacements)) for k, n in self.counters),
            tuple(f.substituted(x, replacements) for x in self.factors),
            tuple(f.substituted(x, replacements) for x in self.domain),
        )


def _parts(x: Monomial) -> Iterator[Formula]:
    """But for those of an inner reduction, which may read counters of its own."""
    return f.walk(x.factors, lambda each: each.op != "reduce")


def _reads(counter: Formula, *formulas: Int | Truth) -> bool:
    return any(isinstance(x, Formula) and counter in x.variables for x in formulas)


class Ranges:
    def __init__(
        self,
        solver: Solver,
        fresh: Callable[[], Formula],
        expanded: Callable[[Monomial], Sequence[Monomial]],
        are_same: Callable[[Monomial, Monomial, Facts], bool],
    ) -> None:
        self._solver, self._fresh = solver, fresh
        self._expanded, self._are_same = expanded, are_same  # of their factors

    def uncancelled(self, monomials: Sequence[Monomial], facts: Facts) -> list[Truth]:
        """For each term that is not shown to cancel, where it does not."""
        joined = (self._joined(self._parted(each)) for each in monomials)
        found = (piece for each in joined for piece in self._pieces(each, facts))
        if len(pieces := list(itertools.islice(found, _MOST_PIECES + 1))) > _MOST_PIECES:
            return [True]
        scope = self._fresh()
        groups: list[list[Monomial]] = []
        pieces = sorted((_by_position(x, scope) for x in pieces), key=lambda x: -len(x.counters))
        counters = {k for x in pieces for k, _ in x.counters}
        for piece in (_over(each, counters, scope) for each in pieces):
            inside = given(facts, *piece.domain)
            alike = (x for x in groups if x[0].counters == piece.counters)
            if group := next((x for x in alike if self._are_same(piece, x[0], inside)), None):
                group.append(piece)
            else:
                groups.append([piece])
        claims = (f.equal(_weight(group)) for group in groups)
        return [f.negation(x) for x in claims if not self._solver.follows(facts, x)]

    def _parted(self, x: Monomial) -> Monomial:
        """A counter that is divided by a factor of its extent is a quotient and a remainder."""
        extents = dict(x.counters)
        for part in (each for each in _parts(x) if each.op == "floor_divide"):
            k, divisor = part.args
            if k not in extents or any(_reads(j, divisor, *extents.values()) for j in extents):
                continue
            count, rest = f.split(extents.pop(k), divisor)
            if rest != 0 or not f.is_natural(count) or not f.is_natural(divisor):
                return x
            high, low = self._fresh(), self._fresh()
            x = x.substituted({k: f.plus(f.times(high, divisor), low)})
            for each in list(_parts(x)):  # what else the remainder is divided by has that factor
                if each.op == "floor_divide" and each.args == (low, divisor):
                    x = x.substituted({each: 0})
            counters = (*extents.items(), (high, count), (low, divisor))
            return self._parted(x._replace(counters=counters))
        return x

    def _joined(self, x: Monomial) -> Monomial:
        """Two counters that are only read as the row and the column of a flat position are one."""
        extents = dict(x.counters)
        if any(_reads(k, *extents.values()) for k in extents):
            return x
        for row, column in itertools.permutations(extents, 2):
            flat = self._fresh()
            y = x.substituted({column: f.minus(flat, f.times(row, extents[column]))})
            if _reads(flat, *y.factors) and not _reads(row, *y.factors, *y.domain):
                extent = f.times(extents.pop(row), extents.pop(column))
                return self._joined(y._replace(counters=(*extents.items(), (flat, extent))))
        return x

    def _pieces(self, x: Monomial, facts: Facts) -> Iterator[Monomial]:
        """With no choice of where an element comes from."""
        choice = next((each for each in _parts(x) if each.op == "select"), None)
        if choice is None:
            yield from (each for each in self._expanded(x) if each.coefficient)
            return
        atom = choice.args[0].args[0] if choice.args[0].op == "not" else choice.args[0]
        inside = given(facts, *x.domain, *(f.below(k, n) for k, n in x.counters))
        for holds in (True, False):
            fact = atom if holds else f.negation(atom)
            if self._solver.solve(inside, fact) is not Unsolved.IMPOSSIBLE:
                factors = tuple(f.substituted(each, {atom: holds}) for each in x.factors)
                yield from self._pieces(
                    x._replace(factors=factors, domain=(*x.domain, fact)), facts
                )


def _by_position(x: Monomial, scope: Formula) -> Monomial:
    """Each counter gives way to an index that it moves by steps of one, named for its axis.

    That is one to one on the integers. So the new counters are unbounded but for the domain.
    """
    free = {k: f.variable(f"{scope}.{k}") for k, _ in x.counters}
    x = x.substituted(dict(free))
    bounds = [(f.at_most(0, free[k]), f.below(free[k], n)) for k, n in x.counters]
    x = x._replace(counters=(), domain=(*x.domain, *itertools.chain(*bounds)))
    waiting, named = list(free.values()), list[Formula]()
    while waiting:
        steps = (
            (k, index, sign, name)
            for (name, index), k in itertools.product(_indices(x, scope).items(), waiting)
            for sign in (1, -1)
            if name not in named and not _reads(k, f.minus(index, f.times(sign, k)))
        )
        unread = f.variable(f"{scope} unread {len(waiting)}")
        k, index, sign, name = next(steps, (waiting[0], waiting[0], 1, unread))
        named.append(name)
        waiting.remove(k)
        rest = f.minus(index, f.times(sign, k))
        x = x.substituted({k: f.times(sign, f.minus(name, rest))})
    return x._replace(counters=tuple((k, 0) for k in sorted(named)))


def _indices(x: Monomial, scope: Formula) -> dict[Formula, Int]:
    """Where it reads each axis of each tensor, by a name for that."""
    reads = sorted((each for each in _parts(x) if each.op == "read"), key=lambda y: y.args[0])
    return {
        f.variable(f"{scope} at {name}.{axis} #{count}"): index
        for name, alike in itertools.groupby(reads, lambda y: y.args[0])
        for count, read in enumerate(alike)
        for axis, index in enumerate(read.args[1:])
    }


def _over(x: Monomial, counters: set[Formula], scope: Formula) -> Monomial:
    """With the other sums' counters that have one value here, as on an axis of extent 1."""
    own = {k for k, _ in x.counters}
    added = {k: index for k, index in _indices(x, scope).items() if k in counters - own}
    return x._replace(
        counters=tuple((k, 0) for k in sorted({*own, *added})),
        domain=(*x.domain, *itertools.starmap(f.equal, added.items())),
    )


def _weight(group: Sequence[Monomial]) -> Int:
    """A multiple of the sum of the coefficients of those that cover a position."""
    scale = math.lcm(*(x.coefficient.denominator for x in group))
    each = (f.select(f.conjunction(*x.domain), int(x.coefficient * scale), 0) for x in group)
    return f.plus(*each)
