"""Checks `TextGenerator` against transformers, and times it beside its peers and the memory limit.

Every time is of a whole call of `generate`, with nothing cached from an earlier one.
"""

import argparse
import functools
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import eggfuse
from benchmarks import method
from eggfuse.targets.cpu import Cpu, limits

_PROMPT, _STEPS, _BATCH = 34, 64, 8
_NAMES = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "t5": "google-t5/t5-small",
    "whisper": "openai/whisper-tiny",
}
_BYTES_A_WEIGHT = {"int4-weights": 0.5, "int8-weights": 1, "int8": 1, "bf16": 2, "fp16": 2}
_START = """
import sys, time
start = time.perf_counter()
import eggfuse
eggfuse.load(sys.argv[1]).generate([[5, 6]], max_new_tokens=1)
print(time.perf_counter() - start)
"""

Timer = Callable[[np.ndarray, int], float]  # of some inputs, and a count of new tokens


def qwen3() -> Any:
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
    return model


def _model(name: str) -> Any:
    if name == "qwen3":
        return qwen3().eval()
    config = transformers.AutoConfig.from_pretrained(name := _NAMES.get(name, name))
    kind: Any = transformers.AutoModelForCausalLM
    if config.is_encoder_decoder:
        is_speech = config.model_type == "whisper"
        kind = getattr(transformers, f"AutoModelFor{'SpeechSeq2Seq' if is_speech else 'Seq2SeqLM'}")
    return kind.from_pretrained(name, dtype=torch.float32)


def _inputs(model: Any, batch: int, length: int) -> np.ndarray:
    """Random, since the time of a given count of tokens does not depend on them."""
    random = np.random.default_rng(0)
    if model.config.model_type == "whisper":
        return random.uniform(-1, 1, (batch, model.config.num_mel_bins, 3000)).astype(np.float32)
    return random.integers(100, 30_000, (batch, length))


def _generate(model: Any, generator: Any, inputs: np.ndarray, count: int) -> torch.Tensor:
    given: dict[str, Any] = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False}
    if model.config.model_type == "whisper":
        given["language"] = "en"
    else:
        given["attention_mask"] = torch.ones(inputs.shape, dtype=torch.int64)
    if generator is not model:
        generator.reset()
    return generator.generate(torch.from_numpy(inputs), **given)


def _timer(generate: Callable[[np.ndarray, int], Any]) -> Timer:
    def seconds(inputs: np.ndarray, count: int) -> float:
        start = time.perf_counter()
        generate(inputs, count)
        return time.perf_counter() - start

    return seconds


def medians(contenders: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, seconds in contenders.items():
            time.sleep(method.PAUSE_SECONDS)
            times[name].append(seconds())
    return {name: statistics.median(each) for name, each in times.items()}


def _bytes_a_token(model: Any, precision: str | None) -> float:
    """The matrices that multiply, and the mean of the live cache, each read once."""
    table, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    weights = sum(x.numel() for x in model.parameters() if x is head or x is not table)
    cache = transformers.DynamicCache()
    model(torch.tensor([[0]]), past_key_values=cache)
    held = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
    return float(weights * _BYTES_A_WEIGHT.get(precision or "", 4) + held * (_PROMPT + _STEPS / 2))


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "model", nargs="?", default="smollm2", help=f"qwen3, {', '.join(_NAMES)}, or a model's name"
    )
    add("--precision", help="as for optimize; each peer gets its nearest type")
    add("--threads", type=int, default=torch.get_num_threads())
    add("--rounds", type=int, default=3)
    add("--prompts", type=int, nargs="*", default=[128, 512, 1800], help="their lengths")
    add("--llama-bench", metavar="PROGRAM", help="llama.cpp's benchmark, to time it as well")
    add("--folder", type=Path, default=Path("build/generation"), help="keeps converted models")
    return parser.parse_args()


def _llama_cpp(model: Any, folder: Path, options: argparse.Namespace) -> Callable[..., float]:
    from benchmarks import llama_cpp  # which needs the gguf package

    kind = llama_cpp.COUNTERPARTS[options.precision]
    if not (path := folder / f"{kind}.gguf").exists():
        llama_cpp.write(model, kind, path)
    return functools.partial(llama_cpp.seconds, options.llama_bench, path, options.threads)


def _rows(
    model: Any, timers: dict[str, Timer], folder: Path, options: argparse.Namespace
) -> dict[str, dict[str, Callable[[], float]]]:
    def whole(batch: int, length: int, count: int) -> dict[str, Callable[[], float]]:
        inputs = _inputs(model, batch, length)
        return {name: functools.partial(each, inputs, count) for name, each in timers.items()}

    def a_token(batch: int) -> dict[str, Callable[[], float]]:
        long, short = whole(batch, _PROMPT, _STEPS + 1), whole(batch, _PROMPT, 1)
        return {name: lambda name=name: (long[name]() - short[name]()) / _STEPS for name in long}

    if model.config.is_encoder_decoder:
        return {f"One input, {_STEPS} tokens": whole(1, _PROMPT, _STEPS)}
    rows = {f"A prompt of {length}": whole(1, length, 1) for length in options.prompts}
    rows |= {"A token": a_token(1), f"A token each for {_BATCH}": a_token(_BATCH)}
    read = _bytes_a_token(model, options.precision)
    rows["A token"]["The limit"] = lambda: (
        read / limits.measure(Cpu().machine, options.threads).bytes
    )
    if options.llama_bench:
        theirs = _llama_cpp(model, folder, options)
        for length in options.prompts:
            rows[f"A prompt of {length}"]["llama.cpp"] = functools.partial(theirs, length)
        rows["A token"]["llama.cpp"] = lambda: theirs(_PROMPT, _STEPS) / _STEPS
    return rows


@torch.no_grad()
def main() -> int:
    from benchmarks import ctranslate  # others import this module for its models alone

    options = _options()
    os.environ.setdefault("EGGFUSE_DISABLE_CACHE", "1")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(options.threads)
    model, folder = _model(options.model), options.folder / Path(options.model).name
    folder.mkdir(parents=True, exist_ok=True)
    print(method.processor(), f"on {options.threads} threads")
    with method.usage() as used:
        generator = eggfuse.TextGenerator(model, strict=True, precision=options.precision)
    stages = {stage: round(each, 1) for stage, each in generator.report.compile_seconds.items()}
    print(f"Compile: {used.seconds:.0f} s, and {used.peak_bytes / 1e9:.2f} GB more; {stages}")

    contenders = {"eggfuse": generator} | ({} if options.precision else {"Eager": model})
    calls = {name: functools.partial(_generate, model, each) for name, each in contenders.items()}
    inputs = _inputs(model, 1, _PROMPT)
    said = [each(inputs, _STEPS) for each in calls.values()]
    if kind := ctranslate.COUNTERPARTS.get(options.precision):
        calls["CTranslate2"] = ctranslate.converted(model, kind, folder / kind, options.threads)
        calls["CTranslate2"](inputs, _STEPS)
    timers = {name: _timer(each) for name, each in calls.items()}
    rows = _rows(model, timers, folder, options)
    timers["eggfuse"](inputs, 1)  # converting counts as a write, so it packs the weights again
    times = {row: medians(each, options.rounds) for row, each in rows.items()}
    names = list(dict.fromkeys(name for each in times.values() for name in each))
    cells = [
        [row, *(f"{each[name] * 1e3:.1f}" if name in each else "" for name in names)]
        for row, each in times.items()
    ]
    print(method.markdown(["ms", *names], cells))
    if not model.config.is_encoder_decoder:
        generator.save(path := folder / "generator.egf")
        command = [sys.executable, "-c", _START, path]
        start = medians({"": lambda: float(subprocess.check_output(command))}, options.rounds)
        print(f"From a file of {path.stat().st_size / 1e6:.0f} MB to a token: {start['']:.2f} s")
    if is_other := not torch.equal(said[0], said[-1]):
        print("The greedy tokens are not eager's")
    return int(is_other)


if __name__ == "__main__":
    raise SystemExit(main())
