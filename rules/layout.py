"""Which layouts each tensor is offered. The cost model decides which it gets."""

from collections.abc import Iterator
from random import Random

from eggfuse.egraph.alternatives import PACKED, Layout
from eggfuse.egraph.operators import contractions, indexing, narrow, reductions, winograd
from eggfuse.egraph.term import Role, Term
from eggfuse.rules.placement import Offer, Spread
from eggfuse.rules.samples import given, weight

Offers = Iterator[tuple[Term, Layout]]

_KEEP_AXES = (indexing.pad, indexing.concat, indexing.slice_, reductions.pool)


def _channels_last(term: Term) -> Offers:
    if term.op in narrow.CONVOLUTIONS:
        layout = Layout((0, *range(2, term.ndim), 1))
        yield from ((each, layout) for each in (term, term.operands[0]) if not each.is_constant)


def _alike(term: Term) -> Iterator[Term]:
    if term.op.role in (Role.ELEMENTWISE, Role.REDUCTION) or term.op in _KEEP_AXES:
        yield from (x for x in term.operands if x.ndim == term.ndim and not x.is_constant)


def _as_read(term: Term) -> Offers:
    if term.op is indexing.permute and term.operands[0].op is contractions.attention:
        yield term.operands[0], Layout(term.attrs["order"])
    if term.op is contractions.attention:
        for mask in term.operands[3:]:
            if mask.ndim >= 2 and not mask.is_constant:
                yield mask, Layout((*range(mask.ndim - 2), mask.ndim - 1, mask.ndim - 2))


def _by_tile(term: Term) -> Offers:
    if term.op in (winograd.to_tiles, winograd.from_tiles):
        yield term if term.op is winograd.to_tiles else term.operands[0], Layout((1, 0, 2))


def _packed(term: Term) -> Offers:
    if term.is_constant:
        yield term, PACKED


def _masked_attention(random: Random) -> list[Term]:
    queries, keys = random.randint(2, 20), random.randint(2, 20)
    q, k, mask = given("q", 2, queries, 8), given("k", 2, keys, 8), given("mask", queries, keys)
    return [q.scaled_dot_product_attention(k, k, mask.tanh()).transpose(0, 1).relu()]


def _small_convolution(random: Random) -> list[Term]:
    channels = random.randint(16, 23)
    image = given("x", 1, channels, random.randint(5, 9), 8)
    return [image.conv2d(weight("w", random.randint(2, 9), channels, 3, 3), padding=1)]


RULES = (
    Offer(
        name="channels_last",
        family="layout",
        doc="A convolution's image and result may have their channels innermost.",
        offers=_channels_last,
    ),
    Spread(
        name="share_layout",
        family="layout",
        doc="Operators that keep their axes can work in their neighbours' layouts.",
        alike=_alike,
    ),
    Offer(
        name="store_as_read",
        family="layout",
        doc="Attention's mask and its result may be stored in the order in which they are read.",
        offers=_as_read,
        examples=_masked_attention,
    ),
    Offer(
        name="store_by_tile",
        family="layout",
        doc="All the points of one Winograd tile may lie together.",
        offers=_by_tile,
        examples=_small_convolution,
    ),
    Offer(
        name="pack_weights",
        family="layout",
        doc="A weight is laid out ahead of time, in the order in which its kernel reads it.",
        offers=_packed,
    ),
)
