"""Python's operators on terms, interpreted, against the same on tensors."""

import itertools
import operator

import pytest
import torch

from eggfuse import ops  # noqa: F401 (it gives terms their operators)
from eggfuse.egraph import interpreter
from eggfuse.egraph.authors import enrol_author
from eggfuse.frontends.torch import tensors
from eggfuse.runtime.errors import IllTyped
from support.stages import input_like

DTYPES = tuple(tensors.DTYPES)
ARITHMETIC = [
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "and_",
    "or_",
    "xor",
    "lshift",
    "rshift",
]
COMPARISONS = ["eq", "ne", "lt", "le", "gt", "ge"]
WHOLE = [-128, -70, -9, -3, -1, 1, 2, 3, 7, 8, 9, 15, 16, 31, 32, 63, 64, 70, 127, 0]
NUMBERS = (True, 0, 1, 2, 3, 5, -1, -3, 7, 8, 33, 64, 70, 0.5, 2.0, -2.5)


def values(dtype, divisor=False):
    if dtype.is_floating_point:
        return torch.tensor([-7.5, -3, -1, -0.0, 0, 0.5, 1, 2, 9, torch.inf, torch.nan]).to(dtype)
    return torch.tensor(WHOLE[:-1] if divisor else WHOLE).to(dtype)


def on_terms(function, *args):
    def authored(*operands):
        return function(*operands)

    enrol_author(authored)
    terms = [input_like(f"x{at}", x) if torch.is_tensor(x) else x for at, x in enumerate(args)]
    given = {t: tensors.to_array(x) for t, x in zip(terms, args, strict=True) if torch.is_tensor(x)}
    (got,) = interpreter.evaluate([authored(*terms)], given)
    return tensors.to_tensor(got)


def compared(function, cases):
    """How many cases PyTorch defines. Each must have its dtype and its values."""
    count, wrong = 0, []
    for args in cases:
        try:
            want = function(*(x.clone() if torch.is_tensor(x) else x for x in args))
        except (RuntimeError, TypeError):
            continue
        count += 1
        try:
            rounds = want.is_floating_point() and "pow" in function.__name__
            limits = {} if rounds else {"rtol": 0, "atol": 0}
            torch.testing.assert_close(on_terms(function, *args), want, equal_nan=True, **limits)
        except (AssertionError, IllTyped) as error:
            wrong.append(f"{[getattr(x, 'dtype', x) for x in args]}: {str(error)[:150]!r}")
    assert not wrong, "\n".join(wrong)
    return count


def pairs(name):
    for left, right in itertools.product(DTYPES, DTYPES):
        a, b = values(left), values(right, divisor=name.endswith(("floordiv", "mod")))
        yield a[:, None].repeat(1, len(b)), b


@pytest.mark.parametrize("name", ARITHMETIC + COMPARISONS)
def test_two_tensors(name):
    assert compared(getattr(operator, name), pairs(name)) >= 25


@pytest.mark.parametrize("name", ARITHMETIC + COMPARISONS)
def test_a_number_on_either_side(name):
    cases = [(values(x, name in ("floordiv", "mod")), n) for x in DTYPES for n in NUMBERS]
    assert compared(getattr(operator, name), [*cases, *(each[::-1] for each in cases)]) >= 100


@pytest.mark.parametrize("name", ARITHMETIC)
def test_an_augmented_form_keeps_the_tensors_dtype(name):
    assert compared(getattr(operator, f"i{name.rstrip('_')}"), pairs(name)) >= 25


@pytest.mark.parametrize("name", ["neg", "pos", "abs", "invert"])
def test_one_tensor(name):
    assert compared(getattr(operator, name), [(values(each),) for each in DTYPES]) >= 6


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (round, torch.round),
        (lambda x: round(x / 7, 2), lambda x: torch.round(x / 7, decimals=2)),
        (lambda x: round(x * 9.0, -1), lambda x: torch.round(x * 9.0, decimals=-1)),
        (lambda x: torch.stack(divmod(x, -3)), lambda x: torch.stack((x // -3, x % -3))),
        (
            lambda x: torch.stack(divmod(9, x + 2)),
            lambda x: torch.stack((9 // (x + 2), 9 % (x + 2))),
        ),
        (lambda x: x * len(x), lambda x: x * len(x)),
    ],
)
def test_built_in_functions(ours, theirs):
    for x in (torch.tensor([-7.5, 0.5, 1.5, 8.25]), torch.tensor([-7, 0, 5], dtype=torch.int8)):
        torch.testing.assert_close(on_terms(ours, x), theirs(x), rtol=0, atol=0)


def test_products():
    shapes = [((2, 3), (3, 4)), ((3,), (3, 4)), ((2, 3), (3,)), ((3,), (3,)), ((2, 2, 3), (3, 1))]
    cases = [[torch.randint(-4, 5, x).to(dtype) for x in two] for two in shapes for dtype in DTYPES]
    assert compared(operator.matmul, cases) >= 45


SUBSCRIPTS = """
    1; -1; 1, 2; :, -2; 1:; :-1, ::2; -9:9, 3:1; ..., 1; ..., None; None, ..., 1:, 0; 1, None, :, 2
    i; :, i; ..., i; i, j; i, :, j; :, i, j; 0, :, i; i, 1, j; i, None, j; None, i; ..., i, None
    1:, i, ..., j; [2, 0]; :, [1, -1]; [[0, 1], [2, 0]], :, j; k; :, k, i; i.int(); ()
"""


@pytest.mark.parametrize("key", SUBSCRIPTS.strip().replace("\n", ";").split(";"))
def test_subscripts(key):
    function = eval(f"lambda x, i, j, k: x[{key}]")
    indices = torch.tensor([[2], [-3]]), torch.tensor([1, -1]), torch.tensor(-2)
    assert compared(function, [(torch.randn(3, 4, 5), *indices)]) == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x**-1,
        lambda x: x.to(torch.int8) ** 200,
        lambda x: x[::-1],
        lambda x: x[::0],
        lambda x: x[3],
        lambda x: x[[3]],
        lambda x: x[0, :],
        lambda x: +(x > 0),
        lambda x: -(x > 0),
        lambda x: ~x.float(),
        lambda x: x.float() << 1,
        lambda x: operator.itruediv(x, 2),
        lambda x: operator.iadd(x, x[:, None]),
    ],
)
def test_what_pytorch_refuses_is_refused(function):
    with pytest.raises((RuntimeError, IndexError, ValueError, TypeError)):
        function(torch.arange(3))
    with pytest.raises(IllTyped):
        on_terms(function, torch.arange(3))


@pytest.mark.parametrize("function", [lambda x: x[x > 0], lambda x: x[True]])
def test_a_mask_is_no_index(function):
    with pytest.raises(IllTyped, match=r"ops\.where"):
        on_terms(function, torch.arange(3))


def test_outside_a_rule_a_term_is_an_object():
    x, y = (input_like(name, torch.ones(2)) for name in "xy")
    assert x and x == x and x != y and x != 0 and [y, x].index(x) == 1
