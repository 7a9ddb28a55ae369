"""`check_equivalent` tells rounding from error, and says what is at fault."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import eggfuse
from eggfuse.egraph.term import replace, subterms
from eggfuse.lower.native import NativeBackend
from eggfuse.testing import check_equivalent
from support.models import batch_norm

SAME = {
    "doubling": (lambda x: x * 2, lambda x: x + x),
    "order of a sum": (lambda x: x.sum(), lambda x: x.flip(0).sum(1).sum()),
    "regrouped": (lambda x: x @ x.T @ x, lambda x: x @ (x.T @ x)),
    "cancelling": (lambda x: (x - x.mean()).sum(), lambda x: (x.flip(1) - x.mean()).sum()),
    "structure": (lambda x: {"a": x.argmax(1), "b": 3}, lambda x: {"a": x.max(1)[1], "b": 3}),
}
DIFFERENT = {
    "one part in 10,000": (lambda x: x.exp(), lambda x: x.exp() * 1.0001),
    "small results": (lambda x: x * 1e-9, lambda x: x * 2e-9),
    "one term of a sum": (lambda x: x @ x.T, lambda x: x[:, 1:] @ x[:, 1:].T),
    "only negatives": (lambda x: x * 1, lambda x: x.abs()),
    "only large values": (F.relu, F.relu6),
    "nan": (F.relu, lambda x: torch.where(x > 0, x, 0)),
    "signed zero": (lambda x: x + 0, lambda x: x * 1),
    "overflow": (lambda x: x.softmax(1), lambda x: x.exp() / x.exp().sum(1, True)),
    "dtype": (lambda x: x + 1, lambda x: x.double() + 1),
    "shape": (lambda x: x.sum(0), lambda x: x.sum(0, True)),
    "structure": (lambda x: (x + 1,), lambda x: x + 1),
    "writes its argument": (lambda x: x + 1, lambda x: x.add_(1)),
}


@pytest.mark.parametrize(("a", "b"), SAME.values(), ids=SAME)
def test_rounding_is_allowed(a, b):
    assert check_equivalent(a, b, torch.rand(30, 200)) >= 8


@pytest.mark.parametrize(("a", "b"), DIFFERENT.values(), ids=DIFFERENT)
def test_a_difference_comes_with_code_that_reproduces_it(a, b):
    with pytest.raises(AssertionError, match="differ") as caught:
        check_equivalent(a, b, (torch.rand(5, 12),))
    with pytest.raises(AssertionError, match="differ"):
        exec(str(caught.value).partition("as a and b:")[2], {"a": a, "b": b})


def test_fast_allows_approximations_and_assumes_finite_values():
    pair = F.gelu, lambda x: F.gelu(x, approximate="tanh")
    check_equivalent(*pair, torch.randn(50), numerics="fast")
    with pytest.raises(AssertionError):
        check_equivalent(*pair, torch.randn(50))


def test_indices_stay_in_range_and_other_integers_do_not():
    table, seen = nn.Embedding(9, 4), []

    def watched(ids):
        seen.extend(ids.tolist())
        return table.weight[ids]

    assert check_equivalent(table, watched, torch.tensor([2, 8, 2, 2, 2])) == 12
    assert set(seen) == set(range(2, 9))
    with pytest.raises(AssertionError):
        check_equivalent(
            lambda n: n // 2, lambda n: n.div(2, rounding_mode="trunc"), torch.arange(9)
        )


def test_nothing_to_compare_is_a_failure():
    with pytest.raises(AssertionError, match="Too few"):
        check_equivalent(lambda x: x * torch.nan, lambda x: x + torch.nan, torch.ones(3))


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (
            lambda: nn.Sequential(nn.Conv2d(16, 8, 3, padding=1), batch_norm(8), nn.ReLU()).eval(),
            (1, 16, 9, 9),
        ),
        (lambda: nn.TransformerEncoderLayer(32, 2, 48, batch_first=True).eval(), (2, 7, 32)),
    ],
)
def test_a_model_equals_its_optimized_form(make, shape):
    model, x = make(), torch.randn(shape)
    fast = eggfuse.optimize(model, x)
    assert check_equivalent(model, fast, x) >= 8
    assert check_equivalent(fast, model, x) >= 8


def test_a_wrong_rule_is_named():
    @eggfuse.rule
    def drop_relu(x):
        return x.relu(), x

    model, x = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(3, 6)
    with pytest.raises(AssertionError, match="at fault is rule drop_relu"):
        check_equivalent(model, eggfuse.optimize(model, x, rules=[drop_relu]), x)


def test_a_wrong_kernel_is_named(monkeypatch):
    launch = NativeBackend._launch

    def without_tanh(self, kernel, *rest):
        skipped = {x: x.operands[0] for x in subterms([kernel.body]) if x.op.name == "tanh"}
        return launch(self, kernel._replace(body=replace(kernel.body, skipped)), *rest)

    monkeypatch.setattr(NativeBackend, "_launch", without_tanh)
    model = nn.Sequential(nn.Linear(40, 50), nn.ReLU(), nn.Linear(50, 30), nn.Tanh())
    x = torch.randn(20, 40)
    with pytest.raises(AssertionError, match=r"at fault is kernel [1-9].*tanh"):
        check_equivalent(model, eggfuse.optimize(model, x), x)
