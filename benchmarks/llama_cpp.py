"""Times llama.cpp's decoding of a transformers model, through its `llama-bench`."""

import json
import subprocess
from pathlib import Path
from typing import Any

import gguf
import numpy as np

# The type of llama.cpp's matrices that stands beside each of eggfuse's precisions.
COUNTERPARTS = {
    None: "F32",
    "bf16": "BF16",
    "fp16": "F16",
    "int8-weights": "Q8_0",
    "int4-weights": "Q4_0",
    "int8": "Q8_0",
}
_ARCHITECTURES = {"llama": gguf.MODEL_ARCH.LLAMA, "qwen3": gguf.MODEL_ARCH.QWEN3}


def rounded(weights: np.ndarray, kind: str) -> np.ndarray:
    """What a matrix of that type holds, in float32."""
    stored = gguf.GGMLQuantizationType[kind]
    return np.asarray(gguf.quants.dequantize(gguf.quants.quantize(weights, stored), stored))


def write(model: Any, kind: str, path: Path) -> None:
    """A GGUF file of the model's weights. It has no tokenizer, which timing does not need."""
    config, architecture = model.config, _ARCHITECTURES[model.config.model_type]
    partial = path.with_suffix(".partial")
    writer = gguf.GGUFWriter(partial, gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        values = parameter.detach().numpy()
        if config.model_type == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
            # Its rotary embedding pairs neighbours, where transformers' pairs the halves of a head.
            halves = values.reshape(-1, 2, config.head_dim // 2, config.hidden_size)
            values = halves.swapaxes(1, 2).reshape(values.shape)
        stored = gguf.GGMLQuantizationType[kind if values.ndim == 2 else "F32"]
        theirs = names.get_name(name, try_suffixes=(".weight", ".bias"))
        writer.add_tensor(theirs, gguf.quants.quantize(values, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    partial.replace(path)


def seconds(program: str, path: Path, threads: int, prompt: int, steps: int = 0) -> float:
    """For a prompt, or for `steps` tokens after it, with its usual float16 key-value cache."""
    work = {"-p": 0, "-d": prompt, "-n": steps} if steps else {"-p": prompt, "-n": 0}
    options = {"-m": path, "-t": threads, "-r": 1, "-o": "json", **work}
    command = [program, *(str(part) for pair in options.items() for part in pair)]
    (result,) = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    return float(result["samples_ns"][0] / 1e9)
