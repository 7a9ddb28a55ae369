"""`eggfuse.ops`, interpreted, against the PyTorch functions of the same names."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import randn

from eggfuse import ops
from eggfuse.egraph import interpreter
from eggfuse.frontends.torch import tensors
from eggfuse.runtime.errors import IllTyped
from support.models import assert_matches
from support.stages import input_like

UNARY = """abs ceil cos elu erf exp expm1 floor gelu hardsigmoid hardswish hardtanh isinf isnan
leaky_relu log log10 log1p log2 logical_not mish neg reciprocal relu relu6 round rsqrt sigmoid sign
silu sin softplus sqrt square tanh trunc"""
BINARY = """add atan2 div eq floor_divide fmod ge gt le logical_and logical_or logical_xor lt
maximum minimum mul ne pow remainder sub"""
REDUCING = "amax amin argmax argmin log_softmax mean prod softmax std sum var"
DTYPES = (torch.bool, torch.uint8, torch.int32, torch.int64, torch.float16, torch.float32)


def agree(name, *args, **kwargs):
    given = {}

    def as_term(value):
        if not isinstance(value, torch.Tensor):
            return list(map(as_term, value)) if isinstance(value, list) else value
        term = input_like(f"x{len(given)}", value)
        given[term] = tensors.to_array(value)
        return term

    term = getattr(ops, name)(*map(as_term, args), **kwargs)
    (got,) = interpreter.evaluate([term], given)
    theirs = getattr(F, name, None) or getattr(torch, name)
    assert_matches(tensors.to_tensor(got), theirs(*args, **kwargs))


@pytest.mark.parametrize("name", UNARY.split())
def test_unary(name):
    agree(name, torch.cat([randn(40) * 3, torch.tensor([0, -0.0, 0.5, 1.5, 2.5, torch.nan])]))


@pytest.mark.parametrize("name", BINARY.split())
def test_binary_with_broadcasting(name):
    agree(name, randn(3, 1, 5) * 2, torch.tensor([[1.0], [-2.0], [0.75], [3.0]]))


@pytest.mark.parametrize("name", ["floor_divide", "fmod", "remainder", "bitwise_xor", "div"])
def test_integers_of_either_sign(name):
    agree(name, torch.arange(-7, 8)[:, None], torch.tensor([-3, -1, 2, 5]))


@pytest.mark.parametrize("name", ["add", "mul", "lt"])
def test_promotion(name):
    values = torch.tensor([0, 1, 5])
    for left, right in itertools.product(DTYPES, DTYPES):
        agree(name, values.to(left), values.to(right))
        agree(name, values.to(left), values[2].to(right))
    for dtype, number in itertools.product(DTYPES, (True, 2, 0.5)):
        agree(name, values.to(dtype), number)


@pytest.mark.parametrize("name", REDUCING.split())
@pytest.mark.parametrize("axis", [0, -1])
def test_reductions(name, axis):
    agree(name, randn(3, 1, 7), axis)


IMAGE = (2, 4, 7, 9)
LAYERS = [
    ("conv2d", [IMAGE, (6, 2, 3, 2), (6,)], {"stride": (2, 1), "padding": 1, "groups": 2}),
    ("conv2d", [IMAGE, (3, 4, 3, 3)], {"dilation": 2, "padding": "same"}),
    ("conv1d", [(4, 9), (4, 1, 3)], {"groups": 4}),
    ("max_pool2d", [IMAGE], {"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": True}),
    ("avg_pool2d", [IMAGE], {"kernel_size": 3, "padding": 1, "count_include_pad": False}),
    ("adaptive_avg_pool2d", [IMAGE], {"output_size": (1, 3)}),
    ("linear", [(2, 3, 5), (7, 5), (7,)], {}),
    ("matmul", [(2, 1, 3, 5), (4, 5, 2)], {}),
    ("matmul", [(5,), (4, 5, 2)], {}),
    ("addmm", [(2,), (3, 5), (5, 2)], {"alpha": 2, "beta": 0.5}),
    ("layer_norm", [IMAGE], {"normalized_shape": (7, 9)}),
    ("rms_norm", [IMAGE], {"normalized_shape": (9,)}),
    ("group_norm", [IMAGE], {"num_groups": 2}),
    ("scaled_dot_product_attention", [(2, 3, 4), (2, 5, 4), (2, 5, 6), (3, 5)], {}),
    ("scaled_dot_product_attention", [(2, 3, 4), (2, 5, 4), (2, 5, 6)], {"is_causal": True}),
    ("pad", [IMAGE], {"pad": (2, -1, 0, 1), "value": 3.0}),
    ("tril", [IMAGE], {"diagonal": -1}),
    ("narrow", [IMAGE], {"dim": -1, "start": 2, "length": 3}),
    ("movedim", [IMAGE], {"source": 1, "destination": -1}),
    ("repeat_interleave", [IMAGE], {"repeats": 2, "dim": 1}),
]


@pytest.mark.parametrize(("name", "shapes", "settings"), LAYERS, ids=[row[0] for row in LAYERS])
def test_layers_and_moves(name, shapes, settings):
    agree(name, *map(randn, shapes), **settings)


def test_joins_and_lookups():
    agree("cat", [randn(2, 3), randn(2, 0), torch.ones(2, 1, dtype=torch.int64)], 1)
    agree("stack", [randn(2, 3), randn(2, 3)], -1)
    agree("embedding", torch.tensor([[2, 0], [2, 4]]), randn(5, 3))
    agree("gather", randn(4, 3), 0, torch.tensor([[3, 0], [1, 1]]))


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bihd,bjhd->bhij", [(2, 3, 4, 5), (2, 6, 4, 5)]),
        ("...ij,...jk", [(2, 1, 3, 4), (5, 4, 2)]),
        ("ii->i", [(3, 3)]),
        ("ij,j,jk->", [(2, 3), (1,), (3, 4)]),
    ],
)
def test_einsum(equation, shapes):
    agree("einsum", equation, *map(randn, shapes))


@pytest.mark.parametrize(
    ("name", "shape", "args"),
    [
        ("layer_norm", (2, 4), [(3,)]),
        ("layer_norm", (4,), [(2, 4)]),
        ("layer_norm", (2, 4), [(4,), randn(1)]),
        ("layer_norm", (2, 4), [(4,), randn(4), randn(2, 4)]),
        ("rms_norm", (2, 4), [(4,), randn(1, 4)]),
        ("group_norm", (4,), [2]),
        ("group_norm", (0, 5, 3), [2]),
        ("group_norm", (2, 4, 3), [2, randn(1)]),
        ("group_norm", (2, 4, 3), [2, randn(4), randn(2, 2)]),
    ],
)
def test_a_norm_refuses_the_shapes_that_eager_does(name, shape, args):
    with pytest.raises((RuntimeError, ValueError)):
        getattr(F, name)(randn(shape), *args)
    terms = [input_like(f"w{at}", x) if torch.is_tensor(x) else x for at, x in enumerate(args)]
    with pytest.raises(IllTyped, match="PyTorch needs"):
        getattr(ops, name)(input_like("x", randn(shape)), *terms)
