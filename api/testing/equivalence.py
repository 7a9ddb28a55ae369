"""`check_equivalent`: tests that two callables compute the same thing."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils import _pytree as pytree

from eggfuse.frontends.torch import tensors
from eggfuse.model.module import Optimized
from eggfuse.rules.rule import Numerics
from eggfuse.runtime.types import Array, Kind, dtype_of
from eggfuse.testing import source
from eggfuse.testing.blame import blame
from eggfuse.testing.bounds import Bounds, apart
from eggfuse.testing.plans import difference
from eggfuse.testing.reference import Reference, tensors_in
from eggfuse.testing.values import FINITE, Flavour, as_code, simplified, values

_NOISY_RUNS = 3
_MARGIN = 4  # on the largest departure of a few runs
_FAST_TOLERANCE = 1e-3
_MOST_PRINTED = 400
_SHRINKING_WORK = 3_000_000  # in elements of inputs and weights


class _Outcome(NamedTuple):
    structure: Any
    leaves: dict[str, Any]  # results, and the arguments and buffers after the call


def check_equivalent(
    a: Callable[..., Any],
    b: Callable[..., Any],
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    numerics: str = "rounding",
    trials: int = 12,
    seed: int = 0,
) -> int:
    """Raises AssertionError unless `b` does what `a` does. Returns how many trials compared them.

    Args:
        a: The reference. Inputs on which it raises are outside its domain, and are skipped.
        b: What should equal it.
        args: Example arguments. Other values are tried in tensors of the same shapes and dtypes.
        kwargs: Example keyword arguments.
        numerics: "fast" allows approximations, and tries only finite values of moderate size.
        trials: How many inputs to try, the example included.
        seed: The same seed tries the same inputs.
    """
    __tracebackhide__ = True
    given = ((args,) if isinstance(args, torch.Tensor) else tuple(args), dict(kwargs or {}))
    with torch.no_grad():
        pair = _Pair(a, b, given, Numerics.named(numerics), seed)
        for arrays in itertools.islice(pair.inputs(), trials):
            if pair.difference(arrays):
                raise AssertionError(pair.described(arrays))
    if pair.compared < min(trials, 2):
        raise AssertionError(
            f"Too few valid cases: of {trials} inputs, only {pair.compared} gave the first"
            " callable results that could be compared."
        )
    return pair.compared


class _Pair:
    def __init__(self, a: Any, b: Any, given: Any, numerics: Numerics, seed: int) -> None:
        self._a, self._b, self._numerics, self._seed = a, b, numerics, seed
        # Compiled code cannot be watched or widened, so the model that it came from stands in.
        self._eager = a._model if isinstance(a, Optimized) else a
        if isinstance(self._eager, torch.export.ExportedProgram):
            self._eager = self._eager.module()
        self._leaves, self._structure = pytree.tree_flatten(given)
        self._examples = [tensors.to_array(x).copy() for x in tensors_in(self._leaves)]
        self._watched = Reference()
        self._call(self._eager, self._examples, self._watched)
        self.compared = 0

    def inputs(self) -> Iterator[list[Array]]:
        yield self._examples
        random = np.random.default_rng(self._seed)
        for turn, flavour in enumerate(
            itertools.cycle(FINITE if self._numerics is Numerics.fast else Flavour)
        ):
            yield [self._like(each, random, flavour, turn) for each in self._examples]

    def _like(self, x: Array, random: np.random.Generator, flavour: Flavour, turn: int) -> Array:
        dtype = dtype_of(x)
        if dtype.kind is Kind.INTEGER and x.size and (self._watched.indexes or turn % 2 == 0):
            # All that is known to be in range is what the example spans.
            return np.asarray(random.integers(x.min(), x.max(), x.shape, x.dtype, endpoint=True))
        found = values(random, dtype, x.shape, flavour)
        finite = x[np.isfinite(x)].astype(np.float64) if dtype.is_float else ()
        if flavour is Flavour.ORDINARY and len(finite) > 1:
            with np.errstate(over="ignore"):
                return np.asarray(found * (np.std(finite) or 1) + np.mean(finite)).astype(x.dtype)
        return found

    def arguments(self, arrays: Sequence[Array]) -> Any:
        fresh = map(tensors.to_tensor, arrays)
        leaves = [next(fresh) if isinstance(x, torch.Tensor) else x for x in self._leaves]
        return pytree.tree_unflatten(leaves, self._structure)

    def _call(self, function: Any, arrays: Sequence[Array], mode: Any = None) -> _Outcome:
        args, kwargs = self.arguments(arrays)
        with _restored(function), torch.random.fork_rng(), mode or contextlib.nullcontext():
            result = function(*args, **kwargs)
            paths, structure = pytree.tree_flatten_with_path(result)
            leaves = {f"result{pytree.keystr(path)}": leaf for path, leaf in paths}
            for at, x in enumerate(tensors_in((args, kwargs))):
                leaves[f"tensor argument {at}, after the call,"] = x
            copies = {k: x.clone() if isinstance(x, torch.Tensor) else x for k, x in leaves.items()}
        return _Outcome(structure, copies)

    def difference(self, arrays: Sequence[Array]) -> str | None:
        try:
            want = self._call(self._a, arrays)
        except Exception:
            return None
        try:
            got = self._call(self._b, arrays)
        except Exception as error:
            return f"the second raised {type(error).__name__}: {error}"
        if want.structure != got.structure:
            return f"the results are {want.structure} and {got.structure}"
        unequal = {}
        for name, x in want.leaves.items():
            y = got.leaves[name]
            if not isinstance(x, torch.Tensor) or not isinstance(y, torch.Tensor):
                if type(x) is not type(y) or (x != y and (x == x or y == y)):
                    return f"{name} is {x!r} and {y!r}"
            elif (x.dtype, x.shape) != (y.dtype, y.shape):
                return f"{name} is {tensors.type_of(x)} and {tensors.type_of(y)}"
            elif apart(_bounds(x), _bounds(y)).any():
                unequal[name] = x, y
        if unequal:
            modes = [Reference(torch.Generator().manual_seed(at)) for at in range(_NOISY_RUNS)]
            runs = [self._call(self._eager, arrays, mode) for mode in (Reference(), *modes)]
            if modes[0].unspecified and not all(map(_is_tame, arrays)):
                return None
            signed = self._watched.keeps_signs and self._numerics is not Numerics.fast
            for name, (x, y) in unequal.items():
                allowed = self._allowed(x, [run.leaves[name] for run in runs])
                if found := difference(allowed, _bounds(y), signed):
                    return f"in {name} {found}"
        self.compared += any(
            not isinstance(x, torch.Tensor) or not x.numel() or bool((x == x).any())
            for name, x in want.leaves.items()
            if name.startswith("result")
        )
        return None

    def _allowed(self, result: torch.Tensor, runs: Sequence[torch.Tensor]) -> Bounds:
        """Around the result, by how far it and the noisy runs are from the float64 reference."""
        want = _bounds(result)
        if any(each.shape != result.shape for each in runs):
            return want
        reference, *others = (_bounds(each).low for each in (*runs, result))
        if not result.is_floating_point():
            return want.freed(np.any([each != reference for each in others], 0))
        if self._numerics is Numerics.exact and self._watched.keeps_signs:
            return want
        with np.errstate(all="ignore"):
            same = [(x == reference) | (np.isnan(x) & np.isnan(reference)) for x in others]
            reach = np.where(same, 0, np.abs(np.stack(others) - reference)).max(0)
        unsure = ~np.isfinite(reach)
        # A few runs understate some elements' errors, so each is allowed the typical one too.
        moved = reach[(reach > 0) & ~unsure]
        slack = _MARGIN * (reach + (np.median(moved) if moved.size else 0))
        if self._numerics is Numerics.fast:
            slack += _FAST_TOLERANCE * np.maximum(want.size, 1)
            unsure |= ~np.isfinite(reference)
        return want.widened(slack).freed(unsure)

    def described(self, arrays: list[Array]) -> str:
        weights = list(self._eager.parameters()) if isinstance(self._eager, nn.Module) else []
        size = sum(x.size for x in arrays) + sum(x.numel() for x in weights)
        examples = self._examples

        def fails(trial: list[Array]) -> bool:
            in_range = not self._watched.indexes or all(
                x.min() <= y.min() and y.max() <= x.max()
                for x, y in zip(examples, trial, strict=True)
                if dtype_of(x).kind is Kind.INTEGER and x.size
            )
            return in_range and bool(self.difference(trial))

        arrays = simplified(arrays, fails, min(_SHRINKING_WORK // (size + 1), 100))
        lines = [f"The two differ: {self.difference(arrays)}."]
        for each in (self._b, self._a):
            if isinstance(each, Optimized) and (fault := blame(each, *self.arguments(arrays))):
                lines.append(f"The first at fault is {fault}")
        codes = list(map(as_code, arrays))
        if sum(each.count(",") for each in codes) > _MOST_PRINTED:
            lines.append(f"The input is too large to print; seed={self._seed} finds it again.")
            return "\n".join(lines)
        names = (source.Name(f"x{at}") for at in range(len(arrays)))
        leaves = [next(names) if isinstance(x, torch.Tensor) else x for x in self._leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self._structure)
        lines += ["To reproduce, with the two as a and b:", "", *source.PRELUDE[:2]]
        lines += [f"x{at} = {code}" for at, code in enumerate(codes)]
        lines.append("from eggfuse.testing import check_equivalent")
        options = f"{kwargs}, " * bool(kwargs) + f"numerics={self._numerics.name!r}, trials=1"
        return "\n".join([*lines, f"check_equivalent(a, b, {args}, {options})"])


def _bounds(x: torch.Tensor) -> Bounds:
    return Bounds.at(tensors.to_array(torch.view_as_real(x) if x.is_complex() else x))


def _is_tame(array: Array) -> bool:
    return not dtype_of(array).is_float or bool((np.abs(array.astype(np.float64)) < 1e3).all())


@contextlib.contextmanager
def _restored(function: Any) -> Iterator[None]:
    """A model that writes its buffers starts every call from the same state."""
    buffers = list(function.buffers()) if isinstance(function, nn.Module) else []
    saved = [(x, x._version, x.clone()) for x in buffers if not x.is_inference()]
    try:
        yield
    finally:
        for buffer, version, before in saved:
            if buffer._version != version:
                buffer.copy_(before)
