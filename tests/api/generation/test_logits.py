"""The logits of `feed` and `stream` against the model's own, and which models are refused."""

import copy
import functools
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import eggfuse
from eggfuse.runtime.frame import Frame
from eggfuse.runtime.generation.engine import Engine
from eggfuse.runtime.generation.text import Text
from support.language_models import ROTARY, causal_model
from support.models import assert_matches

transformers = pytest.importorskip("transformers")
trials = pytest.importorskip("eggfuse.generation.trials")


def test_greedy_tokens_are_eagers_from_one_program_that_copies_no_cache(caplog):
    model, prompt = causal_model("llama", **ROTARY), torch.randint(1, 99, (1, 7))
    generator = eggfuse.TextGenerator(model, 71, strict=True)
    want = model.generate(prompt, max_new_tokens=64, do_sample=False)
    assert list(generator.stream(prompt)) == want[0, 7:].tolist()
    assert "compiling" not in caplog.text
    buffers = generator._step._runner.executable.program.buffers
    assert {each.home.name for each in buffers if "rows0" in str(each.type)} == {"INPUT"}

    generator.reset()
    generator.feed(want[0, :40])
    with torch.no_grad():
        assert_matches(generator.feed(want[0, 40:]), model(want).logits[0, -1])
    with pytest.raises(eggfuse.InputError, match="72 tokens do not fit"):
        generator.feed([1])
    with pytest.raises(IndexError):
        next(generator.stream([99]))
    assert list(generator.stream(prompt, stop=[int(want[0, 7])])) == [want[0, 7]]


LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [1.0] * 3 + [3.0]}


def long_rope(turn, most):
    rope = LONG_ROPE | {"rope_theta": 1e4, "original_max_position_embeddings": turn}
    lengths = {"max_position_embeddings": most, "original_max_position_embeddings": turn}
    return causal_model("phi3", **ROTARY, **lengths, rope_parameters=rope)


@torch.no_grad()
def assert_gives_its_logits(logits_after, model, ends):
    ids = torch.randint(1, 99, (max(ends),)).tolist()
    for end in ends:
        want = model(torch.tensor([ids[:end]]), use_cache=False).logits[0, -1]
        torch.testing.assert_close(logits_after(ids[:end]), want, rtol=1e-4, atol=1e-4)


@torch.no_grad()
def uncompiled(model, max_length):
    found = trials.Trials(model, max_length)
    text = Text(Engine(found.decoder, found.programs))
    return lambda ids: torch.from_numpy(text.feed(ids[len(text._tokens) :])), found.decoder


@pytest.fixture
def _as_if_large(monkeypatch):
    """No long sequence is run."""
    monkeypatch.setattr(trials, "_MOST_PRODUCTS", 0)


def test_a_compiled_model_is_right_past_a_turn_and_is_left_as_it_was(caplog):
    make = functools.partial(long_rope, 9, 64)
    model = make()
    twin, config = copy.deepcopy(model), copy.deepcopy(vars(model.config))
    generator = eggfuse.TextGenerator(model, 40, strict=True)
    assert_gives_its_logits(
        lambda ids: generator.feed(ids[len(generator._tokens) :]), twin, (1, 8, 9, 10, 11, 40)
    )
    assert "compiling" not in caplog.text
    fresh = dict(make().named_modules())
    assert vars(model.config) == config
    for name, module in model.named_modules():
        assert vars(module).keys() == vars(fresh[name]).keys()
        assert all(map(torch.equal, module.buffers(), fresh[name].buffers()))


@pytest.mark.usefixtures("_as_if_large")
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("mistral", ROTARY | {"sliding_window": 20}),
        ("bloom", {}),
        ("gpt_neo", {"attention_types": [[["local"], 1]], "window_size": 8}),
        ("bart", {"decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 48}),
        (
            "llama4_text",
            ROTARY
            | {"intermediate_size_mlp": 48, "head_dim": 8, "num_local_experts": 2}
            | {"num_hidden_layers": 2, "no_rope_layers": [1, 0]}
            | {"attention_chunk_size": 20, "floor_scale": 16},
        ),
        # Its default attention leaves out the cap on scores, which its eager one applies.
        ("gemma2", ROTARY | {"head_dim": 8, "attn_logit_softcapping": 0.1}),
    ],
)
def test_the_models_own_positions_and_masks_are_used(name, settings):
    model = causal_model(name, **settings)
    assert_gives_its_logits(uncompiled(model, 64)[0], model, (5, 6, 19, 20, 21, 22, 45, 64))


@pytest.mark.usefixtures("_as_if_large")
def test_a_late_change_of_rotary_embedding_is_found_without_a_long_sequence():
    model, counts = long_rope(4096, 32768), []
    model.get_input_embeddings().register_forward_hook(lambda _, x, y: counts.append(x[0].numel()))
    found = uncompiled(model, 32768)[1]
    assert (found.length, found.turns, found.uncached) == (32768, (4097,), None)
    assert len(counts) < 80 and sum(counts) < 600


@pytest.mark.usefixtures("_as_if_large")
def test_keys_that_change_with_the_caches_length_are_computed_again():
    def scaled_when_long(_, args, kwargs):
        cache = kwargs.get("cache", kwargs.get("past_key_values"))
        x = kwargs["hidden_states"]
        length = x.shape[1] + (0 if cache is None else cache.get_seq_length())
        return args, kwargs | {"hidden_states": x * (2 if length >= 30 else 1)}

    model = causal_model("llama", **ROTARY)
    model.model.layers[0].self_attn.register_forward_pre_hook(scaled_when_long, with_kwargs=True)
    assert_gives_its_logits(uncompiled(model, 64)[0], model, (28, 29, 30, 31))


@torch.no_grad()
def test_padding_that_takes_no_position_is_not_cached():
    model = causal_model("roberta", is_decoder=True, pad_token_id=1, intermediate_size=48)
    logits_after, ids = uncompiled(model, 16)[0], [5, 1, 6, 7]
    logits_after(ids[:3])
    assert_matches(logits_after(ids), model(torch.tensor([ids])).logits[0, -1])


def shifted_by_a_token():
    model = causal_model("llama", **ROTARY)
    model.model.embed_tokens.register_forward_hook(lambda _, x, y: y + y.cumsum(1))
    return model


DYNAMIC_ROPE = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}


@pytest.mark.usefixtures("_as_if_large")
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: causal_model("mamba"), "cache of keys and values alone"),
        (lambda: causal_model("openai-gpt"), "leaves the cache empty"),
        (lambda: causal_model("llama", **ROTARY, is_causal=False, num_hidden_layers=2), "causal"),
        (shifted_by_a_token, "may keep other state"),
        (lambda: causal_model("gpt2").train(), r"Call model\.eval"),
        (
            lambda: causal_model(
                "llama", **ROTARY, max_position_embeddings=40, rope_parameters=DYNAMIC_ROPE
            ),
            "from 41 tokens on",
        ),
    ],
)
def test_a_model_that_a_cache_cannot_serve_is_refused(make, cause):
    with pytest.raises(eggfuse.UnsupportedError, match=cause):
        eggfuse.TextGenerator(make(), 64)


@pytest.fixture(scope="module")
def short():
    """It has fewer positions than `max_length`, and its last token makes everything NaN."""
    torch.manual_seed(0)
    model = causal_model("gpt2", n_positions=24, tie_word_embeddings=False)
    with torch.no_grad():
        model.get_input_embeddings().weight[98] = torch.inf
        model.lm_head.weight[98] = 0
    return model, eggfuse.TextGenerator(model, 64)


def test_a_table_of_positions_bounds_the_sequence(short):
    _, generator = short
    assert len(list(generator.stream([1, 2], stop=[]))) == 22
    with pytest.raises(eggfuse.InputError, match="25 tokens do not fit in the model's 24"):
        generator.feed([1])


@torch.no_grad()
def test_reset_forgets_nan_and_a_failed_feed_changes_nothing(short):
    model, generator = short
    generator.reset()
    assert generator.feed([5] * 10 + [98]).isnan().all()
    generator.reset()
    generator.feed([3])
    for bad, error in (([4, 99], IndexError), ("text", eggfuse.InputError)):
        with pytest.raises(error):
            generator.feed(bad)
    assert_matches(generator.feed([4]), model(torch.tensor([[3, 4]])).logits[0, -1])


def test_streams_keep_apart_when_taken_in_turn_or_by_threads(short):
    _, generator = short
    prompts = [1, 2, 3], [9, 8, 7, 6, 5], [1, 2, 3]
    alone = [list(generator.stream(each, 8)) for each in prompts]
    streams, said = [generator.stream(each, 8) for each in prompts], []
    for tokens in zip(*streams, strict=True):
        said.append(tokens)
        generator.feed([98])
    assert list(map(list, zip(*said, strict=True))) == alone
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda each: list(generator.stream(each, 8)), prompts)) == alone


@torch.no_grad()
def test_feed_follows_the_last_token_that_was_streamed(short):
    model, generator = short
    for taken in (2, 5):
        said = list(itertools.islice(generator.stream([5, 6], 5), taken))
        assert_matches(generator.feed([9]), model(torch.tensor([[5, 6, *said, 9]])).logits[0, -1])


def test_decoding_seldom_lays_out_memory_again(short, monkeypatch):
    (_, generator), lay_out, lengths = short, Frame._lay_out, []
    monkeypatch.setattr(Frame, "_lay_out", lambda frame: (lengths.append(1), lay_out(frame)))
    assert len(list(generator.stream([1], 20))) == 20 and len(lengths) <= 3


@torch.no_grad()
def test_a_model_that_changes_in_the_middle_of_a_sequence_reads_it_again():
    model = causal_model("llama", **ROTARY)
    generator, ids, layer = eggfuse.TextGenerator(model, 16), [5, 6, 7], model.model.layers[0]
    generator.feed(ids)
    for change in (
        layer.self_attn.v_proj.weight.data.neg_,
        layer.input_layernorm.weight.data.neg_,
    ):
        change()
        ids.append(8)
        want = model(torch.tensor([ids]), use_cache=False).logits[0, -1]
        torch.testing.assert_close(generator.feed([8]), want, rtol=1e-4, atol=1e-4)
