"""Checks greedy decoding against eager's, and times it beside eager, llama.cpp and memory."""

import argparse
import inspect
import os
import resource
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

import eggfuse
from benchmarks import method, samples
from eggfuse.targets.cpu import Cpu, limits

_STEPS = 64
_TEXT = "The river rose all night, and by morning the people of the village had decided to"
_BYTES_A_WEIGHT = {"int8-weights": 1, "int8": 1, "bf16": 2, "fp16": 2}


class _Decoded(NamedTuple):
    tokens: list[int]
    logits: torch.Tensor
    prompt_seconds: float
    token_seconds: float  # the mean, as llama.cpp gives


def _pretrained(name: str) -> tuple[Any, list[int]]:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model, transformers.AutoTokenizer.from_pretrained(name)(_TEXT * 2)["input_ids"]


def qwen3() -> tuple[Any, list[int]]:
    """Qwen3-0.6B's configuration, with random weights."""
    config = transformers.Qwen3Config(
        hidden_size=1024,
        intermediate_size=3072,
        num_hidden_layers=28,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=128,
        tie_word_embeddings=True,
        rope_theta=1e6,
    )
    torch.manual_seed(0)
    with torch.device("meta"):  # the usual start draws every weight twice, and slowly
        model = transformers.Qwen3ForCausalLM(config)
    model.to_empty(device="cpu").tie_weights()
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    for weight in model.requires_grad_(False).parameters():
        weight.uniform_(-0.05, 0.05) if weight.ndim == 2 else weight.uniform_(0.5, 1.5)
    return model, torch.randint(config.vocab_size, (34,)).tolist()


_MODELS = {"smollm2": lambda: _pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"), "qwen3": qwen3}


def _decode(
    feed: Callable[[list[int]], torch.Tensor], prompt: list[int], follow: list[int] | None = None
) -> _Decoded:
    """Each token that is fed is the last one picked, unless there are others to `follow`."""
    time.sleep(method.PAUSE_SECONDS)
    tokens, logits, times, fed = [], [], [], prompt
    for step in range(_STEPS):
        start = time.perf_counter()
        logits.append(feed(fed))
        times.append(time.perf_counter() - start)
        tokens.append(int(logits[-1].argmax()))
        fed = [(follow or tokens)[step]]
    return _Decoded(tokens, torch.stack(logits), times[0], statistics.mean(times[1:]))


def _bytes_a_token(model: Any, cache: Any, prompt: int, precision: str | None) -> float:
    """The matrices that multiply, and the mean of the live cache, each read once."""
    table, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    weights = sum(x.numel() for x in model.parameters() if x is head or x is not table)
    held = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
    live = held / cache.get_seq_length() * (prompt + _STEPS / 2)
    return float(weights * _BYTES_A_WEIGHT.get(precision or "", 4) + live)


def _llama_cpp(model: Any, prompt: int, options: argparse.Namespace) -> tuple[str, float]:
    from benchmarks import llama_cpp  # which needs the gguf package

    kind = llama_cpp.COUNTERPARTS.get(options.precision, "F32")
    path = options.gguf_folder / f"{Path(options.model).name}-{kind}.gguf"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        llama_cpp.write(model, kind, path)
    seconds = llama_cpp.token_seconds(options.llama_bench, path, prompt, _STEPS, options.threads)
    return f"llama.cpp, {kind}", seconds


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", nargs="?", default="smollm2", help="smollm2, qwen3, or a pretrained model's name")
    add("--precision", help="as for optimize; llama.cpp gets its nearest type")
    add("--threads", type=int, default=torch.get_num_threads())
    add("--llama-bench", metavar="PROGRAM", help="llama.cpp's benchmark, to time it as well")
    add("--gguf-folder", type=Path, default=Path("build/gguf"), help="keeps llama.cpp's files")
    return parser.parse_args()


@torch.no_grad()
def main() -> int:
    options = _options()
    os.environ.setdefault("EGGFUSE_DISABLE_CACHE", "1")
    torch.set_num_threads(options.threads)
    model, prompt = _MODELS.get(options.model, lambda: _pretrained(options.model))()
    start = time.perf_counter()
    generator = eggfuse.TextGenerator(model.eval(), 512, strict=True, precision=options.precision)
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    weights = sum(each.nbytes for each in model.parameters())
    print(method.processor(), f"on {options.threads} threads")
    print(f"Compile: {seconds:.0f} s, and a peak of {peak * 1024 / 1e9:.2f} GB in the process,")
    print(f"  where twice the weights and 1 GB is {2 * weights / 1e9 + 1:.2f} GB")
    print(" ", {stage: round(each, 1) for stage, each in generator.report.compile_seconds.items()})

    cache = transformers.DynamicCache()
    keyword = (
        "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    )
    want = _decode(lambda ids: model(torch.tensor([ids]), **{keyword: cache}).logits[0, -1], prompt)
    wide = eggfuse.TextGenerator(model, 512, strict=True) if options.precision else None
    runs, bandwidths, rivals = [], [], defaultdict(list)
    for _ in range(3):
        if wide:
            wide.reset()
            rivals["eggfuse, float32"].append(_decode(wide.feed, prompt, want.tokens).token_seconds)
        if options.llama_bench:
            name, seconds = _llama_cpp(model, len(prompt), options)
            rivals[name].append(seconds)
        generator.reset()
        # Fed eager's tokens, it picks them all exactly when its own greedy decoding would.
        runs.append(_decode(generator.feed, prompt, want.tokens))
        bandwidths.append(limits.measure(Cpu().machine, options.threads).bytes)
    got = sorted(runs, key=lambda run: run.token_seconds)[1]
    same = sum(a == b for a, b in zip(got.tokens, want.tokens, strict=True))
    print(f"Greedy tokens: {same} of {_STEPS} are eager's ({len(set(want.tokens))} distinct);")
    print(f"  the logits are within {method.error(got.logits, want.logits):.1e} of the largest,")
    print(f"  and their similarity is {samples.similarity(got.logits, want.logits):.4f}")
    ours, theirs = (f"{each.prompt_seconds * 1e3:.0f} ms" for each in (got, want))
    print(f"A prompt of {len(prompt)} tokens: {ours}; eager, {theirs}\n")

    bandwidth = statistics.median(bandwidths)
    limit = _bytes_a_token(model, cache, len(prompt), options.precision) / bandwidth
    times = [(f"The limit, at {bandwidth / 1e9:.1f} GB/s", limit), ("eggfuse", got.token_seconds)]
    times.append(("Eager, float32", want.token_seconds))
    times += [(name, statistics.median(each)) for name, each in rivals.items()]
    rows = [[name, f"{each * 1e3:.1f}", f"{limit / each:.0%}"] for name, each in times]
    print(method.markdown(["", "A token, ms", "Of the limit's speed"], rows))
    return int(same < _STEPS and options.precision is None)


if __name__ == "__main__":
    raise SystemExit(main())
