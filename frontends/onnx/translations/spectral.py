"""ONNX's Fourier transforms. A complex tensor has a last axis of two parts."""

from eggfuse.egraph import ops
from eggfuse.egraph.operators.declare import axis_of, with_extent
from eggfuse.egraph.operators.sources import iota
from eggfuse.egraph.term import Term
from eggfuse.frontends.onnx.table import OnnxCall, translates
from eggfuse.frontends.torch.aten import Complex
from eggfuse.runtime.types import DType, TensorType

_UNSCALED, _OVER_LENGTH = 0, 2  # ATen's names for them
_TRACE = 2.0**-64  # far below the rounding error of any type


@translates("DFT")
def _dft(
    call: OnnxCall,
    x: Term,
    dft_length: Term | int | None = None,
    axis: Term | int = -2,
    *,
    inverse: int,
    onesided: int,
) -> Term:
    along = axis_of(call.number(axis, -2), x.ndim)
    extent, to_real = x.shape[along], inverse and onesided
    length = call.number(dft_length, 2 * (extent - 1) if to_real else extent)
    read = length // 2 + 1 if to_real else length
    x = x.pad([*[0, 0] * (x.ndim - 1 - along), 0, read - extent])
    is_real = x.shape[-1] == 1
    signal = Complex(x[..., 0], ops.zeros_like(x[..., 0]) if is_real else x[..., 1])
    kept = length // 2 + 1 if onesided and not inverse else length
    result = TensorType(x.dtype, with_extent(x.shape[:-1], along, kept))
    if to_real:
        real: Term = call.aten(
            "complex:_fft_c2r", signal, [along], _OVER_LENGTH, length, result=result
        )
        return real.unsqueeze(-1)
    given = signal.real if is_real and not inverse else signal
    scale = _OVER_LENGTH if inverse else _UNSCALED
    terms: Complex = call.aten(
        "complex:_fft_c2c", given, [along], scale, not inverse, result=result
    )
    return terms.pairs()


@translates("STFT")
def _stft(
    call: OnnxCall,
    x: Term,
    frame_step: Term,
    window: Term | None = None,
    frame_length: Term | None = None,
    *,
    onesided: int,
) -> Term:
    x = x if x.ndim == 3 else x.unsqueeze(-1)
    length = call.number(frame_length, x.shape[1] if window is None else window.shape[0])
    frames = x.unfold(1, length, int(call.number(frame_step))).mT
    frames = frames if window is None else frames * window.unsqueeze(-1)
    spectrum = _dft(call, frames, inverse=0, onesided=onesided)
    # Exporters spell a phase as `atan(imaginary / real)`, and count on rounding to keep that from
    # being 0 / 0. So an imaginary part that is exactly zero gets a trace of its frame.
    trace = frames.abs().amax((-2, -1), True) * _TRACE
    return spectrum.where(spectrum.ne(0) | iota(length=2).eq(0), trace)


@translates("MelWeightMatrix")
def _mel_weight_matrix(
    call: OnnxCall, bins: Term, length: Term, rate: Term, *hertz: Term, output_datatype: int
) -> Term:
    count, size = call.number(bins), call.number(length)
    low, high = (2595 * (1 + edge.to(DType.float64) / 700).log10() for edge in hertz)
    mels = iota(length=count + 2) * ((high - low) / (count + 2)) + low
    edges = ((size + 1) * 700 * (10 ** (mels / 2595) - 1) / rate).floor()
    left, centre, right = (edges.narrow(0, first, count) for first in range(3))
    rows = iota(length=size // 2 + 1).unsqueeze(-1)
    slopes = ops.where(
        rows < centre, (rows - left) / (centre - left), (right - rows) / (right - centre)
    )
    return ops.where(rows.eq(centre), 1, slopes.relu())
