"""PyTorch's functions, on terms. The importer and the rules both build with these.

So a rule written as the model was written matches it, broadcasting and promotion included.
"""

# fmt: off
from eggfuse.egraph import syntax  # noqa: I001
from eggfuse.egraph.ops.einsum import einsum
from eggfuse.egraph.ops.layers import (
    adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d, addmm, avg_pool1d, avg_pool2d,
    avg_pool3d, conv1d, conv2d, conv3d, linear, matmul, max_pool1d, max_pool2d, max_pool3d,
    scaled_dot_product_attention, unfold,
)
from eggfuse.egraph.ops.pointwise import (
    abs, acos, acosh, add, asin, asinh, atan, atan2, atanh, bitwise_and, bitwise_left_shift,
    bitwise_not, bitwise_or, bitwise_right_shift, bitwise_xor, ceil, clamp, copysign, cos, cosh,
    div, elu, eq, erf, erfc, exp, exp2, expm1, floor, floor_divide, fmod, ge, gelu, gt, hardsigmoid,
    hardswish, hardtanh, hypot, isinf, isnan, le, leaky_relu, lgamma, log, log10, log1p, log2,
    logical_and, logical_not, logical_or, logical_xor, lt, masked_fill, maximum, minimum, mish, mul,
    ne, neg, pow, reciprocal, relu, relu6, remainder, round, rsqrt, sigmoid, sign, silu, sin, sinh,
    softplus, sqrt, square, sub, tan, tanh, true_divide, trunc, where,
)
from eggfuse.egraph.ops.promotion import (
    to,
)
from eggfuse.egraph.ops.shapes import (
    cat, embedding, expand, flatten, flip, full, full_like, gather, index_select, movedim, narrow,
    ones_like, pad, permute, repeat, repeat_interleave, reshape, select, squeeze, stack, t,
    transpose, tril, triu, unsqueeze, zeros_like,
)
from eggfuse.egraph.ops.statistics import (
    all, amax, amin, any, argmax, argmin, batch_norm, cumprod, cumsum, group_norm, layer_norm,
    log_softmax, mean, prod, rms_norm, softmax, std, sum, var,
)

# For the package's own use: torch has no functions of these names.
from eggfuse.egraph.ops.pointwise import (
    div_scalar_by as div_scalar_by, positive as positive, where_self as where_self,
    written_over as written_over,
)
from eggfuse.egraph.ops.shapes import coordinate as coordinate, slice_axis as slice_axis
from eggfuse.egraph.ops.subscripts import getitem as getitem

__all__ = [  # noqa: RUF022
    "abs", "acos", "acosh", "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d",
    "add", "addmm", "all", "amax", "amin", "any", "argmax", "argmin", "asin", "asinh", "atan",
    "atan2", "atanh", "avg_pool1d", "avg_pool2d", "avg_pool3d", "batch_norm", "bitwise_and",
    "bitwise_left_shift", "bitwise_not", "bitwise_or", "bitwise_right_shift", "bitwise_xor", "cat",
    "ceil", "clamp", "conv1d", "conv2d", "conv3d", "copysign", "cos", "cosh", "cumprod", "cumsum",
    "div", "einsum", "elu", "embedding", "eq", "erf", "erfc", "exp", "exp2", "expand", "expm1",
    "flatten", "flip", "floor", "floor_divide", "fmod", "full", "full_like", "gather", "ge", "gelu",
    "group_norm", "gt", "hardsigmoid", "hardswish", "hardtanh", "hypot", "index_select", "isinf",
    "isnan", "layer_norm", "le", "leaky_relu", "lgamma", "linear", "log", "log10", "log1p", "log2",
    "log_softmax", "logical_and", "logical_not", "logical_or", "logical_xor", "lt", "masked_fill",
    "matmul", "max_pool1d", "max_pool2d", "max_pool3d", "maximum", "mean", "minimum", "mish",
    "movedim", "mul", "narrow", "ne", "neg", "ones_like", "pad", "permute", "pow", "prod",
    "reciprocal", "relu", "relu6", "remainder", "repeat", "repeat_interleave", "reshape",
    "rms_norm", "round", "rsqrt", "scaled_dot_product_attention", "select", "sigmoid", "sign",
    "silu", "sin", "sinh", "softmax", "softplus", "sqrt", "square", "squeeze", "stack", "std",
    "sub", "sum", "t", "tan", "tanh", "to", "transpose", "tril", "triu", "true_divide", "trunc",
    "unfold", "unsqueeze", "var", "where", "zeros_like",
]
# fmt: on

_BEHIND_OPERATORS = ("div_scalar_by", "getitem", "positive", "where_self", "written_over")

syntax.enrol_functions({name: globals()[name] for name in (*__all__, *_BEHIND_OPERATORS)}, __all__)
