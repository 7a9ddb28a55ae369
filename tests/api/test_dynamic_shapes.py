"""One program for sizes that vary."""

import io
import math
import re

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
    with pytest.raises(eggfuse.InputError, match=r"input.*whose n .*0 must be from 2 to 64"):
        fast(randn(size, 16))


BRANCHES = {
    "equal to one": lambda x: x * 2 if x.shape[0] == 1 else x * 3,
    "above one": lambda x: x * 2 if x.shape[0] > 1 else x * 3,
    "odd": lambda x: x * 2 if x.shape[0] % 2 else x * 3,
    "squeeze": lambda x: x.squeeze() + 1,
    "first two": lambda x: x[:2] + 1,
    "last four": lambda x: x[-4:] * 2,
    "from the fourth": lambda x: x[3:9:2] * 2,
    "all but one": lambda x: (x[1:] + 1).sum(0),
}


@pytest.mark.parametrize(
    ("name", "dim"), zip(BRANCHES, [BATCH, Dim.AUTO] * 3 + [LENGTH] * 2, strict=True)
)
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
    with pytest.raises(eggfuse.CaptureError, match=r"names 'x', but the arguments are ..input"):
        dynamic(mlp(), randn(4, 16), {"x": {0: BATCH}})


def test_pools_keep_their_length(compiles):
    def body(x):
        x = x.transpose(1, 2)
        pools = F.max_pool1d(x, 3, 2, 1, ceil_mode=True), torch.max_pool1d(x[0], 2, dilation=2)
        return *pools, F.avg_pool1d(x, 2), F.adaptive_max_pool1d(x, 1)

    fast = dynamic(body, randn(2, 20, 3), ({1: LENGTH},))
    for length in (9, 64):
        assert_agrees(fast, body, x := randn(2, length, 3))
    assert fast(x)[0].stride() == body(x)[0].stride() and len(compiles) == 1


@pytest.mark.parametrize("hinted", [False, True])
def test_an_empty_example_grows_with_the_sizes_that_depend_on_it(hinted, compiles):
    def step(new, past, mask):
        return (torch.cat([past, new]) * mask[:, None]).sum(0)

    past, total = [Dim.DYNAMIC] * 2 if hinted else (LENGTH, LENGTH + 1)
    fast = dynamic(step, (randn(1, 3), randn(0, 3), randn(1)), (None, {0: past}, {0: total}))
    before = len(compiles)
    for n in (7, 2, 0):
        assert len(compiles) == before
        assert_agrees(fast, step, randn(1, 3), randn(n, 3), randn(n + 1))


@pytest.mark.parametrize("marks", [(Dim.DYNAMIC, Dim.AUTO), (BATCH, LENGTH)])
def test_sizes_that_the_model_equates_may_broadcast(marks):
    def body(x, y):
        return x - y

    fast = dynamic(body, (randn(3, 2), randn(3, 2)), [{0: each} for each in marks])
    for rows in [(6, 6), (6, 1), (1, 4)]:
        assert_agrees(fast, body, *(randn(n, 2) for n in rows))
    with pytest.raises(eggfuse.InputError, match=r"y has the wrong shape.*the model fails"):
        fast(randn(6, 2), randn(4, 2))
    with pytest.raises(eggfuse.InputError, match=r"y has the wrong shape.*got \(6, 1\)$"):
        fast(randn(6, 2), randn(6, 1))


def test_one_dim_on_two_axes_is_still_one_size():
    fast = dynamic(lambda x, y: x - y, (randn(3), randn(3)), ({0: BATCH}, {0: BATCH}))
    with pytest.raises(eggfuse.InputError, match=r"wrong shape: expected \(5,\), got \(1,\)$"):
        fast(randn(5), randn(1))


def test_sizes_that_are_equal_in_other_words(compiles):
    def body(q, k, v, x, y):
        return F.scaled_dot_product_attention(q, k, v), x.flatten() + y.flatten(), x[0, ::2] @ q[0]

    def inputs(keys, a, b, c, d):
        return randn(2, 3, 4), randn(2, keys, 4), randn(2, keys, 4), randn(a, b), randn(c, d)

    free = Dim.DYNAMIC
    fast = dynamic(body, inputs(6, 4, 6, 3, 8), (None, {1: free}, {1: free}, *[[free, free]] * 2))
    for sizes in [(9, 2, 5, 5, 2), (2, 6, 6, 4, 9)]:
        assert_agrees(fast, body, *inputs(*sizes))
    assert len(compiles) == 1
    with pytest.raises(eggfuse.Error):
        fast(*inputs(6, 4, 6, 3, 7))


def gathering(x, *rest, scale=1, **named):
    return x * scale + rest[0] + named["y"] if named["adds"] else x


@pytest.mark.parametrize(
    "shapes",
    [
        {"x": [BATCH], "rest": ([BATCH],), "y": [BATCH]},
        {"x": [BATCH], "rest": ([BATCH],), "named": {"y": [BATCH], "adds": None}},
        ([BATCH], [BATCH], [BATCH], None, None),
    ],
)
def test_arguments_that_a_signature_gathers(shapes):
    named = {"y": randn(3), "scale": 2, "adds": True}
    fast = eggfuse.optimize(gathering, (randn(3), randn(3)), named, dynamic_shapes=shapes)
    assert_agrees(fast, gathering, randn(8), randn(8), **named | {"y": randn(8)})


def test_a_collection_of_shapes_outlives_its_examples():
    model, x, shapes = mlp(), randn(4, 16), torch.export.ShapesCollection()
    shapes[x] = {0: BATCH}
    fast = dynamic(model, x, shapes)
    model[1] = nn.Tanh()
    for rows in (3, 5):
        assert_agrees(fast, model, randn(rows, 16))


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True),
        lambda: nn.GRU(3, 4, 2),
        lambda: nn.RNN(3, 4, nonlinearity="relu", bidirectional=True),
    ],
)
def test_a_recurrent_layer_of_any_length_is_saved(make, tmp_path):
    layer = make().eval()
    fast = dynamic(layer, randn(5, 3, 3), ({int(layer.batch_first): LENGTH},))
    fast.save(tmp_path / "layer.egf")
    for length in (1, 2, 40):
        x = randn(length, 3, 3) if not layer.batch_first else randn(5, length, 3)
        for each in (fast, eggfuse.load(tmp_path / "layer.egf")):
            assert_agrees(each, layer, x)


def test_a_size_has_the_name_of_its_dim(tmp_path):
    def body(x, y, z):
        return x.sum(0) * 2 if x.shape[0] > 3 else x[0], y.exp(), z.cumsum(0)

    shapes = (
        {0: Dim("frames", min=4), 1: Dim("lane")},
        {0: 2 * Dim("half"), 1: Dim("int")},
        [Dim.AUTO],
    )
    fast = dynamic(body, (randn(6, 20), randn(8, 3), randn(5)), shapes)
    assert_agrees(fast, body, randn(9, 37), randn(4, 2), randn(7))
    fast.save(tmp_path / "named.egf")
    for each in (fast, eggfuse.load(tmp_path / "named.egf")):
        with pytest.raises(eggfuse.InputError, match=r"expected \(2\*half, int\)"):
            each(randn(6, 20), randn(8), randn(5))
    header = fast.export(tmp_path / "named.o").read_text()
    assert "int64_t frames, int64_t lane, int64_t y_dim0, int64_t int_, int64_t z_dim0" in header
    assert "frames" in fast.explain() and not re.search(r"\bs\d+\b", fast.explain() + header)


def test_an_exported_programs_assumptions_have_the_names_too():
    model = Net(lambda m, x, y: x * 2 if (x.shape[0] + y.shape[0]) % 2 else y.clone())
    shapes, examples = (({0: BATCH}, {0: Dim.AUTO}),), (randn(4), randn(5))
    program = torch.export.export(
        model, examples, dynamic_shapes=shapes, prefer_deferred_runtime_asserts_over_guards=True
    )
    with pytest.raises(eggfuse.InputError, match=r"assumes that .*batch.* args_1_dim0 = 6"):
        eggfuse.optimize(program)(randn(4), randn(6))


def test_an_axis_may_be_counted_from_the_end():
    fast = dynamic(torch.exp, randn(3, 1), ({-1: LENGTH},))
    assert_agrees(fast, torch.exp, randn(3, 5))
    with pytest.raises(eggfuse.InputError, match="dimension 1 must be from 0 to 300"):
        fast(randn(3, 301))


def test_a_size_that_a_weight_pins_is_constant_in_the_kernels(compiles):
    model = Net(lambda m, x: (x[::2] + m.places).exp(), places=randn(25))
    fast = dynamic(model, randn(50), (([Dim.AUTO],),))
    assert fast._runner.compiled.imported.graph.outputs[0].shape == (25,)
    assert_agrees(fast, model, randn(49))
    assert len(compiles) == 1
