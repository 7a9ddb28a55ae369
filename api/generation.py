"""Text generation from a transformers causal model, with a key-value cache written in place."""

import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.export import Dim

from eggfuse.compiler import optimize
from eggfuse.module import Optimized
from eggfuse.report import Report
from eggfuse.runtime.errors import InputError, OptionError, UnsupportedError

_WINDOW_STEP = 32  # attention reads the cache up to a multiple of this, so that sizes seldom change
_TYPICAL_WINDOW = 128


class _Step(nn.Module):
    """Feeds some tokens to the model, and returns the logits after the last."""

    def __init__(self, model: Any, length: int) -> None:
        super().__init__()
        self.model = model
        self.parameter_names = tuple(inspect.signature(model.forward).parameters)
        self.cache_name = "cache" if "cache" in self.parameter_names else "past_key_values"
        with torch.no_grad():
            outputs = model(torch.zeros(1, 1, dtype=torch.int64), use_cache=True)
        cache = getattr(outputs, self.cache_name, None)
        for number, layer in enumerate(getattr(cache, "layers", [None])):
            if type(layer).__name__ not in ("DynamicLayer", "DynamicSlidingWindowLayer"):
                raise UnsupportedError("The model keeps state that is not a key-value cache")
            if (window := getattr(layer, "sliding_window", length)) < length:
                raise UnsupportedError(
                    f"The model's attention slides: max_length must be <= {window}"
                )
            for name in ("keys", "values"):
                example = getattr(layer, name)
                # One to spare: to capture, a slice that is the whole tensor is a case of its own.
                shape = (*example.shape[:2], length + 1, example.shape[3])
                self.register_buffer(f"{name}{number}", example.new_zeros(shape))

    def forward(self, ids: torch.Tensor, places: torch.Tensor, window: torch.Tensor) -> Any:
        """`window` counts up to at least the last of the tokens' `places`."""
        import transformers

        def update(keys: torch.Tensor, values: torch.Tensor, layer: int, *_: Any, **__: Any) -> Any:
            caches = self.get_buffer(f"keys{layer}"), self.get_buffer(f"values{layer}")
            return tuple(
                cache.index_copy_(2, places, new)[:, :, : window.shape[0]]
                for cache, new in zip(caches, (keys, values), strict=True)
            )

        model: Any = self.model
        cache: Any = transformers.DynamicCache()
        cache.update = update
        hidden = window > places[:, None]
        mask = torch.zeros((), dtype=model.dtype).where(~hidden, torch.finfo(model.dtype).min)
        extras = {self.cache_name: cache}
        if "logits_to_keep" in self.parameter_names:
            extras["logits_to_keep"] = 1
        # The other implementations take a different path for a single token.
        usual, model.config._attn_implementation = model.config._attn_implementation, "eager"
        try:
            outputs = model(
                ids[None],
                position_ids=places[None],
                attention_mask=mask[None, None],
                use_cache=True,
                **extras,
            )
        finally:
            model.config._attn_implementation = usual
        return outputs.logits[0, -1]


class TextGenerator:
    """Continues one sequence of tokens at a time. It has state, so threads must not share it.

    One program reads the prompt and then each new token, so there is one copy of packed weights.

    Args:
        model: A transformers model for causal language modelling, in eval mode.
        max_length: How many tokens the cache holds: the prompt and all that follow it.
        options: As for `optimize`.
    """

    def __init__(self, model: nn.Module, max_length: int = 2048, **options: Any) -> None:
        if not hasattr(model, "config") or getattr(model.config, "is_encoder_decoder", False):
            raise InputError("model must be a transformers model for causal language modelling")
        if type(max_length) is not int or max_length < 4:
            raise OptionError(f"max_length must be a whole number from 4 up, not {max_length!r}")
        self._max_length, self._length = max_length, 0
        self._places = torch.arange(max_length)
        stop = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
        self._stop = [stop] if isinstance(stop, int) else stop or []
        tokens, window = Dim("tokens", max=max_length), Dim("window", min=4, max=max_length)
        self._step: Optimized = optimize(
            _Step(model, max_length).train(model.training),
            (self._places[:1], self._places[:1], self._places[:_TYPICAL_WINDOW]),
            dynamic_shapes=({0: tokens}, {0: tokens}, {0: window}),
            **options,
        )

    @property
    def report(self) -> Report:
        return self._step.report

    def reset(self) -> None:
        """Forgets the tokens so far."""
        self._length = 0

    def feed(self, tokens: Sequence[int] | torch.Tensor) -> torch.Tensor:
        """Adds tokens to those so far, and returns the logits of the next."""
        ids = torch.as_tensor(tokens)
        ids = ids[0] if ids.ndim == 2 and len(ids) == 1 else ids
        if ids.ndim != 1 or not len(ids) or ids.dtype not in (torch.int32, torch.int64):
            raise InputError(
                f"tokens must be one sequence of ids, not {ids.dtype} of shape {tuple(ids.shape)}"
            )
        end = self._length + len(ids)
        if end > self._max_length:
            raise InputError(f"{end} tokens do not fit in max_length={self._max_length}")
        window = self._places[: end + -end % _WINDOW_STEP]
        logits: torch.Tensor = self._step(ids.long(), self._places[self._length : end], window)
        self._length = end
        return logits

    def stream(
        self,
        prompt: Sequence[int] | torch.Tensor,
        max_new_tokens: int | None = None,
        *,
        choose: Callable[[torch.Tensor], Any] = torch.argmax,
        stop: Collection[int] | None = None,
    ) -> Iterator[int]:
        """Starts afresh, and yields each token that `choose` picks from the logits.

        It ends when the cache is full, or after a token in `stop`: by default, the model's own.
        """
        self.reset()
        logits = self.feed(prompt)
        room = self._max_length - self._length
        for left in reversed(range(room if max_new_tokens is None else min(max_new_tokens, room))):
            yield (token := int(choose(logits)))
            if not left or token in (self._stop if stop is None else stop):
                return
            logits = self.feed([token])
