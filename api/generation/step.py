"""One call of a causal model, on a key-value cache that is written in place.

The model sees a cache of exactly the tokens so far, as in transformers' own generation, and makes
its own positions and masks from it. So its windows, chunks and biases hold at every length.
"""

import contextlib
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from transformers.cache_utils import DynamicCache, DynamicLayer


class _Layer(DynamicLayer):  # type: ignore[no-untyped-call]
    """The first `length` places of two larger tensors. What lies beyond them is never read."""

    def __init__(self, stores: Sequence[torch.Tensor], length: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._stores, self._length = stores, length

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        start, self._length = self._length, self._length + key_states.shape[-2]
        places = torch.arange(start, self._length)
        self.keys, self.values = (
            store.index_copy_(-2, places, new)[..., : self._length, :]
            for store, new in zip(self._stores, (key_states, value_states), strict=True)
        )
        return self.keys, self.values

    def get_seq_length(self) -> int:
        return self._length


def call(model: Any, ids: torch.Tensor, cache: Any = None, **extras: Any) -> torch.Tensor:
    """The logits after the last of `ids`."""
    names = inspect.signature(model.forward).parameters
    if cache is not None:
        extras["cache" if "cache" in names else "past_key_values"] = cache
    if "logits_to_keep" in names:
        extras["logits_to_keep"] = 1
    outputs = model(ids[None], use_cache=cache is not None, return_dict=True, **extras)
    logits: torch.Tensor = outputs.logits[0, -1]
    return logits


class DecodeStep(nn.Module):
    """Feeds some tokens to the model, and returns the logits after the last.

    Args:
        model: It is as it was after each call.
        cache: One that the model has filled, which gives the shapes of keys and values.
        length: How many tokens there is room for.
        scratch: The names of the attributes and buffers that the model's own calls change.
    """

    def __init__(self, model: nn.Module, cache: Any, length: int, scratch: Sequence[str]) -> None:
        super().__init__()
        self.model, self.scratch, self.training = model, tuple(scratch), model.training
        # The other implementations take a different path for a single token.
        self.is_attention_eager = True
        self.are_filled = tuple(layer.keys is not None for layer in cache.layers)
        for number, layer in enumerate(cache.layers):
            for name in ("keys", "values") * self.are_filled[number]:
                *leading, _, features = (example := getattr(layer, name)).shape
                # One to spare: to capture, a slice that is the whole tensor is a case of its own.
                store = example.new_zeros(*leading, length + 1, features)
                self.register_buffer(f"{name}{number}", store)

    def forward(self, ids: torch.Tensor, sequence: torch.Tensor, **extras: Any) -> torch.Tensor:
        """`ids` end a sequence that is as long as `sequence`, whose values are not read."""
        past, cache = sequence.shape[0] - ids.shape[0], DynamicCache()
        cache.layers = [_Layer(self.stores(n), past) for n in range(len(self.are_filled))]
        with contextlib.ExitStack() as undo:
            for name in self.scratch:
                path, _, attribute = name.rpartition(".")
                undo.enter_context(_kept(self.model.get_submodule(path), attribute))
            for config in _configs(self.model.config) * self.is_attention_eager:
                undo.enter_context(_kept(config, "_attn_implementation_internal"))
                config._attn_implementation_internal = "eager"
            return call(self.model, ids, cache, **extras)

    def stores(self, layer: int) -> list[torch.Tensor]:
        names = ("keys", "values") * self.are_filled[layer]
        return [getattr(self, f"{name}{layer}") for name in names]


def _configs(config: Any) -> list[Any]:
    parts = (getattr(config, name, None) for name in config.sub_configs)
    return [config, *(each for part in parts if part is not None for each in _configs(part))]


@contextlib.contextmanager
def _kept(owner: Any, name: str) -> Iterator[None]:
    """Undoes what the block does to an attribute, whether it assigns to it or writes into it."""
    existed, value = hasattr(owner, name), getattr(owner, name, None)
    if isinstance(value, torch.Tensor):
        setattr(owner, name, value.clone())
    try:
        yield
    finally:
        if existed:
            setattr(owner, name, value)
        elif hasattr(owner, name):
            delattr(owner, name)
