"""Compiles transformers' architectures with `strict=True`, in small configurations or whole.

python -m benchmarks.architectures                  # checks each against eager
python -m benchmarks.architectures --time gpt2 t5   # and compares their times
python -m benchmarks.architectures --time --full    # five models at their published sizes
"""

import argparse
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn
from torch.utils import _pytree as pytree

import eggfuse
from benchmarks import generation, method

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


def _pretrained(name: str, kind: Any = transformers.AutoModel) -> Callable[[], Any]:
    return lambda: kind.from_pretrained(name, dtype=torch.float32)


def _detr() -> Any:
    """With random weights: the published ones are for a backbone that needs timm."""
    backbone = transformers.ResNetConfig(out_features=["stage4"])
    config = transformers.DetrConfig(backbone_config=backbone, num_labels=91)
    return transformers.DetrForObjectDetection(config)


def _tokens(length: int) -> Inputs:
    return lambda: {"input_ids": torch.randint(3, 50_000, (1, length))}


def _pixels(height: int, width: int) -> Inputs:
    return lambda: {"pixel_values": torch.randn(1, 3, height, width)}


def _thirty_seconds() -> dict[str, torch.Tensor]:
    return {"input_features": torch.randn(1, 80, 3000), "decoder_input_ids": _ids(32)[:1]}


FULL_SIZE: dict[str, tuple[Callable[[], Any], Inputs]] = {
    "whisper": (_pretrained("openai/whisper-base"), _thirty_seconds),
    "gpt2": (_pretrained("openai-community/gpt2", transformers.AutoModelForCausalLM), _tokens(128)),
    "dinov2": (_pretrained("facebook/dinov2-small"), _pixels(224, 224)),
    "detr": (_detr, _pixels(480, 640)),
    "qwen3": (generation.qwen3, _tokens(64)),
}


class Checked(NamedTuple):
    model: nn.Module
    fast: eggfuse.Optimized
    error: float  # the largest, on `inputs`, which are new to both
    inputs: dict[str, torch.Tensor]


def build(name: str, full: bool = False) -> tuple[nn.Module, Inputs]:
    torch.manual_seed(0)
    if full:
        make, inputs = FULL_SIZE[name]
        model = make()
    else:
        inputs, settings = ARCHITECTURES[name]
        config = transformers.AutoConfig.for_model(name, **settings)
        model = transformers.AutoModel.from_config(config)
    for module in model.modules():
        if hasattr(module, "config"):
            module.config.use_cache = False
    return model.eval(), inputs


@torch.no_grad()
def check(name: str, full: bool = False) -> Checked:
    model, inputs = build(name, full)
    fast = eggfuse.optimize(model, kwargs=inputs(), strict=True)
    given = inputs()
    pairs = zip(*(pytree.tree_leaves(each(**given)) for each in (fast, model)), strict=True)
    return Checked(model, fast, max(method.error(*pair) for pair in pairs), given)


@torch.no_grad()
def _times(checked: Checked, rounds: int) -> str:
    model, fast, _, inputs = checked
    calls = {"ours": lambda: fast(**inputs), "eager": lambda: model(**inputs)}
    ours, eager = method.median_seconds(calls, rounds, block_seconds=0.05).values()
    return f"{ours * 1e3:.2f} ms, eager {eager * 1e3:.2f}: {eager / ours:.2f} times its speed"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", metavar="name", help=", ".join(ARCHITECTURES))
    parser.add_argument("--time", action="store_true", help="compare the time with eager's")
    parser.add_argument("--full", action="store_true", help=f"whole: {', '.join(FULL_SIZE)}")
    parser.add_argument("--rounds", type=int, default=3, help="of timing")
    options = parser.parse_args()
    known = FULL_SIZE if options.full else ARCHITECTURES
    if unknown := set(options.names) - known.keys():
        parser.error(f"no architecture is named {', '.join(sorted(unknown))}")
    failures = 0
    for name in options.names or known:
        try:
            checked = check(name, options.full)
        except eggfuse.Error as refusal:
            failures += 1
            print(f"{name:18} FAILED: {refusal}", flush=True)
            continue
        error, report = checked.error, checked.fast.report
        failures += not error <= ERROR_LIMIT
        line = f"{name:18} {len(report.kernels):4} kernels, error {error:.1e}"
        if options.time:
            line += f", compiled in {sum(report.compile_seconds.values()):.0f} s"
            line += f", {_times(checked, options.rounds)}"
        del checked  # before the next model takes its memory
        print(line + ("" if error <= ERROR_LIMIT else " FAILED"), flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
