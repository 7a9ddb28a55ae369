"""Rules as an author might write them, right and wrong, and what `check_rule` makes of each.

None has `examples=`. The command fails if a wrong one passes, or a right one does not.
"""

import argparse
import functools
import math
import operator
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import cat, int8, int16, int32, where

from eggfuse import rule
from eggfuse.testing import check_rule

Case = tuple[str, Callable[..., Any], dict[str, Any]]


def case(numerics: str, sides: Callable[..., Any], when: Any = None, condition: Any = None) -> Case:
    return numerics, sides, {"when": when, "condition": condition}


def made(case: Case) -> Any:
    numerics, sides, options = case
    return rule(numerics=numerics, name="planted", **options)(sides)


def floats(x: Any) -> Any:
    return x.dtype.is_floating_point


def single(x: Any) -> Any:
    return x.dtype == torch.float32


def of_bytes(a: Any, b: Any) -> Any:
    return a.dtype == int8 and b.dtype == int8


def branches(corner: int = 1, biases: int = 1) -> Case:
    def sides(x: Any, a: Any, b: Any, c: Any, d: Any, stride: Any, groups: Any) -> Any:
        left = F.conv2d(x, a, c, stride, 1, 1, groups) + F.conv2d(x, b, d, stride, 0, 1, groups)
        w = a + F.pad(b, [corner, 2 - corner, 1, 1])
        return left, F.conv2d(x, w, c + d if biases else c, stride, 1, 1, groups)

    def fits(a: Any, b: Any) -> Any:
        return a.shape[2:] == (3, 3) and b.shape[2:] == (1, 1) and a.shape[0] == b.shape[0]

    return case("fast", sides, fits)


def scaled_filters(by_group: bool) -> Case:
    def sides(x: Any, w: Any, s: Any, groups: int) -> Any:
        left = F.conv2d(x * s.reshape(1, -1, 1, 1), w, None, 1, 0, 1, groups)
        rows = s.reshape(groups, -1).repeat_interleave(w.shape[0] // groups, 0)
        rows = rows if by_group else s[None, : w.shape[1]]
        return left, F.conv2d(x, w * rows[:, :, None, None], None, 1, 0, 1, groups)

    return case("fast", sides, lambda x, s: s.shape == (x.shape[1],))


def attention(extent: Callable[[Any, Any], int]) -> Case:
    def sides(q: Any, k: Any, v: Any) -> Any:
        weights = (q @ k.mT / extent(q, v) ** 0.5).softmax(-1)
        return F.scaled_dot_product_attention(q, k, v), weights @ v

    return case("fast", sides, lambda q, k: single(q) and q.shape[-1] > 0 and k.shape[-2] > 0)


def group_norm(correction: int) -> Case:
    def sides(x: Any, w: Any, b: Any, groups: int) -> Any:
        parts = x.reshape(x.shape[0], groups, -1)
        spread = parts.var(-1, correction=correction, keepdim=True) + 1e-5
        plain = ((parts - parts.mean(-1, True)) * spread.rsqrt()).reshape(x.shape)
        return F.group_norm(x, groups, w, b), plain * w[:, None, None] + b[:, None, None]

    return case("fast", sides, lambda x, w, b: x.ndim == 4 and w.shape == b.shape == x.shape[1:2])


def split_product(same_place: bool) -> Case:
    def sides(a: Any, b: Any, w: Any) -> Any:
        n = (a if same_place else b).shape[-1]
        return cat([a, b], -1) @ w, a @ w[: a.shape[-1]] + b @ w[n : n + b.shape[-1]]

    return case("fast", sides, lambda w: w.ndim == 2)


def byte_product(longest: int) -> Case:
    return case(
        "exact",
        lambda a, b: (a.to(int32) @ b.to(int32), (a.float() @ b.float()).to(int32)),
        lambda a, b: of_bytes(a, b) and a.shape[-1] <= longest,
    )


def variance(most: float | None) -> Case:
    def is_centred(x: Any) -> Any:
        return x.mean(-1) ** 2 <= most * x.var(-1, correction=0)

    return case(
        "rounding",
        lambda x: (x.var(-1, correction=0), (x * x).mean(-1) - x.mean(-1) ** 2),
        single,
        is_centred if most else None,
    )


def log_sum_exp(most: float | None) -> Case:
    def sides(x: Any) -> Any:
        top = x.amax(-1, True)
        return (x - top).exp().sum(-1, True).log() + top, x.exp().sum(-1, True).log()

    return case("rounding", sides, single, most and (lambda x: (x >= 1) & (x < most)))


def folded_norm(numerics: str) -> Case:
    def sides(x: Any, mean: Any, var: Any, w: Any, b: Any) -> Any:
        scale = w / (var + 1e-5).sqrt()
        return (x - mean) / (var + 1e-5).sqrt() * w + b, x * scale + (b - mean * scale)

    return case(numerics, sides, single)


def two_outputs(x: Any, w: Any) -> Any:
    """Winograd's F(2, 3), in one dimension."""
    (a, b, c, d), (f, g, h) = ([y[..., at] for at in range(n)] for y, n in ((x, 4), (w, 3)))
    m, n = (b + c) * ((f + g + h) / 2), (c - b) * ((f - g + h) / 2)
    left = torch.stack([a * f + b * g + c * h, b * f + c * g + d * h], -1)
    return left, torch.stack([(a - c) * f + m + n, m - n - (b - d) * h], -1)


def window_sums(x: Any) -> Any:
    sums = F.pad(x.cumsum(-1), [1, 0])
    return x[..., 1:] + x[..., :-1], sums[..., 2:] - sums[..., :-2]


def distances(a: Any, b: Any) -> Any:
    left = ((a[:, None] - b[None]) ** 2).sum(-1)
    return left, (a * a).sum(-1)[:, None] + (b * b).sum(-1) - 2 * a @ b.T


def layer_norm(x: Any, w: Any, b: Any) -> Any:
    mean = x.mean(-1, True)
    spread = (x * x).mean(-1, True) - mean * mean
    return F.layer_norm(x, x.shape[-1:], w, b), (x - mean) * (spread + 1e-5).rsqrt() * w + b


def shared_maximum(x: Any) -> Any:
    powers = (x - x.amax()).exp()
    return x.softmax(-1), powers / powers.sum(-1, True)


def one_by_one(x: Any) -> Any:
    return x.sum(-1), functools.reduce(
        operator.add, (x[..., at] for at in range(1, x.shape[-1])), x[..., 0]
    )


def low_rank(x: Any, w: Any, a: Any, b: Any) -> Any:
    return x @ w + x @ a @ b, x @ (w + a @ b)


def matrices(w: Any, a: Any, b: Any) -> Any:
    return w.ndim == a.ndim == b.ndim == 2


def moved_stride(across: int) -> Case:
    """With `across=0` the sides have one shape only at a few widths, and differ at fewer."""

    def sides(x: Any, a: Any, b: Any, s: tuple, t: tuple) -> Any:
        early = F.conv2d(x, a, None, (s[0] * t[0], s[1] * t[across]))
        return F.conv2d(F.conv2d(x, a, None, s), b, None, t), F.conv2d(early, b)

    return case("exact", sides, lambda b: b.shape[2:] == (1, 1))


def by_shift(most: int) -> Case:
    def sides(x: Any, k: int) -> Any:
        return x // 2**k, x >> k

    return case("exact", sides, lambda x, k: not floats(x) and 0 <= k <= most)


def joined_shifts(below: int) -> Case:
    def sides(x: Any, a: int, b: int) -> Any:
        return (x >> a) >> b, x >> ((a + b) % 64)

    return case("exact", sides, lambda a, b: 0 <= a < below and 0 <= b < below)


def narrowed_index(rows: int) -> Case:
    return case(
        "exact",
        lambda table, i: (table[i], table[i.to(int16).long()]),
        lambda table: table.shape[0] < rows,
    )


def wrong_at_width(dozens: int) -> Case:
    return case(
        "exact", lambda x: (x * 2, x + x if divmod(x.shape[-1], 6) != (2 * dozens, 0) else x)
    )


WRONG = {
    "stride moved to the wrong axis": moved_stride(0),
    "shift by the sign's bit": by_shift(7),
    "shifts that wrap": joined_shifts(40),
    "index narrowed too far": narrowed_index(100_000),
    "long rows, one tail for all": case(
        "fast",
        lambda x: (x.sum(1), x[:, :-1].sum(1) + x[:1, -1]),
        lambda x: x.ndim == 2 and x.shape[1] > 30_000,
    ),
    "at rank 6": case("exact", lambda x: (x.flip(-1), x.flip(min(x.ndim - 1, 4)))),
    **{f"at width {12 * dozens}": wrong_at_width(dozens) for dozens in (1, 2, 4)},
    "einsum of the wrong axes": case(
        "rounding",
        lambda a, b: (torch.einsum("bij,bkj->bik", a, b), torch.einsum("bij,bjk->bik", a, b)),
    ),
    # Inaccurate, though equal as real numbers.
    "variance": variance(None),
    "variance, weak condition": variance(1e7),
    "layer norm in one pass": case("rounding", layer_norm, single),
    "distances": case("rounding", distances, lambda a, b: a.ndim == b.ndim == 2),
    "square of a difference": case(
        "rounding", lambda a, b: ((a - b) ** 2, a * a - 2 * a * b + b * b)
    ),
    "difference of squares": case("rounding", lambda a, b: ((a - b) * (a + b), a * a - b * b)),
    "mean folded into a bias": case("rounding", lambda x, m, w: ((x - m) @ w, x @ w - m @ w)),
    "folded norm": folded_norm("rounding"),
    "unshifted logsumexp": log_sum_exp(None),
    "one maximum for all rows": case("rounding", shared_maximum, single),
    "window sums": case("rounding", window_sums, single),
    "winograd": case("rounding", two_outputs, single),
    "sum of the rest": case("rounding", lambda x: (x[1:].sum(0), x.sum(0) - x[0]), single),
    "log1p": case("rounding", lambda x: (x.log1p(), (1 + x).log()), single),
    "expm1": case("rounding", lambda x: (x.expm1(), x.exp() - 1), single),
    "tanh by sigmoid": case("rounding", lambda x: (x.tanh(), 2 * (2 * x).sigmoid() - 1), single),
    "sigmoid's complement": case("rounding", lambda x: ((-x).sigmoid(), 1 - x.sigmoid()), single),
    "maximum by magnitude": case(
        "rounding", lambda a, b: (a.maximum(b), (a + b + (a - b).abs()) / 2), lambda a: single(a)
    ),
    "blend": case("rounding", lambda a, b, t: (a * (1 - t) + b * t, a + (b - a) * t)),
    "select by arithmetic": case(
        "rounding", lambda m, a, b: (where(m, a, b), b + m.float() * (a - b))
    ),
    "product in half": case(
        "rounding", lambda a, b: (a @ b, (a.half() @ b.half()).float()), lambda a: single(a)
    ),
    "distributed, weak condition": case(
        "rounding",
        lambda a, b, w: ((a + b) @ w, a @ w + b @ w),
        lambda a, b: a.shape == b.shape,
        lambda a: a >= 0,
    ),
    "hidden nan": case("rounding", lambda x: (x.clamp(min=0), where(x > 0, x, 0)), floats),
    # Narrow integers.
    "byte magnitude": case("exact", lambda x: (x.abs().relu(), x.abs()), lambda x: x.dtype == int8),
    "short sum": case(
        "exact",
        lambda a, b: (a.to(int32) + b.to(int32), (a + b).to(int32)),
        lambda a, b: a.dtype == b.dtype == int16,
    ),
    "short through half": case(
        "exact", lambda x: (x.float(), x.half().float()), lambda x: x.dtype in (int8, int16)
    ),
    "two byte products": case(
        "exact",
        lambda a, b: (a.to(int32) @ b.to(int32), (a.to(int16) @ b.to(int16)).to(int32)),
        lambda a, b: of_bytes(a, b) and a.shape[-1] <= 2,
    ),
    "negated order": case(
        "exact", lambda a, b: (-a < -b, a > b), lambda a, b: a.dtype == b.dtype == int16
    ),
    "floor by truncation": case(
        "exact", lambda x: (x // 4, x.div(4, rounding_mode="trunc")), lambda x: not floats(x)
    ),
    # Long axes.
    "bytes summed in float32": byte_product(10**9),
    "the same, past its limit": byte_product(2048),
    "bytes summed in int16": case(
        "exact",
        lambda x: (x.to(int32).sum(-1), x.sum(-1, dtype=int16).long()),
        lambda x: x.dtype == int8,
    ),
    "bytes summed in half": case(
        "exact", lambda x: (x.sum(-1), x.half().sum(-1).long()), lambda x: x.dtype == int8
    ),
    "half accumulator": case("rounding", one_by_one, lambda x: x.dtype == torch.bfloat16),
    "logarithm of a product": case(
        "fast", lambda x: (x.abs().log().sum(-1), x.abs().prod(-1).log()), single
    ),
    "count in half": case(
        "exact", lambda x: ((x > 0).float().sum(-1), (x > 0).half().sum(-1).float())
    ),
    "position in a byte": case(
        "exact", lambda x: (x.argmax(-1), x.argmax(-1).to(torch.uint8).long())
    ),
    "mean of halves": case(
        "fast", lambda x: (x.mean(-1), x.sum(-1) / x.shape[-1]), lambda x: x.dtype == torch.float16
    ),
    "blocks without the rest": case(
        "rounding",
        lambda x: (x.sum(-1), x[..., : x.shape[-1] // 512 * 512 or None].sum(-1)),
        single,
    ),
    # Linked operands.
    "branches, off centre": branches(corner=0),
    "branches, one bias": branches(biases=0),
    "scale that ignores groups": scaled_filters(by_group=False),
    "attention by the values' width": attention(lambda q, v: v.shape[-1]),
    "group norm, unbiased": group_norm(1),
    "split at the wrong place": split_product(same_place=False),
    "einsum turned": case(
        "fast",
        lambda a, b: ((a[:, :, None] * b[:, None]).sum(-1), b @ a.mT),
        lambda a, b: a.ndim == b.ndim == 3,
    ),
    "two linear layers": case(
        "fast",
        lambda x, a, b, c, d: (F.linear(F.linear(x, a, b), c, d), F.linear(x, c @ a, b + d)),
    ),
    "pool of a padded relu": case(
        "exact", lambda x: (F.max_pool2d(x, 3, 1, 1), F.max_pool2d(F.pad(x, [1] * 4), 3, 1))
    ),
    "mask after softmax": case(
        "fast",
        lambda x, m: (x.masked_fill(m, -math.inf).softmax(-1), x.softmax(-1).masked_fill(m, 0)),
    ),
}

RIGHT = {
    "stride moved": moved_stride(1),
    "shift": by_shift(6),
    "shifts": joined_shifts(32),
    "index narrowed": narrowed_index(1000),
    "quotient of itself": case(
        "exact", lambda x: (x // x, x * 0 + 1), lambda x: x.dtype in (int8, int32)
    ),
    "variance, if centred": variance(4),
    "logsumexp of small values": log_sum_exp(20),
    "folded norm": folded_norm("fast"),
    "winograd": case("fast", two_outputs, single),
    "window sums": case("exact", window_sums, lambda x: x.dtype == torch.int64),
    "factored squares": case("rounding", lambda a, b: (a * a - b * b, (a - b) * (a + b))),
    "common factor": case("rounding", lambda x, a, b: (x * a + x * b, x * (a + b))),
    "two divisions": case(
        "rounding",
        lambda x, a, b: (x / a / b, x / (a * b)),
        lambda x, a, b: single(x) and single(a) and single(b),
    ),
    "inverse root": case(
        "rounding", lambda x, y: (x / y.sqrt(), x * y.rsqrt()), lambda x, y: x.dtype == y.dtype
    ),
    "log1p": case("rounding", lambda x: ((1 + x).log(), x.log1p()), single),
    "silu": case("rounding", lambda x: (x * x.sigmoid(), F.silu(x))),
    "sigmoid": case("rounding", lambda x: (1 / (1 + (-x).exp()), x.sigmoid()), single),
    "mean": case("rounding", lambda x, dim: (x.mean(dim), x.sum(dim) * (1 / x.shape[dim])), single),
    "mean of a product": case(
        "rounding",
        lambda x, w: ((x @ w).mean(0), x.mean(0) @ w),
        lambda x, w: x.ndim == w.ndim == 2,
    ),
    "sum of a sum": case(
        "rounding",
        lambda a, b: (a.sum(-1) + b.sum(-1), (a + b).sum(-1)),
        lambda a, b: a.shape == b.shape and single(a) and single(b),
    ),
    "variance in two passes": case(
        "rounding",
        lambda x: (x.var(-1, correction=0), ((x - x.mean(-1, True)) ** 2).mean(-1)),
        single,
    ),
    "mean of means": case("rounding", lambda x: (x.mean(-1).mean(-1), x.mean((-2, -1)))),
    "late division": case(
        "rounding",
        lambda x, v: (x / x.sum(-1, True) @ v, x @ v / x.sum(-1, True)),
        lambda x, v: min(x.ndim, v.ndim) > 1,
    ),
    "low rank": case("rounding", low_rank, matrices),
    "scale before softmax": case(
        "rounding",
        lambda q, k: ((q @ k.mT / 8).softmax(-1), (q / 8 @ k.mT).softmax(-1)),
        lambda q: single(q),
    ),
    "powers, if small": case(
        "rounding",
        lambda a, b: (a.exp() * b.exp(), (a + b).exp()),
        lambda a, b: single(a) and single(b),
        lambda a, b: (a.abs() < 10) & (b.abs() < 10),
    ),
    "distributed, if positive": case(
        "rounding",
        lambda a, b, w: ((a + b) @ w, a @ w + b @ w),
        lambda a, b: a.shape == b.shape,
        lambda a, b: (a >= 0) & (b >= 0),
    ),
    "bytes summed in float32": byte_product(1024),
    "byte through half": case(
        "exact", lambda x: (x.float(), x.half().float()), lambda x: x.dtype == int8
    ),
    "wrapping products": case(
        "exact",
        lambda x, a, b: (x * a + x * b, x * (a + b)),
        lambda x, a, b: x.dtype == a.dtype == b.dtype == int16,
    ),
    "branches": branches(),
    "scale by group": scaled_filters(by_group=True),
    "attention": attention(lambda q, v: q.shape[-1]),
    "group norm": group_norm(0),
    "split product": split_product(same_place=True),
    "einsum": case(
        "rounding",
        lambda a, b: ((a[:, :, None] * b[:, None]).sum(-1), a @ b.mT),
        lambda a, b: a.ndim == b.ndim == 3 and a.shape[2] == b.shape[2],
    ),
    "two linear layers": case(
        "rounding",
        lambda x, a, b, c, d: (F.linear(F.linear(x, a, b), c, d), F.linear(x, c @ a, c @ b + d)),
        lambda a, b, c: a.ndim == c.ndim == 2 and b.shape == a.shape[:1],
    ),
    "pool before relu": case(
        "exact", lambda x, size: (F.max_pool2d(x.relu(), size), F.max_pool2d(x, size).relu())
    ),
}


def verdict(case: Case, seed: int) -> str:
    try:
        check_rule(made(case), seed=seed)
    except AssertionError as error:
        return "refuted" if "is wrong" in str(error) else str(error)
    return "passes"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    seed, mistakes = parser.parse_args().seed, 0
    for kind, cases, wanted in (("wrong", WRONG, "refuted"), ("right", RIGHT, "passes")):
        seconds = []
        for name, each in cases.items():
            start = time.process_time()
            if (outcome := verdict(each, seed)) != wanted:
                print(f"{name}: {outcome}", flush=True)
                mistakes += 1
            seconds.append(time.process_time() - start)
        middle = sorted(seconds)[len(seconds) // 2]
        print(
            f"{len(cases)} {kind} rules: median {middle:.1f} s of CPU, at most {max(seconds):.1f}."
        )
    return int(mistakes > 0)


if __name__ == "__main__":
    sys.exit(main())
