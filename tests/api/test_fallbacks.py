"""Operators that PyTorch runs, while the rest stays compiled."""

import warnings

import pytest
import torch
from torch import nn, randn

import eggfuse
from support.models import Net, assert_agrees, assert_matches


@torch.library.custom_op("fallback_tests::roll_and_scale", mutates_args=())
def roll_and_scale(x: torch.Tensor, scale: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    if x.isnan().any():
        raise ArithmeticError("a NaN")
    return x.roll(1) * scale, x.sum()


@roll_and_scale.register_fake
def _(x, scale):
    return torch.empty_like(x), x.new_empty(())


def body(m, x):
    rolled, total = roll_and_scale(m.first(x).relu(), m.scale)
    return m.second(rolled) + total


LINE = f"test_fallbacks.py:{body.__code__.co_firstlineno + 1}"


@pytest.fixture
def model():
    return Net(body, first=nn.Linear(8, 8), second=nn.Linear(8, 3), scale=nn.Parameter(randn(8)))


def with_fallbacks(model, *args):
    with pytest.warns(UserWarning, match="PyTorch will run") as warned:
        fast = eggfuse.optimize(model, args)
    assert [each.filename for each in warned] == [__file__]
    return fast


def test_one_operator_falls_back_and_is_reported(model):
    fast = with_fallbacks(model, randn(4, 8))
    assert_agrees(fast, model, randn(4, 8))
    (fallback,) = fast.report.fallbacks
    assert "roll_and_scale" in fallback.operator and fallback.line.endswith(LINE)
    assert str(fallback) in fast.explain()
    assert sum("matmul" in kernel.operators for kernel in fast.report.kernels) == 2


def test_strict_names_the_operator_and_the_line(model):
    with pytest.raises(eggfuse.UnsupportedError, match=f"roll_and_scale.*{LINE}.*strict=False"):
        eggfuse.optimize(model, randn(4, 8), strict=True)


def test_a_fallback_sees_new_weights_and_its_error_spoils_no_later_call(model):
    fast = with_fallbacks(model, randn(4, 8))
    with pytest.raises(ArithmeticError, match="a NaN"):
        fast(torch.full((4, 8), torch.nan))
    nn.init.normal_(model.scale)
    assert_agrees(fast, model, randn(4, 8))


def test_random_draws_are_all_made_and_in_order():
    def noisy(x):
        first, _, third = torch.rand(5), torch.rand(5), torch.rand(5)
        return third * x, first * x

    x = randn(5)
    fast = with_fallbacks(noisy, x)
    results = []
    for model in (fast, noisy):
        torch.manual_seed(1)
        results.append((model(x), model(x)))
    assert_matches(*results)


def test_sizes_that_depend_on_data():
    def positives(x):
        return (x * 2)[x > 0].squeeze(), x.exp()

    fast = with_fallbacks(positives, randn(9))
    for x in (randn(9), torch.ones(9), -torch.ones(9)):
        assert_agrees(fast, positives, x)
    assert any("exp" in kernel.operators for kernel in fast.report.kernels)


def test_a_generator_of_the_models_own_is_left_to_pytorch(tmp_path):
    model = Net(lambda self, x: x + torch.randn(3, generator=self.source))
    model.source, x = torch.Generator(), torch.zeros(3)
    with pytest.warns(UserWarning, match="aten.randn"):
        fast = eggfuse.optimize(model, (x,))
    for seed in (1, 2):
        model.source = torch.Generator().manual_seed(seed)
        with warnings.catch_warnings(action="ignore"):
            drawn = fast(x), fast(x)
        model.source.manual_seed(seed)
        torch.testing.assert_close(drawn, (model(x), model(x)))
    with pytest.raises(eggfuse.UnsupportedError, match="Generator of the model's own"):
        fast.save(tmp_path / "model.egf")
