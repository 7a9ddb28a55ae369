"""The steps that random programs are made of. Each writes one expression over an operand."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from eggfuse.egraph.draws import Draw
from eggfuse.runtime.types import DType

# Primes, and sizes on both sides of each vector width.
_EXTENTS = (2, 3, 1, 4, 5, 3, 7, 8, 2, 9, 16, 4, 17, 6, 12, 1, 32, 33, 13, 24, 48, 64, 65, 130)
_MOST_ELEMENTS = 40_000
_SCALARS = (2, 1, 0.5, -1, 0, 3, -0.25, 1.5, 0.0, 1.0)


class Unsuited(Exception):
    """The step cannot be applied to this operand."""


class Value(NamedTuple):
    name: str
    dtype: DType
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return self.name


class Writer:
    """What a program holds so far, and the choices for its next step."""

    def __init__(self, draw: Draw, dtypes: Sequence[DType], max_extent: int) -> None:
        self.draw, self.dtypes = draw, dtypes
        self.leaves: dict[str, Value] = {}
        self.values: list[Value] = []
        self._extents = [extent for extent in _EXTENTS if extent <= max_extent]

    def extent(self) -> int:
        return 0 if self.draw.one_in(150) else self.draw.of(self._extents)

    def shape(self, rank: int) -> tuple[int, ...]:
        shape = [self.extent() for _ in range(rank)]
        if rank > 2:
            shape[0] = self.draw.of((1, 2, 1, 3, shape[0]))
        while math.prod(shape) > _MOST_ELEMENTS // 4:
            shape[shape.index(max(shape))] //= 2
        return tuple(shape)

    def leaf(self, shape: Sequence[int], dtype: DType, weight: bool = False) -> Value:
        self.require_small(shape)
        name = f"{'w' if weight else 'x'}{len(self.leaves)}"
        return self.leaves.setdefault(name, Value(name, dtype, tuple(shape)))

    def operand(self) -> Value:
        """Mostly the latest value. An earlier one makes sharing."""
        return self.draw.of(self.values[:-5:-1]) if self.draw.one_in(3) else self.values[-1]

    def partner(self, shape: Sequence[int], dtype: DType) -> Value:
        """A value of this type: one that the program has, a weight or an input."""
        known = [x for x in (*self.values, *self.leaves.values()) if x[1:] == (dtype, tuple(shape))]
        if known and not self.draw.one_in(3):
            return self.draw.of(known)
        return self.leaf(shape, dtype, weight=not self.draw.one_in(3))

    def beside(self, x: Value, dtype: DType | None = None) -> Value:
        """A value that broadcasts against `x`."""
        shape = x.shape
        if self.draw.one_in(2):
            kept = self.draw.below(len(shape) or 1)
            shape = tuple(n if a == kept or self.draw.one_in(4) else 1 for a, n in enumerate(shape))
            shape = shape[self.draw.below(kept + 1) :]
        return self.partner(shape, dtype or x.dtype)

    def axis(self, x: Value) -> int:
        need(bool(x.shape))
        return self.draw.of([-1, *range(-len(x.shape), len(x.shape))])

    @staticmethod
    def require_small(shape: Sequence[int]) -> None:
        need(math.prod(shape) <= _MOST_ELEMENTS and len(shape) <= 5)


def need(condition: bool) -> None:
    if not condition:
        raise Unsuited


def _unary(w: Writer, x: Value) -> str:
    forms = ["{}.relu()", "-{}", "{}.abs()", "{} ** 2", "{}.clamp(-1, 2)", "{}.sign()"]
    if x.dtype.is_float:
        forms += ["{}.tanh()", "{}.sigmoid()", "F.gelu({})", "F.silu({})", "{}.erf()", "{}.sin()"]
        forms += ["{}.clamp(max=8).exp()", "({}.abs() + 1).log()", "{}.abs().sqrt()", "{}.floor()"]
        forms += ["({}.abs() + 1).rsqrt()", "F.leaky_relu({})", "F.relu6({})", "{}.cos()"]
    return w.draw.of(forms).format(x)


def _binary(w: Writer, x: Value) -> str:
    forms = ["{} + {}", "{} * {}", "{} - {}", "{} + {}", "{} * {}", "torch.maximum({}, {})"]
    forms += ["torch.minimum({}, {})", "{} / ({}.abs() + 1)"]
    pair = [x, w.beside(x, w.draw.of(w.dtypes) if w.draw.one_in(12) else None)]
    return w.draw.of(forms).format(*w.draw.shuffled(pair))


def _with_scalar(w: Writer, x: Value) -> str:
    forms = ["{0} * {1}", "{0} + {1}", "{1} - {0}", "{1} * {0}", "{0} / 3", "{0} - {1}"]
    forms += [] if x.dtype.is_float else ["{0} // 3", "{0} % 4"]
    return w.draw.of(forms).format(x, w.draw.of(_SCALARS))


def _choice(w: Writer, x: Value) -> str:
    if w.draw.one_in(2):
        return f"{x}.masked_fill({w.beside(x, DType.bool)}, {w.draw.of((0, -2))})"
    return f"torch.where({x} {w.draw.of(('>', '<='))} {w.beside(x)}, {x}, {w.beside(x)})"


def _cast(w: Writer, x: Value) -> str:
    dtype = w.draw.of(w.dtypes)
    return f"({x} > 0).to(torch.{dtype})" if w.draw.one_in(3) else f"{x}.to(torch.{dtype})"


def _permute(w: Writer, x: Value) -> str:
    if w.draw.one_in(2):
        return f"{x}.permute({w.draw.shuffled(range(len(x.shape)))})"
    return f"{x}.transpose({w.axis(x)}, {w.draw.below(len(x.shape))})"


def _reshape(w: Writer, x: Value) -> str:
    axis, shape = w.axis(x) % len(x.shape), list(x.shape)
    if w.draw.one_in(2):
        shape[axis : axis + 2] = [math.prod(shape[axis : axis + 2])]
    if w.draw.one_in(2) or shape == list(x.shape):
        part = w.draw.of([n for n in range(1, shape[axis] + 1) if shape[axis] % n == 0] or [1])
        shape[axis : axis + 1] = [part, shape[axis] // part]
    return f"{x}.reshape({shape})"


def _slice(w: Writer, x: Value) -> str:
    axis = w.axis(x) % len(x.shape)
    extent = x.shape[axis]
    start = w.draw.below(extent or 1)
    stop = w.draw.of((extent, start + 1 + w.draw.below(extent + 1), -1, extent // 2 + 1))
    keys = (f"{start}:{stop}", f":{stop}", f"{start}::2", f"{start}:{stop}:3", f"{start}")
    return f"{x}[{':, ' * axis}{w.draw.of(keys)}]"


def _stretch(w: Writer, x: Value) -> str:
    axis = w.axis(x) % len(x.shape)
    shape = [*x.shape[:axis], w.draw.of((2, 3, 5)), *x.shape[axis:]]
    forms = [f"unsqueeze({axis}).expand({shape})", f"flip([{axis}])"]
    return f"{x}.{w.draw.of([*forms, f'repeat_interleave(2, {axis})', f'unfold({axis}, 2, 1)'])}"


def _cat(w: Writer, x: Value) -> str:
    axis, pieces = w.axis(x), [x]
    for _ in range(w.draw.of((1, 1, 2, 3))):
        shape = list(x.shape)
        shape[axis] = w.extent() if w.draw.one_in(2) else shape[axis]
        pieces.append(w.partner(shape, x.dtype))
    return f"torch.cat([{', '.join(map(str, w.draw.shuffled(pieces)))}], {axis})"


def _pad(w: Writer, x: Value) -> str:
    amounts = [w.draw.of((1, 0, 2, 1, -1)) for _ in range(w.draw.of((2, 4)))]
    return f"F.pad({x}, {amounts}, value={w.draw.of((0, 0, -1))})"


def _lookup(w: Writer, x: Value) -> str:
    axis = w.axis(x)
    need(x.shape[axis] > 0)
    index = w.partner((w.extent(),), DType.int64)
    return f"{x}.index_select({axis}, {index} % {x.shape[axis]})"


def _reduce(w: Writer, x: Value) -> str:
    axes = sorted({w.axis(x) % len(x.shape) for _ in range(w.draw.of((1, 1, 2, 3)))})
    kind = w.draw.of(("sum", "mean", "amax", "sum", "amin", "argmax", "var"))
    need(kind != "var" or (0 not in x.shape and math.prod(x.shape[axis] for axis in axes) > 1))
    return f"{x}.{kind}({axes[0] if kind == 'argmax' else axes}, keepdim={w.draw.one_in(2)})"


def _running(w: Writer, x: Value) -> str:
    return f"{x}.cumsum({w.axis(x)})"


def _normalise(w: Writer, x: Value) -> str:
    axis = w.axis(x)
    need(x.dtype.is_float and 0 not in x.shape)
    if w.draw.one_in(3):
        last = x.shape[-w.draw.of((1, 1, 2)) :]
        return f"F.layer_norm({x}, {last}, {w.partner(last, x.dtype)}, {w.partner(last, x.dtype)})"
    forms = ["{0}.softmax({1})", "{0}.log_softmax({1})", "{0} - {0}.mean({1}, keepdim=True)"]
    forms += ["{0} * (({0} * {0}).mean({1}, keepdim=True) + 1e-5).rsqrt()"]
    return w.draw.of(forms).format(x, axis)


def _matmul(w: Writer, x: Value) -> str:
    need(bool(x.shape))
    batch = [n if w.draw.below(4) else 1 for n in x.shape[:-2]] if w.draw.one_in(3) else []
    if len(x.shape) > 1 and w.draw.one_in(4):
        return f"{w.partner((*batch, w.extent(), x.shape[-2]), x.dtype)} @ {x}"
    if len(x.shape) > 1 and w.draw.one_in(6):
        return f"{x} @ {w.partner(x.shape, x.dtype)}.mT"
    return f"{x} @ {w.partner((*batch, x.shape[-1], w.extent()), x.dtype)}"


def _siblings(w: Writer, layer: Callable[[], str]) -> str:
    """One layer, or several of one geometry on the same operand."""
    forms = ("{}", "{}", "{}.relu()", "{} + {}", "{}.tanh() * {}", "torch.cat([{}, {}, {}], 1)")
    form = w.draw.of(forms)
    return form.format(*[layer() for _ in range(form.count("{}"))])


def _linear(w: Writer, x: Value) -> str:
    need(bool(x.shape))
    width = w.extent()

    def layer() -> str:
        bias = w.leaf((width,), x.dtype, weight=True) if w.draw.one_in(2) else None
        return f"F.linear({x}, {w.leaf((width, x.shape[-1]), x.dtype, weight=True)}, {bias})"

    return _siblings(w, layer)


def _attention(w: Writer, x: Value) -> str:
    need(len(x.shape) > 1 and x.dtype.is_float and 0 not in x.shape)
    *batch, queries, width = x.shape
    keys = queries if w.draw.one_in(2) else w.extent() or 1
    k = w.partner((*batch, keys, width), x.dtype)
    v = w.partner((*batch, keys, w.draw.of((width, w.extent() or 1))), x.dtype)
    scores = Value("", x.dtype, (*batch, queries, keys))
    if w.draw.one_in(2):
        scale = w.draw.of(("", " * 0.25", " / 3"))
        mask = f" + {w.beside(scores)}" if w.draw.one_in(2) else ""
        return f"({x} @ {k}.mT{scale}{mask}).softmax(-1) @ {v}"
    if w.draw.one_in(2):
        rows = w.draw.of((queries, 1))
        option = str(w.partner((rows, keys), w.draw.of((x.dtype, DType.bool))))
    else:
        option = f"is_causal={w.draw.one_in(2)}"
    return f"F.scaled_dot_product_attention({x}, {k}, {v}, {option})"


def _conv(w: Writer, x: Value) -> str:
    need(len(x.shape) > 2 and x.dtype.is_float and 0 not in x.shape)
    rank, channels = len(x.shape) - 2, x.shape[1]
    groups = w.draw.of((1, 1, 1, channels, *(n for n in (2, 3) if channels % n == 0)))
    outputs = (w.extent() or 1) if groups == 1 else groups * w.draw.of((1, 1, 2, 5))

    def each(*options: int) -> list[int]:
        return [w.draw.of(options) for _ in range(rank if w.draw.one_in(4) else 1)] * rank

    taps = each(1, 3, 3, 3, 2, 5)[:rank]
    padding = [n // 2 for n in taps] if w.draw.below(3) else each(0, 1, 2)[:rank]
    geometry = f"{each(1, 1, 1, 2, 3)[:rank]}, {padding}, {each(1, 1, 1, 1, 2)[:rank]}, {groups}"

    def layer() -> str:
        filters = w.leaf((outputs, channels // groups, *taps), x.dtype, not w.draw.one_in(6))
        bias = w.leaf((outputs,), x.dtype, weight=True) if w.draw.one_in(2) else None
        result = f"F.conv{rank}d({x}, {filters}, {bias}, {geometry})"
        if not w.draw.one_in(3):
            return result
        mean, spread, scale = (w.leaf((outputs,), x.dtype, weight=True) for _ in range(3))
        return f"F.batch_norm({result}, {mean}, {spread}.abs() + 1, {scale}, {mean})"

    return _siblings(w, layer)


def _pool(w: Writer, x: Value) -> str:
    need(len(x.shape) in (3, 4) and x.dtype.is_float)
    size = w.draw.of((2, 3))
    geometry = f"{size}, {w.draw.of((2, 1))}, {w.draw.below(2)}, ceil_mode={w.draw.one_in(3)}"
    return f"F.{w.draw.of(('max', 'avg'))}_pool{len(x.shape) - 2}d({x}, {geometry})"


STEPS: dict[str, tuple[Callable[[Writer, Value], str], ...]] = {
    "pointwise": (_unary, _binary, _with_scalar, _unary, _binary, _binary, _choice, _cast),
    "view": (_permute, _reshape, _slice, _permute, _reshape, _stretch),
    "move": (_cat, _pad, _cat, _lookup),
    "reduction": (_reduce, _normalise, _reduce, _normalise, _running),
    "contraction": (_matmul, _linear, _attention),
    "convolution": (_conv, _conv, _conv, _pool),
}
