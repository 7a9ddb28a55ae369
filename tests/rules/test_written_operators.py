"""A rule that is written with Python's operators matches a model that is written the same way."""

import operator

import pytest
import torch

import eggfuse
from eggfuse import RuleError, ops, rule
from eggfuse.exploration.shipping import Shipper, unpack
from eggfuse.frontends.torch.boundary import import_program
from eggfuse.frontends.torch.capture import capture
from eggfuse.rules.saturate import saturate

ON_NUMBERS = """
    x + y; x - y; x * y; x / y; x // y; x % y; x ** y; x @ y; x == y; x != y; x < y; x >= y
    -x; abs(x); +x * y; 3 - x; 3 / x; 7 // x; 7 % x; 2 ** x; x // 3; x % 3; x ** 2; x ** 5; x == 0
    0 != x; x[1]; x[:, 1:]; x[..., None]; iadd(x * y, y); ifloordiv(x * y, 3); imod(x * y, y)
"""
ON_INTEGERS = """
    x & y; x | y; x ^ y; ~x; x << y; x >> y; x >> 2; x << 9; x >> 70; x >> -1; 1 << x; 64 >> x
    x >> (y & 7); 5 & x; irshift(x * y, 2); ilshift(x * y, y); ixor(x * y, y); (x + y >> y) * x
"""


def expressions(text):
    return [each.strip() for each in text.strip().replace("\n", ";").split(";")]


def graph_of(model, *args):
    return import_program(capture(model, args, {}, None)).graph


def fires(made, graph):
    return saturate(graph, [made]).applied[made.name] > 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8, torch.int64], ids=str)
def test_each_operator_matches_itself(dtype):
    texts = expressions(ON_NUMBERS + ON_INTEGERS.lstrip() * (not dtype.is_floating_point))
    results = ", ".join(f"({each}).flip([0])" for each in texts)
    model = eval(f"lambda x, y: ({results})", vars(operator) | {"abs": abs})
    graph = graph_of(model, torch.ones(3, 3, dtype=dtype), torch.ones(3, 3, dtype=dtype))
    unmatched = []
    for text, output in zip(texts, graph.outputs, strict=True):
        names = "x, y" if "y" in text else "x"
        sides = eval(
            f"lambda {names}: (left := {text}, left.flip([0]).flip([0]))", model.__globals__
        )
        if not any(
            left is output.operands[0] for left, _ in saturate(graph, [rule(sides)]).equalities
        ):
            unmatched.append(text)
    assert not unmatched


def test_number_parameters():
    @rule
    def shift(x, k: int):
        return x // 2**k, x >> k

    @rule
    def mask(x, k: int):
        return x & (1 << k) - 1, x % (1 << k)

    @rule
    def twice(x, j: int, k: int):
        return x >> j >> k, x >> j + k if min(j, k) >= 0 else None

    x = torch.arange(-300, 300, dtype=torch.int32)
    for made, model in [
        (shift, lambda x: x // 32),
        (mask, lambda x: x & 63),
        (twice, lambda x: x >> 20 >> 17),
    ]:
        fast = eggfuse.optimize(model, x, rules=[made])
        assert fast.report.rules[made.name] and torch.equal(fast(x), model(x))
    assert not fires(shift, graph_of(lambda x: x // 33, x))


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int64], ids=str)
def test_integer_powers_compile(dtype):
    def model(x, y):
        return x**y, x**0, x**13, 3**y

    args = torch.arange(-4, 9).to(dtype)[:, None], torch.arange(-3, 70).to(dtype)
    torch.testing.assert_close(eggfuse.optimize(model, args, strict=True)(*args), model(*args))


def test_integers_among_floats():
    @rule
    def commute(x, n, scale):
        return (x >> n).float() * scale, (x >> n).float() * scale * 1

    args = torch.ones(3, dtype=torch.int32), torch.ones(3, dtype=torch.int32), torch.ones(3)
    assert fires(commute, graph_of(lambda x, n, scale: (x >> n).float() * scale, *args))


def test_a_tensor_as_an_index():
    @rule
    def look_up_first(table, ids: torch.Tensor):
        return table.exp()[ids], table[ids].exp()

    def model(table, ids):
        return table.exp()[ids]

    args = torch.randn(5000, 8), torch.tensor([3, -1])
    fast = eggfuse.optimize(model, args, rules=[look_up_first])
    torch.testing.assert_close(fast(*args), model(*args))
    assert fast.report.rules["look_up_first"]
    assert not fires(look_up_first, graph_of(lambda table: table.exp()[2], args[0]))


def is_zero(x):
    return x == 0


def test_equality_is_a_mask_in_a_helper_a_lazy_side_and_a_condition():
    @rule(numerics="rounding", condition=lambda x: x != 7)
    def select(x, y):
        return torch.where(is_zero(x), x, y), lambda: ops.where(x != 0, y, x)

    graph = graph_of(lambda x, y: torch.where(x == 0, x, y), torch.ones(3), torch.ones(3))
    ((left, right),) = saturate(graph, [select]).equalities
    assert [each.operands[0].op.name for each in (left, right)] == ["eq", "ne"]


@pytest.mark.parametrize(
    "sides",
    [
        lambda x, y: ((x > 0) and (y > 0), x * y > 0),
        lambda x, y: (x * y, x or y),
        lambda x, y: (ops.maximum(x, y), max(x, y)),
        lambda x: (x.relu(), x if x > 0 else 0),
        lambda x: (x.relu(), lambda: x if x > 0 else 0),
        lambda x: (ops.where(0 < x < 1, x, 0), x),
        lambda x: (ops.where(not x, x, 0), x),
        lambda x: (x.relu(), x if x in (0, 1) else None),
        lambda x: (x.relu(), x if 0 in x else None),
        lambda x, c: (x * c, x * float(c)),
    ],
)
def test_the_truth_of_a_tensor_is_a_mistake(sides):
    with pytest.raises(RuleError, match="needs a tensor's value"):
        rule(sides)


def test_the_truth_of_an_attribute_is_not():
    @rule
    def first_axis(x, k):
        right = x.T.sum(1) if k == 0 and x.ndim == 2 else None
        return x.sum(k), right

    assert fires(first_axis, graph_of(lambda x: x.sum(0), torch.ones(2, 3)))
    assert not fires(first_axis, graph_of(lambda x: x.sum(1), torch.ones(2, 3)))


@pytest.mark.parametrize("guard", [lambda x: x != 0, lambda x: (x > 0).all(), lambda x: not x])
def test_a_guard_cannot_ask_for_values(guard):
    made = rule(when=guard)(lambda x: (x.abs(), x))
    with pytest.raises(RuleError, match="condition="):
        fires(made, graph_of(torch.abs, torch.ones(3)))


def test_a_rule_that_was_sent_to_another_process_still_compares_tensors():
    made = unpack(Shipper().pack(rule(lambda x: ((x == 0) | (x != 0), True)))[0])
    assert fires(made, graph_of(lambda x: (x == 0) | (x != 0), torch.ones(3)))


def test_a_write_is_a_mistake():
    def sides(x):
        x[0] = 0
        return x.relu(), x

    with pytest.raises(RuleError, match="cannot write"):
        rule(sides)


@pytest.mark.parametrize(
    ("sides", "complaint"),
    [
        (lambda x: (x[x > 0], x), "A mask would make a size depend on values"),
        (lambda x: (x + torch.ones(4), x), "a Tensor is not supported as an operand"),
    ],
)
def test_what_no_term_can_say_is_a_mistake(sides, complaint):
    with pytest.raises(RuleError, match=complaint):
        rule(sides)
