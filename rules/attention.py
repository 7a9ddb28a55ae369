"""Attention as one operator, and as the operators that define it."""

from eggfuse.egraph import ops
from eggfuse.egraph.operators.contractions import attention
from eggfuse.egraph.term import Term
from eggfuse.rules.heads import Attention
from eggfuse.rules.rewrite import Sides, rule
from eggfuse.runtime.types import DType

fusion = rule(family="fusion", numerics="rounding")


@fusion
def fuse_attention(q: Term, keys: Term, v: Term) -> Sides:
    """A softmax between two products never needs its whole matrix of scores."""
    written = ops.softmax(q @ keys, -1) @ v
    return written, lambda: attention(q, keys.mT, v, scale=1, causal=False, zero_empty=False)


@rule(family="fusion", numerics="rounding", when=lambda mask: mask.dtype is not DType.bool)
def fuse_masked_attention(q: Term, keys: Term, v: Term, mask: Term, scale: float) -> Sides:
    """The same, with a scale and an added mask."""
    written = ops.softmax(q @ keys * scale + mask, -1) @ v
    return written, lambda: attention(
        q, keys.mT, v, mask, scale=scale, causal=False, zero_empty=False
    )


@fusion
def fuse_scaled_attention(q: Term, keys: Term, v: Term, scale: float) -> Sides:
    """The same, with a scale."""
    written = ops.softmax(q @ keys * scale, -1) @ v
    return written, lambda: attention(q, keys.mT, v, scale=scale, causal=False, zero_empty=False)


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
    fuse_scaled_attention,
    fuse_masked_attention,
    split_attention,
    split_masked_attention,
)
