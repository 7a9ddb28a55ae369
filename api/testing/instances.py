"""Derives small programs on which a rule fires, from nothing but the rule."""

import dataclasses
import functools
import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from random import Random
from typing import Any, NamedTuple

from eggfuse.egraph.draws import Draw
from eggfuse.egraph.matching import matches_in
from eggfuse.egraph.operators import reductions, sources
from eggfuse.egraph.patterns import Match, is_variable
from eggfuse.egraph.proposals import Proposer
from eggfuse.egraph.repairs import Edit, Repair, equated, leaves_of, with_dtype, with_rank
from eggfuse.egraph.solving import Bindings, Part, Unmet, edited, solve
from eggfuse.egraph.term import Role, Term, flat, subterms
from eggfuse.rules import probes
from eggfuse.rules.equation import (
    UNSUITED,
    Equality,
    Equation,
    Rewrite,
    forced,
    operands_of,
    several,
)
from eggfuse.rules.guards import passes, past_guard
from eggfuse.rules.inference import Inference
from eggfuse.rules.rule import Numerics
from eggfuse.rules.saturate import is_ahead
from eggfuse.rules.variables import Sort
from eggfuse.runtime import dims
from eggfuse.runtime.errors import IllTyped
from eggfuse.runtime.types import DType
from eggfuse.testing import perturb, variety
from eggfuse.testing.builder import Builder, Uneven
from eggfuse.testing.mentions import mentioned_by

_MOST_ELEMENTS = 1_200_000
_PRODUCTS_AN_ELEMENT = 8  # that a contraction may have, for each that a tensor may
_USUAL_ELEMENTS, _ROWS = 40_000, 4
_MOST_TERMS, _TRIAL_EXTENT = 12_000, 128
_TRIES_TO_CHANGE = 3
_ATTEMPTS_PER_CASE = 50
_BUILT_PER_CASE = 7
_EFFORT_PER_CASE = 3000
_WEIGHT_OF_NEW = 6
_HIGH_RANKS, _HIGHEST_NAMED_RANK = (5, 6, 5, 6, 7), 12
_LONGEST_COINCIDENCE, _COINCIDENCES_A_PROGRAM = 24, 3


class Instance(NamedTuple):
    equalities: tuple[Equality, ...]
    program: Sequence[Term]
    facts: variety.Facts
    matches: Sequence[Match]
    derivations: Sequence[tuple[Equality, Sequence[Match]]]
    bindings: Bindings | None  # on which a rewrite's left side is the program

    @property
    def terms(self) -> list[Term]:
        return subterms(flat(self.equalities))

    @property
    def leaves(self) -> list[Term]:
        return [x for x in self.terms if x.op in (sources.input_, sources.weight)]

    @property
    def size(self) -> tuple[int, ...]:
        """Orders instances by how easy they are to read."""
        leaves = self.leaves
        return (
            sum(dims.example(x.type.elements) for x in leaves),
            sum(x.dtype is not DType.float32 for x in leaves),
            len(self.terms) + sum(x.ndim for x in leaves),
        )


class Instances:
    def __init__(self, rule: Equation, random: Random) -> None:
        self._rule, self._random = rule, random
        self.notable: list[float] = []
        self.named: list[int] = []  # the whole numbers in its code, and in its helpers'
        self.coincidence: Equality | None = None  # sides whose lengths agree at other sizes
        self.idle = 0  # programs on which its two sides were one term
        self.built = 0  # programs that were well typed, whether or not the rule fired
        self.effort = 0  # in operators applied, roughly: a budget that every run spends alike
        self._room = _USUAL_ELEMENTS
        if isinstance(rule, Rewrite):
            self.notable = probes.numbers_in(rule.sides, rule.guard, rule.condition)
            self.named = sorted(x for x in mentioned_by(rule.sides, rule.guard) if type(x) is int)
            self._rule = dataclasses.replace(rule, sides=self._counted(rule))
        named = [n + more for n in self.named if 4 < n <= _HIGHEST_NAMED_RANK for more in (0, 1)]
        self._high_ranks, self._draws = itertools.cycle((*_HIGH_RANKS, *named)), 0

    def _counted(self, rule: Rewrite) -> Callable[..., Any]:
        """A match whose attributes cannot be confirmed builds the sides hundreds of times."""
        cost = len(subterms(rule.patterns))

        @functools.wraps(inspect.unwrap(rule.sides))
        def sides(**bindings: Any) -> Any:
            self.effort += cost
            return rule.sides(**bindings)

        return sides

    def search(self, attempts: int, effort: float = math.inf) -> Iterator[Instance]:
        """Distinct instances: new ones, and others that differ in one thing from an earlier one."""
        found: set[object] = set()
        filled: list[Instance] = []  # what is near an empty one is mostly empty too
        known: set[object] = set()
        room, least = self._room, _MOST_ELEMENTS
        for attempt in range(attempts):
            if self.effort > effort:
                return
            scarce = attempt > 50 + 8 * len(found)
            if scarce and not found:
                room = self._room = _MOST_ELEMENTS  # its guard may ask for large tensors
            if filled and attempt % (4 if scarce else 2):
                instance = self.near(self._random.choice(filled))
            else:
                instance = self._drawn(large=attempt % (8 if scarce else 16) == 4)
            if instance and instance.equalities not in found:
                found.add(instance.equalities)
                if all(0 not in x.shape for x in instance.leaves):
                    filled += [instance] * (1 if instance.facts <= known else _WEIGHT_OF_NEW)
                    known |= instance.facts
                    # If even its least program is large, there must be room for a few rows of that.
                    least = min(least, max(map(elements_of, instance.terms)))
                    self._room = max(room, min(_ROWS * least, _MOST_ELEMENTS))
                yield instance

    def varied(self, cases: int) -> list[Instance]:
        """Drawing costs less than trying, so more are drawn than wanted. The unusual come first."""
        drawn = []
        most = self.effort + max(cases, 25) * _EFFORT_PER_CASE
        for instance in self.search(cases * _ATTEMPTS_PER_CASE, most):
            drawn.append(instance)
            if len(drawn) >= cases and self.built >= cases * _BUILT_PER_CASE:
                break
        return unusual_first(drawn)

    def near(self, instance: Instance, draw: Draw | None = None) -> Instance | None:
        """One thing is changed, and then what must be for the program to be well typed.

        A guard that lets too much through shows just beside what it is meant to.
        """
        p = Uneven(draw or Draw(self._random), self.notable)
        rule, bindings = self._rule, instance.bindings
        if bindings and isinstance(rule, Rewrite) and p.draw.one_in(3):
            others = [k for k, x in bindings.items() if x is not None and not isinstance(x, Term)]
            if others:
                name = p.draw.of(others)
                value = _another(rule, name, bindings[name], p)
                return self._solved(rule, {**bindings, name: value}, p, [(name, "value")])
        has_heads = isinstance(rule, Rewrite) and any(x.native for x in rule.variables.values())
        for _ in range(_TRIES_TO_CHANGE):
            try:
                if p.draw.one_in(12):
                    change = perturb.of_every_extent(p.draw.of((2, 3)))
                elif bindings and not (has_heads and p.draw.one_in(2)):
                    change = perturb.of_leaf(p.draw.of(leaves_of(*instance.program)), p)
                else:
                    change = perturb.of_anything(instance.program, p)
                    instance = instance._replace(bindings=None)
            except Exception:  # a guess at an attribute may raise anything
                continue
            other = self._changed(instance, change, p)
            if not other or other.program != instance.program:
                return other
        return None

    def resized(
        self, instance: Instance, leaf: Term, axis: int, extent: int, draw: Draw | None = None
    ) -> Instance | None:
        """With that extent, and so for the axes that must follow it. A guard may move it."""
        p, room = Proposer(draw or Draw(self._random), self.notable), self._room
        self._room = _MOST_ELEMENTS
        try:
            if extent > 2 * _TRIAL_EXTENT:  # a side that loops over the axis grows with it
                trial = self._changed(instance, perturb.of_axis(leaf, axis, _TRIAL_EXTENT), p)
                if trial and (more := len(trial.terms) - len(instance.terms)) > _TRIAL_EXTENT // 16:
                    extent = min(extent, _MOST_TERMS * _TRIAL_EXTENT // more)
            return self._changed(instance, perturb.of_axis(leaf, axis, extent), p)
        finally:
            self._room = room

    def plainer(self, instance: Instance) -> Instance | None:
        """In float32, or else without the first axis of the operands that have the most."""
        p, leaves = Proposer(Draw(self._random)), leaves_of(*instance.program)
        odd = [x.dtype for x in leaves if x.dtype is not DType.float32]
        if odd and p.draw.one_in(2):
            return self._changed(instance, perturb.of_dtype(p.draw.of(odd), DType.float32), p)
        return self._changed(instance, perturb.of_rank(max((x.ndim for x in leaves), default=0)), p)

    def retyped(self, instance: Instance, dtype: DType) -> Instance | None:
        """With that dtype in place of its first operand's."""
        old, p = instance.leaves[0].dtype, Proposer(Draw(self._random))
        found = (
            instance if old is dtype else self._changed(instance, perturb.of_dtype(old, dtype), p)
        )
        return found if found and any(x.dtype is dtype for x in found.leaves) else None

    def bound(self, rule: Rewrite, bindings: Bindings) -> Instance | None:
        """With just these values for its variables."""
        try:
            left, _ = rule.sides(**bindings)
        except Exception:  # a guess at an attribute may raise anything
            return None
        return self._fired(list(several(left)), bindings)

    def _changed(self, instance: Instance, change: perturb.Change, p: Proposer) -> Instance | None:
        is_open = instance.bindings is None
        before = instance.bindings or {str(id(x)): x for x in leaves_of(*instance.program)}
        try:
            bindings = {
                name: (change(x, []) or x) if isinstance(x, Term) else x
                for name, x in before.items()
            }
        except (IllTyped, OverflowError, ValueError):
            return None
        pairs = zip(bindings.items(), before.values(), strict=True)
        kept = [(name, part) for (name, x), old in pairs for part in _differences(x, old)]
        if not is_open and isinstance(self._rule, Rewrite):
            return self._solved(self._rule, bindings, p, kept)
        terms, program = subterms(instance.program), list[Term]()
        if any(x.op.role is Role.OPAQUE for x in terms):
            return None  # such a call's type does not follow from its operands

        def attempt(trial: Bindings) -> None:
            self.effort += len(terms)
            leaves = dict(zip(before.values(), trial.values(), strict=True))
            program[:] = perturb.rebuilt(instance.program, leaves, change)

        return self._fired_near(program, p) if solve(attempt, bindings, p, str, kept, 0) else None

    def _fired_near(self, program: list[Term], p: Proposer) -> Instance | None:
        """If an inference's conclusion is ill typed, it solves for extents at which it is not."""
        rule, before = self._rule, {str(id(x)): x for x in leaves_of(*program)}
        if (instance := self._fired(program)) or not isinstance(rule, Inference):
            return instance
        best = list(program)

        def attempt(trial: Bindings) -> None:
            leaves = dict(zip(before.values(), trial.values(), strict=True))
            best[:] = perturb.rebuilt(program, leaves, lambda *_: None)
            terms = subterms(best)
            self.effort += 4 * len(terms)
            if max(map(elements_of, terms), default=0) <= self._room:
                classes = rule.alone(terms)
                for node in (x for x in terms if x.op in rule.operators):
                    for conclusion in rule.infer(node, classes):
                        _require_alike([node], [conclusion.term], p)

        is_solved = solve(attempt, before, p, str, guesses=0)
        return self._fired(best) if is_solved and best != program else None

    def _drawn(self, large: bool) -> Instance | None:
        rule, draw = self._rule, Draw(self._random)
        self._draws += 1
        is_high = self._draws % 8 == 0 and not large
        p = Uneven(draw, self.notable, large, next(self._high_ranks) if is_high else None)
        if rule.examples and draw.below(4) < 3:
            try:
                program = list(several(rule.examples(Random(draw.below(2**30)))))
            except IllTyped:
                return None
            return self._fired_near(program, p)
        if isinstance(rule, Rewrite):
            return self._solved(rule, Builder(rule, p).bindings(rule), p)
        try:
            program = Builder(rule, p).siblings()
        except Exception:  # a guess at an attribute may raise anything
            return None
        return self._fired(program)

    def _solved(
        self, rule: Rewrite, bindings: Bindings, p: Proposer, kept: Iterable[Part] = ()
    ) -> Instance | None:
        """Solves for a left side, a guard that passes, and a right side of the same type."""
        best: list[tuple[list[Term], Bindings]] = []

        def attempt(trial: Bindings) -> None:
            left, right = rule.sides(**trial)
            best[:] = [(list(several(left)), trial)]
            if rule.guard and not passes(rule.guard, rule.guarded, trial):
                self.effort += 10
                raise Unmet(past_guard(rule.guard, rule.guarded, trial, p))
            try:
                _require_alike(several(left), several(forced(right)), p)
            except Unmet as unmet:
                may_search = unmet.repairs and next(searches) < _COINCIDENCES_A_PROGRAM
                found = _coincidence(rule, trial, unmet.repairs) if may_search else ()
                if found and not self.coincidence:
                    pairs = zip(several(left), several(forced(right)), strict=True)
                    self.coincidence = next((x for x in pairs if _differ_in_length(*x)), None)
                raise Unmet(found or unmet.repairs) from None

        searches = itertools.count()
        redrawn = functools.partial(probes.value_of, rule.variables, p)
        solve(attempt, bindings, p, redrawn, kept, guesses=2)
        # Even if it failed: a match binds attributes in forms of its own, and mistakes must show.
        return self._fired(*best[0]) if best else None

    def _fired(self, program: list[Term], bindings: Bindings | None = None) -> Instance | None:
        rule, terms = self._rule, subterms(program)
        if not terms or max(map(elements_of, terms)) > self._room:
            return None
        if any(map(_is_extreme_of_nothing, terms)):
            return None
        self.built += 1
        matches = [
            match
            for roots in rule.spellings
            for match in matches_in(roots, program)
            if not is_ahead(rule, match)
        ]
        if isinstance(rule, Rewrite) and any(x.is_attribute for x in rule.variables.values()):
            matches = [each for each in matches if _is_as_built(each, bindings)] or matches
        if rule.numerics is Numerics.fast and any(map(_binds_an_infinity, matches)):
            return None
        try:
            claimed = list(rule.derivations(matches, []))
        except UNSUITED:
            if isinstance(rule, Rewrite):
                return None
            raise
        derived = [x for x in claimed if x[0][0] is not x[0][1]]
        self.idle += bool(claimed) and not derived
        pairs = tuple(dict.fromkeys(pair for pair, _ in derived))
        made = subterms(right for _, right in pairs)
        self.effort += len(terms) * (len(rule.spellings) + 2) + 3 * len(made)
        if not pairs or max(map(elements_of, made)) > self._room:
            return None
        facts = variety.facts_of(program, [right for _, right in pairs])
        return Instance(pairs, program, facts, matches, derived, bindings)


def unusual_first(instances: Sequence[Instance]) -> list[Instance]:
    elements = [sum(map(elements_of, each.terms)) for each in instances]
    order = variety.most_varied_first([each.facts for each in instances], elements)
    return [instances[at] for at in order]


def elements_of(x: Term) -> int:
    """Or, for a contraction, what its products count as."""
    count = dims.example(math.prod(x.shape))
    if x.op.role not in (Role.CONTRACTION, Role.COMPOUND):
        return count
    a, b = x.operands[:2]
    depth = math.prod(b.shape[1:]) if "stride" in x.attrs else a.shape[-1]
    depth = depth + b.shape[-2] if x.op.role is Role.COMPOUND else depth
    return max(count, count * dims.example(depth) // _PRODUCTS_AN_ELEMENT)


def _another(rule: Rewrite, name: str, value: Any, p: Uneven) -> Any:
    """For a variable that is no tensor. One number, such as a stride, may stand for a pair."""
    if not rule.variables[name].is_attribute or p.draw.one_in(2):
        return p.attribute_for(rule.variables, name)
    is_open = rule.variables[name].sort is Sort.ATTRIBUTE and type(value) is int
    return perturb.nudged((value, value) if is_open and p.draw.one_in(2) else value, p)


def _is_extreme_of_nothing(x: Term) -> bool:
    """PyTorch refuses that, so no model holds it."""
    is_extreme = x.op is reductions.reduce and x.attrs["kind"] in ("max", "min")
    return is_extreme and any(x.operands[0].shape[axis] == 0 for axis in x.attrs["axes"])


def _binds_an_infinity(match: Match) -> bool:
    return any(x.op is sources.full and math.isinf(x.attrs["value"]) for x in operands_of(match))


def _differences(new: Any, old: Any) -> list[int | str]:
    if new is old:
        return []
    if new.ndim != old.ndim:
        return ["shape"]
    axes = [at for at in range(new.ndim) if new.shape[at] != old.shape[at]]
    return [*axes, "shape"] if axes else ["dtype", "source"]


def _require_alike(lefts: Sequence[Term], rights: Sequence[Any], p: Proposer) -> None:
    for a, b in zip(lefts, rights, strict=True):
        if b is None:
            raise Unmet
        if not isinstance(b, Term) or a.type == b.type:
            continue
        if a.dtype is not b.dtype:
            raise Unmet([*with_dtype(a, b.dtype), *with_dtype(b, a.dtype)])
        if a.ndim != b.ndim:
            raise Unmet(with_rank(a, b.ndim, p.extent) + with_rank(b, a.ndim, p.extent))
        raise Unmet(next(filter(None, (equated((a, at), (b, at)) for at in range(a.ndim))), ()))


def _coincidence(rule: Rewrite, bindings: Bindings, repairs: Sequence[Repair]) -> list[Repair]:
    """The longest extent at which an axis of the two sides agrees, if they grow at unlike rates.

    A rule declines where the types differ. So a wrong stride or step does harm only at the few
    sizes that round to one length, and it shows only if that length is above 1.
    """

    def disagreements(repair: Repair) -> float:
        try:
            left, right = rule.sides(**edited(bindings, repair))
            pairs = zip(several(left), several(forced(right)), strict=True)
            return sum(m != n for a, b in pairs for m, n in zip(a.shape, b.shape, strict=True))
        except Exception:  # an extent may not suit it
            return math.inf

    (leaf, axis, _), *_ = repairs[0]
    if not isinstance(axis, int):
        return []
    before = disagreements(())
    if not before <= disagreements(repairs[0]) < math.inf:
        return []  # the plain repair helps, or asks for others
    extents = range(_LONGEST_COINCIDENCE, 0, -1)
    found = ((Edit(leaf, axis, n),) for n in extents)
    return list(itertools.islice((x for x in found if disagreements(x) < before), 1))


def _differ_in_length(a: Term, b: Any) -> bool:
    """And not because one is broadcast."""
    extents = zip(a.shape, b.shape, strict=False) if isinstance(b, Term) else ()
    return any(m != n and not {m, n} & {0, 1} for m, n in extents)


def _is_as_built(match: Match, bindings: Bindings | None) -> bool:
    """Other matches swap two variables. They are slow to refuse, and are drawn in their turn."""
    pairs = [(node.attrs["name"], x) for node, x in match.terms.items() if is_variable(node)]
    given = [((bindings or {}).get(name), x) for name, x in pairs]
    return all(own in subterms([x]) for own, x in given if isinstance(own, Term))
