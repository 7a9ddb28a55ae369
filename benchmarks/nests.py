"""Compiles random programs around a large inner tensor, in random nests, and compares with eager.

The machine is given a tiny cache, so that small tensors count as large. Each case prints its seed.
"""

import argparse
import dataclasses
import functools
import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from random import Random
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils import _pytree as pytree

import eggfuse
from eggfuse.lower.schedule.nests import pricing
from eggfuse.targets.cpu import Cpu, host

_FEATURES, _CHANNELS = 9, 5
_LARGEST = 700
_CLUSTERS = {
    "default": {},
    "cramped": {"cores": 3, "scalar_kib": 4, "vector_kib": 28, "shared_kib": 256},
    "narrow": {"cores": 2, "lanes": 8, "shared_kib": 64},
    "plain": {"cores": 5, "shared_kib": 512, "without": ["overlap", "unrolling"]},
}


def _gaps(s: Tensor) -> Tensor:
    return torch.arange(s.shape[-2])[:, None] - torch.arange(s.shape[-1])


def _blocks(s: Tensor) -> Tensor:
    return torch.arange(s.shape[-2])[:, None] // 50 == torch.arange(s.shape[-1]) // 90


_MASKS: dict[str, Callable[[Tensor], Tensor]] = {
    "causal": lambda s: _gaps(s) >= 0,
    "late": lambda s: _gaps(s) < -140,
    "band": lambda s: _gaps(s).abs() < 40,
    "sinks": lambda s: (_gaps(s).abs() < 20) | (torch.arange(s.shape[-1]) < 3),
    "strided": lambda s: (_gaps(s) % 3 == 0) & (_gaps(s) > -100),
    "blocks": _blocks,
}
_STEPS: dict[str, Callable[[Tensor], Tensor]] = {
    "scale": lambda s: s / 3,
    "cap": lambda s: (s / 5).tanh() * 5,
    "gate": lambda s: s * s.sigmoid(),
    "slope": lambda s: s - _gaps(s).abs() / 64,
    "merge": lambda s: s.flatten(0, 1).view_as(s),
    "flip": lambda s: (s.mT * 2).mT,
    "centre": lambda s: s - s.mean(-1, keepdim=True),
}


def _divided_last(s: Tensor, v: Tensor, _: Tensor) -> Tensor:
    powers = (s - s.amax(-1, keepdim=True)).exp()
    return powers @ v / powers.sum(-1, keepdim=True)


# Each takes the scores, values with a row for each column, and a column for each row.
_EXPONENTIAL: dict[str, Callable[[Tensor, Tensor, Tensor], Any]] = {
    "attend": lambda s, v, _: s.softmax(-1) @ v,
    "attend from the left": lambda s, v, _: v.mT @ s.mT.softmax(-2),
    "divided last": _divided_last,
    "expectation": lambda s, v, _: (s.softmax(-1) * v[..., 0].unsqueeze(-2)).sum(-1),
    "logsumexp": lambda s, *_: s.logsumexp(-1),
    "logsumexp down": lambda s, *_: s.logsumexp(-2),
    "likelihood": lambda s, _, at: s.log_softmax(-1).gather(-1, at[..., None]),
    "logsumexp of all": lambda s, *_: s.logsumexp((-2, -1)),
    "sigmoid": lambda s, v, _: s.sigmoid() @ v,
    "largest": lambda s, *_: s.amax(-1),
}
_LINEAR: dict[str, Callable[[Tensor, Tensor, Tensor], Any]] = {
    "mix": lambda s, v, _: s.relu() @ v,
    "gram": lambda s, v, _: v.mT @ s.tanh().mT @ s[..., :4],
    "total": lambda s, *_: s.square().sum(),
    "nearest": lambda s, *_: tuple(s.min(-1)),
    "nearest down": lambda s, *_: s.argmax(-2),
    "least down": lambda s, *_: s.amin(-2),
    "top": lambda s, *_: s.topk(3).values,
    "bottom down": lambda s, *_: s.topk(5, -2, largest=False).values,
    "running": lambda s, *_: s.cumsum(-1).amax(-1),
    "count": lambda s, *_: (s > 1).sum(-1),
    "norm": lambda s, v, _: F.normalize(s, dim=-1) @ v,
    "entropy": lambda s, *_: (s.softmax(-1) * s.log_softmax(-1)).sum(-1),
}
_DISCRETE = (
    "nearest",
    "nearest down",
    "count",
)  # which a rounding could change, so need whole scores


class _Program(torch.nn.Module):
    def __init__(self, random: Random, keys: Tensor | None) -> None:
        super().__init__()
        self.keys = None if keys is None else torch.nn.Parameter(keys)
        self.fill = random.choice([-math.inf, -1e9, torch.finfo().min, 0.0, 0.0])
        heads = _EXPONENTIAL if self.fill else _LINEAR
        self.heads = {
            name: heads[name] for name in random.sample(list(heads), random.choice([1, 1, 2]))
        }
        self.is_whole = not self.heads.keys().isdisjoint(_DISCRETE)
        steps = ["merge", "flip"] if self.is_whole else list(_STEPS)
        self.steps = random.sample(steps, random.randint(0, 2))
        self.mask = random.choice([None, None, None, *_MASKS])
        self.spelling = random.randrange(2)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, at: Tensor) -> list[Any]:
        s = q @ (k if self.keys is None else self.keys).mT
        for step in self.steps:
            s = _STEPS[step](s)
        if self.mask and self.spelling:
            s = s.masked_fill(~_MASKS[self.mask](s), self.fill)
        elif self.mask:
            keep = _MASKS[self.mask](s)
            s = s + torch.where(keep, 0.0, self.fill) if self.fill else s * keep
        return [head(s, v, at) for head in self.heads.values()]

    def extra_repr(self) -> str:
        return f"{self.steps}, {self.mask} ({self.spelling}), {list(self.heads)}"


@contextmanager
def any_nest(random: Random) -> Iterator[None]:
    """Every nest that can be built is then as likely as another, and beats storing."""
    with (
        mock.patch.object(pricing, "cycles", lambda *_, **__: random.uniform(1, 1000)),
        mock.patch.dict(os.environ, EGGFUSE_DISABLE_CACHE="1"),  # no other compile may get it
    ):
        yield


def small_machine(cache_bytes: int = 16 << 10) -> Cpu:
    return Cpu(machine=dataclasses.replace(host.machine(), l2_bytes=cache_bytes))


def _nests(report: Any) -> list[str]:
    methods = [x.tiling for x in report.layers] or [x.method for x in report.kernels]
    return [each.partition(":")[0] for each in methods if "stages" in each]


def _inputs(batch: int, rows: int, columns: int, is_whole: bool) -> list[Tensor]:
    q, k = torch.randn(batch, rows, _FEATURES), torch.randn(batch, columns, _FEATURES)
    q, k = (q.round(), k.round()) if is_whole else (q, k)
    return [q, k, torch.randn(batch, columns, _CHANNELS), torch.randint(columns, (batch, rows))]


def _difference(fast: Callable[..., Any], program: Any, inputs: list[Tensor]) -> str | None:
    with torch.no_grad():
        got, want = (pytree.tree_leaves(each(*inputs)) for each in (fast, program))
    for ours, theirs in zip(got, want, strict=True):
        largest = theirs.nan_to_num(0, 0, 0).abs().max().item() if theirs.numel() else 0
        limit = 2e-5 * largest * theirs.is_floating_point()
        try:
            torch.testing.assert_close(ours, theirs, rtol=0, atol=limit, equal_nan=True)
        except AssertionError as error:
            return str(error)
    return None


@functools.cache
def _dsp(machine: str) -> eggfuse.targets.Target:
    return eggfuse.targets.get("ftmatrix", **_CLUSTERS[machine])


def check(seed: int, on_dsp: bool = False) -> tuple[list[str], str | None]:
    """How its nests were tiled, and what differed from eager."""
    random = Random(seed)
    torch.manual_seed(seed)
    sizes = [
        random.choice(each) for each in ([1, 2, 3], [128, 129, 211, 333], [384, 513, 521, 640])
    ]
    keys = _inputs(*sizes, True)[1][0] if random.random() < 0.3 else None
    program, varying = _Program(random, keys), random.choice([(), (), (1,), (1, 2), (2,)])
    varying = tuple(axis for axis in varying if keys is None or axis != 2)
    target: eggfuse.targets.Target = small_machine(random.choice([16 << 10, 16 << 10, 32 << 10]))
    if on_dsp:
        target, varying = _dsp(random.choice(list(_CLUSTERS))), ()
    n, m = (torch.export.Dim(name, min=5, max=_LARGEST) for name in "nm")
    rows, columns = ({1: size} if axis in varying else {} for axis, size in ((1, n), (2, m)))
    with any_nest(random):
        fast = eggfuse.optimize(
            program,
            _inputs(*sizes, program.is_whole),
            dynamic_shapes=(rows, columns, columns, rows) if varying else None,
            target=target,
            threads=random.choice([1, 2, 2, 5]),
            numerics=random.choice(["rounding"] * 5 + ["exact"]),
            strict=True,
        )
    methods = _nests(fast.report)
    for _ in range(1 + 3 * bool(varying)):
        if found := _difference(fast, program, _inputs(*sizes, program.is_whole)):
            return methods, f"{program} at {sizes}, of which {varying} vary: {found}"
        for axis in varying:
            sizes[axis] = random.choice([5, 31, 64, 128, 257, _LARGEST])
    return methods, None


def check_measured(seed: int) -> tuple[list[str], str | None]:
    """The same where masks pick the rows and the columns, and may pick none."""
    random = Random(seed)
    torch.manual_seed(seed)
    program, batch = _Program(random, None), random.choice([1, 2])

    def picking(q: Tensor, k: Tensor, v: Tensor, at: Tensor, *masks: Tensor) -> Any:
        rows, columns = masks
        return program(q[:, rows], k[:, columns], v[:, columns], at[:, rows] * 0)

    def inputs(*counts: int) -> list[Tensor]:
        masks = (torch.randperm(_LARGEST) < count for count in counts)
        return [*_inputs(batch, _LARGEST, _LARGEST, program.is_whole), *masks]

    with any_nest(random):
        try:
            fast = eggfuse.optimize(picking, inputs(9, 9), target=small_machine(), strict=True)
        except eggfuse.CaptureError:  # PyTorch cannot trace some operators at such sizes
            return [], None
    methods = _nests(fast.report)
    for counts in ((0, 0), (0, 70), (70, 0), (1, 1), (129, 5), (_LARGEST, 333)):
        try:
            picking(*(given := inputs(*counts)))
        except (IndexError, RuntimeError):
            with suppress(IndexError, RuntimeError):
                fast(*given)
                return methods, f"{program} at {counts} raises only in eager"
        else:
            if found := _difference(fast, picking, given):
                return methods, f"{program} at {counts}: {found}"
    return methods, None


def check_attention(seed: int) -> tuple[list[str], str | None]:
    """The same for the built-in. If it is causal, a late NaN must not reach the rows before it."""
    random = Random(seed)
    torch.manual_seed(seed)
    batch, groups, sharing = (random.choice([1, 1, 2, 3]) for _ in range(3))
    features, channels = (random.choice([1, 7, 16, 32, 48]) for _ in range(2))
    mask = random.choice([None, "causal", "causal", "padding", "band", "bias"])
    dtype, is_dynamic = random.choice([torch.float32] * 5 + [torch.float64]), random.random() < 0.4

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        gaps = torch.arange(q.shape[1])[:, None] - torch.arange(k.shape[1])
        masks = {
            "padding": k[:, None, None, :, 0, 0] > -1,
            "band": gaps.abs() < 40,
            "bias": gaps.to(dtype) / 99,
        }
        heads = (each.transpose(1, 2) for each in (q, k, v))
        return F.scaled_dot_product_attention(
            *heads, masks.get(mask), is_causal=mask == "causal", enable_gqa=True
        )

    def inputs(least: int) -> list[Tensor]:
        rows, keys = (
            max(random.choice([1, 2, 5, 17, 65, 97, 128, 197, 513, 769]), least) for _ in range(2)
        )
        shapes = (
            (rows, groups * sharing, features),
            (keys, groups, features),
            (keys, groups, channels),
        )
        return [torch.randn(batch, *shape, dtype=dtype) for shape in shapes]

    args, (n, m) = inputs(1 + is_dynamic), (torch.export.Dim(name, min=2) for name in "nm")
    fast = eggfuse.optimize(
        attend,
        tuple(args),
        dynamic_shapes=({1: n}, {1: m}, {1: m}) if is_dynamic else None,
        target=small_machine(random.choice([16 << 10, 1 << 20])),
        threads=random.choice([1, 2, 5]),
        numerics=random.choice(["rounding"] * 5 + ["exact"]),
        disable="split_attention",
    )
    methods = _nests(fast.report)
    for q, k, v in [args, *(inputs(2) for _ in range(3 * is_dynamic))]:
        want = attend(q, k, v)
        if mask == "causal":
            late = random.randrange(v.shape[1])
            v[:, late], want[:, :, late:] = math.nan, math.nan
        if not torch.allclose(fast(q, k, v), want, rtol=0, atol=2e-5, equal_nan=True):
            return methods, f"attention, {mask}, at {q.shape} and {v.shape}"
    return methods, None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="seed")
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--attention", action="store_true", help="the built-in, as it is priced")
    parser.add_argument("--dsp", action="store_true", help="on simulated vector DSPs")
    parser.add_argument("--measured", action="store_true", help="at sizes that depend on data")
    options, failures = parser.parse_args(), 0
    for seed in range(options.first, options.first + options.count):
        print(seed, end=" ", flush=True)
        if options.attention or options.measured:
            methods, found = (check_attention if options.attention else check_measured)(seed)
        else:
            methods, found = check(seed, options.dsp)
        print(*methods or ["no nest"], found or "", sep=" | ")
        failures += bool(found)
    raise SystemExit(f"{failures} cases differ" if failures else 0)


if __name__ == "__main__":
    main()
