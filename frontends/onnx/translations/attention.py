"""ONNX's attention and rotary embedding."""

import functools
import math

from onnx import TensorProto

from eggfuse.egraph import ops
from eggfuse.egraph.operators import contractions
from eggfuse.egraph.operators.sources import iota
from eggfuse.egraph.term import Term
from eggfuse.frontends.onnx.table import OnnxCall, translates
from eggfuse.frontends.onnx.translations.views import joined
from eggfuse.runtime.dims import Dim
from eggfuse.runtime.types import DType


def by_head(x: Term, heads: int) -> Term:
    """`[batch, head, position, feature]`."""
    return x if x.ndim == 4 else x.reshape((*x.shape[:2], heads, -1)).transpose(1, 2)


def _like(y: Term, given: Term) -> Term:
    return y if given.ndim == 4 else y.transpose(1, 2).flatten(2)


def _added(mask: Term, dtype: DType) -> Term:
    if mask.dtype is DType.bool:
        return ops.full((), 0, dtype=dtype).where(mask, -math.inf)
    return mask.to(dtype)


@translates("Attention")
def attention(
    call: OnnxCall,
    query: Term,
    key: Term,
    value: Term,
    mask: Term | None = None,
    past_key: Term | None = None,
    past_value: Term | None = None,
    lengths: Term | None = None,
    *,
    is_causal: int,
    qk_matmul_output_mode: int = 0,
    softcap: float = 0.0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softmax_precision: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> list[Term]:
    q, k, v = by_head(query, q_num_heads), *(by_head(x, kv_num_heads) for x in (key, value))
    offset: Dim | Term = 0  # the first query's position among the keys
    if past_key is not None and past_value is not None:
        k, v = joined(call, [past_key, k], 2), joined(call, [past_value, v], 2)
        offset = past_key.shape[2]
    present, keys = [k, v], k.shape[2]
    v = call.known.respelled(v, 2, keys)
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))

    places, kept = iota(length=keys), []
    if lengths is not None:
        kept.append(places < lengths.reshape((-1, 1, 1, 1)))
        offset = lengths.reshape((-1, 1, 1, 1)) - q.shape[2]
    behind = iota(length=q.shape[2]).unsqueeze(-1) + offset - places
    is_triangle = bool(is_causal) and offset == 0
    kept += [behind >= 0] if is_causal and not is_triangle else []
    kept += [behind <= left_window_size] if left_window_size >= 0 else []
    kept += [behind >= -right_window_size] if right_window_size >= 0 else []
    masks = [_added(functools.reduce(ops.logical_and, kept), q.dtype)] if kept else []
    if mask is not None:
        mask = call.known.respelled(_added(mask, q.dtype), -1, keys)
        mask = mask.pad((0, keys - mask.shape[-1]), value=-math.inf)
        masks.append(call.known.aligned(ops.full((*q.shape[:3], keys), 0), mask)[1])

    scale = 1 / math.sqrt(q.shape[-1]) if scale is None else scale
    if not (softcap > 0 or call.wants(3) or softmax_precision == TensorProto.DOUBLE):
        y = contractions.attention(
            q, k, v, *masks, scale=scale, causal=is_triangle, zero_empty=True
        )
        return [_like(y, query), *present]
    products = q @ k.mT * scale
    capped = (products / softcap).tanh() * softcap if softcap > 0 else products
    scores = contractions.masked_scores(capped, masks, 1, is_triangle, -math.inf)
    wide = scores.to(DType.float64) if softmax_precision == TensorProto.DOUBLE else scores
    weights = wide.softmax(-1).to(q.dtype).masked_fill(scores.amax(-1, True).eq(-math.inf), 0)
    stages = (products, capped, scores, weights)
    return [_like(weights @ v, query), *present, stages[qk_matmul_output_mode]]


@translates("RotaryEmbedding")
def rotary_embedding(
    call: OnnxCall,
    x: Term,
    cos: Term,
    sin: Term,
    positions: Term | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Term:
    heads = by_head(x, num_heads)
    width = rotary_embedding_dim or heads.shape[-1]
    if positions is not None:
        rows = call.index(positions, cos.shape[0])
        cos, sin = rows.embedding(cos), rows.embedding(sin)
    # Both halves of each pair at once, so that the rotation is one elementwise kernel.
    axis, shape = (-1, (width // 2, 2)) if interleaved else (-2, (2, width // 2))
    pairs = heads[..., :width].reshape((*heads.shape[:3], *shape))
    cos, sin = (angles.unsqueeze(1).unsqueeze(axis) for angles in (cos, sin))
    pairs, cos, sin = call.known.aligned(pairs, cos, sin)
    signs = (iota(length=2) * 2 - 1).to(x.dtype).reshape((2, 1)[:-axis])
    turned = pairs * cos + pairs.flip([axis]) * signs * sin
    return _like(ops.cat([turned.flatten(3), heads[..., width:]], -1), x)
