"""Several scatters in a row into one argument."""

import torch

import eggfuse


def in_turn(cache, places, new):
    first = cache.index_copy_(0, places, new).sum(0)
    return first, cache.index_copy_(0, places + 1, new * first).sum(0)


def keeping_the_first(cache, places, new):
    first = cache.index_copy_(0, places, new).clone()
    return cache.index_copy_(0, places + 1, -new) * 2 - first.flip(0)


def then_replaced(cache, places, new):
    cache.copy_(cache.index_copy(0, places, new).flip(0) + 1)
    return new


def test_they_copy_nothing_and_lose_no_value_that_is_still_needed():
    for model in (in_turn, keeping_the_first, then_replaced):
        ours, places, new = torch.randn(77, 8), torch.tensor([3, 9]), torch.randn(2, 8)
        fast, theirs = eggfuse.optimize(model, (ours, places, new), strict=True), ours.clone()
        torch.testing.assert_close(
            (fast(ours, places, new), ours), (model(theirs, places, new), theirs)
        )
        homes = {x.home.name for x in fast._runner.executable.program.buffers if 77 in x.type.shape}
        assert model is not in_turn or homes == {"INPUT"}
