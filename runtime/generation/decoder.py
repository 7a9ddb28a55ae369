"""What is known of a compiled decoder, and how it is called. A saved file spells these records.

A *slot* holds one token's keys and values. The programs take arrays of int64, and pools:

    step(new, held, pools[, source, source_pools]) -> the logits after each row's last token
    encode(inputs, source, source_pools)

`new[:, row, token]` is an id, a position and the slot to write. `held[:, row, token]` is the slot
to read and 1, or 0 for padding; it ends with the new tokens. `source` is the like for the encoder's
tokens, whose slots `encode` writes.
"""

from dataclasses import dataclass

from eggfuse.runtime.types import DType, TensorType

ENCODE = "encode"  # the encoder's entry point
KEPT_TOKENS = 4096
PAGE_BITS = 4
PAGE = 1 << PAGE_BITS  # slots


@dataclass(frozen=True)
class Pool:
    """An array `[page * stream * slot, feature]`. A stream is one head's keys, or its values."""

    dtype: DType
    streams: int
    features: int


@dataclass(frozen=True)
class Encoder:
    name: str  # of its input
    pools: tuple[Pool, ...]
    vocabulary: int = 0
    features: TensorType | None = None  # of one input, unless that is token ids
    tokens: int = 0  # that it makes of the features, or the most ids that it takes


@dataclass(frozen=True)
class Decoder:
    pools: tuple[Pool, ...]
    vocabulary: int
    length: int  # of the longest sequence
    limit: str = ""  # what sets that, in words
    encoder: Encoder | None = None
    turns: tuple[int, ...] = ()  # the lengths on reaching which all keys must be computed again
    uncached: int | None = None  # a token after which they always must
    pads_freely: bool = False  # padding on the left changes nothing
    refusal: str = ""  # why `generate` would not give transformers' tokens, if it would not
    window: int | None = None  # the fewest tokens that a layer looks back over
    kept_tokens: int = KEPT_TOKENS  # of finished sequences, for a second turn
    settings: str = "{}"  # the model's `generation_config`, in JSON
