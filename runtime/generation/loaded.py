"""A saved `TextGenerator`."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from eggfuse.runtime.errors import InputError, OptionError
from eggfuse.runtime.generation import speech
from eggfuse.runtime.generation.decoder import Decoder
from eggfuse.runtime.generation.draws import Draws
from eggfuse.runtime.generation.engine import Engine
from eggfuse.runtime.generation.rows import batch_of, check_mask, sources_of
from eggfuse.runtime.generation.search import Prompts, Search
from eggfuse.runtime.generation.settings import Settings, settings_of
from eggfuse.runtime.generation.steps import Programs
from eggfuse.runtime.generation.text import Text
from eggfuse.runtime.types import Array


class LoadedGenerator(Text):
    """As a `TextGenerator`, on NumPy arrays. `generation_config` is a dict, and may be changed."""

    def __init__(self, decoder: Decoder, programs: Programs, target: str, seed: int | None) -> None:
        super().__init__(Engine(decoder, programs))
        self.target = target
        self.generation_config: dict[str, Any] = json.loads(decoder.settings)
        self._seeds = np.random.default_rng(seed)

    def generate(
        self, inputs: Any = None, generation_config: Mapping[str, Any] | None = None, **given: Any
    ) -> Any:
        """Takes the arguments of transformers' `generate`, and returns its tokens."""
        self._refuse_to_generate()
        if to_dict := getattr(generation_config, "to_dict", None):
            generation_config = to_dict()
        if not isinstance(generation_config, Mapping | None):
            raise OptionError("generation_config must be a dict or a GenerationConfig")
        decoder, own = self._engine.decoder, dict(self.generation_config)
        name = decoder.encoder.name if decoder.encoder else "input_ids"
        if (named := given.pop(name, None)) is not None and inputs is not None:
            raise InputError(f"generate got both inputs and {name}")
        inputs = named if inputs is None else inputs
        mask = None if (mask := given.pop("attention_mask", None)) is None else np.asarray(mask)
        if is_speech := speech.LANGUAGES in own:
            own.pop("temperature", None)
        given = own | {k: x for k, x in (generation_config or {}).items() if x is not None} | given
        if given.get("seed") is None:
            given["seed"] = int(self._seeds.integers(1 << 63))
        with self._engine.session() as logits:
            if is_speech:
                task = speech.take_speech(given)
                features = np.asarray(inputs)
                return speech.transcribe(decoder, logits, features, mask, settings_of(given), task)
            names = ("decoder_input_ids", "decoder_attention_mask") * bool(decoder.encoder)
            started = [given.pop(each, None) for each in names]
            settings = settings_of(given)
            prompts = (
                _for_a_decoder(decoder, np.asarray(inputs), mask, settings, *started)
                if decoder.encoder
                else _for_a_text(inputs, mask, settings)
            )
            found = Search(decoder, logits, prompts, settings, Draws(settings.seed)).run()
        return found if settings.return_dict_in_generate else found.sequences

    def __repr__(self) -> str:
        return f"A text generator for {self.target}, of up to {self._engine.decoder.length} tokens"

    def _stop(self) -> Any:
        return self.generation_config.get("eos_token_id")


def _for_a_text(inputs: Any, mask: Array | None, settings: Settings) -> Prompts:
    if inputs is None and settings.bos_token_id is None:
        raise InputError("generate needs input_ids, since the model has no bos_token_id")
    ids = batch_of("input_ids", [[settings.bos_token_id]] if inputs is None else inputs)
    if mask is None and settings.padding is not None and settings.padding not in settings.ends:
        mask = ids != settings.padding
    check_mask(mask, ids)
    return Prompts(ids, None if mask is None or mask.all() else mask, inputs=ids)


def _for_a_decoder(
    decoder: Decoder,
    inputs: Array,
    mask: Array | None,
    settings: Settings,
    begun: Any = None,
    begun_mask: Any = None,
) -> Prompts:
    sources = sources_of(decoder, inputs, mask)
    start = settings.decoder_start_token_id
    if (start := settings.bos_token_id if start is None else start) is None:
        raise OptionError("generate needs decoder_start_token_id or bos_token_id")
    ids = np.broadcast_to(np.asarray(start, np.int64), len(sources))[:, None]
    own_mask = None if begun_mask is None else np.asarray(begun_mask)
    if begun is not None:
        if len(begun := batch_of("decoder_input_ids", begun)) != len(sources):
            raise InputError(f"There are {len(begun)} decoder_input_ids for {len(sources)} inputs")
        lacks_start = (begun[:, :1] != ids).all()
        if lacks_start and own_mask is not None:
            own_mask = np.pad(own_mask, ((0, 0), (1, 0)), constant_values=1)
        ids = np.hstack([ids, begun]) if lacks_start else begun
    return Prompts(ids, own_mask, sources, inputs if inputs.dtype.kind in "iu" else None)
