"""Values to test with, and how to simplify and print those that fail."""

import enum
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from eggfuse.runtime.types import Array, DType, Kind, dtype_of

_SPECIAL = (math.nan, math.inf, -math.inf, 0.0, -0.0, 0.0, -0.0, 1.0, -1.0)
_EXTREME = (3.4028234e38, 2e38, 1e30, 1e20, 7e4, 2.0**24, 100.0, 1e-8, 1e-25, 1e-38, 1e-45)


class Flavour(enum.Enum):
    ORDINARY = enum.auto()
    WHOLE = enum.auto()  # small whole numbers: zeros and ties
    POSITIVE = enum.auto()
    SPREAD = enum.auto()  # several orders of magnitude, and the numbers that a rule mentions
    SPECIAL = enum.auto()  # NaN, infinities and both zeros
    EXTREME = enum.auto()  # near overflow and underflow
    HUGE = enum.auto()  # nothing else: a sum overflows only where several of the largest meet


FINITE = (Flavour.ORDINARY, Flavour.WHOLE, Flavour.POSITIVE, Flavour.SPREAD)
VAST = (Flavour.EXTREME, Flavour.HUGE)


def values(
    random: np.random.Generator,
    dtype: DType,
    shape: Any,
    flavour: Flavour,
    notable: Sequence[float] = (),
) -> Array:
    if dtype.kind is Kind.BOOL:
        return np.asarray(random.random(shape) < random.choice([0.5, 0.5, 0.1, 0.9]))
    rare: list[Any] = []
    if flavour is Flavour.SPREAD:
        rare = [each * factor for each in notable for factor in (1, -1, 1.5, 0.999, 1.001)]
    if dtype.kind is Kind.INTEGER:
        limits = np.iinfo(dtype.numpy)
        reach = {Flavour.WHOLE: 3, Flavour.SPREAD: 120}.get(flavour, 12)
        least = 1 if flavour is Flavour.POSITIVE else max(-reach, limits.min)
        found = random.integers(least, reach + 1, shape)
        rare = [int(each) for each in rare if limits.min <= each < limits.max]
        if flavour in VAST:
            rare = [limits.min, limits.max, limits.max // 2 + 2, min(2**24 + 1, limits.max)]
    else:
        found = random.standard_normal(shape)
        if flavour is Flavour.WHOLE:
            found = np.round(found * 1.5) + 0.0
        elif flavour is Flavour.POSITIVE:
            found = np.abs(found) + 0.1
        elif flavour is Flavour.SPREAD:
            found = np.clip(found * 10 ** random.uniform(-2, 1.3, shape), -25, 25)
        elif flavour is Flavour.SPECIAL:
            rare = list(_SPECIAL)
        elif flavour is Flavour.EXTREME:
            rare = [sign * each for each in _EXTREME for sign in (1, -1)]
        elif flavour is Flavour.HUGE:
            found = np.sign(found) * random.uniform(0.55, 1, shape) * _largest(dtype)
    if rare:
        picks = np.array(rare)[random.integers(len(rare), size=shape)]
        found = np.where(random.random(shape) < random.choice([0.1, 0.5, 1.0]), picks, found)
    with np.errstate(over="ignore"):
        return np.asarray(found).astype(dtype.numpy)


def _largest(dtype: DType) -> float:
    return min(_EXTREME[0] * 0.99, 65504 if dtype is DType.float16 else math.inf)


def simplified(
    arrays: Sequence[Array], fails: Callable[[list[Array]], bool], trials: int
) -> list[Array]:
    """Arrays that still fail, with as many elements as possible made 0, 1 or short."""
    best = list(arrays)
    pieces = 1
    while pieces < 2 * max((each.size for each in best), default=0):
        for place in range(len(best)):
            for span in _spans(best[place].size, pieces):
                for simpler in _simpler(best[place], span):
                    if (trials := trials - 1) < 0:
                        return best
                    if fails(trial := [*best[:place], simpler, *best[place + 1 :]]):
                        best = trial
                        break
        pieces *= 2
    return best


def _spans(size: int, pieces: int) -> list[slice]:
    if pieces >= 2 * size:
        return []
    length = -(-size // pieces)
    return [slice(start, start + length) for start in range(0, size, length)]


def _simpler(array: Array, span: slice) -> Iterator[Array]:
    old = array.reshape(-1)[span]
    options: list[Any] = [0, 1]
    if dtype_of(array).is_float:
        with np.errstate(all="ignore"):
            options += [np.round(old.astype(np.float64), digits) for digits in (0, 1)]
    for option in options:
        trial = array.copy()
        trial.reshape(-1)[span] = option
        if trial.tobytes() == array.tobytes():
            return
        yield trial


def as_code(array: Array) -> str:
    """An expression for the tensor, given `torch`, `inf` and `nan`."""
    dtype = dtype_of(array)
    if array.size == 0:
        return f"torch.zeros({array.shape}, dtype=torch.{dtype})"

    def spelled(part: Any) -> str:
        if np.ndim(part):
            return f"[{', '.join(map(spelled, part))}]"
        return repr(float(part)) if dtype.is_half else str(part)

    flat = array.reshape(-1)
    places = np.flatnonzero((flat != 0) | (np.signbit(flat) if dtype.is_float else False))
    if array.size > 32 + 4 * len(places):
        zeros = f"torch.zeros({array.shape}, dtype=torch.{dtype})"
        picked = f"{zeros}.put(torch.tensor({places.tolist()}), {as_code(flat[places])})"
        return picked if len(places) else zeros
    suffix = "" if dtype is DType.float32 else f", dtype=torch.{dtype}"
    return f"torch.tensor({spelled(array[()])}{suffix})"
