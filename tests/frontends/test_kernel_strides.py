"""Capture sees the strides of PyTorch's real kernels, where its stand-ins would have others."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import eggfuse
from benchmarks.strides import ON_IMAGES, differences, in_every_layout
from eggfuse.frontends.torch.capture import capture, strides


def image(*shape):
    values = torch.randn(shape or (2, 4, 6, 6), generator=torch.Generator().manual_seed(0))
    return values.contiguous(memory_format=torch.channels_last)


def zero_a_copy(x):
    rolled = x.roll(1, 2)
    rolled.contiguous().zero_()
    return rolled, F.logsigmoid(x).view(2, -1)


def assert_same(got, want):
    torch.testing.assert_close(got, want, check_stride=True)


def traced_result(function, *args):
    return capture(function, args, {}).program.graph.output_node().args[0][0].meta["val"]


@pytest.mark.parametrize("name", ["roll", "shuffles", "pad", "activations"])
def test_every_layout(name):
    calls = list(in_every_layout(ON_IMAGES[name], (image(),), {}))
    assert differences(calls) == [None] * 6


def test_views_and_copies_follow_the_real_strides():
    assert_same(eggfuse.optimize(zero_a_copy, (image(),))(image()), zero_a_copy(image()))


def test_the_backend():
    def function(x):
        return F.channel_shuffle(x.roll(1, 2), 2)

    fast = torch.compile(function, backend="eggfuse", options={"strict": True})
    assert_same(fast(image()), function(image()))


def test_sizes_stay_dynamic():
    shapes = ({2: Dim("height", min=2), 3: Dim("width", min=2)},)
    fast = eggfuse.optimize(zero_a_copy, (image(2, 4, 12, 10),), dynamic_shapes=shapes)
    assert_same(fast(image(2, 4, 5, 33)), zero_a_copy(image(2, 4, 5, 33)))


def test_arguments_that_suit_no_smaller_size():
    def function(x):
        return F.channel_shuffle(x, 3)

    x = image(2, 12, 10, 10)
    assert traced_result(function, x).stride() == function(x).stride()


def test_nothing_is_drawn():
    def function(x):
        return torch.normal(x, 1.0), torch.rand_like(x), F.dropout(x), F.rrelu(x, training=True)

    before = torch.get_rng_state()
    traced = traced_result(function, image())
    assert torch.equal(torch.get_rng_state(), before)
    assert traced.stride() == function(image())[0].stride()


def test_a_custom_operator_is_not_run():
    calls = []

    @torch.library.custom_op("kernel_strides::counted", mutates_args=())
    def counted(x: torch.Tensor) -> torch.Tensor:
        calls.append(x)
        return x + 1

    counted.register_fake(torch.empty_like)
    capture(lambda x: torch.ops.kernel_strides.counted(x), (image(),), {})
    assert not calls


def test_attention_gets_small_runs_and_no_copies(monkeypatch):
    def function(x):
        heads = x.sin().transpose(1, 2)
        return F.scaled_dot_product_attention(heads, heads, heads), F.layer_norm(heads, (32,))

    shrunk, usual = [], strides._real_layouts
    monkeypatch.setattr(strides, "_real_layouts", lambda *x: shrunk.append(x[-1]) or usual(*x))
    graph = capture(function, (torch.ones(2, 100, 4, 32),), {}).program.graph
    assert shrunk == [{100, 32}] * 2
    assert not graph.find_nodes(op="call_function", target=torch.ops.aten.clone.default)
