import pytest
import torch
import torch.nn.functional as F
from torch import nn

from support.models import Net, checked
from support.search import assert_as_good_as, compiled, used

TOKENS, IMAGE = (3, 96, 64), (1, 64, 32, 32)
ROWS = torch.tensor([5, -1, 40])


def net(body):
    torch.manual_seed(0)
    return Net(
        body,
        mlp=nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)),
        head=nn.Linear(64, 512),
        point=nn.Conv2d(64, 64, 1),
        wide=nn.Conv2d(64, 32, 3, padding=1),
        skip=nn.Conv2d(64, 16, 1, stride=2),
    )


def picked(x, at):
    return x.gather(1, at.abs()[:, None, None].expand(-1, 1, x.shape[2]))


def attend(q, x, **options):
    return F.scaled_dot_product_attention(q, x, x, **options)


CASES = {
    "last token": (lambda m, x: m.head(x)[:, -1], lambda m, x: m.head(x[:, -1]), TOKENS),
    "through a block": (
        lambda m, x: (x + m.mlp(x)).softmax(-1)[:, ::8],
        lambda m, x: (x[:, ::8] + m.mlp(x[:, ::8])).softmax(-1),
        TOKENS,
    ),
    "rows and columns": (
        lambda m, x: m.head(m.mlp(x)).tanh()[:, 0, :16],
        lambda m, x: F.linear(m.mlp(x[:, 0]), m.head.weight[:16], m.head.bias[:16]).tanh(),
        TOKENS,
    ),
    "flattened batch": (
        lambda m, x: m.mlp(x.view(-1, 64)).view(TOKENS)[:, 7],
        lambda m, x: m.mlp(x[:, 7]),
        TOKENS,
    ),
    "causal attention": (
        lambda m, x: attend(m.mlp(x), x, is_causal=True)[:, -1:],
        lambda m, x: attend(m.mlp(x[:, -1:]), x, attn_mask=x[:, :1, :1] == x[:, :1, :1]),
        TOKENS,
    ),
    "crop": (
        lambda m, x: m.wide(m.point(x).relu())[..., 8:12, 8:12],
        lambda m, x: F.conv2d(m.point(x[..., 7:13, 7:13]).relu(), m.wide.weight, m.wide.bias),
        IMAGE,
    ),
    "stride": (
        lambda m, x: m.skip(m.point(x).relu()),
        lambda m, x: F.conv2d(m.point(x[..., ::2, ::2]).relu(), m.skip.weight, m.skip.bias),
        IMAGE,
    ),
    "mean": (lambda m, x: m.head(x).mean(1), lambda m, x: m.head(x.mean(1)), TOKENS),
    "sum of columns": (
        lambda m, x: m.head(x).sum(-1),
        lambda m, x: x @ m.head.weight.sum(0) + m.head.bias.sum(),
        TOKENS,
    ),
    "average pool": (
        lambda m, x: F.avg_pool2d(m.point(x), 4),
        lambda m, x: m.point(F.avg_pool2d(x, 4)),
        IMAGE,
    ),
}
GATHERS = {
    "index": (lambda m, x, at: m.mlp(x)[:, at], lambda m, x, at: m.mlp(x[:, at])),
    "token of each": (
        lambda m, x, at: (x + m.mlp(x))[torch.arange(3), at],
        lambda m, x, at: x[torch.arange(3), at] + m.mlp(x[torch.arange(3), at]),
    ),
    "gather": (lambda m, x, at: picked(m.mlp(x), at), lambda m, x, at: m.mlp(picked(x, at))),
}


@pytest.mark.parametrize(("written", "expert", "shape"), CASES.values(), ids=CASES)
def test_shrinks_first(written, expert, shape):
    assert_as_good_as(net(written), net(expert), shape)


@pytest.mark.parametrize(("written", "expert"), GATHERS.values(), ids=GATHERS)
def test_gathers_first(written, expert):
    assert_as_good_as(net(written), net(expert), TOKENS, ROWS)


def test_a_slice_stops_at_an_operator_that_mixes_its_axis():
    fast = compiled(lambda x: x.softmax(1)[:, :2], (4, 64))
    assert not fast.report.rules["slice_early"]


def test_a_slice_stays_where_the_whole_is_needed_anyway():
    fast = compiled(net(lambda m, x: (m.mlp(x), m.mlp(x)[:, 0])), TOKENS)
    assert not fast.report.rules["slice_early"]


def test_a_gather_that_grows_stays_last():
    fast = compiled(net(lambda m, x, at: m.mlp(x)[:, at]), (1, 8, 64), torch.randint(8, (200,)))
    assert "gather_early" not in used(fast)


def test_pooling_stays_after_a_product_that_narrows():
    model = Net(lambda m, x: F.avg_pool2d(m.conv(x), 5, 1, 2), conv=nn.Conv2d(256, 4, 1))
    fast = compiled(model, (1, 256, 16, 16))
    assert fast.report.rules["sum_early"] and "sum_early" not in used(fast)


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("norm_first", [False, True])
def test_a_classifier_computes_one_row_of_its_last_layer(batch, norm_first):
    layer = nn.TransformerEncoderLayer(64, 2, 256, batch_first=True, norm_first=norm_first)
    encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    fast = compiled(Net(lambda m, x: m.encoder(x)[:, 0], encoder=encoder), (batch, 96, 64))
    hidden = [kernel.result for kernel in fast.report.kernels if "relu" in kernel.operators]
    assert len(hidden) == 2 and "96" not in hidden[1] and "192" not in hidden[1]


def test_the_last_token_of_any_length():
    model, length = net(lambda m, x: m.mlp(x)[:, -1]), torch.export.Dim("length", min=2)
    fast = checked(model, torch.randn(TOKENS), dynamic_shapes=(({1: length},),))
    assert "slice_early" in used(fast)
    x = torch.randn(3, 5, 64)
    torch.testing.assert_close(fast(x), model(x))
