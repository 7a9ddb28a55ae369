"""A user's `torch.library` operator on either side of a rule."""

import warnings

import pytest
import torch

import eggfuse
from eggfuse import rule
from eggfuse.testing import check_rule

CALLS = []


@torch.library.custom_op("rules_test::scaled_product", mutates_args=())
def scaled_product(x: torch.Tensor, w: torch.Tensor, scale: float = 1.0) -> torch.Tensor:
    CALLS.append(scale)
    return (x @ w).relu() * scale


@scaled_product.register_fake
def _(x, w, scale=1.0):
    return x @ w * scale


@torch.library.custom_op("rules_test::sine_and_cosine", mutates_args=())
def sine_and_cosine(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return x.sin(), x.cos()


@sine_and_cosine.register_fake
def _(x):
    return x.sin(), x.cos()


def is_float(x):
    return x.dtype == torch.float32


def written(x, w):
    return (x @ w).relu() * 0.5


def with_kernel(cost):
    @rule(numerics="rounding", cost=cost, when=is_float)
    def use_kernel(x, w, scale: float):
        return (x @ w).relu() * scale, scaled_product(x, w, scale)

    return use_kernel


@pytest.mark.parametrize(("rows", "pays"), [(8, False), (200, True)])
def test_a_kernel_is_chosen_only_where_it_pays(rows, pays):
    use_kernel = with_kernel(lambda x, w, scale: 1e-9 if x.shape[0] > 100 else 1.0)
    args = torch.randn(rows, 32), torch.randn(32, 16)
    fast = eggfuse.optimize(written, args, rules=[use_kernel])
    CALLS.clear()
    torch.testing.assert_close(fast(*args), written(*args))
    assert [0.5] * pays == CALLS
    assert ["scaled_product" in each.operator for each in fast.report.fallbacks] == [True] * pays
    assert eggfuse.why_not(use_kernel, written, args).verdict == ("used" if pays else "cost more")


def test_a_kernel_on_the_left_is_compiled_away():
    @rule(numerics="rounding", cost=1.0)
    def spell_out(x, w, scale: float):
        return torch.ops.rules_test.scaled_product(x, w, scale=scale), (x @ w).relu() * scale

    args = torch.randn(8, 32), torch.randn(32, 16)
    for model in (lambda x, w: scaled_product(x, w, 0.5), scaled_product):
        with warnings.catch_warnings(action="error", category=UserWarning):
            fast = eggfuse.optimize(
                lambda x, w, f=model: f(x, w), args, rules=spell_out, strict=True
            )
        assert not fast.report.fallbacks
        torch.testing.assert_close(fast(*args), model(*args))


def test_a_kernel_with_several_results():
    @rule(numerics="rounding", cost=1e-12, when=is_float, both_ways=True)
    def together(x):
        return (x.sin(), x.cos()), sine_and_cosine(x)

    def model(x):
        return x.sin() - x.cos()

    x = torch.randn(600, 600)
    fast = eggfuse.optimize(model, x, rules=[together])
    assert fast.report.rules["together"]
    torch.testing.assert_close(fast(x), model(x))
    check_rule(together, cases=30)


def test_a_kernel_on_the_right_needs_a_cost():
    with pytest.raises(eggfuse.RuleError, match=r"scaled_product.*cost="):
        with_kernel(None)
    with pytest.raises(eggfuse.RuleError, match="seconds"):
        with_kernel("cheap")


def test_check_rule_runs_the_kernel():
    check_rule(with_kernel(1e-6), cases=30)

    @rule(numerics="rounding", cost=1e-6, when=is_float)
    def forgets_relu(x, w):
        return x @ w, scaled_product(x, w)

    with pytest.raises(AssertionError, match=r"torch\.ops\.rules_test\.scaled_product"):
        check_rule(forgets_relu)
