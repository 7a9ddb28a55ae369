"""Compares the strides that capture sees with eager's, for operands in many layouts.

python -m benchmarks.strides                # PyTorch's OpInfo database, and common layers
python -m benchmarks.strides --only roll
python -m benchmarks.strides --uncorrected  # what PyTorch's tracing alone gets wrong
"""

import argparse
import contextlib
import functools
import itertools
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch.utils import _pytree as pytree

from benchmarks.conformance import entries
from eggfuse import CaptureError, UnsupportedError
from eggfuse.frontends.torch.capture import capture, strides


def _ordered(x: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    copy = x.permute(*order).clone(memory_format=torch.contiguous_format)
    return copy.permute([order.index(axis) for axis in range(x.ndim)])


LAYOUTS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "row-major": lambda x: x.contiguous(),
    "channels-last": lambda x: _ordered(x, [0, *range(2, x.ndim), 1]),
    "transposed": lambda x: x.mT.contiguous().mT,
    "permuted": lambda x: _ordered(x, [*range(1, x.ndim), 0]),
    "sliced": lambda x: torch.stack([x, x], -1)[..., 0],
    "expanded": lambda x: x[:1].expand(x.shape),
}

# The database has few samples of four axes, and channels-last needs them. These take 2x4x6x6.
ON_IMAGES: dict[str, Callable[[torch.Tensor], Any]] = {
    "roll": lambda x: (x.roll(1, 2), x.roll((1, 1), (2, 3)), x.roll(1)),
    "rot90": lambda x: x.rot90(1, (2, 3)),
    "shuffles": lambda x: (F.channel_shuffle(x, 2), F.pixel_shuffle(x, 2), F.pixel_unshuffle(x, 2)),
    "pad": lambda x: [
        F.pad(x, (1,) * 4, m) for m in ("constant", "reflect", "replicate", "circular")
    ],
    "activations": lambda x: (
        F.logsigmoid(x),
        F.glu(x, 1),
        F.prelu(x, torch.ones(4)),
        x.softmax(1),
    ),
    "norms": lambda x: (F.layer_norm(x, (6,)), F.rms_norm(x, (6,)), F.group_norm(x, 2)),
    "image norms": lambda x: (F.instance_norm(x), F.batch_norm(x, torch.ones(4), torch.ones(4))),
    "pools": lambda x: (F.avg_pool2d(x, 2), F.max_pool2d(x, 2), F.adaptive_max_pool2d(x, 2)),
    "resizing": lambda x: [
        F.interpolate(x, (4, 4), mode=m) for m in ("nearest", "bicubic", "area")
    ],
    "conv2d": lambda x: (
        F.conv2d(x, torch.ones(4, 4, 3, 3)),
        F.conv_transpose2d(x, x[..., :2, :2].transpose(0, 1)),
    ),
    "conv1d": lambda x: F.conv1d(x[:, :, 0], torch.ones(4, 4, 3)),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x),
    "indexing": lambda x: (x[:, [0, 2]], x.repeat(1, 2, 1, 1), torch.cat([x, x], 1), x.tril()),
    "masks": lambda x: (x.masked_fill(x > 0, 0), torch.where(x > 0, x.contiguous(), x)),
}


class Call(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    layout: str


def _strides(result: Any) -> list[list[int]]:
    """Of the axes that have more than one element. A size that depends on data has none."""
    return [
        [step for n, step in zip(x.shape, x.stride(), strict=True) if n > 1]
        if all(type(n) is int and n for n in x.shape)
        else []
        for x in pytree.tree_leaves(result)
        if isinstance(x, torch.Tensor) and x.layout is torch.strided
    ]


def differences(calls: Sequence[Call]) -> list[str | None]:
    """For each call that eager and capture both accept, what differs, if anything."""
    leaves, structure = pytree.tree_flatten([(each.args, each.kwargs) for each in calls])

    def model(*tensors: torch.Tensor) -> list[Any]:
        given = iter(tensors)
        filled = [next(given) if isinstance(x, torch.Tensor) else x for x in leaves]
        pairs = zip(calls, pytree.tree_unflatten(filled, structure), strict=True)
        return [each.function(*args, **kwargs) for each, (args, kwargs) in pairs]

    tensors = tuple(x for x in leaves if isinstance(x, torch.Tensor))
    try:
        program = capture(model, tensors, {}).program
    except (CaptureError, UnsupportedError):
        return []
    outputs = [getattr(x, "meta", {}).get("val") for x in program.graph.output_node().args[0]]
    traced = list(map(_strides, pytree.tree_unflatten(outputs, program.call_spec.out_spec)))
    return [
        f"{each.layout}: {ours}, eager {real}"
        if any(a and a != b for a, b in zip(ours, real, strict=False))
        else None
        for each, ours, real in zip(calls, traced, map(_strides, model(*tensors)), strict=True)
    ]


def in_every_layout(function: Callable[..., Any], args: Any, kwargs: Any) -> Iterator[Call]:
    for name, lay_out in LAYOUTS.items():
        with contextlib.suppress(Exception):  # eager rejects it
            given, keywords = pytree.tree_map_only(
                torch.Tensor,
                lambda x, f=lay_out: f(x.clone()) if x.ndim > 1 else x.clone(),
                (args, kwargs),
            )
            function(*given, **keywords)
            yield Call(function, given, keywords, name)


def _calls_of(entry: Any, most: int) -> Iterator[Call]:
    """The samples with most axes, and the first of all with an image in place of its input."""

    def axes(sample: Any) -> int:
        first = pytree.tree_leaves(sample.input)[:1]
        return sum(n > 1 for x in first if isinstance(x, torch.Tensor) for n in x.shape)

    samples = list(itertools.islice(entry.sample_inputs("cpu", torch.float32), 40))
    for each in sorted(filter(axes, samples), key=axes, reverse=True)[:most]:
        yield from in_every_layout(entry.op, (each.input, *each.args), each.kwargs)
    for each in samples[:1]:
        if not any(
            isinstance(x, torch.Tensor) for x in pytree.tree_leaves((each.args, each.kwargs))
        ):
            yield from in_every_layout(entry.op, (torch.rand(2, 4, 6, 6), *each.args), each.kwargs)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--samples", type=int, default=1, help="for each entry")
    parser.add_argument("--only", nargs="+", default=[], help="entries to run")
    parser.add_argument("--uncorrected", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    image = (torch.rand(2, 4, 6, 6),)
    cases = {
        f"images.{k}": functools.partial(in_every_layout, f, image, {})
        for k, f in ON_IMAGES.items()
    }
    cases |= {k: functools.partial(_calls_of, x, options.samples) for k, x in entries().items()}
    if unknown := set(options.only) - cases.keys():
        parser.error(f"no entry is named {', '.join(sorted(unknown))}")
    uncorrected = mock.patch.object(strides, "_corrections", lambda *_: {})
    compared, wrong, refused = 0, 0, 0
    with torch.no_grad(), uncorrected if options.uncorrected else contextlib.nullcontext():
        for name in options.only or cases:
            torch.manual_seed(0)
            calls = list(cases[name]())
            found = differences(calls) if calls else []
            compared, wrong = compared + len(found), wrong + sum(map(bool, found))
            refused += len(calls) - len(found)
            if any(found):
                print(f"{name}: {'; '.join(filter(None, found))}", flush=True)
    print(f"{wrong} of {compared} calls have other strides than in eager; {refused} not captured")
    return int(bool(wrong) or not compared)


if __name__ == "__main__":
    sys.exit(main())
