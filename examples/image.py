"""Resizing, 2-D correlation and morphology, compiled with the classifier behind them."""

import torch
import torch.nn.functional as F
from torch import nn

import eggfuse


def dilate(x: torch.Tensor) -> torch.Tensor:
    return F.max_pool2d(x, 3, stride=1, padding=1)


def erode(x: torch.Tensor) -> torch.Tensor:
    return -dilate(-x)


class Edges(nn.Module):
    """From `[batch, height, width, 3]` bytes to a small grey image and its closed edges."""

    def __init__(self, side: int = 96) -> None:
        super().__init__()
        self.side = side
        sobel = torch.outer(torch.tensor([1.0, 2, 1]), torch.tensor([-1.0, 0, 1]))
        self.register_buffer("luma", torch.tensor([0.299, 0.587, 0.114]) / 255)
        self.register_buffer("sobel", torch.stack([sobel, sobel.T])[:, None])

    def forward(self, photo: torch.Tensor) -> torch.Tensor:
        grey = (photo * self.luma).sum(-1)[:, None]
        grey = F.interpolate(grey, (self.side, self.side), mode="bilinear", antialias=True)
        slopes = F.conv2d(F.pad(grey, (1, 1, 1, 1), mode="replicate"), self.sobel)
        edges = slopes.square().sum(1, keepdim=True).sqrt()
        return torch.cat([grey, erode(dilate(edges))], 1)


def build() -> nn.Module:
    back = (
        nn.Conv2d(2, 16, 3, 2),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(16, 5),
    )
    return nn.Sequential(Edges(), *back).eval()


if __name__ == "__main__":
    model, photo = build(), torch.randint(256, (1, 240, 320, 3), dtype=torch.uint8)
    fast = eggfuse.optimize(model, (photo,), strict=True)
    print(fast.explain())
    with torch.no_grad():
        print(f"It differs from PyTorch by {(fast(photo) - model(photo)).abs().max():.1e}")
