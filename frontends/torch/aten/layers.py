"""ATen's matrix products, convolution and attention."""

from typing import Any

from eggfuse.egraph import ops
from eggfuse.egraph.ops.promotion import promoted
from eggfuse.egraph.term import Term
from eggfuse.frontends.torch.aten.table import AtenCall, InTraining, as_in_ops, same_as, translates
from eggfuse.frontends.torch.aten.transposed import conv_transpose
from eggfuse.runtime.types import DType

as_in_ops("addmm.default conv1d conv2d conv3d linear matmul")
same_as(ops.matmul, "mm.default", "bmm.default", "mv", "dot")
same_as(ops.addmm, "baddbmm.default", "addmv")


@translates("_int_mm.default")
def _int_mm(call: AtenCall, a: Term, b: Term) -> Term:
    return ops.matmul(ops.to(a, DType.int32), ops.to(b, DType.int32))


@translates("addbmm")
def _addbmm(call: AtenCall, bias: Term, a: Term, b: Term, **scales: Any) -> Term:
    return ops.addmm(bias, a.transpose(0, 1).flatten(1), b.flatten(0, 1), **scales)


@translates("bilinear")
def _bilinear(call: AtenCall, a: Term, b: Term, weight: Term, bias: Term | None) -> Term:
    """In PyTorch's order, as the outer product of the two inputs could overflow."""

    def compute(a: Term, b: Term, w: Term) -> Term:
        rows = a @ w.transpose(0, 1).flatten(1)
        y = (rows.reshape((*a.shape[:-1], w.shape[0], w.shape[2])) * b.unsqueeze(-2)).sum(-1)
        return y if bias is None else y + bias

    return promoted(compute, a, b, weight)


@translates("convolution")
def _convolution(call: AtenCall, x: Term, weight: Term, bias: Term | None, *geometry: Any) -> Term:
    rank = weight.ndim - 2
    stride, padding, dilation = (list(each) * (rank // len(each)) for each in geometry[:3])
    transposed, _, groups = geometry[3:]

    def compute(x: Term, w: Term) -> Term:
        y = conv_transpose(x, w, call.result.shape[2:], stride, padding, dilation, groups)
        return y if bias is None else y + bias.reshape((-1, *[1] * rank))

    if transposed:
        return promoted(compute, x, weight)
    convolve = (ops.conv1d, ops.conv2d, ops.conv3d)[rank - 1]
    result: Term = convolve(x, weight, bias, stride, padding, dilation, groups)
    return result


@translates("scaled_dot_product_attention")
def _attention(
    call: AtenCall,
    q: Term,
    k: Term,
    v: Term,
    mask: Term | None,
    dropout: float,
    causal: bool,
    **options: Any,
) -> Term:
    if dropout > 0:
        raise InTraining("Attention's dropout")
    return ops.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, **options)
