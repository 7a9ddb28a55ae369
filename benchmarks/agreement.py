"""What low precision does to two tasks: ranking sentences by likeness, and predicting a text."""

import argparse
from pathlib import Path

import torch
import transformers
from scipy import stats

import eggfuse
from benchmarks import method, samples, suite

PRECISIONS = ("bf16", "fp16", "int8-weights", "int8")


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


def perplexities(text: str) -> dict[str, float]:
    """Token by token, as in generation."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[0]
    model = suite.load("smollm2").model.model

    def perplexity(logits: torch.Tensor) -> float:
        return float(torch.nn.functional.cross_entropy(logits, ids[1:]).exp())

    found = {"float32": perplexity(model(ids[None, :-1]).logits[0])}
    for precision in PRECISIONS:
        generator = eggfuse.TextGenerator(model, max(len(ids), 256), precision=precision)
        found[precision] = perplexity(torch.stack([generator.feed(x[None]) for x in ids[:-1]]))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="by default, The Zen of Python")
    path = parser.parse_args().text
    torch.set_grad_enabled(False)
    ranks = sentence_ranks()
    surprise = perplexities(path.read_text() if path else samples.public_domain_text())
    rows = [[name, f"{ranks[name]:.4f}", f"{surprise[name]:.3f}"] for name in ranks]
    print(method.markdown(["Precision", "MiniLM, rank correlation", "SmolLM2, perplexity"], rows))


if __name__ == "__main__":
    main()
