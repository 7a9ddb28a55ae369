"""Compiles small configurations of transformers' architectures with `strict=True`.

python -m benchmarks.architectures                  # checks each against eager
python -m benchmarks.architectures --time gpt2 t5   # and compares their times
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn
from torch.utils import _pytree as pytree

import eggfuse

Inputs = Callable[[], dict[str, torch.Tensor]]

ERROR_LIMIT = 1e-4  # of each result's largest element


class Architecture(NamedTuple):
    inputs: Inputs
    settings: dict[str, Any]


def _ids(length: int = 24) -> torch.Tensor:
    return torch.randint(3, 100, (2, length))


def _text() -> dict[str, torch.Tensor]:
    mask = torch.ones(2, 24, dtype=torch.int64)
    mask[1, int(torch.randint(12, 24, ())) :] = 0
    return {"input_ids": _ids(), "attention_mask": mask}


def _text_pair() -> dict[str, torch.Tensor]:
    return {**_text(), "decoder_input_ids": _ids(9)}


def _image() -> dict[str, torch.Tensor]:
    return {"pixel_values": torch.randn(2, 3, 64, 64)}


def _waveform() -> dict[str, torch.Tensor]:
    return {"input_values": torch.randn(2, 2000)}


def _mel() -> dict[str, torch.Tensor]:
    return {"input_features": torch.randn(2, 80, 60), "decoder_input_ids": _ids(9)}


_BLOCKS = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
_WORDS = {"vocab_size": 100, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_ENCODER = _BLOCKS | _WORDS
_DECODER = _ENCODER | {"num_key_value_heads": 2, "head_dim": 16}
_PAIR = {"d_model": 64, "decoder_start_token_id": 1} | {
    f"{half}_{name}": value
    for half in ("encoder", "decoder")
    for name, value in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 128))
}
_PATCHES = _BLOCKS | {"image_size": 64, "patch_size": 16}
_STAGES = {"depths": [1, 1, 1, 1], "hidden_sizes": [16, 32, 48, 64]}
_RESNET = _STAGES | {"embedding_size": 16}
_SPEECH = _BLOCKS | {"conv_dim": (32,) * 3, "conv_stride": (5, 2, 2), "conv_kernel": (10, 3, 3)}

ARCHITECTURES = {
    "bert": Architecture(_text, _ENCODER),
    "roberta": Architecture(_text, _ENCODER),
    "albert": Architecture(_text, _ENCODER),
    "distilbert": Architecture(_text, _WORDS | {"dim": 64, "n_layers": 2, "n_heads": 4}),
    "deberta-v2": Architecture(
        _text, _ENCODER | {"relative_attention": True, "pos_att_type": ["c2p", "p2c"]}
    ),
    "mpnet": Architecture(_text, _ENCODER),
    "modernbert": Architecture(_text, _ENCODER | {"cls_token_id": 1, "sep_token_id": 2}),
    "gpt2": Architecture(_text, _WORDS | {"n_embd": 64, "n_layer": 2, "n_head": 4}),
    "gpt_neox": Architecture(_text, _ENCODER),
    "opt": Architecture(_text, _ENCODER | {"ffn_dim": 128}),
    "bloom": Architecture(_text, _WORDS | {"hidden_size": 64, "n_layer": 2, "n_head": 4}),
    "llama": Architecture(_text, _DECODER),
    "mistral": Architecture(_text, _DECODER | {"sliding_window": 8}),
    "qwen3": Architecture(_text, _DECODER),
    "gemma2": Architecture(_text, _DECODER),
    "phi": Architecture(_text, _ENCODER),
    "t5": Architecture(_text_pair, _WORDS | {"d_model": 64, "d_ff": 128, "num_layers": 2}),
    "bart": Architecture(_text_pair, _WORDS | _PAIR),
    "marian": Architecture(_text_pair, _WORDS | _PAIR),
    "whisper": Architecture(_mel, _WORDS | _PAIR | {"max_source_positions": 30}),
    "wav2vec2": Architecture(_waveform, _SPEECH),
    "hubert": Architecture(_waveform, _SPEECH),
    "vit": Architecture(_image, _PATCHES),
    "dinov2": Architecture(_image, _PATCHES | {"image_size": 96}),
    "clip_vision_model": Architecture(_image, _PATCHES),
    "swin": Architecture(
        _image, {"embed_dim": 16, "depths": [2, 2], "num_heads": [2, 4], "window_size": 4}
    ),
    "segformer": Architecture(_image, _STAGES | {"num_attention_heads": [1, 2, 3, 4]}),
    "resnet": Architecture(_image, _RESNET),
    "convnext": Architecture(_image, _STAGES),
    "mobilenet_v2": Architecture(_image, {"depth_multiplier": 0.35, "initializer_range": 0.2}),
    "detr": Architecture(
        _image,
        _PAIR
        | {
            "num_queries": 10,
            "backbone_config": transformers.ResNetConfig(**_RESNET, out_features=["stage4"]),
        },
    ),
}


def build(name: str) -> nn.Module:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **ARCHITECTURES[name].settings)
    config.use_cache = False
    model: nn.Module = transformers.AutoModel.from_config(config)
    return model.eval()


@torch.no_grad()
def check(name: str) -> tuple[nn.Module, eggfuse.Optimized, float]:
    """The model, its compiled form, and their largest difference on inputs new to both."""
    model, inputs = build(name), ARCHITECTURES[name].inputs
    fast = eggfuse.optimize(model, kwargs=inputs(), strict=True)
    given = inputs()
    pairs = zip(*(pytree.tree_leaves(each(**given)) for each in (fast, model)), strict=True)
    errors = [(got - want).abs().max() / want.abs().max() for got, want in pairs]
    return model, fast, float(torch.stack(errors).max())


@torch.no_grad()
def _seconds(model: nn.Module, inputs: dict[str, torch.Tensor]) -> float:
    time.sleep(0.1)  # the other's threads stop spinning
    times = []
    for _ in range(30):
        start = time.perf_counter()
        model(**inputs)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", metavar="name", help=", ".join(ARCHITECTURES))
    parser.add_argument("--time", action="store_true", help="compare the time with eager's")
    options = parser.parse_args()
    if unknown := set(options.names) - ARCHITECTURES.keys():
        parser.error(f"no architecture is named {', '.join(sorted(unknown))}")
    failures = 0
    for name in options.names or ARCHITECTURES:
        try:
            model, fast, error = check(name)
        except eggfuse.Error as refusal:
            failures += 1
            print(f"{name:18} FAILED: {refusal}", flush=True)
            continue
        failures += not error <= ERROR_LIMIT
        line = f"{name:18} {len(fast.report.kernels):4} kernels, error {error:.1e}"
        if options.time:
            inputs = ARCHITECTURES[name].inputs()
            line += f", {_seconds(model, inputs) / _seconds(fast, inputs):.1f} times eager's speed"
        print(line + ("" if error <= ERROR_LIMIT else " FAILED"), flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
