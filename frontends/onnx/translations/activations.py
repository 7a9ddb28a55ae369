"""The activations that an attribute names, in recurrent layers and in fused operators."""

import math
from collections.abc import Callable, Iterator, Sequence

from eggfuse.egraph import ops
from eggfuse.egraph.term import Term
from eggfuse.frontends.onnx.table import choice

Activation = Callable[[Term], Term]

# Each with the defaults of the parameters that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Term], tuple[float, ...]]] = {
    "relu": (ops.relu, ()),
    "tanh": (ops.tanh, ()),
    "sigmoid": (ops.sigmoid, ()),
    "softsign": (lambda x: x / (1 + x.abs()), ()),
    "softplus": (ops.softplus, ()),
    "leakyrelu": (ops.leaky_relu, (0.01,)),
    "elu": (ops.elu, (1.0,)),
    "thresholdedrelu": (lambda x, alpha: x.where(x > alpha, 0), (1.0,)),
    "affine": (lambda x, alpha, beta: x * alpha + beta, (1.0, 0.0)),
    "scaledtanh": (lambda x, alpha, beta: (x * beta).tanh() * alpha, (1.0, 1.0)),
    "hardsigmoid": (lambda x, alpha, beta: (x * alpha + beta).clamp(0, 1), (0.2, 0.5)),
    "hardswish": (ops.hardswish, ()),
    "clip": (ops.clamp, (-math.inf, math.inf)),
    "selu": (ops.elu, (1.6732632423543772, 1.0507009873554805)),
    "parametricsoftplus": (lambda x, alpha, beta: ops.softplus(x * beta) * alpha, (1.0, 1.0)),
}


def activation(name: str, parameters: Sequence[Iterator[float]]) -> Activation:
    function, usual = choice("activation", name.lower(), _ACTIVATIONS)
    values = [next(given, value) for given, value in zip(parameters, usual, strict=False)]
    return lambda x: function(x, *values)
