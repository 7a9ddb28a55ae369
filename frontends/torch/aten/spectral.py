"""Complex tensors, as pairs of real terms, and Fourier transforms, as matrix products.

An operator with a complex operand or result is looked up as `complex:` and its name.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from eggfuse.egraph import ops
from eggfuse.egraph.operators.sources import iota
from eggfuse.egraph.term import Term
from eggfuse.frontends.torch.aten.table import AtenCall, same_as, translate, translates
from eggfuse.runtime.dims import Dim
from eggfuse.runtime.types import DType

_LONGEST_DIRECT = 128  # a longer transform is made of two shorter ones, if its length has factors
_LONGEST_PRIME = 2048


@dataclass(frozen=True)
class Complex:
    real: Term
    imag: Term

    @staticmethod
    def of_pairs(x: Term) -> "Complex":
        return Complex(x[..., 0], x[..., 1])

    def pairs(self) -> Term:
        return ops.stack([self.real, self.imag], -1)

    def map(self, function: Callable[[Term], Term]) -> "Complex":
        return Complex(function(self.real), function(self.imag))

    def conjugate(self) -> "Complex":
        return Complex(self.real, -self.imag)


def _complex(x: Any) -> Complex:
    if isinstance(x, Complex):
        return x
    if isinstance(x, Term):
        return Complex(x, ops.zeros_like(x))
    if not isinstance(x, int | float | complex):
        raise NotImplementedError("an operand is a symbolic size")
    return Complex(*(ops.to(part, DType.float64) for part in (x.real, x.imag)))


def _times(a: Any, b: Any) -> Complex:
    a, b = _complex(a), _complex(b)
    return Complex(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)


def _partwise(name: str, call: AtenCall, x: Any, *args: Any, **kwargs: Any) -> Any:
    """For operators that treat both parts alike, and take a tensor or a list of them first."""
    halves = []
    for part in ("real", "imag"):
        if isinstance(x, Sequence):
            first: Any = [getattr(_complex(each), part) for each in x]
        else:
            first = getattr(_complex(x), part)
        halves.append(translate(name, call, (first, *args), kwargs))
    return list(map(Complex, *halves)) if isinstance(halves[0], list) else Complex(*halves)


for _name in """
    _unsafe_view alias cat chunk clone contiguous detach expand flatten flip index.Tensor
    index_select movedim.int mT narrow.default neg permute reshape roll select.int slice.Tensor
    split split_with_sizes squeeze stack transpose.int unbind unflatten unsqueeze view.default
""".split():  # noqa: SIM905
    translates(f"complex:{_name}")(functools.partial(_partwise, _name))


def _summed(combine: Callable[..., Term], call: AtenCall, a: Any, b: Any) -> Complex:
    a, b = _complex(a), _complex(b)
    result = Complex(combine(a.real, b.real), combine(a.imag, b.imag))
    return result.map(lambda part: part.to(call.result.dtype))


translates("complex:add.Tensor")(functools.partial(_summed, ops.add))
translates("complex:sub.Tensor")(functools.partial(_summed, ops.sub))
same_as(_times, "complex:mul")
same_as(Complex.of_pairs, "complex:view_as_complex")
same_as(Complex.pairs, "complex:view_as_real")
same_as(Complex.conjugate, "complex:conj", "complex:_conj", "complex:conj_physical")
same_as(lambda x: x, "complex:resolve_conj")
same_as(lambda x: x.real, "complex:real")
same_as(lambda x: x.imag, "complex:imag")
same_as(lambda x: x.imag.atan2(x.real), "complex:angle")


@translates("complex:abs")
def _abs(call: AtenCall, x: Complex) -> Term:
    if x.real.dtype is not DType.float32:
        return ops.hypot(x.real, x.imag)
    real, imag = x.real.to(DType.float64), x.imag.to(DType.float64)  # no square can overflow
    size = (real * real + imag * imag).sqrt().to(DType.float32)
    return size.masked_fill(x.real.isinf() | x.imag.isinf(), math.inf)


@translates("complex:complex")
def _join(call: AtenCall, real: Term, imag: Term) -> Complex:
    return Complex(real, imag).map(lambda part: part.expand(call.result.shape))


@translates("complex:to", "complex:_to_copy", "complex:prims:convert_element_type")
def _convert(call: AtenCall, x: Any, *_: Any, **__: Any) -> Complex:
    """A conversion to a real type fails the importer's check of the result, and falls back."""
    return _complex(x).map(lambda part: part.to(call.result.dtype))


same_as(lambda size, angle: Complex(size * angle.cos(), size * angle.sin()), "complex:polar")


@translates("complex:div.Tensor")
def _divide(call: AtenCall, x: Any, divisor: Any) -> Complex:
    if isinstance(divisor, Complex | complex):
        raise NotImplementedError("the divisor is complex")
    return _complex(x).map(lambda part: part / divisor)


@translates("complex:constant_pad_nd")
def _pad(call: AtenCall, x: Complex, padding: Any, value: Any) -> Complex:
    return Complex(x.real.pad(padding, value=value.real), x.imag.pad(padding, value=value.imag))


def _roots(rows: int, columns: int, length: int, dtype: DType) -> Complex:
    """`exp(-2 pi i row * column / length)`."""
    turns = iota(length=rows).unsqueeze(-1) * iota(length=columns) % length
    angles = turns.to(DType.float64) * (-2 * math.pi / length)
    # A real signal's first and middle terms have no imaginary part at all, as `angle` needs.
    sines = angles.sin().masked_fill((turns * 2 % length).eq(0), 0)
    return Complex(angles.cos().to(dtype), sines.to(dtype))


def _transform(x: Term | Complex, kept: int) -> Complex:
    """The first `kept` terms of the forward transform along the last axis."""
    sample = x if isinstance(x, Term) else x.real
    (*leading, extent), dtype = sample.shape, sample.dtype
    length = int(extent)
    factor = max(n for n in range(1, math.isqrt(length) + 1) if length % n == 0)
    if length <= _LONGEST_DIRECT or factor == 1:
        if length > _LONGEST_PRIME:
            raise NotImplementedError(f"its length has a prime factor above {_LONGEST_PRIME}")
        roots = _roots(length, kept, length, dtype)
        matrix = ops.cat([roots.real, roots.imag], 1)
        if isinstance(x, Complex):
            matrix = ops.cat([matrix, ops.cat([-roots.imag, roots.real], 1)])
            x = ops.cat([x.real, x.imag], -1)
        both = x @ matrix
        return Complex(both[..., :kept], both[..., kept:])
    rest = length // factor

    def columns(part: Term) -> Term:
        return part.reshape((*leading, factor, rest)).mT

    first = _transform(columns(x) if isinstance(x, Term) else x.map(columns), factor)
    turned = _times(first, _roots(rest, factor, length, dtype)).map(lambda part: part.mT)
    needed = -(-kept // factor)
    second = _transform(turned, needed)
    return second.map(lambda part: part.mT.reshape((*leading, needed * factor))[..., :kept])


def _along(x: Term | Complex, axis: int, kept: Dim, forward: bool = True) -> Complex:
    moved = x.movedim(axis, -1) if isinstance(x, Term) else x.map(lambda p: p.movedim(axis, -1))
    if not forward:
        moved = _complex(moved).conjugate()
    result = _transform(moved, int(kept)).map(lambda part: part.movedim(-1, axis))
    return result if forward else result.conjugate()


def _normalized(x: Complex, lengths: Sequence[Dim], mode: int) -> Complex:
    """`mode` is ATen's: no scale, one over the root of the length, or one over the length."""
    scale = math.prod(map(int, lengths)) ** (-mode / 2)
    return x.map(lambda part: part * scale) if mode else x


@translates("complex:_fft_r2c", "complex:_fft_c2c")
def _fft(call: AtenCall, x: Any, axes: Sequence[int], mode: int, flag: bool) -> Complex:
    """`flag` is for half of a real signal's terms, or for a complex one's forward transform."""
    shape, forward = _complex(x).real.shape, flag or isinstance(x, Term)
    for axis in reversed(axes):
        x = _along(x, axis, call.result.shape[axis], forward)
    return _normalized(x, [shape[axis] for axis in axes], mode)


@translates("complex:_fft_c2r")
def _inverse_real_fft(
    call: AtenCall, x: Complex, axes: Sequence[int], mode: int, size: Dim
) -> Term:
    *others, last = axes
    for axis in others:
        x = _along(x, axis, x.real.shape[axis], forward=False)
    # Each term but the first and the middle one also stands for its missing conjugate.
    length, terms = int(size), iota(length=size // 2 + 1)
    alone = (terms * 2 % length).eq(0)
    x = x.map(lambda part: part.movedim(last, -1)[..., : length // 2 + 1])
    x = Complex(x.real.where(alone, x.real * 2), (x.imag * 2).masked_fill(alone, 0))
    x = _along(x.map(lambda part: part.pad((0, (length - 1) // 2))), -1, length, forward=False)
    x = _normalized(x, [call.result.shape[axis] for axis in axes], mode)
    return x.real.movedim(-1, last)


@translates("stft.default", "complex:stft.default")
def _stft(
    call: AtenCall,
    x: Any,
    size: int,
    hop: int | None,
    width: int | None,
    window: Any,
    normalized: bool,
    onesided: bool | None,
    as_complex: bool | None,
    align_to_window: bool | None,
) -> Any:
    if isinstance(x, Complex) or isinstance(window, Complex) or align_to_window:
        raise NotImplementedError("only real signals and centred windows are translated")
    frames, width = x.unfold(-1, size, hop or size // 4), width or size
    if window is not None or width < size:
        window = ops.full((width,), 1, dtype=x.dtype) if window is None else window
        frames = frames * window.pad(((size - width) // 2, (size - width + 1) // 2))
    terms = _transform(frames, size if onesided is False else size // 2 + 1)
    result = _normalized(terms, [size], int(normalized)).map(lambda part: part.mT)
    return result if as_complex else result.pairs()
