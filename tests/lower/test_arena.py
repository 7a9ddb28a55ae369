"""The arena never lets live buffers overlap, and reuses the memory of dead ones."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from eggfuse.lower.link.arena import Lifetime, stack
from eggfuse.runtime.memory import aligned

sizes = st.integers(0, 1000)
lifetimes = st.builds(
    lambda first, steps, size: Lifetime(first, first + steps, size),
    st.integers(0, 12),
    st.integers(0, 5),
    sizes,
)


def spans(stacked, size_of):
    found = {}
    for buffer, below in stacked.items():
        start = max((found[other].stop for other in below), default=0)
        found[buffer] = range(start, start + aligned(size_of[buffer]))
    return found


@given(st.lists(st.tuples(lifetimes, sizes), max_size=14))
def test_buffers_that_live_together_are_apart_at_any_sizes(buffers):
    lives = [life for life, _ in buffers]
    stacked = stack(dict(enumerate(lives)))
    for size_of in ([life.size for life in lives], [size for _, size in buffers]):
        where = spans(stacked, size_of)
        for a, b in itertools.combinations(range(len(lives)), 2):
            if lives[a].first <= lives[b].last and lives[b].first <= lives[a].last:
                assert where[a].stop <= where[b].start or where[b].stop <= where[a].start


def test_a_chain_of_any_length_needs_two_buffers():
    stacked = stack({step: Lifetime(step, step + 1, 1024) for step in range(500)})
    assert max(span.stop for span in spans(stacked, [1024] * 500).values()) == 2048


def test_small_buffers_share_the_room_of_a_large_dead_one():
    lives = [Lifetime(0, 1, 4096), *[Lifetime(2, 3, 1024)] * 4]
    where = spans(stack(dict(enumerate(lives))), [life.size for life in lives])
    assert max(span.stop for span in where.values()) == 4096


def test_buffers_that_all_live_together_each_name_one_other():
    stacked = stack({step: Lifetime(step, 300, 64) for step in range(300)})
    assert max(map(len, stacked.values())) == 1
