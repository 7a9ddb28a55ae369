"""The keys from which a program draws random numbers: a seed, and the number of the call."""

import itertools
import operator
import os
import weakref

from eggfuse.runtime.errors import OptionError

_UNSEEDED: "weakref.WeakSet[Keys]" = weakref.WeakSet()


class Keys:
    """Each call takes the next, so calls that overlap on several threads still differ."""

    def __init__(self, seed: int | None = None) -> None:
        self.seed(seed)

    def seed(self, seed: int | None) -> None:
        """None takes one from the operating system, and another in the child of a fork."""
        number = int.from_bytes(os.urandom(8)) if seed is None else _checked(seed)
        signed = number - (number >> 63 << 64)
        self._keys = zip(itertools.repeat(signed), itertools.count())
        (_UNSEEDED.add if seed is None else _UNSEEDED.discard)(self)

    def take(self) -> tuple[int, int]:
        return next(self._keys)


def _checked(seed: int) -> int:
    try:
        if not isinstance(seed, bool) and 0 <= (number := operator.index(seed)) < 2**64:
            return number
    except TypeError:
        pass
    raise OptionError(f"A seed must be an integer from 0 to 2**64 - 1, or None; not {seed!r}")


def _after_fork() -> None:
    for keys in list(_UNSEEDED):
        keys.seed(None)


os.register_at_fork(after_in_child=_after_fork)
