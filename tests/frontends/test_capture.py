"""What a graph of values cannot say by itself: strides, hidden writes and training mode."""

import copy
import dataclasses
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import eggfuse
from eggfuse.frontends.torch import writes
from support.models import Net, assert_agrees, assert_matches, checked

pytestmark = pytest.mark.filterwarnings("ignore:PyTorch will run")


def test_as_strided_reads_the_memory_under_a_view():
    def body(x):
        turned = x.T * 2  # keeps the transposed strides
        return turned.as_strided((3, 4), (1, 5)), (x + 1)[2:, 1].as_strided((2, 3), (1, 2)) * 3

    checked(body, randn(4, 6))


def test_as_strided_sees_a_write_through_another_view():
    def body(x):
        row = (x + 1)[1].mul_(2)
        return row.as_strided((12,), (1,), 0) + 0

    checked(body, randn(4, 3))


def test_strides_that_the_model_can_see_are_the_calls_own():
    def body(x):
        return x.as_strided((2, 2), (1, 3)) * 2

    fast = checked(body, randn(4, 4))
    assert_agrees(fast, body, randn(4, 4).T)
    assert_agrees(fast, body, randn(20)[4:].view(4, 4))
    with pytest.raises(eggfuse.InputError, match=r"x has strides \(5, 1\).*contiguous clone"):
        fast(randn(4, 5)[:, :4])


def test_a_fallback_does_not_write_to_the_programs_memory():
    def body(x):
        y = x * 2
        return y.clone().digamma_(), y + 1

    assert_agrees(eggfuse.optimize(body, randn(5)), body, randn(5))


def test_sizes_that_depend_on_data_and_that_export_misjudges():
    def body(x, mask):
        _, places = torch.unique_consecutive(x.round(), return_inverse=True)
        return x.masked_select(mask).sum() + x, places, x.nonzero() * 2

    args = randn(5), torch.ones(4, 5, dtype=torch.bool)
    assert_agrees(eggfuse.optimize(body, args), body, *args)


def test_a_number_from_data_is_not_taken_on_trust():
    def body(x, n):
        count = n.item()
        torch._check(count == 3)
        return x * count

    fast = eggfuse.optimize(body, (randn(4), torch.tensor(3)))
    assert_agrees(fast, body, randn(4), torch.tensor(3))
    with pytest.raises(RuntimeError):
        fast(randn(4), torch.tensor(2))


def test_assigning_through_a_mask_needs_no_fallback():
    def body(x):
        y = x * 2
        y[x > 0] = 7
        y[:, x[0] < 0] = -1
        return y

    checked(body, randn(4, 6))


def test_an_integer_from_data_is_computed_natively():
    def body(x, at):
        place = at.item() * 2 - 1
        return x[place] + place, place

    fast = checked(body, randn(4, 6), torch.tensor(2))
    with pytest.raises((IndexError, RuntimeError)):
        fast(randn(4, 6), torch.tensor(3))


@pytest.mark.parametrize("layer", [nn.Dropout(), nn.BatchNorm1d(3)])
def test_a_layer_in_training_mode_is_refused(layer):
    with pytest.raises(eggfuse.CaptureError, match=r"model\.eval\(\)"):
        eggfuse.optimize(nn.Sequential(layer), randn(4, 3))


def test_functions_that_are_told_to_train_do_as_in_eager():
    def body(m, x):
        return F.dropout(F.instance_norm(x, m.mean, m.variance), training=True)

    model, x = Net(body, mean=randn(3), variance=torch.ones(3)), randn(2, 3, 9)
    twin, results = copy.deepcopy(model), []
    for each in (eggfuse.optimize(model, x), twin):
        torch.manual_seed(1)
        results.append((each(x), each.mean, each.variance))
    assert_matches(*results)


def test_dataclasses_go_in_and_out():
    @dataclasses.dataclass
    class Given:
        x: torch.Tensor

    @dataclasses.dataclass
    class Made:
        y: torch.Tensor

    fast = eggfuse.optimize(lambda given: Made(given.x * 2), (Given(randn(3)),))
    assert torch.equal(fast(Given(torch.ones(3))).y, torch.full((3,), 2.0))


def test_the_operator_limit_stops_a_capture_as_soon_as_it_is_passed(monkeypatch):
    def count(x):
        for turn in range(10**7):
            assert turn < 60
            x = x + 1
        return x

    monkeypatch.setattr("eggfuse.frontends.limits.MOST_OPERATORS", 50)
    monkeypatch.setattr("torch.fx.Graph.python_code", written := mock.Mock())
    with pytest.raises(eggfuse.UnsupportedError, match="the limit of 50"):
        eggfuse.optimize(count, (torch.zeros(4),))
    written.assert_not_called()


def test_the_pieces_of_a_split_are_returned_after_one_split():
    x = randn(64, 2)
    with mock.patch("eggfuse.frontends.torch.results.storages", wraps=writes.storages) as storages:
        fast = checked(lambda x: x.sin().split(1), x)
    looked_at = [call.args[0] for call in storages.call_args_list]
    assert len(looked_at) == len(set(looked_at))
    with torch.profiler.profile() as profile:
        fast(x)
    assert [event.name for event in profile.events()].count("aten::split") == 1


@pytest.mark.parametrize(
    "attempt",
    [
        lambda x: x * 2 if x.max() > 0 else x,
        lambda x: x * 2 if x.max().item() > 0 else x,
        lambda x: torch.from_numpy(x.numpy() * 2),
    ],
)
def test_a_model_cannot_catch_an_error_that_only_capture_raises(attempt):
    def model(x):
        try:
            return attempt(x)
        except RuntimeError:
            return x + 1

    with pytest.raises(eggfuse.CaptureError, match=r"test_capture\.py.*values in a tensor"):
        eggfuse.optimize(model, (torch.ones(3),))


def test_a_dynamic_size_is_an_int_to_the_model():
    def model(x):
        half = x.shape[0] // 2
        return x.new_ones((half, half) if isinstance(half, int) else half)

    fast = eggfuse.optimize(model, (torch.ones(8),), dynamic_shapes=[{0: torch.export.Dim.AUTO}])
    assert fast(torch.ones(12)).shape == (6, 6) and "isinstance" not in globals()


def test_a_layer_may_be_made_in_the_call():
    x = torch.randn(3, 8)
    fast = eggfuse.optimize(lambda x: torch.nn.LayerNorm(8)(x), (x,))
    torch.testing.assert_close(fast(x), torch.nn.functional.layer_norm(x, [8]))


def test_resizing_an_argument_is_refused():
    with pytest.raises(eggfuse.CaptureError, match=r"resizes a tensor.*test_capture\.py"):
        eggfuse.optimize(lambda x, y: y.resize_as_(x).copy_(x), (torch.ones(2, 3), torch.ones(0)))
