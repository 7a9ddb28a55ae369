"""Attention as one operator, however it is spelled, and as the operators that define it."""

import dataclasses
import functools
import math
from collections.abc import Callable
from random import Random

import numpy as np

from eggfuse.egraph import interpreter, ops
from eggfuse.egraph.operators import contractions, elementwise
from eggfuse.egraph.patterns import Head
from eggfuse.egraph.term import Stage, Term
from eggfuse.rules.algebra.scores import attended
from eggfuse.rules.heads import Attention, Broadcast, Cast, Rearrange, Reshape, Softmax
from eggfuse.rules.rewrite import Rewrite, Sides, in_range, rule
from eggfuse.rules.samples import given
from eggfuse.runtime import dims
from eggfuse.runtime.types import DType

_LARGEST_MASK_READ = 1 << 26
_FEW_QUERIES = 16


def _weights(random: Random) -> Term:
    """A softmax over the last axis of `[2, 3, 4, 5]` scores, in one of its many spellings."""
    q, k = given("q", 2, 3, 4, 6), given("k", 2, random.choice([1, 3]), 5, 6)
    scores = random.choice([q @ k.mT, q * 0.5 @ k.mT, (k / 2 @ q.mT).mT])
    steps: list[Callable[[Term], Term]] = [
        lambda s: s / 3,
        lambda s: (s / 2).tanh() * 2,
        lambda s: s.half().float(),
        lambda s: given("bias", 3, 1, 5) + s,
        lambda s: s.masked_fill(given("drop", 2, 1, 4, 5, dtype=DType.bool), -1e4),
        lambda s: s.reshape(6, 4, 5).reshape(2, 3, 4, 5),
    ]
    for step in random.sample(steps, random.randint(0, 4)):
        scores = step(scores)
    return scores.softmax(-1)


def _in_written_order(rewrite: Rewrite) -> Rewrite:
    """Attention keeps the model's arithmetic, unless a temperature has moved onto the queries."""
    scales = (elementwise.mul, elementwise.div)
    return dataclasses.replace(
        rewrite, keeps_range=lambda added: not any(term.op in scales for term in added)
    )


@_in_written_order
@rule(
    family="fusion",
    numerics="rounding",
    examples=lambda random: [_weights(random) @ given("v", 3, 5, 7)],
)
def fuse_attention(scores: Term, v: Term, softmax: Softmax) -> Sides:
    """A softmax between two products, however scaled and masked, need not store its scores."""
    return softmax(scores) @ v, lambda: attended(softmax(scores), v)


@_in_written_order
@rule(
    family="fusion",
    numerics="rounding",
    examples=lambda random: [_weights(random).transpose(0, 1).flatten(0, 1) @ given("v", 6, 5, 7)],
)
def fuse_viewed_attention(weights: Term, v: Term, view: Rearrange) -> Sides:
    """The same where the weights are rearranged first, as `bmm` and `einsum` have them."""
    return view(weights) @ v, lambda: attended(view(weights), v)


@_in_written_order
@rule(
    family="fusion",
    numerics="rounding",
    when=lambda weights: not weights.is_constant,
    examples=lambda random: [given("v", 3, 7, 5) @ _weights(random).mT],
)
def fuse_transposed_attention(weights: Term, v: Term) -> Sides:
    """The same with the values on the left."""

    def fused() -> Term | None:
        result = attended(weights.mT, v.mT)
        return result and result.mT

    return v @ weights, fused


def _cleared(weights: Term) -> Term:
    return ops.where(weights.isnan(), 0, weights)


@rule(
    family="fusion",
    numerics="rounding",
    examples=lambda random: [_cleared(_weights(random)) @ given("v", 3, 5, 7)],
)
def fuse_cleared_attention(scores: Term, v: Term, softmax: Softmax) -> Sides:
    """The same where NaN weights become zeros, which is how ONNX spells a fully masked row."""

    def fused() -> Term | None:
        result = attended(softmax(scores), v)
        if result is None or result.op is not contractions.attention:
            return None
        return result.op(*result.operands, **{**result.attrs, "zero_empty": True})

    return _cleared(softmax(scores)) @ v, fused


def _rounded_weights(random: Random) -> list[Term]:
    return [_weights(random).half().float() @ given("v", 3, 5, 7)]


@_in_written_order
@rule(family="fusion", numerics="rounding", examples=_rounded_weights)
def fuse_rounded_attention(weights: Term, v: Term, widen: Cast) -> Sides:
    """The same in a half type, with every rounding kept."""
    return widen(weights) @ v, lambda: attended(widen(weights), v)


@functools.lru_cache(maxsize=16)
def _effect(mask: Term, queries: int, keys: int) -> str | None:
    """What a mask made of literals does, if it does nothing or is the causal one."""
    (values,) = interpreter.evaluate([mask], {})
    kept = values if mask.dtype is DType.bool else values == 0
    if kept.all():
        return "nothing"
    is_selection = mask.dtype is DType.bool or (kept | (values == -math.inf)).all()
    return "causal" if is_selection and (kept == np.tri(queries, keys, dtype=bool)).all() else None


def _a_literal_mask(random: Random) -> list[Term]:
    queries, keys = random.randint(1, 6), random.randint(1, 6)
    q, k, v = given("q", 2, queries, 3), given("k", 2, keys, 3), given("v", 2, keys, 4)
    keep = ops.full((queries, keys), True).tril(random.choice([0, keys]))
    return [ops.scaled_dot_product_attention(q, k, v, keep)]


@in_range
@rule(family="algebra", numerics="rounding", examples=_a_literal_mask)
def know_literal_mask(q: Term, k: Term, v: Term, mask: Term, attend: Attention) -> Sides:
    """A mask that hides nothing is dropped. One that hides the future saves half of the work."""

    def unmasked() -> Term | None:
        queries, keys = q.shape[-2], k.shape[-2]
        if mask.stage is not Stage.LITERAL or not (
            isinstance(queries, int) and isinstance(keys, int)
        ):
            return None
        if any(name == "mask" for name, _ in attend.steps):
            return None
        if max(dims.example(mask.type.elements), queries * keys) > _LARGEST_MASK_READ:
            return None
        effect = _effect(mask, queries, keys)
        if effect == "causal" and attend.fill == -math.inf:
            return attend(q, k, v, causal=True)
        return attend(q, k, v) if effect == "nothing" else None

    return attend(q, k, v, mask), unmasked


def _by_group(term: Term, attend: Head) -> Term | None:
    q, repeated_k, repeated_v, *masks = term.operands
    k, v = (x.operands[0].operands[0] for x in (repeated_k, repeated_v))
    spread = repeated_k.operands[0].shape
    if attend.causal or len(spread) != q.ndim + 1 or q.ndim < 3 or k.shape != v.shape:
        return None
    *batch, groups, sharing, keys, features = spread
    queries = q.shape[-2]
    if k.shape != (*batch, groups, 1, keys, features) or not dims.at_most(queries, _FEW_QUERIES):
        return None
    if not repeated_k.shape[:-2] == q.shape[:-2] == (*batch, groups * sharing):
        return None
    rows = (*batch, groups, sharing * queries)
    masks = [
        x if set(x.shape[-3:-1]) <= {1} else x.expand((*q.shape[:-1], keys)).reshape((*rows, keys))
        for x in masks
    ]
    grouped = attend(q.reshape((*rows, features)), k.squeeze(-3), v.squeeze(-3), *masks)
    return grouped.reshape(term.shape)


def _grouped_heads(random: Random, mask: Term | None = None) -> list[Term]:
    batch, groups, sharing, width = (random.randint(low, 4) for low in (1, 1, 2, 1))
    q = given("q", batch, groups * sharing, 3, width)
    k, v = (given(name, batch, groups, 6, width) for name in "kv")
    return [ops.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)]


@rule(family="algebra", examples=_grouped_heads)
def group_heads(
    q: Term, k: Term, v: Term, expand: Broadcast, merge: Reshape, attend: Attention
) -> Sides:
    """Heads that share their keys and values are one head with more queries."""
    written = attend(q, merge(expand(k)), merge(expand(v)))
    return written, lambda: _by_group(written, attend)


@rule(
    family="algebra",
    examples=lambda random: _grouped_heads(random, given("mask", random.choice([1, 3]), 6)),
)
def group_masked_heads(
    q: Term, k: Term, v: Term, mask: Term, expand: Broadcast, merge: Reshape, attend: Attention
) -> Sides:
    """The same, with a mask."""
    written = attend(q, merge(expand(k)), merge(expand(v)), mask)
    return written, lambda: _by_group(written, attend)


@rule(family="algebra")
def split_attention(q: Term, k: Term, v: Term, attend: Attention) -> Sides:
    """With very few queries, separate kernels fill their vectors better."""
    return attend(q, k, v), lambda: attend(q, k, v).defined()


@rule(family="algebra")
def split_masked_attention(q: Term, k: Term, v: Term, mask: Term, attend: Attention) -> Sides:
    """The same, with a mask."""
    return attend(q, k, v, mask), lambda: attend(q, k, v, mask).defined()


RULES = (
    fuse_attention,
    fuse_viewed_attention,
    fuse_transposed_attention,
    fuse_cleared_attention,
    fuse_rounded_attention,
    know_literal_mask,
    group_heads,
    group_masked_heads,
    split_attention,
    split_masked_attention,
)
