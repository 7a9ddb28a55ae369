"""ONNX's random operators. Their distributions are the standard's, and their values our own."""

import struct
from typing import Any

from eggfuse.egraph import ops
from eggfuse.egraph.ops.promotion import arithmetic_dtype
from eggfuse.egraph.ops.random import Generator
from eggfuse.egraph.term import Term
from eggfuse.frontends.onnx.table import OnnxCall, moves, translates
from eggfuse.runtime.types import DType


def _generator(call: OnnxCall, seed: float | None) -> Generator:
    bits = None if seed is None else int.from_bytes(struct.pack(">d", seed))
    return call.known.random.seeded(bits)


@translates("RandomNormal", "RandomNormalLike")
def _normal(
    call: OnnxCall,
    like: Term | None = None,
    *,
    mean: float,
    scale: float,
    dtype: int = 0,
    seed: float | None = None,
    shape: Any = (),
) -> Term:
    return _generator(call, seed).normal(
        like.shape if like else tuple(shape), call.result.held, mean, scale
    )


@translates("RandomUniform", "RandomUniformLike")
def _uniform(
    call: OnnxCall,
    like: Term | None = None,
    *,
    low: float,
    high: float,
    dtype: int = 0,
    seed: float | None = None,
    shape: Any = (),
) -> Term:
    return _generator(call, seed).uniform(
        like.shape if like else tuple(shape), call.result.held, low, high
    )


@translates("Bernoulli")
def _bernoulli(call: OnnxCall, p: Term, *, dtype: int = 0, seed: float | None = None) -> Term:
    return _generator(call, seed).bernoulli(p.shape, p)


@translates("Multinomial")
def _multinomial(
    call: OnnxCall, logits: Term, *, dtype: int, sample_size: int, seed: float | None = None
) -> Term:
    return _generator(call, seed).categorical(logits.softmax(-1), sample_size)


@moves("Dropout")
def _dropout(
    call: OnnxCall,
    x: Term,
    ratio: Any = None,
    training: Term | None = None,
    *,
    seed: int | None = None,
    is_test: int = 1,
) -> list[Term]:
    flags = DType.bool if call.version >= 10 else x.dtype
    training = ops.to(not is_test if training is None else training, DType.bool).reshape(())
    if call.known.certain(training) == False:  # noqa: E712 (it is an array, or None)
        return [x, ops.full(x.shape, 1, dtype=flags)]
    wide = arithmetic_dtype(x.dtype)
    share = ops.to(0.5 if ratio is None else ratio, wide).reshape(()).where(training, 0)
    call.raises(ValueError, "the ratio is not from 0 up to 1", (share < 0) | (share >= 1))
    kept = ~_generator(call, seed).bernoulli(x.shape, share)
    return [(x.to(wide) * kept.to(wide) / (1 - share)).to(x.dtype), kept.to(flags)]
