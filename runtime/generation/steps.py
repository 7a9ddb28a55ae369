"""Reads tokens of several sequences in one call of the decoder."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from eggfuse.runtime.generation.cache import Cache, Entry, Holding, Key
from eggfuse.runtime.generation.decoder import Decoder
from eggfuse.runtime.generation.pages import DISCARDED, EMPTY
from eggfuse.runtime.generation.rows import Source, parts_of
from eggfuse.runtime.types import Array

CHUNK = 256  # tokens in a call, which bound its memory and the wait of those who are decoding
MOST_ROWS = CHUNK

MOST_SOURCES = 8  # in a call of the encoder
_FREE_TOKENS = 16  # of padding: they take no longer than reading the weights once more


class Programs(NamedTuple):
    """See `decoder.py` for their arguments."""

    step: Callable[..., Array]
    encode: Callable[..., Any] | None = None
    edition: Callable[[], object] = lambda: None  # changes when cached keys go out of date


class Job(NamedTuple):
    """Some of a sequence's unread tokens."""

    holding: Holding
    key: Key
    entry: Entry
    tokens: int

    @property
    def end(self) -> int:
        return len(self.entry.slots) + self.tokens


def job_of(decoder: Decoder, holding: Holding, key: Key) -> Job:
    entry = holding.entries[key]
    is_whole = decoder.turns or decoder.uncached is not None  # keys depend on what follows
    return Job(holding, key, entry, entry.unread if is_whole else min(entry.unread, CHUNK))


def batches(decoder: Decoder, jobs: Sequence[Job]) -> Iterator[list[Job]]:
    """Jobs of about as many tokens go together, the shortest first."""
    kinds: dict[Hashable, list[list[Job]]] = {}
    for job in sorted(jobs, key=lambda each: each.tokens):
        source = job.entry.row.source
        kind = decoder.pads_freely or (job.end, source and len(source.mask))
        # Where keys depend on the longest position of a batch, only a caller's own rows may count.
        made = kinds.setdefault((kind, job.holding if decoder.turns else None), [[]])
        padded, real = job.tokens * (len(made[-1]) + 1), sum(x.tokens for x in (*made[-1], job))
        is_lean = padded <= min(real + max(_FREE_TOKENS, real // 8), CHUNK)
        if made[-1] and not (is_lean or (decoder.turns and len(made[-1]) < MOST_ROWS)):
            made.append([])
        made[-1].append(job)
    return (batch for made in kinds.values() for batch in made)


def encode(programs: Programs, cache: Cache, holding: Holding) -> None:
    """The sources of its rows that are new."""
    named = dict.fromkeys(each.row.source for each in holding.entries.values())
    while new := [each for each in named if each and each not in holding.sources]:
        assert programs.encode and cache.source_pages
        some = [each for each in new if each.inputs.shape == new[0].inputs.shape][:MOST_SOURCES]
        none = np.zeros(0, np.int64)
        slots = [cache.source_pages.extended(none, len(each.mask)) for each in some]
        inputs = np.stack([each.inputs for each in some])
        programs.encode(inputs, _table(some, slots), cache.source_pages.arrays)
        holding.sources.update(zip(some, slots, strict=True))


def step(programs: Programs, cache: Cache, jobs: Sequence[Job]) -> Array:
    """Rows are aligned at their ends. One with fewer new tokens reads some old ones again."""
    tokens, length = max(job.tokens for job in jobs), max(job.end for job in jobs)
    new = np.zeros((3, len(jobs), tokens), np.int64)
    held = np.zeros((2, len(jobs), length), np.int64)
    new[2], held[0] = DISCARDED, EMPTY
    grown = [cache.pages.extended(job.entry.slots, job.tokens) for job in jobs]
    for at, (job, slots) in enumerate(zip(jobs, grown, strict=True)):
        ids, positions, mask = parts_of(job.entry.row.codes[: job.end])
        real = min(tokens, job.end)
        new[0, at, :-real] = ids[0]
        new[:2, at, -real:] = ids[-real:], positions[-real:]
        new[2, at, -job.tokens :] = slots[-job.tokens :]
        held[:, at, -job.end :] = slots, mask
    more: tuple[Any, ...] = ()
    if cache.source_pages:
        pairs = [(job.holding, x) for job in jobs if (x := job.entry.row.source)]
        table = _table([x for _, x in pairs], [holding.sources[x] for holding, x in pairs])
        more = table, cache.source_pages.arrays
    logits = programs.step(new, held, cache.pages.arrays, *more)
    for job, slots in zip(jobs, grown, strict=True):
        job.holding.entries[job.key] = Entry(job.entry.row, slots)
    return logits


def _table(sources: Sequence[Source], slots: Sequence[Array]) -> Array:
    table = np.zeros((2, len(sources), max(map(len, slots))), np.int64)
    table[0] = EMPTY
    for at, (source, own) in enumerate(zip(sources, slots, strict=True)):
        table[:, at, : len(own)] = own, source.mask
    return table
