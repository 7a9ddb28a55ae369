"""Measure programs as people write them against the forms that an expert would give them."""

import argparse
import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

import eggfuse
from benchmarks import method

Function = Callable[..., torch.Tensor]


class Pair(NamedTuple):
    written: Function
    expert: Function
    shapes: list[tuple[int, ...]]


def _weight(*shape: int) -> torch.Tensor:
    return torch.randn(shape) / (torch.Size(shape[1:]).numel()) ** 0.5


def linear_attention() -> Pair:
    return Pair(lambda q, k, v: q @ k.mT @ v, lambda q, k, v: q @ (k.mT @ v), [(4, 1024, 64)] * 3)


def last_token() -> Pair:
    w = _weight(8000, 512)
    return Pair(lambda x: F.linear(x, w)[:, -1], lambda x: F.linear(x[:, -1], w), [(1, 128, 512)])


def upsampling() -> Pair:
    w = _weight(128, 512, 1, 1)
    return Pair(
        lambda x: F.conv2d(F.interpolate(x, scale_factor=2), w).relu(),
        lambda x: F.interpolate(F.conv2d(x, w).relu(), scale_factor=2),
        [(1, 512, 28, 28)],
    )


def adapter() -> Pair:
    w, a, b = _weight(768, 768), _weight(256, 768), _weight(768, 256)
    merged = w + 0.5 * b @ a
    return Pair(
        lambda x: F.linear(x, w) + 0.5 * F.linear(F.linear(x, a), b),
        lambda x: F.linear(x, merged),
        [(256, 768)],
    )


def branches() -> Pair:
    wide, point = _weight(64, 64, 3, 3), _weight(64, 64, 1, 1)
    merged = wide + F.pad(point + torch.eye(64)[:, :, None, None], [1] * 4)
    return Pair(
        lambda x: (F.conv2d(x, wide, padding=1) + F.conv2d(x, point) + x).relu(),
        lambda x: F.conv2d(x, merged, padding=1).relu(),
        [(1, 64, 56, 56)],
    )


def pooling() -> Pair:
    w = _weight(256, 512, 1, 1)
    return Pair(
        lambda x: F.avg_pool2d(F.conv2d(x, w), 2),
        lambda x: F.conv2d(F.avg_pool2d(x, 2), w),
        [(1, 512, 28, 28)],
    )


def all_pairs() -> Pair:
    w = _weight(128, 256)
    first, second = (half.contiguous() for half in w.chunk(2, 1))

    def written(x: torch.Tensor) -> torch.Tensor:
        pairs = torch.cat([x[:, None].expand(64, 64, -1), x[None].expand(64, 64, -1)], -1)
        return F.linear(pairs, w).relu().sum(1)

    def expert(x: torch.Tensor) -> torch.Tensor:
        return (F.linear(x, first)[:, None] + F.linear(x, second)[None]).relu().sum(1)

    return Pair(written, expert, [(64, 128)])


def attention() -> Pair:
    return Pair(
        lambda q, k, v: (torch.einsum("bhqd,bhkd->bhqk", q, k) / 8).softmax(-1) @ v,
        F.scaled_dot_product_attention,
        [(1, 4, 1024, 64)] * 3,
    )


PAIRS = {
    make.__name__: make
    for make in (
        *(linear_attention, last_token, upsampling, adapter),
        *(branches, pooling, all_pairs, attention),
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", nargs="*", default=list(PAIRS), choices=PAIRS)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    rows = []
    for name in arguments.programs:
        torch.manual_seed(0)
        written, expert, shapes = PAIRS[name]()
        inputs = [torch.randn(shape) for shape in shapes]
        calls = {
            form: functools.partial(
                eggfuse.optimize(function, inputs, strict=True, threads=arguments.threads), *inputs
            )
            for form, function in {"written": written, "expert": expert}.items()
        }
        error = method.error(calls["written"](), written(*inputs))
        seconds = method.median_seconds(calls, arguments.rounds, block_seconds=0.1)
        times = [f"{each * 1e3:.3f}" for each in seconds.values()]
        rows.append([name, *times, f"{seconds['written'] / seconds['expert']:.2f}", f"{error:.0e}"])
    print(method.processor())
    print(method.markdown(["Program", "As written, ms", "Expert's, ms", "Ratio", "Error"], rows))


if __name__ == "__main__":
    main()
