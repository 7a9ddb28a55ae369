"""What a generator does, whether it was compiled here or loaded from a file."""

import threading
from collections.abc import Callable, Collection, Iterator
from typing import Any, NoReturn

import numpy as np

from eggfuse.runtime.errors import InputError, OptionError, UnsupportedError
from eggfuse.runtime.generation.cache import Holding
from eggfuse.runtime.generation.engine import Engine
from eggfuse.runtime.generation.rows import Row, rows_of
from eggfuse.runtime.types import Array


def check_count(name: str, count: Any) -> None:
    if not isinstance(count, int | np.integer) or count < 0:
        raise OptionError(f"{name} must be a whole number from 0 up, not {count!r}")


class Text:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._lock = engine, threading.RLock()
        self._tokens: list[int] = []
        self._holding, self._streamed = Holding(), threading.local()
        self._feeder: int | None = None  # other threads' streams leave its sequence alone

    @property
    def cache_bytes(self) -> int:
        """The memory of the keys and values that are in use, or kept for a second turn."""
        return self._engine.used_bytes

    def reset(self) -> None:
        """Forgets the tokens so far, and the keys and values of all sequences that have ended."""
        with self._lock:
            self._tokens, self._streamed, self._feeder = [], threading.local(), None
            self._engine.release(self._holding)
            self._engine.forget()

    def feed(self, tokens: Any) -> Any:
        """Adds tokens to those so far, and returns the logits of the next."""
        with self._lock:
            whole = vars(self._streamed).get("tokens", self._tokens) + _listed(tokens)
            (logits,) = self._engine.logits(self._holding, self._rows(whole))
            self._tokens, self._feeder = whole, threading.get_ident()
            vars(self._streamed).clear()
            return self._given(logits)

    def stream(
        self,
        prompt: Any,
        max_new_tokens: int | None = None,
        *,
        choose: Callable[[Any], Any] | None = None,
        stop: Collection[int] | None = None,
    ) -> Iterator[int]:
        """Starts afresh, and yields the likeliest token, or what `choose` picks from the logits.

        It ends at `max_length`, or after a token in `stop`: by default, the model's own.
        Each stream continues its own tokens, whatever else the generator is given meanwhile.
        """
        ends = (
            self._stop() if stop is None else list(stop) if isinstance(stop, Collection) else stop
        )
        ends = [] if ends is None else np.ravel(ends).tolist()
        if not all(type(each) is int for each in ends):
            raise OptionError(f"stop must hold token ids, not {stop!r}")
        tokens = _listed(prompt)
        count = self._engine.decoder.length - len(tokens)
        if max_new_tokens is not None:
            check_count("max_new_tokens", max_new_tokens)
            count = min(count, max_new_tokens)
        return self._stream(tokens, count, choose, ends)

    def _stream(
        self, tokens: list[int], count: int, choose: Callable[[Any], Any] | None, ends: list[int]
    ) -> Iterator[int]:
        with self._engine.session() as logits_after:
            (logits,) = logits_after(self._rows(tokens))
            self._reached(tokens)
            for left in reversed(range(count)):
                chosen = choose(self._given(logits)) if choose else logits.argmax()
                if (token := int(chosen)) != chosen:
                    raise InputError(f"choose must return a token id, not {chosen!r}")
                self._reached(tokens := [*tokens, token])
                yield token
                if not left or token in ends:
                    return
                (logits,) = logits_after(self._rows(tokens))

    def _reached(self, tokens: list[int]) -> None:
        self._streamed.tokens = tokens
        if self._feeder in (None, threading.get_ident()):
            self._tokens = tokens

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError(
            "A generator cannot be copied or pickled. Share it, or load its file."
        )

    def _rows(self, tokens: list[int]) -> list[Row]:
        if self._engine.decoder.encoder:
            raise UnsupportedError(
                "feed and stream continue a text, and this model has an encoder. Use generate,"
                " which takes a streamer."
            )
        return rows_of(self._engine.decoder, np.array([tokens]))

    def _refuse_to_generate(self) -> None:
        if refusal := self._engine.decoder.refusal:
            raise UnsupportedError(f"generate would not give transformers' tokens: {refusal}")

    def _given(self, logits: Array) -> Any:
        return logits

    def _stop(self) -> Any:
        """The model's own token that ends a text, or several."""
        raise NotImplementedError


def _listed(tokens: Any) -> list[int]:
    try:
        ids = np.asarray(tokens)
    except (RuntimeError, TypeError, ValueError):
        raise InputError(f"tokens must be one sequence of ids, not {tokens!r:.60}") from None
    ids = ids[0] if ids.ndim == 2 and len(ids) == 1 else ids
    if not ids.size:
        raise InputError("tokens must be one sequence of ids, not an empty one")
    if ids.ndim != 1 or ids.dtype.kind not in "iu":
        raise InputError(
            f"tokens must be one sequence of ids, not {ids.dtype} of shape {ids.shape}"
        )
    return list(ids.tolist())
