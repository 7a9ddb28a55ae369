"""Tests an identity between tensors of fixed sizes at random points of a finite field.

Sums and products of reals, or of integers that wrap, are the field's own. Any other operation is
a keyed hash of its operands, and so stands for every function. Where bits must not change, that
goes for each operation on floats, and a sum is a hash of the multiset of its terms. By Schwartz and
Zippel, different polynomials of degree `d` agree at a random point with a chance of at most `d/p`.
"""

import functools
import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from random import Random
from typing import Any, NamedTuple

import numpy as np

from eggfuse.egraph.operators import (
    contractions,
    elementwise,
    indexing,
    ordering,
    reductions,
    sources,
    winograd,
)
from eggfuse.egraph.term import Role, Term, subterms
from eggfuse.rules.equation import Equality
from eggfuse.runtime.types import Array, DType, Kind
from eggfuse.testing.proofs.elements import definition_of, is_mere_rounding, leaves_of
from eggfuse.testing.proofs.formulas import COMMUTATIVE, OutOfReach, fraction_for

CHANCE = 1e-9  # at most, that sides which differ are found to agree

_BITS = 50  # so that a float64 estimates the quotient of a product to within a few units
_MOST_ELEMENTS = 1 << 22
_MOST_POINTS = 12
_WITNESSES = (2, 3, 5, 7, 11, 13, 17, 19, 23)  # which decide primality below 2**61


class TooLarge(OutOfReach):
    """The tensors do not fit, or the chance of error would not be small."""


def _is_prime(n: int) -> bool:
    """Miller and Rabin's test, for an odd number."""
    twos = ((n - 1) & (1 - n)).bit_length() - 1
    odd = (n - 1) >> twos
    return all(
        pow(base, odd, n) == 1 or any(pow(base, odd << at, n) == n - 1 for at in range(twos))
        for base in _WITNESSES
    )


class Field:
    """Residues modulo a random prime, so that no coefficient is a multiple of it by design."""

    def __init__(self, random: Random) -> None:
        candidates = iter(lambda: random.getrandbits(_BITS) | 1 << (_BITS - 1) | 1, 0)
        self.prime = next(filter(_is_prime, candidates))
        self._key = random.randbytes(16)

    def times(self, a: Any, b: Any) -> Array:
        a, b = np.asarray(a), np.asarray(b)
        estimate = (a.astype(np.float64) * b / self.prime).astype(np.int64)
        with np.errstate(over="ignore"):  # both products wrap, and their difference is small
            return np.asarray((a * b - estimate * self.prime) % self.prime)

    def total(self, x: Array, axes: tuple[int, ...], keep: bool = False) -> Array:
        return self.summed(x, lambda part: part.sum(axes, keepdims=keep))

    def summed(self, x: Array, add_up: Callable[[Array], Any]) -> Array:
        """In two halves, neither of whose sums can overflow."""
        high, low = (add_up(part) % self.prime for part in np.divmod(x, 1 << _BITS // 2))
        return np.asarray((self.times(high, 1 << _BITS // 2) + low) % self.prime)

    def inverse(self, x: Array) -> Array:
        return self._each(x, lambda n: pow(n, -1, self.prime) if n else 0)

    def of(self, number: Fraction) -> int:
        return number.numerator * pow(number.denominator, -1, self.prime) % self.prime

    def hashed(self, name: str, *operands: Any) -> Array:
        digest = hashlib.blake2b(name.encode(), digest_size=8, key=self._key).digest()
        state: Any = np.frombuffer(digest, np.uint64).reshape(())
        for operand in operands or (0,):
            state = state ^ np.asarray(operand).astype(np.uint64)
            for _ in range(2):  # SplitMix64's finaliser
                state = (state ^ state >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
                state = (state ^ state >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
                state = state ^ state >> np.uint64(31)
        return np.asarray(state % np.uint64(self.prime)).astype(np.int64)

    def _each(self, x: Array, compute: Callable[[Any], int]) -> Array:
        distinct, places = np.unique(x, return_inverse=True)
        found = np.array([compute(each) for each in distinct.tolist()], np.int64)
        return np.asarray(found[places]).reshape(x.shape)

    def lifted(self, values: Array, dtype: DType, reals: bool) -> Array:
        if not dtype.is_float:
            return np.asarray(values.astype(np.int64) % self.prime)
        wide = np.where(values == values, values.astype(np.float64), math.nan)
        if not reals:
            return self.hashed(str(dtype), wide.view(np.uint64))

        def real(x: float) -> int:
            return self.of(fraction_for(x, dtype)) if math.isfinite(x) else int(self.hashed(str(x)))

        return self._each(wide, real)


class _Tensor(NamedTuple):
    residues: Array
    # Which elements depend on no unknown, and their values; or None if none does.
    known: Array | None = None
    values: Array | None = None
    # Bounds for each element: on its degree, and on how many hashes it rests on.
    degree: float = 1
    is_rational: bool = False
    hashes: float = 0


class _Point:
    """The values of terms at one point."""

    def __init__(
        self, field: Field, reals: bool, leaves: Sequence[Term], fixed: Mapping[Term, Array]
    ) -> None:
        self._field, self._reals, self._leaves = field, reals, leaves
        self._made = {x: self._constant(values, x.dtype) for x, values in fixed.items()}
        self._linear: str | None = None
        self.hashes = 0

    def regard_as_one(self, whole: Term) -> None:
        """Lets a reduction be taken in parts. Its operands become unknowns, so only it may be."""
        self._linear = whole.attrs.get("kind", "sum")
        for at, x in enumerate(whole.operands):
            self._made.setdefault(x, self._unknown(f"operand {at}", x))

    def __call__(self, term: Term) -> _Tensor:
        if term not in self._made:
            _require_room(term.shape)
            self._made[term] = self._computed(term)
        return self._made[term]

    def _computed(self, term: Term) -> _Tensor:
        op = term.op
        if op in (sources.input_, sources.weight):
            return self._unknown(f"{op.name} {term.label}", term)
        if not term.operands and op.meaning:
            return self._constant(op.meaning(**term.attrs), term.dtype)
        if compute := _OWN.get(op):
            return compute(self, term, *map(self, term.operands))
        if op.role is Role.ELEMENTWISE and op.meaning:
            return self._elementwise(term, *map(self, term.operands))
        if op.meaning and (op.role is Role.VIEW or op is indexing.concat):
            move = functools.partial(op.meaning, **term.attrs)
            return self._moved(move, *map(self, term.operands))
        return self(definition_of(term, self._reals))

    def _unknown(self, name: str, term: Term) -> _Tensor:
        shape: Any = term.shape
        return _Tensor(self._field.hashed(name, np.arange(math.prod(shape)).reshape(shape)))

    def _constant(self, values: Array, dtype: DType) -> _Tensor:
        residues = self._field.lifted(values, dtype, self._reals)
        return _Tensor(residues, np.ones(values.shape, bool), values)

    def _moved(self, move: Callable[..., Array], *operands: _Tensor) -> _Tensor:
        residues = move(*(x.residues for x in operands))
        like = next((x.values for x in operands if x.values is not None), None)
        known = values = None
        if like is not None:
            blanks = [np.zeros(x.residues.shape, like.dtype) for x in operands]
            pairs = list(zip(operands, blanks, strict=True))
            known = move(*(y != 0 if x.known is None else x.known for x, y in pairs))
            values = move(*(y if x.values is None else x.values for x, y in pairs))
        degree, hashes = max(x.degree for x in operands), max(x.hashes for x in operands)
        return _Tensor(
            residues, known, values, degree, any(x.is_rational for x in operands), hashes
        )

    def _hashed(self, name: str, *operands: _Tensor) -> _Tensor:
        """Its degree is 1. That of its operands is kept, as it bounds the chance of a collision."""
        residues = self._field.hashed(name, *(x.residues for x in operands))
        self.hashes += residues.size
        degree, hashes = max(x.degree for x in operands), sum(x.hashes for x in operands) + 1
        return _Tensor(residues, degree=degree, hashes=hashes)

    def _is_ring(self, dtype: DType) -> bool:
        return dtype.kind is Kind.INTEGER or (dtype.is_float and self._reals)

    def _product(self, a: _Tensor, b: _Tensor, dtype: DType) -> _Tensor:
        _require_room(np.broadcast_shapes(a.residues.shape, b.residues.shape))
        if not self._is_ring(dtype):
            return self._hashed(f"mul {dtype}", *_unordered(a, b))
        return _joined(self._field.times(a.residues, b.residues), a, b, multiplies=True)

    def _elementwise(self, term: Term, *operands: _Tensor) -> _Tensor:
        result = self._symbolic(term, *operands)
        if term.op is elementwise.where and operands[0].known is not None:
            picked = self._moved(functools.partial(np.where, operands[0].values), *operands[1:])  # type: ignore[arg-type]
            known = None if picked.known is None else picked.known & operands[0].known
            return result._replace(known=known, values=picked.values)
        if any(x.known is None for x in operands):
            return result
        assert term.op.meaning
        known = np.asarray(functools.reduce(np.logical_and, [x.known for x in operands]))  # type: ignore[arg-type]
        values = np.asarray(term.op.meaning(*(x.values for x in operands), **term.attrs))
        if self._reals and term.dtype.is_float and term.operands[0].dtype.is_float:
            return result._replace(known=known, values=values)  # whose residues are unrounded
        lifted = self._field.lifted(values, term.dtype, self._reals)
        return result._replace(
            residues=np.where(known, lifted, result.residues), known=known, values=values
        )

    def _symbolic(self, term: Term, *operands: _Tensor) -> _Tensor:
        field, name, dtype = self._field, term.op.name, term.operands[0].dtype
        a, b = operands[0].residues, operands[-1].residues
        if name == "where":  # a polynomial in the condition, which is 0 or 1
            gap = (operands[1].residues - b) % field.prime
            return _joined((b + field.times(a, gap)) % field.prime, *operands, multiplies=True)
        if name == "cast":
            is_idle = self._reals and is_mere_rounding(term, self._leaves)
            is_indicator = dtype is DType.bool and self._is_ring(term.dtype)
            if is_idle or is_indicator or dtype is term.dtype:
                return _joined(a, *operands)
        if self._linear and term.op is reductions.COMBINE[self._linear]:
            return _joined((a + b) % field.prime, *operands)
        if self._is_ring(dtype) and not self._linear:
            if name == "mul":
                return self._product(operands[0], operands[1], dtype)
            if name in ("add", "sub", "neg"):
                residues = a + b if name == "add" else a - b if name == "sub" else -a
                return _joined(np.asarray(residues % field.prime), *operands)
            if name == "div":
                inverse = np.where(b == 0, field.hashed("inf"), field.inverse(b))
                quotient = _joined(field.times(a, inverse), *operands, multiplies=True)
                return quotient._replace(is_rational=True)
        if name == "mul":
            return self._hashed(f"mul {dtype}", *_unordered(*operands))
        # Only the sign of a zero tells which operand of a maximum came first.
        is_symmetric = name in ("maximum", "minimum") and self._is_ring(dtype)
        if name in COMMUTATIVE or is_symmetric:
            operands = _unordered(*operands)
        return self._hashed(
            f"{name} {'' if self._reals and dtype.is_float else dtype} {term.label}", *operands
        )

    def _reduced(
        self, x: _Tensor, kind: str, axes: tuple[int, ...], keep: bool, dtype: DType
    ) -> _Tensor:
        count = math.prod(x.residues.shape[axis] for axis in axes)
        is_linear = kind == self._linear if self._linear else kind == "sum" and self._is_ring(dtype)
        if count == 0 and not self._linear:
            shape = x.residues.sum(axes, keepdims=keep).shape
            return self._constant(
                np.full(shape, reductions.neutral(kind, dtype), dtype.numpy), dtype
            )
        if not is_linear and (count > 1 or kind == "sum"):
            terms = self._hashed(f"term of {kind}", x)
            whole = _summed(self._field.total(terms.residues, axes, keep), terms, count)
            return self._hashed(f"{kind} {dtype}", whole)
        return _summed(self._field.total(x.residues, axes, keep), x, count)

    def _reduce(self, term: Term, x: _Tensor) -> _Tensor:
        if x.known is not None and x.known.all() and not term.dtype.is_float:
            assert term.op.meaning
            return self._constant(term.op.meaning(x.values, **term.attrs), term.dtype)
        return self._reduced(x, dtype=term.dtype, **term.attrs)

    def _contracted(self, a: _Tensor, b: _Tensor, axes: tuple[int, ...], dtype: DType) -> _Tensor:
        if self._linear:
            _require_room(np.broadcast_shapes(a.residues.shape, b.residues.shape))
            products = self._hashed(f"mul {dtype}", *_unordered(a, b))
        else:
            products = self._product(a, b, dtype)
        return self._reduced(products, "sum", axes, False, dtype)

    def _matmul(self, term: Term, a: _Tensor, b: _Tensor) -> _Tensor:
        rows = a._replace(residues=a.residues[..., None])
        columns = b._replace(residues=b.residues[..., None, :, :])
        return self._contracted(rows, columns, (term.ndim - 1,), term.dtype)

    def _conv(self, term: Term, x: _Tensor, w: _Tensor) -> _Tensor:
        """By indices, since the operator's definition shares its windows with im2col's."""
        attributes, rank = term.attrs, term.ndim - 2
        padded = self._padded(x, ((0, 0), (0, 0), *attributes["padding"]), 0, term.dtype)
        outputs, inputs = w.residues.shape[:2]
        sizes: Any = (*term.shape, *w.residues.shape[1:])
        _require_room(sizes)
        batch, output, *grid = np.indices(sizes, sparse=True)
        positions, channel, taps = grid[:rank], grid[rank], grid[rank + 1 :]
        group = output // max(outputs // attributes["groups"], 1)
        axes = zip(positions, attributes["stride"], taps, attributes["dilation"], strict=True)
        pixels = [at * step + tap * gap for at, step, tap, gap in axes]
        seen = padded._replace(residues=padded.residues[batch, group * inputs + channel, *pixels])
        filters = w._replace(residues=w.residues[output, channel, *taps])
        return self._contracted(seen, filters, tuple(range(term.ndim, len(sizes))), term.dtype)

    def _padded(self, x: _Tensor, padding: Any, value: Any, dtype: DType) -> _Tensor:
        def move(inside: Array, border: Array) -> Array:
            pairs = list(zip(inside.shape, padding, strict=True))
            result = np.full([a + n + b for n, (a, b) in pairs], border, inside.dtype)
            result[tuple(slice(a, a + n) for n, (a, _) in pairs)] = inside
            return result

        return self._moved(move, x, self._constant(np.array(value, dtype.numpy), dtype))

    def _pad(self, term: Term, x: _Tensor) -> _Tensor:
        return self._padded(x, dtype=term.dtype, **term.attrs)

    def _gather(self, term: Term, x: _Tensor, *indices: _Tensor) -> _Tensor:
        if not x.residues.size:
            return self._constant(np.zeros(term.shape, term.dtype.numpy), term.dtype)
        places: Any = list(map(_index, indices))
        return self._moved(lambda table: indexing.gather.meaning(table, *places), x)  # type: ignore[misc]

    def _scatter(self, term: Term, x: _Tensor, index: _Tensor, updates: _Tensor) -> _Tensor:
        meaning, places = ordering.scatter.meaning, _index(index)
        assert meaning
        if term.attrs["kind"] == "set":
            return self._moved(lambda a, b: meaning(a, places, b, **term.attrs), x, updates)
        if term.attrs["kind"] != "sum" or not self._is_ring(term.dtype):
            raise OutOfReach("the prover has no meaning for a scatter that rounds")
        zeros = np.zeros_like(x.residues)
        added = self._field.summed(
            updates.residues, lambda b: meaning(zeros, places, b, **term.attrs)
        )
        sums = _summed(added, updates, updates.residues.size)
        return _joined((x.residues + added) % self._field.prime, x, sums)

    def _scan(self, term: Term, x: _Tensor) -> _Tensor:
        kind, axis = term.attrs["kind"], term.attrs["axis"]
        count = x.residues.shape[axis]
        if kind == "sum" and self._is_ring(term.dtype):
            return _summed(self._field.summed(x.residues, lambda a: a.cumsum(axis)), x, count)
        places = np.indices(x.residues.shape)[axis]
        terms = self._hashed(f"step of {kind}", x, _Tensor(places))
        running = self._field.summed(terms.residues, lambda a: a.cumsum(axis))
        return self._hashed(f"running {kind} {term.dtype}", _summed(running, terms, count))

    def _mix(self, term: Term, x: _Tensor) -> _Tensor:
        if not self._reals:
            raise OutOfReach("the prover knows mix only over the reals")
        matrix = self._field.lifted(np.array(term.attrs["matrix"]), DType.float64, True)
        for axis in term.attrs["axes"]:
            products = self._field.times(np.moveaxis(x.residues, axis, -1)[..., None, :], matrix)
            x = _summed(
                np.moveaxis(self._field.total(products, (-1,)), -1, axis), x, len(matrix[0])
            )
        return x


class UnknownIndex(OutOfReach):
    """A field has no order, and so no element that an unknown index could pick."""


def _index(x: _Tensor) -> Any:
    if x.residues.size and (x.known is None or not x.known.all()):
        raise UnknownIndex("it looks elements up by indices that are not known")
    return x.residues if x.values is None else x.values


def _require_room(shape: Any) -> None:
    if math.prod(max(n, 1) for n in shape) > _MOST_ELEMENTS:
        raise TooLarge("its tensors are too large")


def _unordered(a: _Tensor, b: _Tensor) -> tuple[_Tensor, _Tensor]:
    low, high = np.minimum(a.residues, b.residues), np.maximum(a.residues, b.residues)
    return a._replace(residues=low), b._replace(residues=high)


def _joined(residues: Array, *operands: _Tensor, multiplies: bool = False) -> _Tensor:
    is_rational = any(x.is_rational for x in operands)
    degrees = [x.degree for x in operands]
    degree = sum(degrees) if multiplies or is_rational else max(degrees)
    hashes = sum(x.hashes for x in operands)
    return _Tensor(np.asarray(residues), degree=degree, is_rational=is_rational, hashes=hashes)


def _summed(residues: Array, x: _Tensor, count: int) -> _Tensor:
    degree = x.degree * (max(count, 1) if x.is_rational else 1)
    return _Tensor(residues, degree=degree, is_rational=x.is_rational, hashes=x.hashes * count)


_OWN: dict[Any, Callable[..., _Tensor]] = {
    contractions.matmul: _Point._matmul,
    contractions.conv: _Point._conv,
    reductions.reduce: _Point._reduce,
    indexing.pad: _Point._pad,
    indexing.gather: _Point._gather,
    ordering.scatter: _Point._scatter,
    ordering.scan: _Point._scan,
    winograd.mix: _Point._mix,
}


def agree(equality: Equality, reals: bool, fixed: Mapping[Term, Array], random: Random) -> bool:
    """Whether the sides are equal for all values of their leaves, but for those that are fixed."""
    left = equality[0]
    sums = [x for x in subterms([left]) if Role.REDUCTION <= x.op.role <= Role.COMPOUND]
    is_one = sums == [left] and left.op in (
        reductions.reduce,
        contractions.matmul,
        contractions.conv,
    )
    with np.errstate(all="ignore"):
        return any(_agree(equality, reals, fixed, random, each) for each in {False, is_one})


def _agree(
    equality: Equality, reals: bool, fixed: Mapping[Term, Array], random: Random, in_parts: bool
) -> bool:
    chance = 1.0
    for _ in range(_MOST_POINTS):
        field = Field(random)
        point = _Point(field, reals and not in_parts, leaves_of(equality[:1]), fixed)
        if in_parts:
            point.regard_as_one(equality[0])
        left, right = map(point, equality)
        if not np.array_equal(left.residues, right.residues):
            return False
        # The difference may vanish, a divisor may, or two hashes' operands may collide.
        hashes = min(left.hashes + right.hashes, point.hashes)
        chance *= min(1, 4 * (left.degree + right.degree) * (hashes + 8) ** 2 / field.prime)
        if chance <= CHANCE:
            return True
    raise TooLarge("its sums are too long for the chance of error to be small")
