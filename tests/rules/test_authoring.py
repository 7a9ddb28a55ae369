"""A rule that is written as a model was written fires on it, and keeps its values."""

import pytest
import torch
import torch.nn.functional as F

import eggfuse
from eggfuse import ops
from eggfuse.frontends.torch.boundary import import_program
from eggfuse.frontends.torch.capture import capture
from eggfuse.rules import BUILTIN
from eggfuse.rules.rewrite import Family, rule
from eggfuse.rules.saturate import saturate
from eggfuse.testing import check_equivalent


def randn(*shapes, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return tuple(torch.randn(shape, generator=generator).to(dtype) for shape in shapes)


def fired(made, model, args, dynamic_shapes=None):
    graph = import_program(capture(model, args, {}, dynamic_shapes)).graph
    return saturate(graph, [made]).applied[made.name]


@rule(numerics="rounding")
def factor_matmul(x, a, b):
    return x @ a + x @ b, x @ (a + b)


def two_products(x, a, b):
    return x @ a + x @ b


def test_a_rule_in_two_lines_is_applied_chosen_and_reported():
    args = randn((64, 96), (96, 80), (96, 80))
    fast = eggfuse.optimize(two_products, args, rules=[factor_matmul])
    assert fast.report.rules["factor_matmul"] > 0
    assert sum(kernel.operators.count("matmul") for kernel in fast.report.kernels) == 1
    check_equivalent(two_products, fast, args)


def test_a_rule_above_the_numerics_is_left_out_and_the_report_says_so():
    args = randn((4, 5), (5, 6), (5, 6))
    fast = eggfuse.optimize(two_products, args, rules=[factor_matmul], numerics="exact")
    assert "rounding" in fast.report.left_out["factor_matmul"]
    assert "factor_matmul" in fast.explain()


@pytest.mark.parametrize(
    "args",
    [
        randn((2, 3, 4), (4, 5), (4, 5)),
        randn((2, 3, 4), (2, 4, 5), (4, 1)),
        randn((4,), (4, 5), (4, 5)),
        randn((3, 4), (4,), (4,)),
        randn((3, 4), (4, 5), (4, 5), dtype=torch.float16),
        randn((3, 4), (4, 5), (4, 5), dtype=torch.bfloat16),
        randn((3, 4), (4, 5), (4, 5), dtype=torch.int64),
    ],
    ids=lambda args: f"{args[0].dtype}{[tuple(x.shape) for x in args]}",
)
def test_one_rule_matches_batches_vectors_and_other_dtypes(args):
    assert fired(factor_matmul, two_products, args)


MATRIX, IMAGE, FILTERS = (4, 6), (2, 4, 8, 8), (6, 4, 3, 3)
# Each is a model, and with `ops` for `t` and `f`, a rule's left side.
CALLS = {
    "scalar left": (lambda t, f, x: 2 * x + 1, MATRIX),
    "scalar over": (lambda t, f, x: 2 / x, MATRIX),
    "scalar minus": (lambda t, f, x: (1 - x) / 0.3, MATRIX),
    "power": (lambda t, f, x: t.sqrt(x**2 + 2**x), MATRIX),
    "maximum": (lambda t, f, x, y: t.maximum(t.abs(x), y.exp()), MATRIX, (6,)),
    "clamp": (lambda t, f, x: t.clamp(x, min=0).clamp(-1, 1), MATRIX),
    "where": (lambda t, f, x: t.where(x > 0, x, 0.1 * x), MATRIX),
    "softmax": (lambda t, f, x: t.log(t.softmax(x, dim=-1)), MATRIX),
    "sum": (lambda t, f, x: t.sum(x, dim=1, keepdim=True).mean(), MATRIX),
    "variance": (lambda t, f, x: x.var(-1), MATRIX),
    "argmax": (lambda t, f, x: t.argmax(x, 1), MATRIX),
    "cat": (lambda t, f, x, y: t.cat([t.relu(x), t.relu(y)], dim=1), MATRIX, (4, 2)),
    "stack": (lambda t, f, x, y: t.stack((x, y)), MATRIX, MATRIX),
    "transpose": (lambda t, f, x: x.transpose(0, 1).T.contiguous().t(), MATRIX),
    "view": (lambda t, f, x: x.view(2, 3, 4).permute(2, 0, 1), MATRIX),
    "own shape": (lambda t, f, x: x.reshape(x.size(0), -1), IMAGE),
    "index": (lambda t, f, x: x[:, 1:3] + x[..., -1, None], MATRIX),
    "casts": (lambda t, f, x: x.half().float().to(torch.float64), MATRIX),
    "tril": (lambda t, f, x: t.tril(x), MATRIX),
    "linear": (lambda t, f, x, w, b: f.gelu(f.linear(x, w, bias=b)), MATRIX, (3, 6), (3,)),
    "conv": (lambda t, f, x, w: f.conv2d(x, w, stride=2, padding=1), IMAGE, FILTERS),
    "conv bias": (lambda t, f, x, w, b: f.conv2d(x, w, b, 1, "same"), IMAGE, FILTERS, (6,)),
    "pools": (lambda t, f, x: f.avg_pool2d(f.max_pool2d(f.relu(x), 2), kernel_size=2), IMAGE),
    "global pool": (lambda t, f, x: f.adaptive_avg_pool2d(x, 1).flatten(1), IMAGE),
    "pad": (lambda t, f, x: f.pad(x, (1, 1, 2, 0)), IMAGE),
    "layer norm": (lambda t, f, x, w: f.layer_norm(x, x.shape[-1:], w), MATRIX, (6,)),
    "group norm": (lambda t, f, x: f.group_norm(x, 2), IMAGE),
    "attention": (lambda t, f, q, k: f.scaled_dot_product_attention(q, k, k), IMAGE, IMAGE),
}


@pytest.mark.parametrize("case", CALLS.values(), ids=CALLS)
def test_a_left_side_matches_the_same_call_in_a_model(case):
    call, *shapes = case

    def model(*x):
        return call(torch, F, *x).clone(memory_format=torch.contiguous_format)

    graph = import_program(capture(model, randn(*shapes), {})).graph
    for t, f in (ops, ops), (torch, F):

        def both(*operands, t=t, f=f):
            left = call(t, f, *operands)
            return left, left * 1

        sides = [lambda x: both(x), lambda x, y: both(x, y), lambda x, y, z: both(x, y, z)]
        made = rule(name="same")(sides[len(shapes) - 1])
        assert graph.outputs[0] in [left for left, _ in saturate(graph, [made]).equalities]


def test_other_attributes_numbers_or_operands_do_not_match():
    @rule
    def twice(x):
        return ops.softmax(x, 0) * 2, ops.softmax(x, 0) + ops.softmax(x, 0)

    args = randn(MATRIX)
    assert fired(twice, lambda x: 2.0 * x.softmax(-2), args)
    assert not fired(twice, lambda x: x.softmax(1) * 2, args)
    assert not fired(twice, lambda x: x.softmax(0) * 3, args)
    assert not fired(factor_matmul, lambda x, y: x @ x + y @ y, randn((4, 4), (4, 4)))


def test_attribute_variables_are_bound_as_torch_takes_them():
    seen = {}

    @rule(when=lambda a, b, dim, stride, padding, c: seen.update(locals()))
    def spy(x, w, a, b, dim, stride, padding, c: float):
        y = ops.conv2d(x, w, stride=stride, padding=padding).transpose(a, b).sum(dim) * c
        return y, y

    def model(x, w):
        return 0.1 * F.conv2d(x, w, None, (2, 1), 1).transpose(-1, 1).sum(-2)

    fired(spy, model, randn(IMAGE, FILTERS))
    assert {seen["a"], seen["b"]} == {1, 3}
    assert (seen["dim"], seen["stride"], seen["padding"], seen["c"]) == (2, (2, 1), (1, 1), 0.1)


def test_a_scalar_variable_matches_numbers_only():
    @rule(numerics="fast")
    def divide(x, c: float):
        return c / x, ops.reciprocal(x / c)

    assert fired(divide, lambda x: 3 / x, randn(MATRIX))
    assert not fired(divide, lambda x, y: y / x, randn(MATRIX, MATRIX))


def test_the_right_side_may_read_shapes_and_compute_attributes():
    @rule(numerics="rounding")
    def mean_by_sum(x, dim):
        return x.mean(dim), x.sum(dim) * (1 / x.shape[dim])

    @rule
    def rows(x, w):
        batch, tokens, width = x.shape
        return x @ w, (x.reshape(batch * tokens, width) @ w).reshape(batch, tokens, -1)

    assert fired(mean_by_sum, lambda x: x.mean(-1), randn(MATRIX))
    assert fired(rows, torch.matmul, randn((2, 3, 4), (4, 5)))
    assert not fired(rows, torch.matmul, randn((3, 4), (4, 5)))


def test_guards_read_shape_dtype_and_constness():
    @rule(when=lambda x, w: w.is_constant and x.dtype == torch.float32 and x.shape[2] > 2)
    def guarded(x, w):
        return x * w, -x * -w

    (w,) = randn((4,))
    assert fired(guarded, lambda x: x * w, randn((1, 1, 4)))
    assert not fired(guarded, lambda x: x * w, randn((1, 1, 1)))
    assert not fired(guarded, lambda x: x * w, randn((4,)))
    assert not fired(guarded, lambda x: x * w, randn((1, 1, 4), dtype=torch.float64))
    assert not fired(guarded, torch.mul, randn((1, 1, 4), (4,)))


def test_a_guard_declines_what_it_cannot_tell_of_a_symbolic_size():
    @rule(when=lambda x: x.shape[0] > 3)
    def tall(x):
        return x.relu(), x.relu().relu()

    assert fired(tall, lambda x: x.relu(), randn(MATRIX))
    assert not fired(tall, lambda x: x.relu(), randn(MATRIX), ({0: torch.export.Dim("n")},))


def test_a_rule_fires_only_where_both_sides_have_one_type():
    @rule(numerics="fast")
    def cancel(x, y):
        return x + y - y, x

    def model(x, y):
        return x + y - y

    assert fired(cancel, model, randn(MATRIX, (6,)))
    assert not fired(cancel, model, randn((6,), MATRIX))


def test_a_number_on_the_right_fills_the_shape_of_the_left():
    @rule(numerics="fast")
    def nothing(x):
        return x - x, 0

    fast = eggfuse.optimize(lambda x: x - x, randn(MATRIX), rules=[nothing], numerics="fast")
    assert torch.equal(fast(torch.full(MATRIX, torch.inf)), torch.zeros(MATRIX))


def test_both_ways():
    @rule(both_ways=True)
    def relu_cat(a, b, dim):
        return ops.cat([a.relu(), b.relu()], dim), ops.cat([a, b], dim).relu()

    args = randn(MATRIX, (4, 2))
    assert fired(relu_cat, lambda a, b: torch.cat([a.relu(), b.relu()], 1), args)
    assert fired(relu_cat, lambda a, b: torch.cat([a, b], -1).relu(), args)


def test_several_terms_are_matched_at_once():
    @rule
    def side_by_side(x, a, b):
        both = x @ ops.cat([a, b], -1)
        return (x @ a, x @ b), (both[..., : a.shape[-1]], both[..., a.shape[-1] :])

    args = randn(MATRIX, (6, 3), (6, 5))
    assert 0 < fired(side_by_side, lambda x, a, b: ((x @ a).relu(), x @ b), args) < 10
    assert not fired(side_by_side, lambda x, a, b: x @ a, args)


def test_a_family_is_added_and_disabled_by_its_name():
    tidy = Family("tidy", [factor_matmul])

    @tidy
    def double_negation(x):
        return ops.neg(-x), x

    def model(x):
        return torch.neg(-x).exp()

    assert eggfuse.optimize(model, randn(MATRIX), rules=tidy).report.rules["double_negation"]
    report = eggfuse.optimize(model, randn(MATRIX), rules=[tidy], disable=["tidy"]).report
    assert report.left_out.keys() >= {"factor_matmul", "double_negation"}


GROWING = {
    "deeper": lambda x: (x.tanh(), -(-x).tanh()),
    "larger": lambda x: (x.tanh(), ops.cat([x, x]).tanh()[: x.shape[0]]),
    "wider": lambda x, y: (x + y, (x + 1) + (y - 1)),
    "everywhere": lambda x: (x, x * 2 * 0.5),
}


@pytest.mark.parametrize("name", GROWING)
def test_a_rule_that_grows_without_end_is_stopped_and_named(name):
    def model(x, y):
        return (x + y).tanh() + x

    args, grows = randn(MATRIX, MATRIX), rule(name=name, numerics="fast")(GROWING[name])
    fast = eggfuse.optimize(model, args, rules=[grows], numerics="fast")
    assert name in fast.report.over_budget
    assert name in fast.explain()
    torch.testing.assert_close(fast(*args), model(*args))


def test_einsum_and_the_shape_of_a_norm_match_a_model():
    @rule
    def scores(q, k):
        return -torch.einsum("bihd,bjhd->bhij", q, k), torch.einsum("bihd,bjhd->bhij", -q, k)

    @rule
    def norm(x, w, shape):
        return F.layer_norm(x, shape, w), F.layer_norm(x, shape, w * 1)

    def model(q, k, w):
        return F.layer_norm(-torch.einsum("bihd,bjhd->bhij", q, k), (6,), w)

    graph = import_program(capture(model, randn((2, 4, 3, 5), (2, 6, 3, 5), (6,)), {})).graph
    applied = saturate(graph, [*BUILTIN, scores, norm]).applied
    assert applied["scores"] and applied["norm"]
