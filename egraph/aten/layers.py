"""ATen's matrix products, convolution, pooling and attention."""

from typing import Any

from eggfuse.egraph import ops
from eggfuse.egraph.aten.table import Call, as_in_ops, same_as, translates
from eggfuse.egraph.term import Term
from eggfuse.runtime.errors import CaptureError

as_in_ops("""
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d addmm avg_pool1d avg_pool2d
    avg_pool3d conv1d conv2d conv3d linear matmul max_pool1d max_pool2d max_pool3d
""")
same_as(ops.matmul, "mm.default", "bmm.default", "mv", "dot")
same_as(ops.addmm, "baddbmm.default", "addmv")
same_as(ops.adaptive_avg_pool2d, "_adaptive_avg_pool2d")


@translates("convolution")
def _convolution(call: Call, x: Term, weight: Term, bias: Term | None, *geometry: Any) -> Term:
    stride, padding, dilation, transposed, _, groups = geometry
    if transposed:
        raise NotImplementedError("the convolution is transposed")
    convolve = (ops.conv1d, ops.conv2d, ops.conv3d)[weight.ndim - 3]
    result: Term = convolve(x, weight, bias, stride, padding, dilation, groups)
    return result


@translates("scaled_dot_product_attention")
def _attention(
    call: Call,
    q: Term,
    k: Term,
    v: Term,
    mask: Term | None,
    dropout: float,
    causal: bool,
    **options: Any,
) -> Term:
    if dropout > 0:
        raise CaptureError("Attention's dropout is in training mode. Call model.eval() first.")
    return ops.scaled_dot_product_attention(q, k, v, mask, causal, **options)
