"""Kernels over more data than the caches hold, and results that reuse memory."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import eggfuse
from eggfuse.frontends.torch.recycling import LARGE_BYTES
from eggfuse.lower.machine import Technique
from support.machines import reshaped
from support.models import assert_matches, checked, residual_block

TINY_L3 = reshaped(l3_bytes=4096)


@pytest.mark.parametrize("width", [64, 67, 1000])
@pytest.mark.parametrize(
    "function",
    [lambda x: x * 2 + 1, lambda x: x.softmax(-1), lambda x: F.layer_norm(x, x.shape[-1:])],
)
def test_results_that_bypass_the_cache(function, width):
    checked(function, torch.randn(33, width), target=TINY_L3)


def test_a_misaligned_input_is_overwritten():
    fast = eggfuse.optimize(
        lambda x, y: x.copy_(y * 2), (torch.zeros(4096), torch.zeros(4096)), target=TINY_L3
    )
    x, y = torch.zeros(4097)[1:], torch.randn(4096)
    fast(x, y)
    assert torch.equal(x, y * 2)


def test_a_softmax_computes_each_power_once():
    (kernel,) = checked(lambda x: x.softmax(-1), torch.randn(9, 77)).report.kernels
    assert "a row kept" in kernel.method


def test_an_elementwise_update_takes_one_kernel():
    def update(x, y):
        return y.mul_(0.5).add_(x)

    x, y = torch.randn(2, 100)
    fast = eggfuse.optimize(update, (x.clone(), y.clone()))
    assert_matches(fast(x, y.clone()), update(x, y.clone()))
    assert len(fast.report.kernels) == 1


def test_an_update_that_moves_elements_is_not_made_in_place():
    def update(x):
        return x.copy_(x.flip(0) + x)

    x = torch.randn(100)
    assert_matches(eggfuse.optimize(update, (x,))(x.clone()), update(x.clone()))


@pytest.mark.parametrize("function", [torch.dot, lambda x, y: (x - y).abs().max()])
def test_one_long_reduction_is_shared_among_threads(function):
    fast = checked(function, *torch.rand(2, 300_007), threads=2)
    assert any("split_reduction" in kernel.rules for kernel in fast.report.kernels)


def test_a_large_result_is_reused_only_once_every_view_of_it_is_gone():
    x = torch.zeros(LARGE_BYTES // 4)
    fast = eggfuse.optimize(lambda x: x + 1, (x,))
    view = fast(x)[5:].numpy()
    second = fast(x + 1)
    assert (view == 1).all() and (second == 2).all()
    address = second.data_ptr()
    del second
    assert fast(x).data_ptr() == address


def test_so_is_one_that_is_mostly_gaps():
    x = torch.randn(2100, 2)
    fast = eggfuse.optimize(lambda x: (x @ x.T).diagonal(), (x,))
    first, second = fast(x), fast(2 * x)
    assert first.stride() == (2101,) and torch.equal(4 * first, second)
    address = second.data_ptr()
    del second
    assert fast(x).data_ptr() == address


@pytest.mark.parametrize("first", Technique)
def test_code_is_right_without_each_technique(first):
    target = reshaped(without=frozenset(each for each in Technique if each >= first))
    layer = nn.TransformerEncoderLayer(18, 2, 21, batch_first=True).eval()
    checked(layer, torch.randn(1, 11, 18), target=target)


@pytest.mark.parametrize("side", [2, 3])
def test_a_small_image_of_many_channels_is_stored_transposed(side):
    model, (x, skip) = residual_block(200), torch.randn(2, 1, 200, side, side)
    target = reshaped(vector_bytes=32, registers=16)  # whether it pays depends on the width
    *_, last = checked(model, x, skip, target=target, disable=["winograd"]).report.kernels
    assert "stored transposed" in last.method and "relu" in last.operators


def test_attention_over_huge_values_does_not_overflow():
    def attend(q, k, v):
        return (q @ k.mT).softmax(-1) @ v

    q, k = torch.randn(2, 2, 64, 16) / 8
    fast = checked(attend, q, k, torch.full((2, 64, 16), -2e38))
    assert "attention" in fast.report.kernels[-1].operators
