"""One program for sizes that vary."""

import io
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.export import Dim

import eggfuse
from support.models import Net, assert_agrees, batch_norm, mlp

BATCH, LENGTH = Dim("batch"), Dim("length", max=300)


@pytest.fixture
def compiles(monkeypatch):
    """Counts them."""
    made, export = [], torch.export.export
    monkeypatch.setattr(torch.export, "export", lambda *a, **k: made.append(0) or export(*a, **k))
    return made


def dynamic(model, args, shapes):
    return eggfuse.optimize(model, args, dynamic_shapes=shapes, strict=True)


def test_a_transformer_layer_at_every_batch_and_length(compiles):
    model = nn.TransformerEncoderLayer(32, 2, 48, batch_first=True).eval()
    fast = dynamic(model, randn(3, 40, 32), ({0: BATCH, 1: LENGTH},))
    for batch, length in [(1, 1), (1, 17), (2, 300), (7, 1), (3, 40), (5, 63)]:
        assert_agrees(fast, model, randn(batch, length, 32))
    assert len(compiles) == 1


def test_a_convolutional_network_at_every_image_size(compiles):
    model = nn.Sequential(
        *(nn.Conv2d(3, 16, 3, 2, 1), batch_norm(16), nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
        *(nn.Conv2d(16, 16, 3, padding=1), nn.Conv2d(16, 16, 3, padding=1, groups=16)),
        *(nn.Upsample(scale_factor=2, mode="bilinear"), nn.ConvTranspose2d(16, 4, 2, 2)),
        *(nn.AdaptiveAvgPool2d(3), nn.Flatten()),
    ).eval()
    sides = {axis: Dim(f"side{axis}", min=8, max=99) for axis in (2, 3)}
    fast = dynamic(model, randn(1, 3, 32, 40), {"input": {0: BATCH, **sides}})
    for shape in [(1, 3, 8, 8), (2, 3, 99, 9), (3, 3, 33, 64)]:
        assert_agrees(fast, model, randn(shape))
    assert len(compiles) == 1


def test_sizes_used_as_values(compiles):
    def body(x):
        n = x.shape[1]
        places = torch.arange(n) / math.sqrt(7) + n
        scaled = x.cumsum(1) / n**0.5 + x.var(1, keepdim=True, correction=0) + places
        joined = torch.cat([x.flip(1), F.pad(x, (2, 1))], 1)
        return scaled, joined.softmax(1), x.sort(1)[0], x.roll(2, 1), x.tril()[:, -1], n * 2, n / 4

    fast = dynamic(body, randn(3, 9), ({1: LENGTH},))
    for length in (1, 2, 33, 300):
        assert_agrees(fast, body, randn(3, length))
    assert len(compiles) == 1


def test_derived_sizes_are_checked():
    def body(x, y):
        return x.reshape(-1, 2).sum(1) + y[1:]

    fast = dynamic(body, (randn(8), randn(5)), ({0: 2 * LENGTH}, {0: LENGTH + 1}))
    assert_agrees(fast, body, randn(50), randn(26))
    for x, y in [(randn(9), randn(5)), (randn(8), randn(6))]:
        with pytest.raises(eggfuse.InputError, match="wrong shape"):
            fast(x, y)


@pytest.mark.parametrize("size", [1, 65])
def test_a_size_out_of_range_is_named(size):
    fast = dynamic(mlp(), randn(4, 16), ({0: Dim("n", min=2, max=64)},))
    with pytest.raises(eggfuse.InputError, match=r"input.*dimension 0 must be from 2 to 64"):
        fast(randn(size, 16))


BRANCHES = {
    "equal to one": lambda x: x * 2 if x.shape[0] == 1 else x * 3,
    "above one": lambda x: x * 2 if x.shape[0] > 1 else x * 3,
    "odd": lambda x: x * 2 if x.shape[0] % 2 else x * 3,
    "squeeze": lambda x: x.squeeze() + 1,
    "first two": lambda x: x[:2] + 1,
    "all but one": lambda x: (x[1:] + 1).sum(0),
}


@pytest.mark.parametrize(("name", "dim"), zip(BRANCHES, [BATCH, Dim.AUTO] * 3, strict=True))
def test_a_size_at_which_the_graph_differs_gets_a_program_of_its_own(name, dim, compiles):
    body = BRANCHES[name]
    fast = dynamic(body, randn(4, 3), ({0: dim},))
    for attempt in range(2):
        before = len(compiles)
        for size in (1, 0, 2, 5):
            assert_agrees(fast, body, randn(size, 3))
        assert (len(compiles) > before) == (attempt == 0)


def test_an_exported_program_keeps_its_guards_when_saved():
    model = Net(lambda m, x: x * 2 if x.shape[0] % 2 else x * 3)
    program = torch.export.export(model, (randn(4),), dynamic_shapes=(({0: Dim.AUTO},),))
    torch.export.save(program, file := io.BytesIO())
    for each in (program, torch.export.load(file)):
        fast = eggfuse.optimize(each)
        assert_agrees(fast, model, randn(6))
        with pytest.raises(eggfuse.InputError, match="assumes that"):
            fast(randn(7))


def test_an_integer_argument_may_vary(compiles):
    def body(x, n):
        return x[:n].sum(0) * n

    fast = dynamic(body, (randn(50, 3), 9), {"n": Dim.DYNAMIC})
    for n in (2, 9, 49):
        assert_agrees(fast, body, randn(50, 3), n)
    assert len(compiles) == 1
    for n in (1, 70, -3):
        assert_agrees(fast, body, randn(50, 3), n)


def test_a_fallback_between_dynamic_kernels():
    def body(x):
        return (x.abs() + 1).digamma().sum(1)

    with pytest.warns(UserWarning, match="digamma"):
        fast = eggfuse.optimize(body, randn(4, 5), dynamic_shapes=({0: BATCH, 1: LENGTH},))
    assert_agrees(fast, body, randn(9, 2))


def test_shapes_that_do_not_fit_the_model_say_why():
    with pytest.raises(eggfuse.CaptureError, match=r"length.*constant \(16\)"):
        dynamic(mlp(), randn(4, 16), ({1: LENGTH},))
    with pytest.raises(eggfuse.CaptureError, match="2 entries for 1 arguments"):
        dynamic(mlp(), randn(4, 16), (None, None))
