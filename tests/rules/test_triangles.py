"""Sums under a triangular mask take time in proportion to their length."""

import math

import pytest
import torch
from torch import randn

from support.models import assert_agrees, checked
from support.search import compiled, planned, used


def ones(x):
    return torch.ones(x.shape[-2], x.shape[-2])


def gaps(x):
    at = torch.arange(x.shape[-2])
    return at[:, None] - at


def normalised(q, k, v):
    scores = (q.exp() @ k.exp().mT).tril()
    return scores @ v / scores.sum(-1, True)


PROGRAMS = {
    "prefix sums": lambda q, k, v: ones(v).tril() @ v,
    "running mean": lambda q, k, v: (t := ones(v).tril()) / t.sum(1, True) @ v,
    "causal": lambda q, k, v: (q @ k.mT).tril() @ v,
    "strictly later": lambda q, k, v: (q @ k.mT / 4).triu(1) @ v,
    "filled": lambda q, k, v: (q @ k.mT).masked_fill(gaps(q) <= 0, 0) @ v,
    "multiplied": lambda q, k, v: (q @ k.mT * (gaps(q) >= 0)) @ v,
    "down the columns": lambda q, k, v: v.mT @ (q @ k.mT).masked_fill(ones(q).tril() == 0, 0),
    "normalised": normalised,
    "all pairs once": lambda q, k, v: (q.abs() @ k.abs().mT).triu(1).sum((-1, -2)),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_any_spelling_is_carried_along(name):
    args = randn(3, 2, 1031, 16)
    fast = compiled(PROGRAMS[name], *args)
    masked = planned(PROGRAMS[name], *args, disable="carry_sums")
    assert fast.report.predicted_seconds < masked.seconds / 2


def test_a_dynamic_length():
    shapes = [{1: torch.export.Dim("length", min=2, max=4096)}] * 3
    fast = checked(PROGRAMS["causal"], *randn(3, 2, 2000, 16), dynamic_shapes=shapes)
    assert "carry_sums" in used(fast)
    for length in (2, 64, 65, 300):
        assert_agrees(fast, PROGRAMS["causal"], *randn(3, 2, length, 16))


@pytest.mark.parametrize("scales", [(1e30, 1e-25, 1e-25), (1e-20, 1e20, 1e20), (1, math.nan, 1)])
def test_a_carried_sum_neither_overflows_nor_underflows(scales):
    fast = compiled(PROGRAMS["causal"], *(randn(1024, 8) * scale for scale in scales))
    assert any("carry_sums" in each.checks for each in fast.report.kernels)


def test_no_row_feels_a_later_key():
    q, k, v = randn(3, 1024, 8)
    fast = compiled(PROGRAMS["causal"], q, k, v)
    before = fast(q, k, v)
    k[700] = 1e20
    assert torch.equal(fast(q, k, v)[:700], before[:700])


def test_a_short_or_banded_mask_is_left_to_the_kernel():
    assert "carry_sums" not in used(compiled(PROGRAMS["causal"], *randn(3, 64, 64)))
    assert "carry_sums" not in used(
        compiled(lambda q, k, v: (q @ k.mT).tril().triu(-9) @ v, *randn(3, 512, 8))
    )
