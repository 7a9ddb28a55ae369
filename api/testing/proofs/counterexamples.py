"""Confirms a suspected counterexample by computing both sides, and spells it in PyTorch."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from eggfuse.egraph import interpreter
from eggfuse.egraph.matching import matches_in
from eggfuse.egraph.patterns import Match
from eggfuse.egraph.term import Role, Term, flat, subterms
from eggfuse.rules.equation import UNSUITED, Equality, Equation
from eggfuse.rules.rule import Numerics
from eggfuse.rules.saturate import is_ahead
from eggfuse.runtime import dims
from eggfuse.runtime.types import Array, DType
from eggfuse.testing import domain, source
from eggfuse.testing.proofs.elements import finds_rows, leaves_of

_MOST_ELEMENTS = 1 << 24
_MOST_SPELLED = 64  # elements of a tensor that are printed one by one
_PERIOD = 7  # of the values in a larger one
_TRIES = 6
_LARGE = 1 << 14  # elements, from which there are only two tries
# Where rounding is allowed, only a gap of this share of the largest value met is a difference.
_GROSS = {2: 2.0**-4, 4: 2.0**-12, 8: 2.0**-30}
_WHOLE = {2: 2**4, 4: 2**16, 8: 2**40}  # far below where whole numbers begin to round


class Refuted(Exception):
    def __init__(self, reason: str, code: str) -> None:
        super().__init__(reason)
        self.code = code


def fired(rule: Equation, program: Sequence[Term]) -> tuple[list[Equality], list[Match]]:
    """What the rule itself says of a program."""
    found = (match for roots in rule.spellings for match in matches_in(roots, program))
    matches = [match for match in found if not is_ahead(rule, match)]
    try:
        pairs = [(a, b) for a, b in rule.equalities(matches, []) if a is not b and finds_rows(a)]
    except UNSUITED:
        pairs = []
    return list(dict.fromkeys(pairs)), matches


def described(lefts: Sequence[Term]) -> str:
    types = ", ".join(f"{x.attrs['name']}: {x.type}" for x in leaves_of(lefts))
    return f"{', '.join(map(repr, lefts))} with {types}" if types else ", ".join(map(repr, lefts))


def search(rule: Equation, program: Sequence[Term], hints: Mapping[str, Sequence[Any]]) -> None:
    """Raises `Refuted` if the sides differ on the hinted values, or on small plain ones."""
    pairs, matches = fired(rule, program)
    terms = subterms(flat(pairs))
    if not pairs or any(math.prod(n or 1 for n in x.shape) > _MOST_ELEMENTS for x in terms):
        return
    leaves, fallible = leaves_of(terms), domain.fallible(rule, [left for left, _ in pairs])
    for patterns in _patterns(leaves, hints):
        given = {x: np.resize(patterns[x], x.shape) for x in leaves}
        if any(domain.refused(fallible, given)):
            continue
        for left, right in pairs:
            if (found := _difference(rule, left, right, given)) and _is_claimed(
                rule, matches, given
            ):
                raise Refuted(found[0], _spelled(left, right, given, patterns, found[1]))


def _patterns(
    leaves: Sequence[Term], hints: Mapping[str, Sequence[Any]]
) -> Iterator[dict[Term, Array]]:
    """For each leaf, values that are repeated to fill it."""
    random = np.random.default_rng(0)
    is_large = any(dims.example(x.type.elements) > _LARGE for x in leaves)
    for attempt in (0, _TRIES + 1) if is_large else range(2 * _TRIES):
        found = {}
        for x in leaves:
            count = dims.example(x.type.elements)
            count = count if count <= _MOST_SPELLED else _PERIOD
            hinted = hints.get(x.attrs["name"]) if attempt < _TRIES else None
            if hinted:
                picks = random.integers(len(hinted), size=count if len(hinted) > 1 else 1)
                values = np.array([hinted[at] for at in picks])
            elif x.dtype is DType.bool:
                values = random.integers(2, size=count)
            elif attempt % 3 == 1 and count == _PERIOD and x.dtype.is_signed:
                values = random.permutation(_PERIOD) - _PERIOD // 2  # whose long sums stay small
            else:
                values = random.integers(-4 * (attempt % 2) * x.dtype.is_signed, 8, count)
                values = values / 4 if x.dtype.is_float and attempt % 3 == 2 else values
            with np.errstate(all="ignore"):
                found[x] = values.astype(x.dtype.numpy)
        yield found


def _difference(
    rule: Equation, left: Term, right: Term, given: dict[Term, Array]
) -> tuple[str, str] | None:
    """A sentence on the first element that differs, and an assertion that fails there."""
    terms = subterms([left, right])
    values = dict(zip(terms, interpreter.evaluate(terms, given), strict=True))
    floats = [x for x in terms if x.dtype.is_float]
    reorders = any(Role.REDUCTION <= x.op.role <= Role.COMPOUND for x in floats)
    want, got, allowed = values[left], values[right], 0.0
    if left.dtype.is_float:
        want, got = want.astype(np.float64), got.astype(np.float64)
    with np.errstate(all="ignore"):
        if floats and (reorders or rule.numerics is not Numerics.exact):
            sizes = [np.abs(values[x].astype(np.float64)) for x in floats if x.shape or x.operands]
            largest = max((float(x.max(initial=0)) for x in sizes), default=0.0)
            are_whole = all((values[x] % 1 == 0).all() for x in floats)
            if not all(np.isfinite(x).all() for x in sizes) or not (
                left.dtype.is_float or are_whole
            ):
                return None
            allowed = largest * _GROSS[min(x.dtype.size for x in floats)]
            if are_whole and largest < _WHOLE[min(x.dtype.size for x in floats)]:
                allowed = min(allowed, 0.5)
            allowed += rule.tolerance * max(largest, 1) * (rule.numerics is Numerics.fast)
            differs = np.abs(want - got) > allowed if left.dtype.is_float else want != got
        else:
            differs = (want != got) & ((want == want) | (got == got))
            differs |= (want == got) & (np.signbit(want) != np.signbit(got))
    if not differs.any():
        return None
    at = tuple(map(int, np.argwhere(differs)[0]))
    claim = f"assert left[{at}].signbit() == right[{at}].signbit()"
    if want[at] != got[at]:
        limits = f"rtol=0, atol={allowed * left.dtype.is_float:.2g}, equal_nan=True"
        claim = f"torch.testing.assert_close(right[{at}], left[{at}], {limits})"
    place = f" at {list(at)}" if at else ""
    return f"the left side is {values[left][at]}{place}, and the right {values[right][at]}", claim


def _is_claimed(rule: Equation, matches: Sequence[Match], given: dict[Term, Array]) -> bool:
    """Where a rule's condition fails, a compiled program computes the left side."""
    used = itertools.chain.from_iterable(each for _, each in rule.derivations(matches, []))
    conditions = (condition for match in used for condition in rule.conditions(match))
    return all(any(interpreter.evaluate(each.tests, given)) for each in conditions)


def _spelled(
    left: Term, right: Term, given: dict[Term, Array], patterns: dict[Term, Array], claim: str
) -> str:
    used = leaves_of([left, right])
    arrays = {x: given[x] if given[x].size <= _MOST_SPELLED else patterns[x] for x in used}
    lines = []
    for line in source.source({"left": left, "right": right}, arrays):
        lines.append(line)
        for x in used:
            name = x.attrs["name"].replace(".", "_")
            if arrays[x] is not given[x] and line.startswith(f"{name} = "):
                count = given[x].size
                repeats = math.ceil(count / arrays[x].size)
                lines.append(f"{name} = {name}.repeat({repeats})[:{count}].reshape({x.shape})")
    return "\n".join((*source.PRELUDE, *lines, claim))
