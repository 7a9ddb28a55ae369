"""`model_inputs` is a Hypothesis strategy of valid calls."""

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, Phase, find, given, settings
from hypothesis import strategies as st
from hypothesis.database import InMemoryExampleDatabase
from torch import nn
from torch.export import Dim

import eggfuse
from eggfuse.testing import model_inputs

SEEDED = settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)


def drawn(strategy, count=60):
    found = []

    @settings(SEEDED, max_examples=count)
    @given(strategy)
    def collect(inputs):
        found.append(inputs)

    collect()
    return found


def least(strategy, condition):
    return find(strategy, lambda x: condition(*x.args), settings=settings(SEEDED, max_examples=300))


def test_structure_and_types_are_the_examples():
    def model(pair, flag, *, extra):
        return pair

    pair = [torch.randn(2, 3).bfloat16(), {"n": np.arange(4, dtype=np.int8)}]
    calls = drawn(model_inputs(model, (pair, "on"), {"extra": (torch.tensor(2.0), None)}), 30)
    for ((x, inner), flag), kwargs in calls:
        assert (x.dtype, x.shape, flag) == (torch.bfloat16, (2, 3), "on") and x.isfinite().all()
        assert inner["n"].dtype == np.int8 and set(inner["n"]) <= {0, 1, 2, 3}
        assert kwargs["extra"][0].shape == () and kwargs["extra"][1] is None
    assert len({str(each) for each in calls}) > 20


def test_ids_and_masks_stay_valid_at_any_size():
    def model(ids, attention_mask, padding, bias, positions):
        return ids + attention_mask + padding + bias.sum(0) + ids[:, positions]

    length, ones = Dim("length", max=40), torch.ones(2, 12, dtype=torch.int64)
    padding = torch.arange(12) >= torch.tensor([[12], [3]])
    bias = torch.full((12, 12), -torch.inf).triu(1)
    args = torch.arange(24).view(2, 12) + 100, ones, padding, bias, torch.arange(12)
    shapes = (*[{1: length}] * 3, {0: length, 1: length}, {0: length})
    calls = [each.args for each in drawn(model_inputs(model, args, dynamic_shapes=shapes))]
    for ids, mask, padding, bias, positions in calls:
        assert 100 <= ids.min() <= ids.max() < 124 and set(mask.unique().tolist()) <= {0, 1}
        assert mask.any(1).all() and not padding.all(1).any()
        assert bias.softmax(1).isfinite().all() and set(bias.unique().tolist()) <= {0, -torch.inf}
        model(ids, mask, padding, bias, positions)
    assert any(not each[1].all() and each[2].any() and each[3].any() for each in calls)
    assert min(each[0].shape[1] for each in calls) == 1


@pytest.mark.parametrize("source", ["shapes", "optimized", "exported"])
def test_sizes_are_shared_derived_and_bounded(source):
    class Model(nn.Module):
        def forward(self, x, y):
            return x.sum(1) + y[::2]

    model, args, n = Model(), (torch.randn(4, 5), torch.randn(8)), Dim("n", min=3, max=20)
    shapes = {"x": {0: n, 1: Dim("m", min=2)}, "y": {0: 2 * n}}
    strategy = {
        "shapes": lambda: model_inputs(model, args, dynamic_shapes=shapes),
        "optimized": lambda: model_inputs(
            eggfuse.optimize(model, args, dynamic_shapes=shapes), args[:1], {"y": args[1]}
        ),
        "exported": lambda: model_inputs(torch.export.export(model, args, dynamic_shapes=shapes)),
    }[source]()
    seen = [(*args, *kwargs.values()) for args, kwargs in drawn(strategy, 100)]
    assert all(3 <= len(x) <= 20 and len(y) == 2 * len(x) and x.shape[1] >= 2 for x, y in seen)
    assert len({len(x) for x, _ in seen}) > 6 and max(x.shape[1] for x, _ in seen) > 64


def test_sizes_are_those_at_which_the_model_runs():
    def model(x, count, width):
        return x.view(-1, width).repeat(count, 1)

    shapes = {0: Dim.AUTO}, Dim.DYNAMIC, None
    strategy = model_inputs(model, (torch.randn(16), 4, 4), dynamic_shapes=shapes, max_size=50)
    calls = [each.args for each in drawn(strategy)]
    assert all(len(x) % 4 == 0 and len(x) <= 50 and width == 4 for x, _, width in calls)
    assert len({len(x) for x, _, _ in calls}) > 3 < len({count for _, count, _ in calls})


def test_it_shrinks_to_the_least_size_and_plain_values():
    shapes = ({0: Dim("rows", max=200), 1: Dim("columns", max=200)},)
    strategy = model_inputs(torch.randn(8, 8), dynamic_shapes=shapes)
    (x,) = least(strategy, lambda x: len(x) > 40).args
    assert x.shape == (41, 1) and not x.any()
    (x,) = least(strategy, lambda x: x.max() > 2).args
    assert x.numel() == 1 or x.count_nonzero() == 1


def test_large_tensors_are_within_hypothesis_limits():
    calls = drawn(model_inputs(torch.randn(1, 3, 128, 128)), 20)
    assert max(len(each.args[0].unique()) for each in calls) > 10_000


def test_special_values_and_own_elements():
    def model(x, ids):
        return x

    args = torch.randn(5), torch.zeros(5, dtype=torch.int32)
    assert least(model_inputs(model, args, special=True), lambda x, _: x.isnan().any())
    for (x, ids), _ in drawn(model_inputs(model, args, elements=st.floats(1, 2)), 10):
        assert 1 <= x.min() <= x.max() <= 2 and not ids.any()
    for (_, ids), _ in drawn(model_inputs(model, args, elements={"ids": st.integers(7, 9)}), 10):
        assert 7 <= ids.min() <= ids.max() <= 9 and ids.dtype == torch.int32


def test_the_database_replays_a_failure():
    database, seen = InMemoryExampleDatabase(), []

    def run(phases):
        @settings(SEEDED, derandomize=False, database=database, phases=phases)
        @given(model_inputs(torch.arange(6.0)))
        def is_sorted(inputs):
            seen.append(x := inputs.args[0])
            assert torch.equal(x.sort().values, x)

        with pytest.raises(AssertionError):
            is_sorted()
        return seen[-1]

    assert torch.equal(run([Phase.generate, Phase.shrink]), run([Phase.reuse]))


def test_bad_input():
    x = torch.ones(3)
    fast = eggfuse.optimize(torch.exp, x)
    for error, complaint, args, options in [
        (eggfuse.InputError, "needs example arguments", (fast,), {}),
        (eggfuse.InputError, "wrong shape", (fast, torch.ones(4)), {}),
        (eggfuse.OptionError, "Unknown tensor 'y'", (x,), {"elements": {"y": st.none()}}),
        (eggfuse.OptionError, "must be Hypothesis strategies", (x,), {"elements": 3}),
        (eggfuse.OptionError, "max_size", (x,), {"max_size": 0}),
    ]:
        with pytest.raises(error, match=complaint):
            model_inputs(*args, **options)
