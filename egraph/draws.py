"""Random choices that can be replayed, varied and made simpler."""

from collections.abc import Callable, Sequence
from random import Random
from typing import TypeVar

from eggfuse.runtime.errors import IllTyped

T = TypeVar("T")


class Draw:
    """Follows `replay`, then `random`, or else takes first options, which are the simplest."""

    def __init__(self, random: Random | None = None, replay: Sequence[int] = ()) -> None:
        self._random, self._replay = random, replay
        self.made: list[int] = []

    def below(self, limit: int) -> int:
        if len(self.made) < len(self._replay):
            choice = self._replay[len(self.made)] % limit
        else:
            choice = int(self._random.random() * limit) if self._random else 0
        self.made.append(choice)
        return choice

    def of(self, options: Sequence[T]) -> T:
        return options[self.below(len(options))]

    def one_in(self, odds: int) -> bool:
        return self.below(odds) == odds - 1

    def shuffled(self, items: Sequence[T]) -> list[T]:
        left = list(items)
        return [left.pop(self.below(len(left))) for _ in items]

    def retried(self, attempt: Callable[[], T], times: int) -> T:
        """Ill-typed attempts are forgotten, so that a replay goes straight to the good one."""
        mark = len(self.made)
        for _ in range(times - 1 if self._random else 0):
            try:
                return attempt()
            except IllTyped:
                del self.made[mark:]
                self._replay = ()
        return attempt()
