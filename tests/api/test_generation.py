"""Text generation against transformers' own."""

import pytest
import torch

import eggfuse
from support.models import assert_matches

transformers = pytest.importorskip("transformers")

SMALL = {"vocab_size": 99, "initializer_range": 0.3, "bos_token_id": 0, "eos_token_id": None}
BLOCKS = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}


def causal_model(name, **settings):
    config = transformers.AutoConfig.for_model(name, **SMALL, **BLOCKS, **settings)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.parametrize(
    ("name", "settings"),
    [("llama", {"num_key_value_heads": 2, "intermediate_size": 48}), ("gpt2", {})],
)
def test_greedy_tokens_are_eagers_from_one_program_that_copies_no_cache(name, settings, caplog):
    model, prompt = causal_model(name, **settings), torch.randint(99, (1, 7))
    generator = eggfuse.TextGenerator(model, 71, strict=True)
    want = model.generate(prompt, max_new_tokens=64, do_sample=False)
    assert list(generator.stream(prompt)) == want[0, 7:].tolist()
    assert "compiling" not in caplog.text
    buffers = generator._step._runner.executable.program.buffers
    assert {each.home.name for each in buffers if 72 in each.type.shape} == {"INPUT"}

    generator.reset()
    generator.feed(want[0, :40])
    with torch.no_grad():
        assert_matches(generator.feed(want[0, 40:]), model(want).logits[0, -1])
    with pytest.raises(eggfuse.InputError, match="72 tokens do not fit"):
        generator.feed([1])
    with pytest.raises(IndexError):
        next(generator.stream([99]))
    assert list(generator.stream(prompt, stop=[int(want[0, 7])])) == [want[0, 7]]


def test_a_sliding_window_shorter_than_the_cache_is_refused():
    model = causal_model("mistral", sliding_window=8, num_key_value_heads=2, intermediate_size=48)
    with pytest.raises(eggfuse.UnsupportedError, match="max_length must be <= 8"):
        eggfuse.TextGenerator(model, 16)
