"""Builds transformers' generating architectures small, and compares `generate` with their own.

The text runs past the model's window and its trained length, which are made short.

python -m benchmarks.decoders                 # all of them, in about half an hour
python -m benchmarks.decoders llama t5        # some
python -m benchmarks.decoders --uncompiled    # with PyTorch taking the steps, in minutes
"""

import argparse
import collections
import inspect
import multiprocessing
import sys
import warnings
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

import eggfuse
from benchmarks import method
from eggfuse.generation import stand_in
from eggfuse.generation.trials import Trials
from eggfuse.runtime.generation.engine import Engine

KINDS = {
    "causal": (modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, transformers.AutoModelForCausalLM),
    "seq2seq": (
        modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
        transformers.AutoModelForSeq2SeqLM,
    ),
}
_TRAINED, _PROMPT, _MOST_PARAMETERS, _SECONDS = 24, 7, 20e6, 240
# A config takes the value of the first of these that ends one of its fields' names.
_SMALL = {
    ("vocab_size", "vocab_size_per_layer_input"): 128,
    ("sliding_window", "window_size", "attention_chunk_size", "local_radius"): 8,
    ("max_position_embeddings", "n_positions", "max_seq_len"): _TRAINED,
    ("kv_shared_layers", "nextn_predict_layers"): 0,
    ("key_value_heads", "kv_heads", "layers", "n_layer", "per_tok", "top_k", "moe_topk"): 2,
    ("n_group", "topk_group", "shared_experts", "first_k_dense_replace"): 1,
    ("heads", "n_head", "experts"): 4,
    ("head_dim", "d_kv", "rotary_dim", "kv_channels", "lora_rank", "per_layer_input"): 8,
    ("intermediate_size", "ffn_dim", "ffn_hidden_size", "d_ff", "dff", "intermediate_size_mlp"): 48,
    ("hidden_size", "d_model", "n_embd", "embedding_size", "embed_proj_dim"): 32,
    ("initializer_range", "init_std"): 0.3,
}


def _shrunk(kind: Any) -> Any:
    usual, settings = kind(), dict[str, Any]()
    for name in inspect.signature(kind.__init__).parameters:
        value = getattr(usual, name, None)
        small = next((x for ends, x in _SMALL.items() if name.endswith(ends)), None)
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = _shrunk(type(value))
        elif type(value) in (int, float) and value and small is not None:
            settings[name] = small
        elif name.startswith(("pad_", "bos_", "eos_", "decoder_start_")) and name.endswith("_id"):
            settings[name] = 1 + ("pad" not in name) + ("eos" in name)
        elif name == "head_dim" and value is None:
            settings[name] = 8
        elif name == "is_decoder" and not usual.is_encoder_decoder:
            settings[name] = True
    if "kv_lora_rank" in settings and "num_key_value_heads" in settings:
        settings["num_key_value_heads"] = 4  # latent attention makes keys for every head
    kinds = list(dict.fromkeys(vars(usual).get("layer_types") or ()))
    if len(kinds) == 2:
        settings["layer_types"] = kinds
    return kind(**settings)


def _built(kind: str, name: str) -> Any:
    config, auto = _shrunk(transformers.CONFIG_MAPPING[name]), KINDS[kind][1]
    with torch.device("meta"):
        if auto.from_config(config).num_parameters() > _MOST_PARAMETERS:
            raise ValueError("it stays large")
    torch.manual_seed(0)
    return auto.from_config(config, dtype=torch.float32).eval()


def _calls(model: Any) -> list[dict[str, Any]]:
    ids = torch.randint(4, 100, (3, _PROMPT))
    mask = (torch.arange(_PROMPT) < torch.tensor([[_PROMPT], [3], [5]])).long()
    mask = mask if model.config.is_encoder_decoder else mask.flip(1)
    usual = {"return_dict_in_generate": True, "output_logits": True, "do_sample": False}
    usual |= {"eos_token_id": None, "pad_token_id": 1, "forced_eos_token_id": None}
    usual |= {"max_new_tokens": None}
    usual |= {"decoder_start_token_id": 2} if model.config.is_encoder_decoder else {}
    batch = usual | {"input_ids": ids, "attention_mask": mask}
    return [
        batch | {"max_length": _TRAINED - 2},
        batch | {"max_length": _PROMPT + 4, "num_beams": 2},
        usual | {"input_ids": ids[:1], "max_length": _TRAINED + 8},
    ]


@torch.no_grad()
def outcome(kind: str, name: str, is_compiled: bool) -> tuple[str, str]:
    """Its status, and the reason."""
    try:
        model, wanted = _built(kind, name), []
        for number, call in enumerate(_calls(model)):
            try:
                wanted.append((call, model.generate(**call)))
            except (IndexError, RuntimeError, ValueError):
                if not number:  # the others may be past a table of positions
                    raise
    except Exception as error:
        return "not built", repr(error)
    try:
        generate = eggfuse.TextGenerator(model, 64).generate if is_compiled else _uncompiled(model)
        for call, want in wanted:
            got = generate(**call)
            if not torch.equal(got.sequences, want.sequences):
                return "WRONG", f"other tokens, at max_length={call['max_length']}"
            if (error := method.error(torch.stack(got.logits), torch.stack(want.logits))) > 1e-3:
                return "WRONG", f"logits differ by {error:.1e}, at max_length={call['max_length']}"
    except (eggfuse.UnsupportedError, eggfuse.InputError) as error:
        return "refused", str(error)
    except Exception as error:
        return "FAILED", repr(error)
    return "right", ""


def _uncompiled(model: Any) -> Any:
    found = Trials(model, 64)
    if found.decoder.refusal:
        raise eggfuse.UnsupportedError(found.decoder.refusal)
    engine = Engine(found.decoder, found.programs)
    return lambda **given: stand_in.generate(model, engine, (), given, None)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", help="model types, as in a config")
    parser.add_argument("--uncompiled", action="store_true")
    options, counts = parser.parse_args(), collections.Counter[tuple[str, str]]()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    for kind, (names, _) in KINDS.items():
        for name in (each for each in names if each in (options.names or names)):
            with multiprocessing.get_context("fork").Pool(1) as pool:
                running = pool.apply_async(outcome, (kind, name, not options.uncompiled))
                try:
                    status, reason = running.get(_SECONDS)
                except multiprocessing.TimeoutError:
                    status, reason = "FAILED", f"no answer in {_SECONDS} s"
            counts[kind, status] += 1
            print(f"{kind} {name}: {status} {reason[:240]}", flush=True)
    statuses = ["right", "refused", "WRONG", "FAILED", "not built"]
    rows = [[kind, *(str(counts[kind, each]) for each in statuses)] for kind in KINDS]
    print(method.markdown(["", *statuses], rows))
    return int(any(status.isupper() and n for (_, status), n in counts.items()))


if __name__ == "__main__":
    sys.exit(main())
