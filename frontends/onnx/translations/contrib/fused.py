"""Activations, and products and convolutions with an activation or a transposition fused in."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from eggfuse.egraph import ops
from eggfuse.egraph.operators.declare import require
from eggfuse.egraph.term import Term
from eggfuse.frontends.onnx.table import OnnxCall, contrib
from eggfuse.frontends.onnx.translations import windows
from eggfuse.frontends.onnx.translations.activations import activation as named_activation
from eggfuse.frontends.onnx.translations.pointwise import broadcast
from eggfuse.frontends.onnx.translations.products import gemm, matmul
from eggfuse.frontends.onnx.translations.views import pieces_of, sliced


def biased(call: OnnxCall, x: Term, *others: Term | None) -> Term:
    for each in others:
        x = x if each is None else broadcast(call, ops.add, x, each)
    return x


def channels_first(compute: Callable[[Term], Term], x: Term, is_last: int = 1) -> Term:
    return compute(x.movedim(-1, 1)).movedim(1, -1) if is_last else compute(x)


def _activated(x: Term, name: str, *parameters: float | None) -> Term:
    given = [iter([] if each is None else [each]) for each in (*parameters, None, None)]
    return named_activation(name, given)(x) if name else x


@contrib("Gelu", "BiasGelu")
def _gelu(call: OnnxCall, x: Term, bias: Term | None = None) -> Term:
    return ops.gelu(biased(call, x, bias))


@contrib("FastGelu")
def _fast_gelu(call: OnnxCall, x: Term, bias: Term | None = None) -> Term:
    return ops.gelu(biased(call, x, bias), approximate="tanh")


@contrib("GemmFastGelu")
def _gemm_fast_gelu(call: OnnxCall, x: Term, w: Term, bias: Term | None = None) -> Term:
    return _fast_gelu(call, matmul(call, x, w), bias)


@contrib("QuickGelu")
def _quick_gelu(call: OnnxCall, x: Term, *, alpha: float = 1.702) -> Term:
    return ops.silu(x) if alpha == 1 else x * (x * alpha).sigmoid()


@contrib("BiasSplitGelu")
def _bias_split_gelu(call: OnnxCall, x: Term, bias: Term) -> Term:
    left, right = pieces_of(call, biased(call, x, bias), -1, [x.shape[-1] // 2] * 2)
    return left * ops.gelu(right)


@contrib("BiasAdd")
def _bias_add(call: OnnxCall, x: Term, bias: Term, skip: Term) -> Term:
    return biased(call, x, bias, skip)


@contrib("FusedMatMul", "TransposeMatMul")
def _fused_matmul(
    call: OnnxCall,
    a: Term,
    b: Term,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Term:
    def arranged(x: Term, is_transposed: int, has_rows_first: int) -> Term:
        x = x.movedim(0, -2) if has_rows_first else x
        return x.mT if is_transposed and x.ndim > 1 else x

    product = matmul(call, arranged(a, transA, transBatchA), arranged(b, transB, transBatchB))
    return product if alpha == 1 else product * alpha


@contrib("FusedGemm")
def _fused_gemm(
    call: OnnxCall,
    a: Term,
    b: Term,
    c: Term | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Term:
    y = gemm(call, a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    second = activation_gamma if activation == "Selu" else activation_beta
    return _activated(y, activation, activation_alpha, second)


@contrib("FusedConv")
def _fused_conv(
    call: OnnxCall,
    x: Term,
    w: Term,
    bias: Term | None = None,
    added: Term | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    group: int = 1,
    **options: Any,
) -> Term:
    y = biased(call, windows.conv(call, x, w, bias, group=group, **options), added)
    return _activated(y, activation, *activation_params)


@contrib("NhwcConv")
def _nhwc_conv(
    call: OnnxCall, x: Term, w: Term, bias: Term | None = None, *, group: int = 1, **options: Any
) -> Term:
    filters = w.movedim(-1, 1)
    return channels_first(lambda x: windows.conv(call, x, filters, bias, group=group, **options), x)


@contrib("NhwcMaxPool")
def _nhwc_max_pool(call: OnnxCall, x: Term, *, ceil_mode: int = 0, **options: Any) -> Term:
    require("kernel_shape" in options, "it needs the attribute kernel_shape")
    return channels_first(lambda x: windows.max_pool(call, x, ceil_mode=ceil_mode, **options)[0], x)


# These were once ONNX's experimental operators, and files of opsets 7 to 9 have them.


def _as_activation(name: str, usual_beta: float) -> None:
    @contrib(name, domain="")
    def translation(
        call: OnnxCall, x: Term, *, alpha: float = 1.0, beta: float = usual_beta
    ) -> Term:
        return _activated(x, name, alpha, beta)


_as_activation("Affine", 0.0)
_as_activation("ParametricSoftplus", 1.0)
_as_activation("ScaledTanh", 1.0)


@contrib("ThresholdedRelu", domain="")
def _thresholded_relu(call: OnnxCall, x: Term, *, alpha: float = 1.0) -> Term:
    return _activated(x, "ThresholdedRelu", alpha)


@contrib("ImageScaler", "Scale", domain="")
def _scaler(call: OnnxCall, x: Term, *, scale: float = 1.0, bias: Sequence[float] = ()) -> Term:
    shifts = call.known.constant(np.array(bias, x.dtype.numpy))
    return x * scale + windows.per_channel(shifts, x) if bias else x * scale


@contrib("Crop", domain="")
def _crop(call: OnnxCall, x: Term, *, border: Sequence[int], scale: Sequence[int] = ()) -> Term:
    left, top, right, bottom = border
    height, width = scale or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    return x.narrow(2, top, height).narrow(3, left, width)


@contrib("DynamicSlice", domain="")
def _dynamic_slice(
    call: OnnxCall, x: Term, starts: Term, ends: Term, axes: Term | None = None
) -> Term:
    return sliced(call, x, starts, ends, axes)
