"""Goes through the sizes, dtypes and numbers at which faults hide, where chance would be slow."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from eggfuse.egraph.solving import Bindings
from eggfuse.rules.equation import Rewrite
from eggfuse.rules.guards import passes
from eggfuse.runtime.types import DType, Kind
from eggfuse.testing.instances import Instance, Instances

# Those of models' heads, channels and tiles come first.
_SIZES = (12, 16, 24, 32, 48, 64, 96, 128, 9, 10, 14, 20, 192, 256, 384, 512, 768, 1024)
_EVERY_SIZE_BELOW = 66
_LARGEST_NAMED_SIZE = 4096
_MOST_NAMED_SIZES = 12
_BASES = 3
_SCANNED = range(-130, 131)
_DTYPES = tuple(
    sorted((x for x in DType if x is not DType.object), key=lambda x: x.kind is not Kind.INTEGER)
)


def at_each_size(instances: Instances, drawn: Sequence[Instance]) -> Iterator[Instance | None]:
    """Each axis of a small program in turn, at one size after another."""
    filled = [
        x for x in drawn if x.size[0] > len(x.leaves) and all(0 not in y.shape for y in x.leaves)
    ]
    bases = sorted(filled, key=_showing_most)[:_BASES]
    named = sorted(n for n in instances.named if 8 < n <= _LARGEST_NAMED_SIZE)[:_MOST_NAMED_SIZES]
    near = (size for n in named for size in (n + 1, 2 * n, n - 1))
    sizes = dict.fromkeys((*named, *_SIZES, *near, *range(5, _EVERY_SIZE_BELOW)))
    for size, base in zip(sizes, itertools.cycle(bases)):
        for leaf in base.leaves:
            yield from (instances.resized(base, leaf, axis, size) for axis in range(leaf.ndim))


def _showing_most(instance: Instance) -> tuple[Any, ...]:
    """Inputs of float32, with two axes that are longer than 1; and then the smallest."""
    leaves = instance.leaves
    long_axes = max(sum(n != 1 for n in x.shape) for x in leaves)
    return instance.size[1], -min(long_axes, 2), any(not x.shape for x in leaves), instance.size


def at_the_edges(
    rule: Rewrite, instances: Instances, drawn: Sequence[Instance]
) -> Iterator[Instance | None]:
    """In each dtype, with its integers as far as the guard lets them go, or the dtype does."""
    usable = [x for x in drawn if _integers(x) and x.size[0] and x.leaves]
    for base in sorted(usable, key=lambda x: (x.size[0] < 8, x.size))[:_BASES]:
        for dtype in _DTYPES:
            if (typed := instances.retyped(base, dtype)) and typed.bindings:
                for bindings in _extremes(rule, typed, dtype, instances.named):
                    yield instances.bound(rule, bindings)


def _integers(instance: Instance) -> list[str]:
    return [name for name, x in (instance.bindings or {}).items() if type(x) is int]


def _extremes(
    rule: Rewrite, instance: Instance, dtype: DType, named: Sequence[int]
) -> Iterator[Bindings]:
    names, start = _integers(instance), instance.bindings or {}
    numbers = sorted({*_SCANNED, *named, *(-n for n in named)})
    bits = 8 * dtype.size
    widths = [bits - 1, bits - 2, bits] if dtype.kind is Kind.INTEGER else []
    widths += [2 ** (bits - 1) - 1, -(2 ** (bits - 1))] if widths and bits <= 16 else []

    def admits(bindings: Bindings, name: str, n: int) -> bool:
        return not rule.guard or passes(rule.guard, rule.guarded, {**bindings, name: n})

    def edge(bindings: Bindings, name: str, outwards: int) -> Bindings:
        """The last number that the guard admits, if there is a last."""
        near = (n + more for n in numbers[::-outwards] for more in (outwards, 0, -outwards))
        for n in dict.fromkeys(near) if name in rule.guarded else ():
            if admits(bindings, name, n):
                return bindings if admits(bindings, name, n + outwards) else {**bindings, name: n}
        return bindings

    groups = dict.fromkeys((tuple(names), *zip(names, strict=True)))
    for group in groups:
        for outwards in (1, -1):
            found = start
            for name in group:
                found = edge(found, name, outwards)
            yield from [found] if found is not start else ()
        for n in widths:
            found = {**start, **dict.fromkeys(group, n)}
            yield from [found] if admits(found, group[0], n) else ()
