"""Kinds of fault that graph optimizers are prone to. PyTorch eager is always right."""

import runpy
from math import inf, nan
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import eggfuse

SHARED = Path(__file__).parents[3] / "shared" / "cases" / "pitfalls.py"
PUBLISHED = runpy.run_path(str(SHARED)) if SHARED.exists() else {}

pytestmark = pytest.mark.filterwarnings("ignore:PyTorch will run")


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("name", PUBLISHED.get("CASES", [None]))
def test_published_case(name):
    if name is None:
        pytest.skip(f"{SHARED} is absent")
    PUBLISHED["check"](PUBLISHED["CASES"][name](), eggfuse.optimize)


def pairs(*values, dtype=None):
    """Every pair of the values, so that each meets each in a vector and in a loop's tail."""
    return torch.cartesian_prod(*[torch.tensor(values, dtype=dtype)] * 2).T.contiguous().unbind()


def agrees(model, *args, tolerance=1e-5):
    """With no tolerance, the signs of zeros must agree too."""
    got, want = eggfuse.optimize(model, args, strict=True)(*args), model(*args)
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance, equal_nan=True)
    for x, y in zip(got, want, strict=True) if not tolerance else ():
        assert torch.equal(x.signbit() & (x == 0), y.signbit() & (y == 0))


SPECIAL = pairs(0.0, -0.0, 1.5, -2.0, inf, -inf, nan)


def test_identities_of_real_numbers_are_not_applied():
    def model(x, y):
        return x - x, x / x, x * y - x * y, -(x - y), (x + y) - y, 0 * x + y, -x + 0, x * -1

    agrees(model, *SPECIAL, tolerance=0)


def test_constants_are_not_regrouped_or_inverted():
    def model(x, y):
        return x * 1e30 * 1e-30, x / 3, (y + 2.0**23) - 2.0**23, x * 1e-30 * 1e-30 * 1e38, x * y + y

    agrees(model, *pairs(0.7, -3.3, 1e20, 5e-20, 1234.567), tolerance=0)


def test_promotion_follows_the_kind_of_a_scalar():
    def model(small, half, wide):
        return small + 100, small * 2.0, half * wide, small + wide, (small > 0) + 1, half + True

    small = torch.arange(-60, 61, 3, dtype=torch.int8)
    agrees(model, small, small.half() / 7, torch.tensor(0.25, dtype=torch.float64), tolerance=0)


def test_every_cast_in_a_chain_is_kept():
    def model(x, y):
        return x.int().float(), x.bool().float(), x.half().bfloat16().float(), (x.half() * 3) + y

    agrees(model, *pairs(0.1, -2.7, 300.3, 2049.0, -1e-7), tolerance=0)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.float32])
def test_division_rounds_as_each_operator_says(dtype):
    def model(a, b):
        return a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc"), a // -8, a % -8

    agrees(model, *pairs(-17, -8, -1, 3, 8, 31, dtype=dtype), tolerance=0)


@pytest.mark.parametrize(
    ("model", "bad"),
    [
        (lambda x, n: (x.long() % n)[:1], 0),
        (lambda x, n: x.index_select(0, n), -1),
        (lambda x, n: x.gather(0, n)[:2], 19),
        (lambda x, n: x[n] * 0, -20),
    ],
)
def test_a_bad_divisor_or_index_raises_even_if_its_result_is_unused(model, bad):
    x, good = torch.arange(19.0), torch.full((19,), 4)
    fast = eggfuse.optimize(model, (x, good), strict=True)
    with pytest.raises((RuntimeError, IndexError)):
        fast(x, torch.cat([good[1:], torch.tensor([bad])]))
    torch.testing.assert_close(fast(x, good), model(x, good))


def test_nan_passes_through_every_extreme():
    def model(x, y):
        grid = (x + y).view(1, 7, 7)
        return F.max_pool2d(grid, 2), grid.amin(1), grid.argmax(2), x.clamp(y, y + 1), F.relu6(x)

    agrees(model, *SPECIAL)


def test_functions_reach_their_limits():
    def model(x):
        return F.elu(x), F.mish(x), F.logsigmoid(x), x.erf(), F.gelu(x, approximate="tanh")

    agrees(model, torch.tensor([-1e10, -700, -104, -20, 0, 20, 89, 700, 1e10] * 3))


def test_normalisations_survive_large_values():
    def model(x):
        far = x + 200
        return (x * 3e20).softmax(0), (x * 500).logsumexp(1), far.var(1), F.group_norm(far, 2)

    agrees(model, torch.randn(6, 38), tolerance=2e-4)


def test_an_operand_scaled_by_zero_is_ignored_only_where_pytorch_ignores_it():
    def model(bias, a):
        return torch.baddbmm(bias, a, a, beta=0, alpha=2), a @ a + 0 * bias

    agrees(model, torch.tensor([nan, inf, 1.0]), torch.randn(2, 3, 3))


def test_attention_keeps_its_own_scale_axis_and_empty_rows():
    def model(q, k, keep):
        scores = q @ k.mT
        return (
            (scores * -0.7).softmax(-1) @ k,
            scores.softmax(-2) @ k,
            scores.masked_fill(~keep, -1e9).softmax(-1) @ k,
            scores.masked_fill(~keep, -inf).softmax(-1) @ k,
            F.scaled_dot_product_attention(q, k, k, keep, scale=0.1),
        )

    keep = torch.ones(18, 18, dtype=torch.bool).triu(2)
    agrees(model, torch.randn(1, 2, 18, 8), torch.randn(1, 2, 18, 8), keep, tolerance=1e-4)


def test_folding_respects_padding_and_other_readers():
    first, second, norm = (
        nn.Conv2d(3, 4, 1),
        nn.Conv2d(4, 4, 3, padding=1),
        nn.BatchNorm2d(4).eval(),
    )
    norm.running_mean.normal_(), norm.weight.normal_()

    def model(x):
        y = first(x)
        return second(norm(y)), norm(y.relu()), y

    agrees(model, torch.randn(2, 3, 6, 5), tolerance=1e-4)


def test_pooling_counts_the_border_as_pytorch_does():
    def model(x):
        return (
            F.avg_pool1d(x, 4, 3, 2, ceil_mode=True),
            F.avg_pool1d(F.pad(x, (1, 1)), 3, 2, count_include_pad=False),
            F.max_pool1d(F.pad(x, (2, 0)), 2, 2, 1, ceil_mode=True),
        )

    agrees(model, -torch.rand(2, 3, 11) - 1)


def test_strides_may_change_from_call_to_call():
    fast = eggfuse.optimize(lambda x: x.cumsum(1).flatten(), torch.randn(6, 6))
    for x in (torch.randn(6, 6).T, torch.randn(6).expand(6, 6), torch.randn(13, 9)[1::2, 3:]):
        torch.testing.assert_close(fast(x), x.cumsum(1).flatten())


def test_slices_are_clamped_and_may_be_empty():
    def model(x):
        both = torch.cat([x[5:2], x[-99:2], x[3:99:2]])
        return both[1:][-2:] * 1, both[7:].sum(0), x[:, 4:] @ x[4:4].T[4:], x[:, :0] @ x[:0]

    agrees(model, torch.randn(6, 4))


def test_equal_results_do_not_share_memory():
    x = torch.randn(5)
    results = eggfuse.optimize(lambda x: (x.clone(), x * 1, x.relu(), x.relu()), x)(x)
    assert len({each.data_ptr() for each in (x, *results)}) == 5


def test_a_read_sees_the_writes_before_it_and_no_others():
    def model(x):
        before = x.sum()
        x[::2] += x[1::2]
        return before, x.sum(), x.mul_(2) + 1

    mine, theirs = torch.arange(8.0), torch.arange(8.0)
    fast = eggfuse.optimize(model, mine)
    for _ in range(2):
        torch.testing.assert_close((fast(mine), mine), (model(theirs), theirs))


def test_folded_weights_follow_an_optimizer_step():
    model, x = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6)).eval(), torch.randn(3, 4)
    fast = eggfuse.optimize(model, x)
    fast(x)
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    torch.optim.SGD(model.parameters(), lr=1).step()
    torch.testing.assert_close(fast(x), model(x))


def test_random_draws_are_neither_merged_nor_cancelled():
    x = torch.zeros(50)
    fast = eggfuse.optimize(lambda x: torch.randn_like(x) - torch.randn_like(x), x)
    assert fast(x).abs().min() > 0
    assert not torch.equal(fast(x), fast(x))
