"""An optimized module in the original's place, inside its parent."""

import inspect
import signal

import pytest
import torch
import transformers
from torch import nn, randn
from torch.export import Dim

import eggfuse
from support.models import assert_agrees


class Flagged(nn.Module):
    def forward(self, x, mask=None, doubles=False, **ignored):
        y = x.exp() * (2 if doubles else 1)
        return y if mask is None else y * mask


def test_added_keywords_are_followed(caplog):
    model, shapes = Flagged(), {"x": {0: Dim("rows", max=9)}}
    fast = eggfuse.optimize(model, randn(4, 3), {"verbose": False}, dynamic_shapes=shapes)
    assert inspect.signature(fast.forward) == inspect.signature(model.forward)
    for flags in [{}, {"return_dict": True, "mask": None}, {"verbose": False, "other": None}]:
        assert_agrees(fast, model, x=randn(7, 3), **flags)
    assert not caplog.records, "a flag that changes nothing needs no new code"
    for rows in (5, 8):
        assert_agrees(fast, model, randn(rows, 3), doubles=True)
        assert_agrees(fast, model, randn(rows, 3), mask=randn(rows, 1))
        assert_agrees(fast, model, randn(rows, 3), verbose=False)
    assert len(caplog.records) == 2
    with pytest.raises(eggfuse.InputError, match="out of range"):
        fast(randn(10, 3), doubles=True)
    with pytest.raises(eggfuse.InputError, match="also got step"):
        fast(randn(4, 3), step=3)


def test_an_optional_tensor_may_be_left_out_or_given():
    model, x, mask = Flagged(), randn(4, 3), randn(3)
    for example in (mask, None):
        fast = eggfuse.optimize(model, (x, example))
        for args, kwargs in [((x,), {}), ((x, None), {}), ((x, mask), {}), ((x,), {"mask": None})]:
            assert_agrees(fast, model, *args, **kwargs)
        with pytest.raises(eggfuse.InputError, match="x has the wrong shape"):
            fast(randn(5, 3), mask if example is None else None)
    fast = eggfuse.optimize(model, x)
    for args in [(x, mask), (x, None, True)]:
        assert_agrees(fast, model, *args)


@pytest.mark.filterwarnings("error:eggfuse leaves")
def test_a_parent_may_itself_be_compiled():
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh())
    parent = nn.Sequential(eggfuse.optimize(model[0], randn(2, 3)), nn.Tanh())
    parent.compile(backend="eggfuse")
    assert_agrees(parent, model, randn(2, 3))


@torch.no_grad()
def test_an_encoder_put_back_generates(caplog):
    sizes = {"d_model": 16, "d_ff": 16, "d_kv": 8, "num_heads": 2, "num_layers": 1}
    config = transformers.T5Config(**sizes, vocab_size=30, decoder_start_token_id=0)
    model, axes = transformers.T5ForConditionalGeneration(config).eval(), {1: Dim("length")}
    prompts = [torch.randint(2, 30, (1, n)) for n in (5, 11)]
    asked = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    wanted = [model.generate(each, **asked).logits for each in prompts]
    example = {"input_ids": prompts[0], "attention_mask": torch.ones_like(prompts[0])}
    shapes = dict.fromkeys(example, axes)
    model.encoder = eggfuse.optimize(model.encoder, (), example, dynamic_shapes=shapes, strict=True)
    for prompt, logits in zip(prompts, wanted, strict=True):
        torch.testing.assert_close(model.generate(prompt, **asked).logits, logits)
    assert model.encoder.config.d_model == 16
    assert sum(each.name == "eggfuse" for each in caplog.records) <= 1, "for a mask of None"


def test_a_missing_method_says_what_to_do():
    model = Flagged()
    model.generate = lambda: None
    fast = eggfuse.optimize(model, randn(3))
    with pytest.raises(AttributeError, match=r"model\.compile.*model\.generate.*TextGenerator"):
        fast.generate()


class Clamping(nn.Module):
    """As a Swin block drops its shift, once it finds the image no larger than its window."""

    def __init__(self):
        super().__init__()
        self.shift, self.scale = 2, nn.Parameter(randn(()))

    def forward(self, x):
        if x.shape[0] <= 4:
            self.shift = 0
        return x.roll(self.shift) * self.scale


@pytest.mark.parametrize("original_first", [False, True])
def test_a_constant_that_a_first_call_sets_needs_no_new_capture(original_first, monkeypatch):
    model, x = Clamping(), randn(4)
    fast = eggfuse.optimize(model, x)
    assert model.shift == 2
    monkeypatch.delattr(torch.export, "export")
    (model if original_first else fast)(x)
    assert model.shift == 0
    for shift in (0, 2, 0):
        model.shift = shift
        nn.init.normal_(model.scale)
        assert_agrees(fast, model, x)


SAMPLES = {"count": 0}


def test_a_signal_handler_is_not_the_models_code():
    def sample(number, frame):
        model.samples += 1
        SAMPLES["count"] += 1
        print(end="")

    class Interrupted(nn.Module):
        samples = 0

        def forward(self, x):
            signal.raise_signal(signal.SIGPROF)
            return x + 1

    model, usual = Interrupted(), signal.signal(signal.SIGPROF, sample)
    try:
        fast = eggfuse.optimize(model, randn(3))
        assert model.samples == SAMPLES["count"] > 0, "and what it did is not undone"
        assert_agrees(fast, model, randn(3))
    finally:
        signal.signal(signal.SIGPROF, usual)
