"""Attention as one operator, however it is spelled, and as the operators that define it."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from random import Random

import numpy as np

from eggfuse.egraph import interpreter, ops
from eggfuse.egraph.analysis import Classes
from eggfuse.egraph.operators import contractions, elementwise
from eggfuse.egraph.term import Stage, Term
from eggfuse.rules.algebra.growing import GROWTHS
from eggfuse.rules.algebra.scores import SCORES, attended
from eggfuse.rules.heads import Attention
from eggfuse.rules.inference import Conclusion, inference
from eggfuse.rules.rewrite import Sides, in_range, rule
from eggfuse.rules.samples import given
from eggfuse.runtime import dims
from eggfuse.runtime.dims import Dim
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


def _an_attention(random: Random) -> list[Term]:
    weights, v = _weights(random), given("v", 3, 5, 7)
    spellings = [
        weights @ v,
        weights.transpose(0, 1).flatten(0, 1) @ given("v", 6, 5, 7),
        v.mT @ weights.mT,
        ops.where(weights.isnan(), 0, weights) @ v,
        weights.half().float() @ v,
    ]
    return [random.choice(spellings)]


def _in_written_order(added: Sequence[Term]) -> bool:
    """Attention keeps the model's arithmetic, unless a temperature has moved onto the queries."""
    return not any(term.op in (elementwise.mul, elementwise.div) for term in added)


@inference(
    "a product of a softmax of a product",
    SCORES,
    contractions.matmul,
    family="fusion",
    numerics="rounding",
    keeps_range=_in_written_order,
    examples=_an_attention,
)
def fuse_attention(node: Term, classes: Classes) -> Iterator[Conclusion]:
    """A softmax between two products need not store its scores, however scaled and masked."""
    written = classes.oldest(node)
    # What was attention from the start is another only if its queries have other features.
    known = written.operands[0].shape[-1] if written.op is contractions.attention else None
    for place, operand in enumerate(node.operands):
        for path in classes.fact(SCORES, operand):
            is_new = path.has_softmax and path.nodes[0].operands[0].shape[-1] != known
            if weights := is_new and path.spelled(classes):
                v = classes.oldest(node.operands[1 - place])
                sides = (weights.mT, v.mT) if place else (weights, v)
                if result := attended(*sides, zero_empty=path.is_cleared):
                    # Where every NaN was cleared, those that no empty row explains are watched for.
                    tests = (x.operands[0].op for x in path.nodes if x.op is elementwise.where)
                    in_range = False if path.is_cleared and [*tests][-1] is elementwise.ne else None
                    yield Conclusion(
                        result.mT if place else result, path.nodes, keeps_range=in_range
                    )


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


def _by_group(x: Term, classes: Classes) -> Iterator[tuple[Term, Sequence[Term]]]:
    """Keys or values with one head for each run of equal heads, and the e-nodes that show it."""
    if x.shape[-3:-2] in ((), (1,)):
        yield x.reshape((1,) * (3 - x.ndim) + x.shape), ()
    for way in classes.fact(GROWTHS, x):
        if len(way) == 2 and x.ndim >= 3:
            source, (groups, sharing) = way[1].operands[0], ((1,) * 4 + way[1].shape)[-4:-2]
            is_repeat = source.shape == (*x.shape[:-3], groups, 1, *x.shape[-2:])
            if is_repeat and way[1].shape == (*x.shape[:-3], groups, sharing, *x.shape[-2:]):
                yield source.squeeze(-3), way


def _grouped_heads(random: Random) -> list[Term]:
    batch, groups, sharing, width = (random.randint(low, 4) for low in (1, 1, 2, 1))
    q = given("q", batch, groups * sharing, 3, width)
    k, v = (given(name, batch, groups, 6, width) for name in "kv")
    mask = random.choice([None, given("mask", random.choice([1, 3]), 6)])
    return [ops.scaled_dot_product_attention(q, k, v, mask, enable_gqa=groups > 1)]


@inference("attention to repeated heads", GROWTHS, contractions.attention, examples=_grouped_heads)
def group_heads(node: Term, classes: Classes) -> Iterator[Conclusion]:
    """Heads that share their keys and values are one head with more queries."""
    q, keys, values, *masks = map(classes.oldest, node.operands)
    if node.attrs["causal"] or q.ndim < 3 or dims.example(q.shape[-2]) > _FEW_QUERIES:
        return
    *batch, heads, queries, _ = q.shape
    for (k, ours), (v, theirs) in itertools.product(
        *(_by_group(x, classes) for x in (keys, values))
    ):
        groups, length = k.shape[-3:-1]
        if groups == v.shape[-3] != heads and q.shape[:-1] == node.shape[:-1]:
            whole = [
                x
                if set(x.shape[-3:-1]) <= {1}
                else _as_rows(x.expand((*q.shape[:-1], length)), groups)
                for x in masks
            ]
            grouped = node.with_operands([_as_rows(q, groups), k, v, *whole])
            by_query = grouped.reshape((*batch, groups, queries, heads // groups, node.shape[-1]))
            yield Conclusion(by_query.transpose(-2, -3).reshape(node.shape), [*ours, *theirs])


def _as_rows(x: Term, groups: Dim) -> Term:
    """A query's heads stay together, so a causal mask still grows from row to row."""
    *batch, heads, queries, features = x.shape
    by_head = x.reshape((*batch, groups, heads // groups, queries, features))
    return by_head.transpose(-2, -3).reshape(
        (*batch, groups, queries * (heads // groups), features)
    )


@rule(family="algebra")
def split_attention(
    q: Term, k: Term, v: Term, attend: Attention, mask: Term | None = None
) -> Sides:
    """With very few queries, separate kernels fill their vectors better."""
    written = attend(q, k, v, *[mask] if mask else [])
    return written, lambda: written.defined()


RULES = (fuse_attention, know_literal_mask, group_heads, split_attention)
