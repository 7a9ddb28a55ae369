"""Text generation from a transformers causal model, with a key-value cache written in place."""

import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.export import Dim

from eggfuse.compiler import optimize
from eggfuse.generation.sequence import Reader
from eggfuse.model.module import Optimized
from eggfuse.report.summary import Report
from eggfuse.runtime.errors import CaptureError, InputError, OptionError, UnsupportedError

_TYPICAL_LENGTH = 128


class TextGenerator:
    """Continues one sequence of tokens at a time. It gives the model's logits, or refuses it.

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
        from eggfuse.generation.trials import Trials  # which needs transformers

        with torch.inference_mode(False), torch.no_grad():
            trials = Trials(model, max_length)
            self._max_length = length = trials.reuse.length
            ids = torch.zeros(min(length, _TYPICAL_LENGTH), dtype=torch.int64)
            shapes = {0: Dim("tokens", max=length)}, {0: Dim("length", max=length)}
            try:
                self._step: Optimized = optimize(
                    trials.step, (ids[:1], ids), dynamic_shapes=shapes, **options
                )
            except CaptureError as error:
                raise UnsupportedError(
                    f"TextGenerator cannot compile this model. {error}"
                ) from error
            # Capture can take other paths through a model's code than a plain call does.
            if options.get("precision") is None and options.get("target", "cpu") == "cpu":
                trials.check(self._step)
        self._limit = (
            f"max_length={length}" if length == max_length else f"the model's {length} places"
        )
        self._reader, self._lock = Reader(self._step, trials.reuse), threading.RLock()
        self._tokens: list[int] = []
        self._edition: object = None
        stop = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
        self._stop = [stop] if isinstance(stop, int) else stop or []

    @property
    def report(self) -> Report:
        return self._step.report

    def reset(self) -> None:
        """Forgets the tokens so far."""
        with self._lock:
            self._tokens = []
            self._reader.forget()

    def feed(self, tokens: Sequence[int] | torch.Tensor) -> torch.Tensor:
        """Adds tokens to those so far, and returns the logits of the next."""
        with self._lock:
            return self._logits(self._tokens + _listed(tokens))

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
        Each stream continues its own tokens, whatever else the generator is given meanwhile.
        """
        tokens = _listed(prompt)
        with self._lock:
            self.reset()
            logits = self._logits(tokens)
        room = self._max_length - len(tokens)
        for left in reversed(range(room if max_new_tokens is None else min(max_new_tokens, room))):
            self._tokens = tokens = [*tokens, token := int(choose(logits))]
            yield token
            if not left or token in (self._stop if stop is None else stop):
                return
            logits = self._logits(tokens)

    def _logits(self, tokens: list[int]) -> torch.Tensor:
        if len(tokens) > self._max_length:
            raise InputError(f"{len(tokens)} tokens do not fit in {self._limit}")
        with self._lock:
            if (edition := self._step._edition()) != self._edition:  # the keys are out of date
                self._reader.forget()
                self._edition = edition
            logits = self._reader.logits(tokens)
            self._tokens = tokens
            return logits


def _listed(tokens: Sequence[int] | torch.Tensor) -> list[int]:
    try:
        ids = torch.as_tensor(tokens)
    except (RuntimeError, TypeError, ValueError):
        raise InputError(f"tokens must be one sequence of ids, not {tokens!r:.60}") from None
    ids = ids[0] if ids.ndim == 2 and len(ids) == 1 else ids
    if not ids.numel():
        raise InputError("tokens must be one sequence of ids, not an empty one")
    if ids.ndim != 1 or ids.dtype not in (torch.int32, torch.int64):
        raise InputError(
            f"tokens must be one sequence of ids, not {ids.dtype} of shape {tuple(ids.shape)}"
        )
    return ids.tolist()
