"""An element that is picked from a tensor equals itself, however it is picked."""

import pytest
import torch
import torch.nn.functional as F
from torch import randn

import eggfuse
from benchmarks.nests import small_machine

PICKS = {
    "gathered": lambda s, at: s.gather(1, at[:, None]),
    "indexed": lambda s, at: s[torch.arange(len(s)), at][:, None],
    "diagonal": lambda s, at: s.diagonal()[:, None],
    "sliced": lambda s, at: s[:, :1],
    "by a one-hot": lambda s, at: (s * F.one_hot(at, s.shape[1])).sum(1, True),
    "third best": lambda s, at: s.topk(3).values[:, -1:],
}
SCORES = {
    "product": lambda x, y: x @ y.T / 0.07,
    "likelihood": lambda x, y: (x @ y.T / 9).log_softmax(1),
    "distance": lambda x, y: (x[:, None] - y).square().sum(-1),
}


@pytest.mark.parametrize(
    ("scores", "pick"),
    [*(("product", x) for x in PICKS), ("likelihood", "gathered"), ("distance", "sliced")],
)
def test_each_row_holds_what_was_picked_from_it(scores, pick):
    def holds(x, y, at):
        s = SCORES[scores](x, y)
        return (s == PICKS[pick](s, at)).any(1)

    args = randn(200, 33), randn(700, 33), torch.randint(700, (200,))
    assert eggfuse.optimize(holds, args, target=small_machine())(*args).all()


def test_so_does_a_difference_and_a_branch():
    def ties(x, y):
        s = x @ y.T
        return ((s - s.diagonal()[:, None]).abs() > 0).logical_not().any(1)

    def branch(x, y):
        return torch.cond(x.sum() > 0, ties, lambda x, y: ties(y, x), (x, y))

    args = randn(200, 33), randn(200, 33)
    assert all(eggfuse.optimize(each, args)(*args).all() for each in (ties, branch))


def test_a_diagonal_that_is_subtracted_leaves_zeros():
    def others(x):
        s = x @ x.T
        return s - torch.diag(s.diagonal())

    x = randn(211, 33)
    assert not eggfuse.optimize(others, x)(x).diagonal().any()


def test_what_is_not_compared_is_still_picked_early():
    def margin(x, y):
        s = x @ y.T
        return s[:, :1] - s[:, 1:2]

    fast = eggfuse.optimize(margin, (randn(200, 33), randn(700, 33)))
    assert "700" not in " ".join(each.result for each in fast.report.kernels)
