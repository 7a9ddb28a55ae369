"""Exports two models for main.c, and prints what PyTorch gives for that program's images.

python examples/c/export.py build
cc examples/c/main.c build/backbone.o build/head.o -Ibuild -pthread -o build/classify
build/classify
"""

import argparse
from pathlib import Path

import torch
from torch import nn
from torch.export import Dim

import eggfuse

IMAGES = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--target", default="cpu", help="such as x86-64-v3, aarch64 or riscv64")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)

    torch.manual_seed(0)
    backbone = nn.Sequential(nn.Conv2d(1, 8, 5), nn.ReLU(), nn.MaxPool2d(4), nn.Flatten()).eval()
    head = nn.Sequential(nn.Linear(288, 10), nn.Softmax(-1)).eval()
    images = (torch.arange(IMAGES * 784) % 251 / 25.0).reshape(IMAGES, 1, 28, 28)

    fast = eggfuse.optimize(backbone, images[:1], target=options.target)
    fast.export(options.folder / "backbone.o")
    batches = [{0: Dim("batch", max=64)}]
    fast = eggfuse.optimize(
        head, torch.zeros(8, 288), target=options.target, dynamic_shapes=batches
    )
    fast.export(options.folder / "head.o")

    with torch.no_grad():
        for number, scores in enumerate(head(backbone(images))):
            print(f"image {number}: class {scores.argmax()}, probability {scores.max():.3f}")


if __name__ == "__main__":
    main()
