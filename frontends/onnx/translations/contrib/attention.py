"""ONNX Runtime's attentions and rotary embedding, in terms of the standard ones."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from eggfuse.egraph import ops
from eggfuse.egraph.operators import indexing
from eggfuse.egraph.operators.declare import require
from eggfuse.egraph.operators.sources import iota
from eggfuse.egraph.term import Term
from eggfuse.frontends.onnx.table import OnnxCall, contrib
from eggfuse.frontends.onnx.translations.attention import attention, by_head, rotary_embedding
from eggfuse.frontends.onnx.translations.contrib.fused import biased
from eggfuse.frontends.onnx.translations.pointwise import broadcast
from eggfuse.frontends.onnx.translations.products import matmul
from eggfuse.frontends.onnx.translations.views import pieces_of
from eggfuse.runtime import dims
from eggfuse.runtime.dims import Dim
from eggfuse.runtime.types import DType

FILTERED = -10000.0  # what a masked score has added, unless the node says otherwise


def _padding(call: OnnxCall, mask: Term, batch: Dim, keys: Dim) -> Term:
    """Which keys count, from lengths, from ends and starts, or from ones and zeros."""
    if mask.ndim in (2, 3):
        return (mask > 0).reshape((mask.shape[0], 1, *[1] * (3 - mask.ndim), *mask.shape[1:]))
    if mask.ndim == 1:
        places, count = iota(length=keys), mask.shape[0]
        times = 1 if dims.example(count) == dims.example(batch) else 2
        if dims.example(count) == times * dims.example(batch):
            ends, *starts = (
                x[:, None, None, None] for x in pieces_of(call, mask, 0, [batch] * times)
            )
            return (places < ends) & (places >= starts[0]) if starts else places < ends
    raise NotImplementedError(f"a mask of {mask.type} has no translation")


def _attended(
    call: OnnxCall,
    heads: Sequence[Term],
    past: Sequence[Term | None],
    mask: Term | None,
    bias: Term | None,
    *,
    filtered: float,
    is_causal: int,
    scale: float,
) -> list[Term]:
    """The result, and the keys and values so far."""
    q, k, v = heads
    if is_causal:
        k, v = (call.known.respelled(x, 2, q.shape[2]) for x in (k, v))
        if k.shape[2] != q.shape[2]:
            raise NotImplementedError("it is unidirectional, with other keys than queries")
    if mask is not None:
        keys = k.shape[2] + (past[0].shape[2] if past[0] else 0)
        kept = _padding(call, mask, q.shape[0], keys)
        bias = biased(call, ops.full((), 0, dtype=q.dtype).where(kept, filtered), bias)
    if bias is not None and bias.shape[-1] == 1:  # the standard operator would pad it
        bias = bias.expand((*bias.shape[:-1], k.shape[2] + (past[0].shape[2] if past[0] else 0)))
    y, *present = attention(call, q, k, v, bias, *past, is_causal=is_causal, scale=scale or None)
    return [y.transpose(1, 2).flatten(2), *present[:2]]


def self_attention(
    call: OnnxCall,
    projected: Term,
    mask: Term | None,
    past: Term | None,
    bias: Term | None,
    widths: Sequence[Dim],
    num_heads: int,
    **options: Any,
) -> list[Term]:
    parts = pieces_of(call, projected, -1, widths or [projected.shape[-1] // 3] * 3)
    if mask is not None and mask.ndim == 2 and mask.shape[1] == 1:  # a placeholder
        mask = None
    earlier = (None, None) if past is None else (past[0], past[1])
    heads = [by_head(x, num_heads) for x in parts]
    y, *present = _attended(call, heads, earlier, mask, bias, **options)
    return [y, ops.stack(present)] if call.wants(1) else [y]


@contrib("Attention", do_rotary=0, past_present_share_buffer=0, rotary_embedding_dim=0)
def _attention(
    call: OnnxCall,
    x: Term,
    weights: Term,
    bias: Term | None = None,
    mask: Term | None = None,
    past: Term | None = None,
    attention_bias: Term | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = FILTERED,
    qkv_hidden_sizes: Sequence[int] = (),
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Term]:
    projected = biased(call, matmul(call, x, weights), bias)
    options = {"filtered": mask_filter_value, "is_causal": unidirectional, "scale": scale}
    return self_attention(
        call, projected, mask, past, attention_bias, qkv_hidden_sizes, num_heads, **options
    )


@contrib("MultiHeadAttention")
def _multi_head_attention(
    call: OnnxCall,
    query: Term,
    key: Term | None = None,
    value: Term | None = None,
    bias: Term | None = None,
    mask: Term | None = None,
    attention_bias: Term | None = None,
    past_key: Term | None = None,
    past_value: Term | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = FILTERED,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Term]:
    given = [x for x in (query, key, value) if x is not None]
    if (packed := given[-1]).ndim == 5:  # [batch, position, head, which, feature]
        given[-1:] = [packed[:, :, :, at].flatten(2) for at in range(int(packed.shape[3]))]
    require(len(given) == 3, "it needs queries, keys and values")
    require((past_key is None) == (past_value is None), "it needs past keys and values, or neither")
    if bias is not None:  # keys and values that come by head are from a cache, and have theirs
        widths = [x.shape[-1] * (num_heads if x.ndim == 4 else 1) for x in given]
        pairs = zip(given, pieces_of(call, bias, 0, widths), strict=True)
        given = [x if x.ndim == 4 else x + own for x, own in pairs]
    heads = [by_head(call.known.respelled(x, 0, query.shape[0]), num_heads) for x in given]
    return _attended(
        call,
        heads,
        (past_key, past_value),
        mask,
        attention_bias,
        filtered=mask_filter_value,
        is_causal=unidirectional,
        scale=scale,
    )


def _rotated(
    call: OnnxCall, heads: Term, places: Term, cos: Term, sin: Term, interleaved: int
) -> Term:
    angles, width = (call.rows(x, places) for x in (cos, sin)), int(2 * cos.shape[1])
    return rotary_embedding(
        call, heads, *angles, interleaved=interleaved, rotary_embedding_dim=width
    )


@contrib("RotaryEmbedding", is_packed_batching=0, scale=1.0)
def _rotary_embedding(
    call: OnnxCall,
    x: Term,
    positions: Term,
    cos: Term,
    sin: Term,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Term:
    require(
        rotary_embedding_dim in (0, 2 * cos.shape[1]), "the tables do not fit the rotated width"
    )
    heads = by_head(
        x, num_heads if rotary_embedding_dim else int(x.shape[-1] // (2 * cos.shape[1]))
    )
    if positions.ndim < 2:  # the first one's
        positions = positions.reshape((1, 1)) + iota(length=heads.shape[2])
    y = _rotated(call, heads, positions, cos, sin, interleaved)
    return y if x.ndim == 4 else y.transpose(1, 2).flatten(2)


def _cached(call: OnnxCall, past: Term | None, new: Term, starts: Term, length: Dim) -> Term:
    """Each row of the batch has its own past up to its start, then the new, then zeros."""
    places = iota(length=length) - starts  # [batch, position]
    batch = iota(length=new.shape[0]).unsqueeze(-1)
    fresh = indexing.gather(new.transpose(1, 2), batch, places).transpose(1, 2)
    places = places[:, None, :, None]
    fresh = fresh.where(places < new.shape[2], 0)
    if past is None or past.shape[2] == 0:
        return fresh
    past = call.known.respelled(past, 0, new.shape[0])
    return ops.where(places < 0, past.index_select(2, iota(length=length)), fresh)


@contrib(
    "GroupQueryAttention",
    k_quant_type=b"NONE",
    v_quant_type=b"NONE",
    qk_norm_epsilon=np.float32(1e-6),
    qk_output=0,
    sliding_window_cache=0,
)
def _group_query_attention(
    call: OnnxCall,
    query: Term,
    key: Term | None,
    value: Term | None,
    past_key: Term | None,
    past_value: Term | None,
    lasts: Term,
    total: Term,
    cos: Term | None = None,
    sin: Term | None = None,
    positions: Term | None = None,
    bias: Term | None = None,
    sinks: Term | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    local_window_size: int = -1,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
) -> list[Term]:
    counts, (batch, queries, _) = (num_heads, kv_num_heads, kv_num_heads), query.shape
    if key is None or value is None:
        width = query.shape[-1] // sum(counts)
        query, key, value = pieces_of(call, query, -1, [width * n for n in counts])
    q, k, v = map(by_head, (query, key, value), counts)
    k, v = (call.known.respelled(x, 2, queries) for x in (k, v))
    ends = call.known.respelled(lasts.reshape((-1, 1)), 0, batch).to(DType.int64) + 1
    # A first prompt may be padded on the right. Any other call's tokens are the last of each row.
    is_prompt = total.reshape(()).eq(queries)
    starts, room = (ends - queries).masked_fill(is_prompt, 0), past_key.shape[2] if past_key else 0
    is_wrong = (starts < 0) | (starts > room) | (ends < 1) | (ends > total.reshape(()))
    call.raises(IndexError, "a length is out of range", is_wrong)
    places = starts + iota(length=queries)
    if do_rotary:
        if cos is None or sin is None:
            raise ValueError("it needs the tables of cosines and sines")
        turns = places if positions is None else positions
        q, k = (_rotated(call, x, turns, cos, sin, rotary_interleaved) for x in (q, k))
    length = dims.maximum(call.sizes(total)[0], room)
    present = [_cached(call, *pair, starts, length) for pair in ((past_key, k), (past_value, v))]

    keys = iota(length=length)
    behind, kept = places[:, None, :, None] - keys, keys < ends[:, None, None]
    kept = kept & (behind >= 0) if causal else kept
    mask = kept & (behind < local_window_size) if local_window_size >= 0 else kept
    is_smooth, (k, v) = sinks is not None or smooth_softmax == 1, present
    if bias is not None or is_smooth:
        added = ops.to(0, q.dtype) if bias is None else bias.index_select(-1, keys)
        mask = broadcast(call, lambda kept, x: x.where(kept, -math.inf), mask, added)
    if is_smooth:  # a sink is one more key, whose score is given and whose value is zero
        rows = (batch, num_heads, queries)
        score = ops.to(0, q.dtype) if sinks is None else sinks.reshape((-1, 1, 1))
        mask = ops.cat([mask.expand((*rows, length)), score.expand((*rows, 1))], -1)
        k, v = (x.pad((0, 0, 0, 1)) for x in present)
    y, *_ = attention(call, q, k, v, mask, is_causal=0, scale=scale or None, softcap=softcap)
    return [y.transpose(1, 2).flatten(2), *present]
