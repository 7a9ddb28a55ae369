"""How fast each precision runs a decoder's linear layers, without its attention."""

import argparse
import functools
import statistics
from typing import NamedTuple

import torch
from torch import nn

import eggfuse
from benchmarks import method
from eggfuse.targets.cpu import host, limits

BITS = {None: 32, "bf16": 16, "int8-weights": 8, "int4-weights": 4}


class Sizes(NamedTuple):
    layers: int
    hidden: int
    queries: int
    keys: int
    inner: int
    vocabulary: int


MODELS = {
    "smollm2": Sizes(30, 576, 576, 192, 1536, 49152),
    "qwen3": Sizes(28, 1024, 2048, 1024, 3072, 151936),
}


class Block(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        linear = functools.partial(nn.Linear, bias=False)
        self.first, self.second = nn.RMSNorm(sizes.hidden), nn.RMSNorm(sizes.hidden)
        self.qkv = linear(sizes.hidden, sizes.queries + 2 * sizes.keys)
        self.out, self.down = linear(sizes.queries, sizes.hidden), linear(sizes.inner, sizes.hidden)
        self.gate, self.up = linear(sizes.hidden, sizes.inner), linear(sizes.hidden, sizes.inner)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        # In place of attention, something that needs every feature.
        count, mixed = self.out.in_features, self.qkv(self.first(x))
        x = x + self.out(torch.maximum(mixed[:, :count], mixed[:, -count:]))
        y = self.second(x)
        return x + self.down(nn.functional.silu(self.gate(y)) * self.up(y))


class Stack(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.blocks = nn.Sequential(*(Block(sizes) for _ in range(sizes.layers)))
        self.head = nn.Linear(sizes.hidden, sizes.vocabulary, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.blocks(x).amax(0, keepdim=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--rows", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    sizes, threads = MODELS[options.model], torch.get_num_threads()
    model, x = Stack(sizes).eval(), torch.randn(options.rows, sizes.hidden)
    weights, rows = sum(each.numel() for each in model.parameters()), []
    for precision, bits in BITS.items():
        call = functools.partial(eggfuse.optimize(model, (x,), precision=precision), x)
        times, shares = [], []
        for _ in range(options.rounds):  # the bandwidth moves, so it is measured beside each
            limit = limits.measure(host.machine(), threads).seconds(0, weights * bits / 8)
            times.append(method.median_seconds({"": call}, rounds=1)[""])
            shares.append(limit / times[-1])
        seconds, share = statistics.median(times), statistics.median(shares)
        rows.append([precision or "float32", f"{seconds * 1e3:.2f}", f"{share:.0%}"])
    print(method.markdown(["Precision", "ms", "Of the memory limit"], rows))


if __name__ == "__main__":
    main()
