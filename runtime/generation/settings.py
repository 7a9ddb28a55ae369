"""The settings of a loaded model's `generate`, by transformers' names and with its defaults."""

import dataclasses
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from eggfuse.runtime.errors import OptionError, UnsupportedError, unknown

# These say how to compute, or where the settings came from, and change no token.
_WITHOUT_EFFECT = frozenset(
    {"use_cache", "prefill_chunk_size", "disable_compile", "compile_config", "max_cache_len"}
    | {"transformers_version", "_from_model_config", "_commit_hash", "alignment_heads"}
    | {"prev_sot_token_id"}
)
# Each is refused at any other value than this, or None.
REFUSED_EVERYWHERE = {
    "output_attentions": False,
    "output_hidden_states": False,
    "return_token_timestamps": False,
    "token_healing": False,
    "low_memory": False,
    "use_mtp": False,
    "synced_gpus": False,
    "guidance_scale": 1,
    "num_beam_groups": 1,
    "diversity_penalty": 0,
    "penalty_alpha": 0,
    **dict.fromkeys(["assistant_model", "assistant_early_exit", "prompt_lookup_num_tokens"]),
    **dict.fromkeys(["dola_layers", "constraints", "force_words_ids", "custom_generate"]),
    **dict.fromkeys(["cache", "past_key_values", "cache_config", "encoder_outputs"]),
    **dict.fromkeys(["inputs_embeds", "decoder_inputs_embeds", "negative_prompt_ids"]),
}
_REFUSED = REFUSED_EVERYWHERE | {
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "return_segments": False,
    "condition_on_prev_tokens": False,
    **dict.fromkeys(["top_h", "stop_strings", "tokenizer", "watermarking_config"]),
    **dict.fromkeys(["exponential_decay_length_penalty", "position_ids", "prompt_ids"]),
    **dict.fromkeys(["no_speech_threshold", "logprob_threshold", "compression_ratio_threshold"]),
}
_EXACT_CACHES = (None, "dynamic", "static", "hybrid", "sliding_window", "hybrid_chunked")

_LEAST_COUNTS = {
    **dict.fromkeys(["max_length", "max_new_tokens", "num_beams", "num_return_sequences"], 1),
    **dict.fromkeys(["min_length", "min_new_tokens", "top_k", "no_repeat_ngram_size"], 0),
    "encoder_no_repeat_ngram_size": 0,
}
_POSITIVE = ("repetition_penalty", "encoder_repetition_penalty")
_SHARES = ("top_p", "min_p", "typical_p")


@dataclass(frozen=True)
class Settings:
    max_length: int | None = None
    max_new_tokens: int | None = None
    min_length: int = 0
    min_new_tokens: int | None = None
    max_time: float | None = None
    do_sample: bool = False
    seed: int | None = None
    temperature: float = 1.0
    top_k: int = 50
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    num_beams: int = 1
    num_return_sequences: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | str = False
    repetition_penalty: float = 1.0
    encoder_repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    encoder_no_repeat_ngram_size: int = 0
    bad_words_ids: Sequence[Sequence[int]] = ()
    sequence_bias: Any = ()
    suppress_tokens: Sequence[int] = ()
    begin_suppress_tokens: Sequence[int] = ()
    forced_bos_token_id: int | None = None
    forced_eos_token_id: Any = None
    remove_invalid_values: bool = False
    renormalize_logits: bool = False
    bos_token_id: int | None = None
    eos_token_id: Any = ()
    pad_token_id: int | None = None
    decoder_start_token_id: Any = None
    logits_processor: Sequence[Callable[..., Any]] = ()
    stopping_criteria: Sequence[Callable[..., Any]] = ()
    prefix_allowed_tokens_fn: Callable[..., Any] | None = None
    streamer: Any = None
    return_dict_in_generate: bool = False
    output_scores: bool = False
    output_logits: bool = False

    def __post_init__(self) -> None:
        def expect(name: str, holds: Callable[[Any], bool], what: str) -> None:
            value = getattr(self, name)
            if value is not None and not (isinstance(value, numbers.Real) and holds(value)):
                raise OptionError(f"{name} must be {what}, not {value!r}")

        for name, least in _LEAST_COUNTS.items():
            expect(name, _is_whole_from(least), f"a whole number from {least} up")
        for name in (*_POSITIVE, *["temperature"] * bool(self.do_sample)):
            expect(name, lambda x: x > 0, "above 0")
        for name in _SHARES:
            expect(name, lambda x: 0 <= x <= 1, "from 0 to 1")
        if not all(np.ndim(each) == 1 for each in self.bad_words_ids):
            raise OptionError("bad_words_ids must be lists of token ids")
        if self.early_stopping not in (False, True, "never"):
            raise OptionError('early_stopping must be False, True or "never"')
        if self.num_return_sequences > self.num_beams and (
            self.num_beams > 1 or not self.do_sample
        ):
            raise OptionError("num_return_sequences needs as many beams, or sampling without beams")
        if self.streamer is not None and self.num_beams > 1:
            raise OptionError("A streamer cannot follow a beam search")

    @property
    def ends(self) -> list[int]:
        return list(np.ravel(self.eos_token_id).tolist())

    @property
    def padding(self) -> int | None:
        return next(iter(self.ends), None) if self.pad_token_id is None else self.pad_token_id


def _is_whole_from(least: int) -> Callable[[Any], bool]:
    return lambda x: isinstance(x, numbers.Integral) and int(x) >= least


def refuse(setting: Callable[[str], Any], refused: Mapping[str, Any], who: str) -> None:
    for name, usual in refused.items():
        value = setting(name)
        if value is not None and not (isinstance(value, numbers.Real) and value == usual):
            raise UnsupportedError(f"{who} does not support {name}")
    if (cache := setting("cache_implementation")) not in _EXACT_CACHES:
        raise UnsupportedError(f"{who} keeps its own cache, and does not support a {cache} one")


def settings_of(given: Mapping[str, Any]) -> Settings:
    """None leaves a setting at its default, or off."""
    refuse(given.get, _REFUSED, "A loaded model's generate")
    names = {each.name for each in dataclasses.fields(Settings)}
    for name in given.keys() - {*names, *_REFUSED, *_WITHOUT_EFFECT, "cache_implementation"}:
        raise unknown("argument of generate", name, names)
    chosen = {name: x for name, x in given.items() if name in names and x is not None}
    if "top_k" in given:
        chosen.setdefault("top_k", 0)
    return Settings(**chosen)
