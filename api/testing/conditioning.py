"""Draws values on which a rule's condition holds, since it claims nothing of others."""

from collections.abc import Callable, Sequence

import numpy as np

from eggfuse.runtime.types import Array, Kind, dtype_of
from eggfuse.testing import domain
from eggfuse.testing.judging import Judge
from eggfuse.testing.values import Flavour, fitted, together

Meets = Callable[[Sequence[Array]], bool]
Adjustment = Callable[[Array, float], Array]  # of values, given a number that the rule mentions

_ADJUSTMENTS: tuple[Adjustment, ...] = (
    lambda x, n: x,
    lambda x, n: np.abs(x),
    lambda x, n: np.abs(x) + n,
    lambda x, n: -np.abs(x),
    lambda x, n: np.clip(np.nan_to_num(x), -n, n),
    lambda x, n: x * (n / 3 / np.abs(x).max(initial=1e-30)),
    lambda x, n: n * (1 + np.tanh(np.nan_to_num(x)) / 4),
    lambda x, n: np.round(x),
)
_TRIES = 5
_HALVINGS = 6
_WIDEST_RATIO = 2.0**40


class Conditioner:
    """It remembers which adjustments have worked."""

    def __init__(self, random: np.random.Generator, notable: Sequence[float]) -> None:
        self._random, self._notable = random, notable
        self._numbers = [1.0, 1.0, *(abs(each) * 0.999 for each in notable if each)]
        self._worked: list[tuple[list[int], float]] = []

    def unconditioned(self, judge: Judge, flavour: Flavour) -> list[Array]:
        arrays = together(self._random, [x.type for x in judge.leaves], flavour, self._notable)
        given = dict(zip(judge.leaves, arrays, strict=True))
        return list(domain.within(judge.fallible, given, self._random).values())

    def drawn(self, judge: Judge, flavour: Flavour) -> list[Array] | None:
        arrays = self.unconditioned(judge, flavour)
        if not judge.has_conditions:
            return arrays
        plain = Flavour.ORDINARY if self._random.random() < 0.5 else Flavour.POSITIVE
        return self._meeting(judge.meets_conditions, arrays, self.unconditioned(judge, plain))

    def _meeting(
        self, meets: Meets, arrays: Sequence[Array], plain: Sequence[Array]
    ) -> list[Array] | None:
        """Values like `arrays` that meet it. A condition that is too weak shows at its edge."""
        if meets(arrays):
            return list(arrays)
        if self._random.random() < 0.5 and (adjusted := self._adjusted(meets, arrays)):
            return adjusted
        inside = list(plain) if meets(plain) else self._adjusted(meets, plain)
        if inside is None:
            return None
        for at in self._random.permutation(len(arrays)):  # some may be free, or nearly so
            if meets(trial := [*inside[:at], arrays[at], *inside[at + 1 :]]):
                inside = trial
        return _at_the_edge(meets, inside, arrays)

    def _adjusted(self, meets: Meets, arrays: Sequence[Array]) -> list[Array] | None:
        random = self._random
        for turn in range(_TRIES):
            ways = random.integers(len(_ADJUSTMENTS), size=len(arrays)).tolist()
            ways = ways[:1] * len(ways) if random.random() < 0.5 else ways
            number = self._numbers[random.integers(len(self._numbers))]
            if self._worked and turn % 2:
                ways, number = self._worked[random.integers(len(self._worked))]
            with np.errstate(all="ignore"):
                found = [
                    fitted(_ADJUSTMENTS[ways[at % len(ways)]](x.astype(float), number), dtype_of(x))
                    for at, x in enumerate(arrays)
                ]
            if meets(found):
                self._worked.append((ways, number))
                return found
        return None


def _at_the_edge(meets: Meets, inside: list[Array], outside: Sequence[Array]) -> list[Array]:
    """Bisects the line between the two, by the logarithm of the distance from `inside`."""
    near, far, best = 1 / _WIDEST_RATIO, 1.0, inside
    for _ in range(_HALVINGS):
        share = (near * far) ** 0.5
        pairs = zip(inside, outside, strict=True)
        trial = [a if a is b else _between(a, b, share) for a, b in pairs]
        near, far, best = (share, far, trial) if meets(trial) else (near, share, best)
    return best


def _between(a: Array, b: Array, share: float) -> Array:
    if dtype_of(a).kind is Kind.BOOL:
        return a
    with np.errstate(all="ignore"):
        step = np.where(np.isfinite(b), b.astype(float) - a.astype(float), 0)
        return fitted(a.astype(float) + share * step, dtype_of(a))
