"""Finds out, by running a model, how its logits can be had from a cache of keys and values.

The reference is always the model on a whole sequence, with no cache. Long sequences are tried only
as far as they are cheap. Beyond that, a few tokens are put at late positions.
"""

import bisect
import contextlib
import copy
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers.cache_utils import DynamicCache

from eggfuse.generation.sequence import Reader, Reuse
from eggfuse.generation.step import DecodeStep, call
from eggfuse.runtime.errors import UnsupportedError

_SHORTEST = 4
_FEWEST_TOKENS, _MOST_TOKENS = 12, 2048  # in the long trial
_MOST_PRODUCTS = 4e9  # in one pass over them
_MOST_ELEMENTS = 1 << 25  # of logits, or of one layer's scores
_DISTINCT_IDS = 256
_MOST_TURNS = 2
_STRIDE = 8  # the ratio of one late position to the one before


class Trials:
    """They run on a copy of the model. `step` and `reuse` are what was found to work."""

    def __init__(self, model: nn.Module, max_length: int) -> None:
        self._original, self._model = model, _copied(model, {})
        self._wanted: dict[tuple[int, ...], torch.Tensor] = {}
        before = _attributes(self._model)
        with _refusing("it fails on token ids alone"):
            self._ids = _ordinary_ids(self._model)
            logits = call(self._model, self._ids[:_SHORTEST])
        with _refusing("it does not keep its state in a cache of keys and values alone"):
            cache: Any = DynamicCache()
            call(self._model, self._ids[:2], cache)
            if all(layer.keys is None for layer in cache.layers):
                raise ValueError("it leaves the cache empty")
        after = _attributes(self._model)
        scratch = [x for x in after if x not in before or before[x].stamp != after[x].stamp]
        floats = [x for x in (logits, *model.parameters()) if x.is_floating_point()]
        self._rounding = max(torch.finfo(x.dtype).eps for x in floats if x.element_size() > 1)
        self._affordable = _affordable(model, len(logits))
        self.step = DecodeStep(_copied(model, {}), cache, max_length, scratch)
        with _refusing("it cannot use a cache that is written in place"):
            self._run(_SHORTEST - 1, _SHORTEST - 1)
            self._run(1, _SHORTEST)
            self.reuse = Reuse(_SHORTEST)  # first, so that a plain fault is named as such
            self._choose_attention()
            self._length = self._positions(max_length)
            self.reuse = Reuse(self._length, self._turns())
            self._choose_attention()
            self.reuse = self.reuse._replace(uncached=self._uncached())
        self.step.model = model

    def check(self, run: Callable[..., torch.Tensor]) -> None:
        """Raises unless `run`, which is called as a `DecodeStep` is, gives the model's logits."""
        if complaint := self._disagreement(run):
            advice = " Call model.eval() first." * self._model.training
            raise _refusal(f"{complaint}.{advice}")

    def _choose_attention(self) -> None:
        if self._disagreement(self.step):  # as where only one kind of attention caps scores
            self.step.is_attention_eager = False
            self.check(self.step)

    def _run(self, count: int, length: int, *positions: int) -> None:
        """Feeds `count` tokens as the last of `length`, whatever the cache holds before them."""
        extras = {"position_ids": torch.tensor([positions])} if positions else {}
        try:
            self.step(self._ids[:count], torch.empty(length), **extras)
        finally:
            self.step.model = _copied(self._original, {})  # it may adapt to the longest it has seen

    def _uncached(self) -> int | None:
        """Some models do not count padding among the positions, except where it is cached."""
        if (padding := _padding(self._model)) is None:
            return None
        ids = [int(self._ids[0]), padding, *self._ids[1:3].tolist()]
        return padding if self._difference(self.step, ids, (2, 3, 4)) else None

    def _disagreement(self, run: Callable[..., torch.Tensor]) -> str:
        """Two draws must both fail, since rounding may send a token to another expert."""
        long = min(self._affordable, self.reuse.length)
        turns = [end for turn in self.reuse.turns for end in (turn - 1, turn)]
        ends = sorted(
            end for end in {1, 3, 4, long // 2, long - 1, long, *turns} if 0 < end <= long
        )
        ids = self._ids[:long].tolist()
        return self._difference(run, ids, ends) and self._difference(run, ids[::-1], ends)

    def _difference(
        self, run: Callable[..., torch.Tensor], ids: list[int], ends: Sequence[int]
    ) -> str:
        reader = Reader(run, self.reuse)
        for end in ends:
            if (key := tuple(ids[:end])) not in self._wanted:
                self._wanted[key] = call(self._model, torch.tensor(key))
            error = _error(reader.logits(ids[:end]), self._wanted[key])
            if not error <= max(2e-4, 16 * self._rounding):
                return (
                    f"after {end} tokens, its logits from cached keys and values differ from those"
                    f" of the whole sequence by {error:.2g} of the largest. Its attention may not"
                    " be causal, or it may keep other state"
                )
        return ""

    def _positions(self, most: int) -> int:
        """The longest sequence that the model takes, which a table of positions may limit."""

        def fails(length: int) -> bool:
            try:
                self._run(1, length)
            except (IndexError, RuntimeError, ValueError):
                return True
            return False

        if not fails(most):
            return most
        return bisect.bisect_left(range(most), True, _SHORTEST + 1, key=fails) - 1

    def _turns(self) -> tuple[int, ...]:
        """The lengths at which the keys of earlier tokens change, as some rotary embeddings do."""
        if not self._takes_positions():
            return ()
        probes = [self._keys_by_position] + [self._keys_by_cache] * self._obeys_positions()
        turns: set[int] = set()
        for turn in itertools.chain(*map(self._changes, probes)):
            turns.add(turn)
            if len(turns) > _MOST_TURNS:
                raise _refusal(
                    f"from {min(turns)} tokens on, the keys of earlier tokens keep changing with"
                    " the length, so they cannot be cached"
                )
        return tuple(sorted(turns))

    def _changes(self, probe: Callable[[int, int], list[torch.Tensor]]) -> Iterator[int]:
        def differs(length: int) -> bool:
            return self._differ(probe(low, length), usual)

        low = _SHORTEST
        while low < self._length:
            high, usual = min(low * _STRIDE, self._length), probe(low, low)
            if differs(high):
                yield (high := bisect.bisect_left(range(high), True, low + 1, key=differs))
            low = high

    def _keys_by_position(self, early: int, length: int) -> list[torch.Tensor]:
        """Each layer's keys for two early tokens, when a third is the last of `length`."""
        self._run(3, 3, 0, early - 2, length - 1)
        return [store[..., :2, :].clone() for store in self.step.buffers(recurse=False)]

    def _keys_by_cache(self, early: int, length: int) -> list[torch.Tensor]:
        """The first layer's keys for one early position, when the cache holds `length`."""
        self._run(1, length, early - 1)
        first = self.step.stores(self.step.are_filled.index(True))
        return [store[..., length - 1, :].clone() for store in first]

    def _takes_positions(self) -> bool:
        try:
            self._keys_by_position(_SHORTEST, self._length)
        except (IndexError, RuntimeError, TypeError, ValueError):
            return False
        return True

    def _obeys_positions(self) -> bool:
        """Whether positions that are given take the place of those that the cache implies."""
        return not self._differ(self._keys_by_cache(2, 2), self._keys_by_cache(2, _SHORTEST))

    def _differ(self, ours: list[torch.Tensor], theirs: list[torch.Tensor]) -> bool:
        return max(map(_error, ours, theirs)) > max(1e-4, 2 * self._rounding)


def _error(got: torch.Tensor, want: torch.Tensor) -> float:
    """Over the largest that is wanted. A model may rule tokens out with huge negative logits."""
    is_ordinary = want.abs() < torch.finfo(want.dtype).max / 2
    if not is_ordinary.any():
        return 0.0
    got, want = got[is_ordinary].double(), want[is_ordinary].double()
    return float((got - want).abs().max() / want.abs().max().clamp(min=1e-300))


def _affordable(model: Any, vocabulary: int) -> int:
    """How many tokens a trial can have, and take a fraction of a second and little memory."""
    heads = getattr(model.config.get_text_config(), "num_attention_heads", 1)
    most = min(
        _MOST_PRODUCTS // sum(x.numel() for x in model.parameters()),
        _MOST_ELEMENTS // vocabulary,
        math.isqrt(_MOST_ELEMENTS // heads) if isinstance(heads, int) else _MOST_TOKENS,
        _MOST_TOKENS,
    )
    return max(int(most), _FEWEST_TOKENS)


def _vocabulary(model: Any) -> int:
    size = getattr(model.get_input_embeddings(), "num_embeddings", None)  # a wrapper has none
    return int(size or model.config.get_text_config().vocab_size)


def _padding(model: Any) -> int | None:
    padding = getattr(model.config.get_text_config(), "pad_token_id", None)
    is_token = isinstance(padding, int) and 0 <= padding < _vocabulary(model)
    return padding if is_token else None


def _ordinary_ids(model: Any) -> torch.Tensor:
    """Not padding, and none that would make all later logits NaN."""
    random, embedding = torch.Generator().manual_seed(0), model.get_input_embeddings()
    ids = torch.randint(_vocabulary(model), (_DISTINCT_IDS,), generator=random)
    ids = ids[embedding(ids[None])[0].isfinite().all(-1) & (ids != _padding(model))]
    return ids[torch.randint(len(ids), (_MOST_TOKENS,), generator=random)]


def _copied(module: nn.Module, made: dict[int, Any]) -> Any:
    """With its own attributes, configs and buffers, and the same parameters and hooks."""
    if id(module) not in made:
        twin = made[id(module)] = object.__new__(type(module))
        for name, value in vars(module).items():
            if hasattr(type(value), "sub_configs"):
                value = copy.deepcopy(value, made)
            vars(twin)[name] = copy.copy(value) if isinstance(value, dict | list | set) else value
        twin._buffers = {name: x if x is None else x.clone() for name, x in module._buffers.items()}
        twin._modules = {
            n: x if x is None else _copied(x, made) for n, x in module._modules.items()
        }
    return made[id(module)]


class _Attribute(NamedTuple):
    value: Any  # held, so that no other takes its identity
    stamp: tuple[int, int]  # changes if it is replaced or written


def _attributes(model: nn.Module) -> dict[str, _Attribute]:
    found = {}
    for path, module in model.named_modules():
        for name, x in (vars(module) | module._buffers).items():
            version = x._version if name in module._buffers and x is not None else 0
            found[f"{path}.{name}"] = _Attribute(x, (id(x), version))
    return found


def _refusal(reason: str) -> UnsupportedError:
    return UnsupportedError(f"TextGenerator cannot give this model's logits: {reason}")


@contextlib.contextmanager
def _refusing(reason: str) -> Iterator[None]:
    try:
        yield
    except UnsupportedError:
        raise
    except Exception as error:  # the model's own code may raise anything
        summary = str(error).strip().partition("\n")[0]
        raise _refusal(f"{reason} ({type(error).__name__}: {summary})") from error
