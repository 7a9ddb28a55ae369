"""What low precision does to two tasks: ranking sentences by likeness, and predicting a text."""

import argparse
import copy
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import transformers
from scipy import stats

import eggfuse
from benchmarks import llama_cpp, method, samples, suite

PRECISIONS = ("bf16", "fp16", "int8-weights", "int4-weights", "int8")
CALIBRATED = ("int4-weights, calibrated",)
# llama.cpp's types for the blocks' matrices, and for the output layer's.
PEERS = {"Q8_0": ("Q8_0", "Q8_0"), "Q4_0": ("Q4_0", "Q4_0"), "Q4_0, Q8_0 output": ("Q4_0", "Q8_0")}
WINDOW = 512

Logits = Callable[[torch.Tensor], torch.Tensor]


def sentence_ranks() -> dict[str, float]:
    """Spearman's correlation with eager, over the cosines of all pairs of sentences."""
    tokenizer = transformers.AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    model = suite.load("minilm").model
    texts = tokenizer(list(samples.SENTENCES), padding=True, return_tensors="pt")
    rows = [
        (ids[None], mask[None])
        for ids, mask in zip(texts.input_ids, texts.attention_mask, strict=True)
    ]

    def cosines(run: torch.nn.Module) -> torch.Tensor:
        pooled = torch.cat([(run(ids, mask) * mask[..., None]).sum(1) for ids, mask in rows])
        return torch.pdist(torch.nn.functional.normalize(pooled))

    wanted = cosines(model)
    return {"float32": 1.0} | {
        each: stats.spearmanr(cosines(eggfuse.optimize(model, rows[0], precision=each)), wanted)[0]
        for each in PRECISIONS
    }


def windows(text: str, count: int) -> torch.Tensor:
    """Of tokens, as `[window, 1, token]`. Only paragraphs keep their line breaks."""
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    prose = "\n\n".join(" ".join(each.split()) for each in re.split(r"\n\s*\n", text))
    ids = tokenizer(prose, return_tensors="pt", verbose=False).input_ids[0, : count * WINDOW]
    if len(ids) < WINDOW:
        raise SystemExit(f"A text has only {len(ids)} tokens, and a window takes {WINDOW}")
    return ids[: len(ids) // WINDOW * WINDOW].view(-1, 1, WINDOW)


def as_llama_cpp_rounds(model: torch.nn.Module, blocks: str, output: str) -> Logits:
    """Only the linear layers' weights are rounded: the embeddings and all inputs stay float32."""
    model = copy.deepcopy(model)
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear):
            kind = output if name.endswith("lm_head") else blocks
            weight = llama_cpp.rounded(layer.weight.detach().numpy(), kind)
            layer.weight = torch.nn.Parameter(torch.from_numpy(weight))
    return model


def compiled(model: torch.nn.Module, name: str, calibration: torch.Tensor) -> tuple[Logits, str]:
    """For any length, but priced at a few tokens, where every narrow type pays."""
    with method.usage() as used:
        fast = eggfuse.optimize(
            model,
            (calibration[0, :, :4].clone(),),
            dynamic_shapes=(({1: torch.export.Dim("tokens", max=WINDOW)},),),
            precision=name.partition(",")[0],
            calibration=[(each,) for each in calibration] if name in CALIBRATED else None,
        )
    narrow = sum(each.precision != "float32" for each in fast.report.quantised)
    seconds, peak = fast.report.compile_seconds.get("quantise", 0), used.peak_bytes / 1e9
    return fast, f"{narrow} of {len(fast.report.quantised)}; {seconds:.0f} s; {peak:.1f} GB"


def perplexities(names: list[str], ids: torch.Tensor, seen: torch.Tensor) -> Iterator[list[str]]:
    """With the mean Kullback-Leibler divergence from float32, which chance moves far less."""
    model = suite.Output(suite.load("smollm2").model.model, "logits", "input_ids", use_cache=False)
    head, states = model.model.lm_head, [model.model.model(x).last_hidden_state[0] for x in ids]

    def surprise(logits: torch.Tensor, window: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(logits[:-1], window[0, 1:])

    plain = torch.stack(list(map(surprise, map(head, states), ids))).mean().exp()
    yield ["float32", f"{plain:.3f}", "", "", ""]
    for name in names:
        if name in PEERS:
            run, note = as_llama_cpp_rounds(model, *PEERS[name]), ""
        else:
            run, note = compiled(model, name, seen)
        surprises, divergences = [], []
        for window, state in zip(ids, states, strict=True):
            got, want = run(window)[0].log_softmax(-1), head(state).log_softmax(-1)
            surprises.append(surprise(got, window))
            divergences.append((want.exp() * (want - got)).sum(-1).mean())
        own, divergence = torch.stack(surprises).mean().exp(), torch.stack(divergences).mean()
        yield [name, f"{own:.3f}", f"{own / plain - 1:+.2%}", f"{divergence:.4f}", note]


def main() -> None:
    known = [*PRECISIONS, *CALIBRATED, *PEERS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=("ranks", "perplexity"))
    parser.add_argument("--only", nargs="+", choices=known, default=known, metavar="ROW")
    parser.add_argument("--texts", type=Path, nargs=2, metavar=("JUDGED", "CALIBRATION"))
    parser.add_argument("--windows", type=int, default=20, help=f"of {WINDOW} tokens, to judge")
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    if options.task == "ranks":
        rows = [[name, f"{rank:.4f}"] for name, rank in sentence_ranks().items()]
        print(method.markdown(["Precision", "MiniLM, rank correlation"], rows))
        return
    judged, other = map(Path.read_text, options.texts) if options.texts else samples.books()
    ids, seen = windows(judged, options.windows), windows(other, 8)
    print(f"{ids[..., 1:].numel():,} tokens are predicted; calibration sees {seen.numel():,}.\n")
    header = ["Weights", "Perplexity", "Change", "Divergence", "Narrow layers; quantising; peak"]
    print(method.markdown(header, []))
    for row in perplexities(options.only, ids, seen):
        print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
