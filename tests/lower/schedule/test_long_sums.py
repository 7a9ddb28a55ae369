"""Sums of many terms, in each kernel that has one, against float64.

Equal terms are the hard case, since their roundings all lean the same way.
"""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import eggfuse
from support.stages import imported, interpreted


def tenths(*shape, dtype=torch.float32):
    return torch.full(shape, 0.1, dtype=dtype)


def assert_accurate(fast, function, *args, rtol=2e-6):
    got, want = fast(*args), function(*(x.double() for x in args))
    torch.testing.assert_close(got, want, rtol=rtol, atol=0, check_dtype=False)


def from_a_small_example(function, *shapes, **options):
    """Each None in a shape is the one dynamic size."""
    length = Dim("length")
    args = tuple(torch.rand([n or 24 for n in shape]) for shape in shapes)
    dynamic = tuple({a: length for a, n in enumerate(shape) if n is None} for shape in shapes)
    return eggfuse.optimize(function, args, dynamic_shapes=dynamic, **options)


@pytest.mark.parametrize("numerics", ["exact", "rounding", "fast"])
def test_a_count_passes_the_last_integer_that_float32_has(numerics):
    fast = from_a_small_example(lambda x: x.sum(0), (None, 2), numerics=numerics)
    assert fast(torch.ones(20_000_000, 2)).tolist() == [2e7, 2e7]


@pytest.mark.parametrize("shape", [(None, 16), (3, None, 5), (2, None)], ids=str)
def test_reductions_along_a_dynamic_axis(shape):
    axis = shape.index(None)

    def reductions(x):
        spread = (x.var(axis), x.norm(dim=axis), x.logsumexp(axis))
        return x.sum(axis), x.mean(), *spread, x.softmax(axis).amax(axis)

    fast = from_a_small_example(reductions, shape)
    for length in (2, 63, 64, 65, 129, 200_003):
        x = torch.rand([n or length for n in shape]) + 10
        assert_accurate(fast, reductions, x, rtol=5e-6)


def test_a_spread_is_not_swamped_by_the_rounding_of_a_large_mean():
    def spreads(x):
        return x.var(0), x.std(), F.layer_norm(x.t(), x.shape[:1]).amax(1)

    x = torch.randn(100_000, 4, generator=torch.manual_seed(0)) + 1e6
    assert_accurate(from_a_small_example(spreads, (None, 4)), spreads, x, rtol=1e-5)


def test_a_flat_image_is_normalised_to_zero():
    x = torch.full((1, 4, 150, 150), 100.1)
    assert not eggfuse.optimize(lambda x: F.group_norm(x, 2), (x,))(x).any()


def test_scans_pools_products_and_losses():
    def sums(x):
        rows = x.t()
        pooled = F.adaptive_avg_pool1d(rows, 3), F.conv1d(rows[None], rows[:, None], groups=4)
        return x.cumsum(0), *pooled, rows @ x, F.rms_norm(rows, x.shape[:1]), F.l1_loss(x, -x)

    assert_accurate(from_a_small_example(sums, (None, 4)), sums, tenths(300_001, 4), rtol=2e-5)


def test_repeated_indices_add_up_as_in_eager():
    def totals(x):
        return x.new_zeros(2, 4).index_add(0, torch.ones(x.shape[0], dtype=torch.int64), x)

    x = tenths(100_000, 4)
    assert torch.equal(from_a_small_example(totals, (None, 4))(x), totals(x))


def test_a_sum_over_two_dynamic_axes_that_lie_apart():
    def total(x):
        return x.sum((0, 2))

    sizes = {0: Dim("outer"), 2: Dim("inner")}
    fast = eggfuse.optimize(total, (tenths(5, 3, 7),), dynamic_shapes=(sizes,))
    for outer, inner in ((300_000, 2), (2, 300_000), (700, 700)):
        assert_accurate(fast, total, tenths(outer, 3, inner))


def test_float64_is_compensated_too():
    x = tenths(1_000_000, 4, dtype=torch.float64)
    want = torch.full((4,), math.fsum([0.1] * len(x)), dtype=torch.float64)

    def total(x):
        return x.sum(0)

    for got in eggfuse.optimize(total, (x,))(x), *interpreted(imported(total, x), x):
        torch.testing.assert_close(got, want, rtol=4e-15, atol=0)


def test_infinities_and_overflow_are_not_turned_into_nan():
    x = tenths(1000, 5)
    x[3, 0], x[500, 1], x[:, 2], x[7, 3] = math.inf, -math.inf, 1e36, math.nan
    x[3, 4], x[900, 4] = math.inf, -math.inf
    got = eggfuse.optimize(lambda x: x.sum(0), (x,))(x)
    np.testing.assert_array_equal(got, [math.inf, -math.inf, math.inf, math.nan, math.nan])


@pytest.mark.parametrize("queries", [1, 16])
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_attention_over_many_keys(queries, is_dynamic):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v)

    keys = 150_001
    args = torch.zeros(1, 1, queries, 16), torch.rand(1, 1, keys, 16), tenths(1, 1, keys, 16)
    if is_dynamic:
        fast = from_a_small_example(attend, args[0].shape, (1, 1, None, 16), (1, 1, None, 16))
    else:
        fast = eggfuse.optimize(attend, args, disable="split_attention")
    assert_accurate(fast, attend, *args, rtol=2e-5)
    assert is_dynamic or "stages share" in fast.explain()


def test_the_interpreter_multiplies_long_operands():
    def products(row, matrix, signal, taps):
        return row @ matrix, F.conv1d(signal, taps, groups=2)

    n = 300_000
    args = tenths(1, n), tenths(n, 3), tenths(1, 2, n + 2), tenths(2, 1, n)
    program = imported(products, *args)
    assert_accurate(lambda *xs: tuple(interpreted(program, *xs)), products, *args, rtol=5e-5)


def test_the_vector_dsp():
    def totals(x, y):
        return x.sum(0), y.sum(1)

    args = tenths(40_000, 16), tenths(2, 300_000)
    assert_accurate(eggfuse.optimize(totals, args, target="ftmatrix"), totals, *args, rtol=2e-5)
