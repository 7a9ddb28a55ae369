"""A chain of reshapes and transposes is one index, whose terms must not outgrow 64 bits."""

import pytest
import torch

import eggfuse


@pytest.mark.parametrize(
    ("example", "given", "rows", "count"),
    [((8, 32), None, 4, 20), ((12, 2048), (512, 2048), 2048, 8)],
)
def test_repeated_shuffles(example, given, rows, count):
    def shuffled(x):
        for _ in range(count):
            turned = x.reshape(rows, -1).T
            x = (turned if given else turned.flip(0)).reshape(x.shape)
        return x

    dynamic = ({0: torch.export.Dim.DYNAMIC},) if given else None
    fast = eggfuse.optimize(shuffled, torch.randn(example), dynamic_shapes=dynamic)
    x = torch.randn(given or example)
    assert torch.equal(fast(x), shuffled(x))
