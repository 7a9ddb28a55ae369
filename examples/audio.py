"""A FIR filter, a biquad filter and a mel spectrogram, compiled with the classifier behind them."""

import math

import torch
import torch.nn.functional as F
from torch import nn

import eggfuse

RATE = 16_000


class LowPass(nn.Module):
    """A windowed-sinc FIR filter."""

    def __init__(self, hertz: float, taps: int = 31) -> None:
        super().__init__()
        response = torch.sinc(2 * hertz / RATE * (torch.arange(taps) - (taps - 1) / 2))
        response = response * torch.hamming_window(taps, periodic=False)
        self.register_buffer("taps", (response / response.sum()).view(1, 1, -1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.conv1d(F.pad(x[:, None], (self.taps.shape[-1] - 1, 0)), self.taps)[:, 0]


class Biquad(nn.Module):
    """`y[n] = b0 x[n] + b1 x[n-1] + b2 x[n-2] - a1 y[n-1] - a2 y[n-2]`, with nothing truncated.

    Capture would unroll a loop over samples. So the signal is cut into blocks: one product gives
    each block's own response, and others carry the filter's two states from block to block.
    """

    def __init__(self, b: list[float], a: list[float], length: int, block: int = 100) -> None:
        super().__init__()
        self.block, count = block, length // block
        step = torch.tensor([[-a[1], 1], [-a[2], 0]], dtype=torch.float64)
        feed = torch.tensor([b[1] - a[1] * b[0], b[2] - a[2] * b[0]], dtype=torch.float64)
        powers = torch.stack([step.matrix_power(n) for n in range(block)])
        impulse = torch.cat([feed.new_tensor(b[:1]), (powers @ feed)[:-1, 0]])
        leaps = torch.stack([step.matrix_power(n * block).T for n in range(count)])
        carried = _delayed(torch.cat([torch.zeros(1, 2, 2), leaps[:-1]]))
        self.register_buffer("within", _delayed(impulse).float())
        self.register_buffer("to_state", (powers @ feed).flip(0).float())
        self.register_buffer("across", carried.transpose(1, 2).reshape(2 * count, -1).float())
        self.register_buffer("from_state", powers[:, 0].T.float())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        blocks = x.unflatten(1, (-1, self.block))
        states = ((blocks @ self.to_state).flatten(1) @ self.across).unflatten(1, (-1, 2))
        return (blocks @ self.within + states @ self.from_state).flatten(1)


def _delayed(response: torch.Tensor) -> torch.Tensor:
    """Element `[i, j]` is `response[j - i]`, or zero if that would come before its cause."""
    times = torch.arange(len(response))
    delays = times - times[:, None]
    return torch.cat([response, torch.zeros_like(response)])[delays]


def high_pass(hertz: float) -> tuple[list[float], list[float]]:
    """The coefficients of a second-order Butterworth filter."""
    k = math.tan(math.pi * hertz / RATE)
    scale = 1 / (1 + math.sqrt(2) * k + k * k)
    poles = [1, 2 * (k * k - 1) * scale, (1 - math.sqrt(2) * k + k * k) * scale]
    return [scale, -2 * scale, scale], poles


class LogMel(nn.Module):
    def __init__(self, bands: int = 40, size: int = 400, hop: int = 160) -> None:
        super().__init__()
        self.size, self.hop = size, hop
        mels = torch.log1p(torch.linspace(0, RATE / 2, size // 2 + 1) / 700)
        places = mels / mels[-1] * (bands + 1)
        triangles = 1 - (places - torch.arange(1, bands + 1)[:, None]).abs()
        self.register_buffer("window", torch.hann_window(size))
        self.register_buffer("filters", triangles.relu())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        spectrum = torch.stft(x, self.size, self.hop, window=self.window, return_complex=True)
        return torch.log(self.filters @ spectrum.abs() ** 2 + 1e-3)


def build(length: int = RATE) -> nn.Module:
    front = LowPass(7000), Biquad(*high_pass(80), length), LogMel()
    back = nn.Conv1d(40, 64, 5), nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(64, 12)
    return nn.Sequential(*front, *back).eval()


if __name__ == "__main__":
    model, sound = build(), torch.randn(2, RATE)
    fast = eggfuse.optimize(model, (sound,), strict=True)
    print(fast.explain())
    with torch.no_grad():
        print(f"It differs from PyTorch by {(fast(sound) - model(sound)).abs().max():.1e}")
