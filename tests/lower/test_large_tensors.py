"""Indices into tensors of over 2**32 elements. Memory that is never written takes no room."""

import mmap

import pytest
import torch
from torch.export import Dim

import eggfuse
from support.models import assert_agrees

ROWS, COLUMNS = 2**16 + 3, 2**16 + 5


def picks(x, rows):
    flat = x.flatten()
    return (
        x[rows][:, -9:],
        x[-2:].sum(1),
        x[:, -1].flip(0) + 1,
        x.T[-3:, -40:] * 2,
        flat[rows * x.shape[1] + 7],
        x[-4:, -64:].float() @ x[-64:, -4:].float(),
    )


@pytest.mark.parametrize("dynamic", [False, True])
def test_far_elements_are_read(dynamic):
    try:
        pages = mmap.mmap(-1, ROWS * COLUMNS, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError:
        pytest.skip("4 GB of address space is refused")
    x = torch.frombuffer(pages, dtype=torch.uint8).view(ROWS, COLUMNS)
    x[-64:], x[2**15 + 1] = torch.randint(9, (64, COLUMNS)), 5
    rows = torch.tensor([ROWS - 1, 2**15 + 1, 0])
    if dynamic:
        shapes = ({0: Dim("rows", min=70)}, None)
        fast = eggfuse.optimize(picks, (x[:80], rows % 80), dynamic_shapes=shapes, strict=True)
    else:
        fast = eggfuse.optimize(picks, (x, rows), strict=True)
    assert_agrees(fast, picks, x, rows)
