"""Checks greedy decoding against eager's, and compares its speed with eager's and with memory's."""

import argparse
import os
import resource
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

import eggfuse

_STEPS = 64


def _decode(feed: Callable[[list[int]], torch.Tensor], prompt: list[int]) -> tuple[Any, ...]:
    """The tokens, the seconds for the prompt, and the median seconds for a further token."""
    time.sleep(0.2)  # the other's threads stop spinning
    tokens, times, fed = [], [], prompt
    for _ in range(_STEPS):
        start = time.perf_counter()
        fed = [int(feed(fed).argmax())]
        times.append(time.perf_counter() - start)
        tokens += fed
    return tokens, times[0], statistics.median(times[1:])


def _seconds_to_read(size: int) -> float:
    """By the same threads, summing as many bytes as the weights have."""
    block, times = torch.ones(size // 4), []
    for _ in range(9):
        start = time.perf_counter()
        block.sum()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    name = parser.parse_args().model
    os.environ.setdefault("EGGFUSE_DISABLE_CACHE", "1")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    text = "The river rose all night, and by morning the people of the village had decided to"
    prompt = transformers.AutoTokenizer.from_pretrained(name)(text * 2)["input_ids"]
    start = time.perf_counter()
    generator = eggfuse.TextGenerator(model, 512, strict=True)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"compile: {time.perf_counter() - start:.0f} s, peak memory {peak:.2f} GiB")
    print({stage: round(seconds, 1) for stage, seconds in generator.report.compile_seconds.items()})

    cache = transformers.DynamicCache()

    def eager(ids: list[int]) -> torch.Tensor:
        logits: torch.Tensor = model(torch.tensor([ids]), past_key_values=cache).logits
        return logits[0, -1]

    want, their_prompt, their_token = _decode(eager, prompt)
    _decode(generator.feed, prompt)
    generator.reset()
    got, our_prompt, our_token = _decode(generator.feed, prompt)
    limit = _seconds_to_read(sum(each.nbytes for each in model.parameters()))
    print(f"the {_STEPS} greedy tokens {'are' if got == want else 'ARE NOT'} eager's")
    print(
        f"{len(prompt)} tokens of prompt: {our_prompt * 1e3:.0f} ms, eager {their_prompt * 1e3:.0f}"
    )
    print(f"a token: {our_token * 1e3:.1f} ms, eager {their_token * 1e3:.1f}")
    print(f"reading the weights takes {limit * 1e3:.1f} ms: {limit / our_token:.0%} of that speed")
    return int(got != want)


if __name__ == "__main__":
    raise SystemExit(main())
