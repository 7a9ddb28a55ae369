"""Values to test with, and how to simplify and print those that fail."""

import enum
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from eggfuse.runtime.types import Array, DType, Kind, TensorType, dtype_of

T = TypeVar("T")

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
    OFFSET = enum.auto()  # a small spread about a large mean: differences cancel
    OUTLIERS = enum.auto()  # one or two that dwarf the rest, and spoil any result that feels them
    SPARSE = enum.auto()  # mostly exact zeros


FINITE = (Flavour.ORDINARY, Flavour.WHOLE, Flavour.POSITIVE, Flavour.SPREAD)


def values(
    random: np.random.Generator,
    dtype: DType,
    shape: Any,
    flavour: Flavour,
    notable: Sequence[float] = (),
) -> Array:
    if dtype.kind is Kind.BOOL:
        return np.asarray(random.random(shape) < random.choice([0.5, 0.5, 0.1, 0.9]))
    if flavour in (Flavour.OFFSET, Flavour.OUTLIERS, Flavour.SPARSE):
        plain = values(random, dtype, shape, Flavour.ORDINARY).astype(np.float64)
        if flavour is Flavour.OFFSET:
            return fitted(plain + random.choice((1, -1)) * _offset(random, dtype, notable), dtype)
        spoiled = _with_outliers if flavour is Flavour.OUTLIERS else _with_zeros
        return fitted(spoiled(random, plain), dtype)
    if flavour is Flavour.HUGE and dtype.kind is Kind.INTEGER:
        return _near_an_end(random, dtype, shape)
    rare: list[Any] = []
    if flavour is Flavour.SPREAD:
        rare = [each * factor for each in notable for factor in (1, -1, 1.5, 0.999, 1.001)]
    if dtype.kind is Kind.INTEGER:
        limits = np.iinfo(dtype.numpy)
        reach = {Flavour.WHOLE: 3, Flavour.SPREAD: 120}.get(flavour, 12)
        least = 1 if flavour is Flavour.POSITIVE else max(-reach, limits.min)
        found = random.integers(least, reach + 1, shape)
        rare = [int(each) for each in rare if limits.min <= each < limits.max]
        if flavour is Flavour.EXTREME:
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


def together(
    random: np.random.Generator,
    types: Sequence[TensorType],
    flavour: Flavour,
    notable: Sequence[float] = (),
) -> list[Array]:
    """Values for several operands. Much goes wrong only where theirs are related, or unlike."""
    if flavour is Flavour.OFFSET and types:
        offset = min(_offset(random, types[0].dtype, notable), *(_largest(x.dtype) for x in types))
        unit = offset if random.random() < 0.2 else 1  # or else all are near to 1, -1 or 0
        signs = _picked(random, ((1,), (1, -1), (1, -1, 0), (1, -1, 0)))

        def shifted(dtype: DType, shape: Any) -> Array:
            plain = values(random, dtype, shape, Flavour.ORDINARY)
            moved = plain.astype(np.float64) + _picked(random, signs) * offset
            return fitted(moved / unit if dtype.is_float else moved, dtype)

        return [
            values(random, *x, flavour) if x.dtype is DType.bool else shifted(*x) for x in types
        ]
    found = [values(random, *each, flavour, notable) for each in types]
    if flavour in (Flavour.ORDINARY, Flavour.POSITIVE):
        return found
    varies = random.random() < 0.5
    for at, (dtype, shape) in enumerate(types):
        twins = [x for x, other in zip(found[:at], types, strict=False) if other == (dtype, shape)]
        if twins and random.random() < 0.1:
            found[at] = _picked(random, twins)
        elif varies and dtype.is_float and flavour not in FINITE:
            found[at] = _varied(random, found[at], flavour)
    return found


def _varied(random: np.random.Generator, drawn: Array, flavour: Flavour) -> Array:
    """One that is extreme hides what its neighbours would show, so these have less in them."""
    dtype = dtype_of(drawn)
    plain = random.standard_normal(drawn.shape)
    if flavour is Flavour.EXTREME:
        reach = math.log10(_largest(dtype))
        return fitted(plain * 10 ** (reach * _picked(random, (0.6, -0.55, -0.6, 0.9, 0))), dtype)
    if flavour is Flavour.SPECIAL:
        share = _picked(random, (0.1, 0.5, 1))
        plain = np.where(random.random(drawn.shape) < share, _picked(random, _SPECIAL), plain)
    elif random.random() < 0.5:
        return drawn
    return fitted(plain, dtype)


def _picked(random: np.random.Generator, options: Sequence[T]) -> T:
    return options[int(random.integers(len(options)))]


def _offset(random: np.random.Generator, dtype: DType, notable: Sequence[float]) -> float:
    edges = [abs(each) for each in notable if abs(each) > 30]
    way = random.random()
    if edges and way < 0.3:
        offset = _picked(random, edges) * _picked(random, (0.5, 0.9, 0.99, 1.1))
    elif way > 0.8:
        offset = random.uniform(80, 105)  # where `exp` leaves the range of float32
    else:
        offset = 10 ** random.uniform(2, 3.5 if dtype.is_half else 7)
    return min(offset, _largest(dtype) * 0.9)


def _with_outliers(random: np.random.Generator, plain: Array) -> Array:
    for _ in range(random.integers(1, 3) if plain.size else 0):
        size = 10 ** random.uniform(3, 9)
        plain.flat[random.integers(plain.size)] = size * _picked(random, (1, -1))
    return plain


def _with_zeros(random: np.random.Generator, plain: Array) -> Array:
    """Scattered, or all along some axes."""
    pattern = [n if random.random() < 0.7 else 1 for n in plain.shape]
    return np.where(random.random(pattern) < _picked(random, (0.5, 0.8, 0.95)), 0.0, plain)


def _near_an_end(random: np.random.Generator, dtype: DType, shape: Any) -> Array:
    """All of one sign, so that their sum is as large as it can be, and not all even."""
    limits = np.iinfo(dtype.numpy)
    is_moved = random.random(shape) < _picked(random, (0.02, 0.3, 1))
    gaps = (random.integers(0, 4, shape) * is_moved).astype(dtype.numpy)
    is_low = dtype.is_signed and random.random() < 0.5
    return np.asarray(limits.min + gaps if is_low else limits.max - gaps, dtype.numpy)


def fitted(found: Any, dtype: DType) -> Array:
    """As that dtype, with what is finite kept in its range."""
    if dtype.kind is not Kind.BOOL:
        largest = _largest(dtype)
        least = -largest if dtype.is_signed else 0
        found = np.where(np.isfinite(found), np.clip(found, least, largest), found)
    return np.asarray(found).astype(dtype.numpy)


def cropped(array: Array, type: TensorType, share: float) -> Array:
    """Its elements from that far along, as a tensor of that type."""
    shape: Any = type.shape
    with np.errstate(all="ignore"):
        return np.resize(np.roll(array, -int(share * array.size)), shape).astype(type.dtype.numpy)


def _largest(dtype: DType) -> float:
    if dtype.kind is Kind.INTEGER:
        return min(np.iinfo(dtype.numpy).max, 2**53)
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
    options: list[Any] = [0, 1, *old[:1]]
    if dtype_of(array).is_float:
        with np.errstate(all="ignore"):
            options += [np.round(old.astype(np.float64), digits) for digits in (0, 1)]
    for place, option in enumerate(options):
        trial = array.copy()
        trial.reshape(-1)[span] = option
        if trial.tobytes() != array.tobytes():
            yield trial
        elif place != 2:  # equal elements may still have digits to lose
            return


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
    bits = np.ascontiguousarray(flat).view(f"u{flat.itemsize}")
    _, firsts, counts = np.unique(bits, return_index=True, return_counts=True)
    usual = firsts[counts.argmax()]
    places = np.flatnonzero(bits != bits[usual])
    if array.size > 32 + 4 * len(places):
        filled = f"torch.full({array.shape}, {spelled(flat[usual])}, dtype=torch.{dtype})"
        picked = f"{filled}.put(torch.tensor({places.tolist()}), {as_code(flat[places])})"
        return picked if len(places) else filled
    suffix = "" if dtype is DType.float32 else f", dtype=torch.{dtype}"
    return f"torch.tensor({spelled(array[()])}{suffix})"
