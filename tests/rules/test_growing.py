import pytest
import torch
import torch.nn.functional as F
from torch import nn

from support.models import Net, batch_norm
from support.search import assert_as_good_as, compiled, count, used

IMAGE, ROWS = (1, 128, 14, 14), (24, 128)


def net(body):
    torch.manual_seed(0)
    return Net(
        body,
        point=nn.Conv2d(128, 64, 1),
        joint=nn.Conv2d(132, 64, 1, bias=False),
        wide=nn.Conv2d(128, 8, 3, padding=1),
        norm=batch_norm(64),
        pair=nn.Linear(256, 64, bias=False),
        mlp=nn.Sequential(nn.LayerNorm(128), nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 32)),
        prefix=torch.randn(100, 128),
    )


def up(x, factor=2):
    return F.interpolate(x, scale_factor=factor)


def pairs(x):
    return torch.cat([x[:, None].expand(24, 24, -1), x[None].expand(24, 24, -1)], -1)


CASES = {
    "upsampling": (lambda m, x: m.point(up(x)).relu(), lambda m, x: up(m.point(x).relu()), IMAGE),
    "with a norm": (
        lambda m, x: 1 - F.silu(m.norm(m.point(up(x, 3)))),
        lambda m, x: up(1 - F.silu(m.norm(m.point(x))), 3),
        IMAGE,
    ),
    "two upsamplings": (
        lambda m, x: m.point(up(x) * up(x.tanh())),
        lambda m, x: up(m.point(x * x.tanh())),
        IMAGE,
    ),
    "broadcast": (
        lambda m, x: m.mlp(x.expand(8, -1, -1)),
        lambda m, x: m.mlp(x).repeat(8, 1, 1),
        ROWS,
    ),
    "repeat": (lambda m, x: m.mlp(x.repeat(6, 1)), lambda m, x: m.mlp(x).repeat(6, 1), ROWS),
    "queries": (
        lambda m, x: F.scaled_dot_product_attention(x.repeat_interleave(8, 0), m.prefix, m.prefix),
        lambda m, x: F.scaled_dot_product_attention(x, m.prefix, m.prefix).repeat_interleave(8, 0),
        ROWS,
    ),
    "constant prefix": (
        lambda m, x: m.mlp(torch.cat([m.prefix, x])),
        lambda m, x: torch.cat([m.mlp(m.prefix), m.mlp(x)]),
        ROWS,
    ),
    "padding": (
        lambda m, x: m.mlp(F.pad(x, (0, 0, 0, 100))),
        lambda m, x: torch.cat([m.mlp(x), m.mlp(torch.zeros(100, 128))]),
        ROWS,
    ),
    "all pairs": (
        lambda m, x: m.pair(pairs(x)),
        lambda m, x: (x @ m.pair.weight[:, :128].T)[:, None] + (x @ m.pair.weight[:, 128:].T)[None],
        ROWS,
    ),
}


@pytest.mark.parametrize(("written", "expert", "shape"), CASES.values(), ids=CASES)
def test_grows_last(written, expert, shape):
    assert_as_good_as(net(written), net(expert), shape)


def test_a_decoder_convolves_before_it_upsamples_and_joins():
    def expert(m, x, skip):
        coarse, fine = m.joint.weight.split([128, 4], 1)
        return up(F.conv2d(x, coarse)) + F.conv2d(skip, fine)

    written = net(lambda m, x, skip: m.joint(torch.cat([up(x), skip], 1)))
    assert_as_good_as(written, net(expert), IMAGE, (1, 4, 28, 28))


def test_a_padded_image_is_convolved_first():
    fast = compiled(net(lambda m, x: m.point(F.pad(x, (9, 9, 9, 9), value=1.0)).relu()), IMAGE)
    plain = compiled(net(lambda m, x: m.point(x).relu()), (1, 128, 32, 32))
    assert fast.report.predicted_seconds < 0.6 * plain.report.predicted_seconds


def test_upsampling_does_not_pass_a_wide_filter():
    assert not compiled(net(lambda m, x: m.wide(up(x))), IMAGE).report.rules["grow_late"]


def test_upsampling_stays_first_where_the_result_is_far_larger():
    model = Net(
        lambda m, x: m.conv(x.repeat_interleave(2, 2)), conv=nn.Conv2d(1, 256, 1, bias=False)
    )
    fast = compiled(model, (1, 1, 32, 32))
    assert fast.report.rules["grow_late"]
    assert "grow_late" not in used(fast) or len(fast.report.kernels) == 1


def test_a_plain_concatenation_is_not_split():
    fast = compiled(net(lambda m, a, b: m.mlp(torch.cat([a, b]))), ROWS, ROWS)
    assert not fast.report.rules["grow_late"] and count(fast, "matmul") == 2
