"""Converts a transformers model for CTranslate2, and calls it on token ids."""

import copy
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import ctranslate2
import numpy as np
import transformers

# The type that stands beside each of eggfuse's precisions. It has no others for x86-64.
COUNTERPARTS = {None: "float32", "int8-weights": "int8", "int8": "int8"}

Generate = Callable[[np.ndarray, int], Any]  # takes a batch of inputs, and a count of new tokens


def converted(model: Any, kind: str, folder: Path, threads: int) -> Generate:
    is_speech, is_text = model.config.model_type == "whisper", not model.config.is_encoder_decoder
    if is_text:  # its weights may be random, and timing needs no words
        names = {f"t{number}": number for number in range(model.config.vocab_size)}
        special = dict.fromkeys(["bos_token", "eos_token", "unk_token"], "t0")
        tokenizer: Any = SimpleNamespace(get_vocab=lambda: names, **special)
        tokenizer.convert_ids_to_tokens = lambda ids: [f"t{number}" for number in ids]
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(model.name_or_path)
    if not (folder / "model.bin").exists():
        model.config.save_pretrained(folder.with_name("config"))
        converter = ctranslate2.converters.TransformersConverter(str(folder.with_name("config")))
        converter.load_model = lambda *args, **kwargs: copy.deepcopy(model)  # which it takes apart
        converter.load_tokenizer = lambda *args, **kwargs: tokenizer
        converter.convert(str(folder), quantization=kind, force=True)
    runtime = ctranslate2.Generator if is_text else ctranslate2.Translator
    runtime = ctranslate2.models.Whisper if is_speech else runtime
    loaded = runtime(str(folder), compute_type=kind, intra_threads=threads)

    def generate(inputs: np.ndarray, count: int) -> Any:
        if is_speech:
            names = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
            features, end = ctranslate2.StorageView.from_array(inputs), tokenizer.eos_token_id
            # It generates half of max_length at most.
            limits = {"max_length": 2 * count, "suppress_tokens": [-1, end], "beam_size": 1}
            found = loaded.generate(features, [names] * len(inputs), **limits)[0].sequences_ids[0]
        elif is_text:
            rows = list(map(tokenizer.convert_ids_to_tokens, inputs.tolist()))
            limits = {"max_length": count, "min_length": count, "include_prompt_in_result": False}
            found = loaded.generate_batch(rows, **limits)[0].sequences_ids[0]
        else:
            rows = list(map(tokenizer.convert_ids_to_tokens, inputs.tolist()))
            limits = {"max_decoding_length": count, "min_decoding_length": count, "beam_size": 1}
            found = loaded.translate_batch(rows, **limits)[0].hypotheses[0]
        assert len(found) == count, f"CTranslate2 made {len(found)} tokens of {count}"

    return generate
