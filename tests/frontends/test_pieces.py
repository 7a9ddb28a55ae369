"""Wide concatenations and long chains of slice assignments stay shallow and narrow."""

import itertools
from random import Random

import numpy as np
import pytest
import torch

from eggfuse.egraph import interpreter, ops
from eggfuse.egraph.operators import indexing
from eggfuse.egraph.ops.shapes import MOST_PIECES
from eggfuse.egraph.term import subterms
from eggfuse.frontends.torch import pieces
from eggfuse.rules.samples import given
from support.models import checked
from support.stages import imported


def copied(root):
    """The elements that its concatenations move."""
    return sum(term.type.elements for term in subterms([root]) if term.op is indexing.concat)


def test_a_stack_of_many_tensors_is_a_tree_in_their_order():
    parts = {given(f"x{at}", 2): np.float32([at, -at]) for at in range(1100)}
    whole = ops.stack(list(parts), 1)
    assert max(len(term.operands) for term in subterms([whole])) <= MOST_PIECES
    assert copied(whole) <= 3 * whole.type.elements
    (value,) = interpreter.evaluate([whole], parts)
    np.testing.assert_array_equal(value, np.stack(list(parts.values()), 1))


@pytest.mark.parametrize("order", ["forwards", "backwards", "shuffled"])
def test_filling_a_tensor_row_by_row_copies_each_row_a_few_times(order):
    rows = list(range(600))[:: -1 if order == "backwards" else 1]
    if order == "shuffled":
        Random(0).shuffle(rows)
    y = given("y", 600, 4)
    for row in rows:
        y = pieces.spliced(y, 0, row, given(f"row{row}", 4).unsqueeze(0))
    assert copied(y) <= 3 * y.type.elements
    assert all(pieces.selected(y, 0, row) is given(f"row{row}", 4) for row in rows)


@pytest.mark.parametrize("seed", range(5))
def test_overlapping_reads_and_writes_along_either_axis_give_numpys_values(seed):
    random, expected = Random(seed), np.arange(300, dtype=np.float32).reshape(100, 3)
    y = given("y", 100, 3)
    values = {y: expected.copy()}
    for _ in range(120):
        axis = int(random.random() < 0.03)
        length = random.randint(1, 3)
        source, target = (random.randint(0, y.shape[axis] - length) for _ in range(2))
        part = pieces.forwarded(y.narrow(axis, source, length)) + 1
        y = pieces.spliced(y, axis - 2, target, part)
        lines = np.moveaxis(expected, axis, 0)
        lines[target : target + length] = lines[source : source + length] + 1
    np.testing.assert_array_equal(next(interpreter.evaluate([y], values)), expected)


def test_a_models_assignments_are_joined_once():
    def running(x):
        totals = torch.zeros_like(x)
        for row, column in itertools.product(range(1, 4), range(3)):
            totals[row, column] = totals[row - 1, column] / 2 + x[row, column]
        return totals

    x = torch.randn(4, 3)
    assert copied(imported(running, x).graph.outputs[0]) <= 2 * x.numel()
    checked(running, x)
