import pytest
import torch
from torch import nn

from support.models import Net
from support.search import assert_as_good_as, compiled, count, used


def test_linear_attention_contracts_over_the_sequence_first():
    shapes = [(4, 1024, 64)] * 3
    fast = assert_as_good_as(lambda q, k, v: q @ k.mT @ v, lambda q, k, v: q @ (k.mT @ v), *shapes)
    assert "associate_right" in used(fast)


def test_a_short_sequence_keeps_its_order():
    fast = compiled(lambda q, k, v: q @ k.mT @ v, *[(4, 48, 64)] * 3)
    assert fast.report.rules["associate_right"] and "associate_right" not in used(fast)


def test_exact_numerics_forbid_regrouping():
    fast = compiled(lambda q, k, v: q @ k.mT @ v, *[(128, 8)] * 3, numerics="exact")
    assert "associate_right" in fast.report.left_out and not used(fast) & {"associate_right"}


SQUARE, TALL = (192, 192), (192, 4)
CASES = {
    "scaled": (
        lambda q, k, v: q @ k.mT / 8 @ v,
        lambda q, k, v: q / 8 @ (k.mT @ v),
        [(512, 16)] * 3,
    ),
    "left": (lambda v, a, b: v.T @ (a @ b), lambda v, a, b: v.T @ a @ b, [TALL, SQUARE, SQUARE]),
    "vector": (lambda a, b, v: a @ b @ v, lambda a, b, v: a @ (b @ v), [SQUARE, SQUARE, (192,)]),
    "long": (
        lambda a, b, v: a @ b @ a @ b @ a @ b @ a @ v,
        lambda a, b, v: a @ (b @ (a @ (b @ (a @ (b @ (a @ v)))))),
        [SQUARE, SQUARE, TALL],
    ),
    "transposed": (
        lambda a, b, v: (a @ b).T @ v,
        lambda a, b, v: b.T @ (a.T @ v),
        [SQUARE, SQUARE, TALL],
    ),
    "common right": (lambda a, b, w: a @ w - b @ w, lambda a, b, w: (a - b) @ w, [SQUARE] * 3),
    "common left": (lambda x, a, b: x @ a + x @ b, lambda x, a, b: x @ (a + b), [SQUARE] * 3),
    "low-rank update": (
        lambda x, w, u: x.T @ (w + u @ u.T),
        lambda x, w, u: x.T @ w + x.T @ u @ u.T,
        [TALL, SQUARE, (192, 32)],
    ),
    "einsum": (
        lambda q, k, v: torch.einsum("bhij,bhjd->bhid", torch.einsum("bhid,bhjd->bhij", q, k), v),
        lambda q, k, v: q @ (k.mT @ v),
        [(2, 2, 512, 16)] * 3,
    ),
}


@pytest.mark.parametrize(("written", "expert", "shapes"), CASES.values(), ids=CASES)
def test_finds_the_experts_grouping(written, expert, shapes):
    assert_as_good_as(written, expert, *shapes)


def test_a_sum_of_all_pairs_is_multiplied_first():
    def written(a, b, w):
        return (a[:, None] + b[None]) @ w

    shapes = (32, 192), (32, 192), SQUARE
    expert = compiled(lambda a, b, w: (a @ w)[:, None] + (b @ w)[None], *shapes).report
    unchecked = compiled(written, *shapes, numerics="fast")
    assert unchecked.report.predicted_seconds <= 1.1 * expert.predicted_seconds
    assert "distribute_over_pairs" in used(compiled(written, *shapes))


def test_a_product_of_weights_stays_apart_when_its_rank_is_low():
    net = Net(lambda m, x: x @ (m.a @ m.b), a=torch.randn(512, 4), b=torch.randn(4, 512))
    assert count(compiled(net, (64, 512)), "matmul") == 2


def test_a_long_chain_of_layers_becomes_one():
    assert (
        count(compiled(nn.Sequential(*[nn.Linear(48, 48) for _ in range(8)]), (64, 48)), "matmul")
        == 1
    )


def test_an_epilogue_may_read_a_reshaped_product_several_times():
    def written(x, w):
        h = (x.flatten(0, 1) @ w).view(2, 32, 512)
        return 0.5 * h * (1 + torch.tanh(0.8 * (h + 0.04 * h**3)))

    assert len(compiled(written, (2, 32, 128), (128, 512)).report.kernels) == 1
