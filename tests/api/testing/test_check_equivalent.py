"""`check_equivalent` tells rounding from error, and says what is at fault."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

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


@pytest.mark.parametrize("numerics", ["exact", "rounding", "fast"])
def test_a_tolerance_allows_so_much_and_no_more(numerics):
    pair, x = (torch.tanh, lambda x: x.tanh() + 4e-3), torch.randn(40)
    assert check_equivalent(*pair, x, numerics=numerics, tolerance=5e-3) == 12
    with pytest.raises(AssertionError, match=r"tolerance=0\.003") as caught:
        check_equivalent(*pair, x, numerics=numerics, tolerance=3e-3)
    with pytest.raises(AssertionError, match="differ"):
        exec(str(caught.value).partition("as a and b:")[2], dict(zip("ab", pair, strict=True)))


def test_a_tolerance_may_be_only_relative():
    def small(factor):
        return lambda x: x.tanh() * factor

    x = torch.randn(40)
    check_equivalent(small(1e-6), small(1.01e-6), x, numerics="fast", tolerance=(0.02, 0))
    with pytest.raises(AssertionError, match="differ"):
        check_equivalent(small(1e-6), small(1.03e-6), x, numerics="fast", tolerance=(0.02, 0))


@pytest.mark.parametrize(
    "options", [{"tolerance": -1}, {"tolerance": "1e-3"}, {"tolerance": (1, None)}, {"trials": 0}]
)
def test_bad_options(options):
    with pytest.raises(eggfuse.OptionError, match=next(iter(options))):
        check_equivalent(torch.exp, torch.exp, torch.ones(2), **options)


ROWS = ({0: Dim("rows", max=300)},)
BY_SIZE = {
    1: lambda x: x.squeeze(0).sum(0).expand(4),
    17: lambda x: x[: len(x) // 16 * 16 or None].sum(0),
    41: lambda x: x[:40].sum(0),
    300: lambda x: x[:299].sum(0),
}


@pytest.mark.parametrize("size", BY_SIZE)
def test_the_least_size_that_fails_is_reported(size):
    pair, x = {"a": lambda x: x.sum(0), "b": BY_SIZE[size]}, torch.randn(16, 4)
    check_equivalent(*pair.values(), x)
    with pytest.raises(AssertionError, match=rf"where x has shape \({size}, 4\)") as caught:
        check_equivalent(*pair.values(), x, dynamic_shapes=ROWS)
    with pytest.raises(AssertionError, match="differ"):
        exec(str(caught.value).partition("as a and b:")[2], pair)


def test_a_dynamic_program_is_tried_across_its_range(tmp_path):
    def watched(x, ids):
        seen.append((*x.shape[:2], len(ids)))
        return model(x, ids)

    def model(x, ids):
        return x.softmax(1)[:, ids].sum(1)

    seen, args = [], (torch.randn(3, 20, 4), torch.tensor([0, 19, 5]))
    batch = Dim("batch", min=2, max=9)
    shapes = {0: batch, 1: Dim("length", min=2, max=70)}, {0: batch}
    fast = eggfuse.optimize(model, args, dynamic_shapes=shapes)
    fast.save(tmp_path / "model.egf")
    for program in (fast, eggfuse.load(tmp_path / "model.egf")):
        seen.clear()
        assert check_equivalent(watched, program, args) > 30
        batches, lengths, counts = zip(*seen, strict=True)
        assert batches == counts and {2, 9} <= set(batches) <= set(range(2, 10))
        assert {2, 13, 31, 32, 33, 65, 70} <= set(lengths) <= set(range(2, 71))
    assert check_equivalent(fast, model, args, trials=5) == 5


def test_a_rule_that_is_wrong_at_another_size_is_named():
    @eggfuse.rule(numerics="rounding")
    def first_rows(x):
        return x.exp().cumsum(0).sum(0), x[:2].exp().cumsum(0).sum(0)

    def model(x):
        return x.exp().cumsum(0).sum(0)

    shapes, x = ({0: Dim("rows", min=2, max=50)},), torch.randn(2, 4)
    fast = eggfuse.optimize(model, torch.randn(40, 4), rules=[first_rows], dynamic_shapes=shapes)
    check_equivalent(model, fast, x, trials=1)
    with pytest.raises(AssertionError, match=r"(?s)shape \(3, 4\).*at fault is rule first_rows"):
        check_equivalent(model, fast, x)


def test_the_program_that_is_tested_is_the_one_for_the_examples_strides():
    model = nn.Conv2d(3, 4, 3)
    x = torch.randn(1, 3, 6, 6).contiguous(memory_format=torch.channels_last)
    fast = eggfuse.optimize(model, x)
    check_equivalent(model, fast, x, trials=3)
    assert not fast._variants.others


def test_a_mask_stays_a_mask():
    def mean(x, mask):
        return (x * mask).sum(1) / mask.sum(1)

    def weighted(x, mask):
        return (x * (mask / mask.sum(1, True))).sum(1)

    def kept(x, mask):
        return (x * mask * mask).sum(1) / mask.count_nonzero(1)

    args = torch.randn(3, 5), torch.ones(3, 5)
    assert check_equivalent(mean, kept, args) > 8
    assert check_equivalent(mean, weighted, args, numerics="fast") > 8
    with pytest.raises(AssertionError, match=r"x1 = torch.tensor\([][01., ]+\)"):
        check_equivalent(mean, lambda x, mask: x.mean(1), args)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_tolerance_may_reach_past_the_largest_float(dtype):
    x = torch.randn(50, dtype=dtype)
    x[:2] = torch.tensor([1, -1]) * torch.finfo(dtype).max
    check_equivalent(lambda x: x * 1, lambda x: x * 1.005, x, tolerance=0.01)
    with pytest.raises(AssertionError, match="differ"):
        check_equivalent(lambda x: x * 1, lambda x: x * 1.02, x, tolerance=0.01)
