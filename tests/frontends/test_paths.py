"""Python that branches on a size from data: each way is compiled, and a call takes one."""

import pytest
import torch
from torch import nn, randn

import eggfuse
from eggfuse.frontends.torch.capture import paths
from support.emulation import Emulated
from support.models import Net, assert_agrees, assert_matches, checked


def rows(x):
    return x[x[:, 0] > 0]


def with_rows(count):
    x = randn(8, 4)
    x[:, 0] = (x[:, 0].abs() + 0.1) * torch.where(torch.randperm(8) < count, 1, -1)
    return x


def early_return(x):
    if not len(y := rows(x)):
        return torch.zeros(0, 3), torch.zeros(0, dtype=torch.long), "kept"
    return y[:, :3] / y.max(), y.argmax(1), "kept"


def three_ways(x):
    if (y := rows(x)).numel() == 0:
        return {"y": x.sum(0, keepdim=True)}
    if y.shape[0] > 5:
        y = y[y[:, 1] > y[5, 1]] - y[5]
    return {"y": y}


def skipped_experts(x):
    out = torch.zeros_like(x)
    for sign in (1, -1):
        (at,) = torch.where(x[:, 0] * sign > 0)
        if len(at):
            out[at] = x[at] - x[at].amax(0) * sign
    return out


def written_through_a_view(x):
    y = rows(x)
    y[:, 1] *= 2
    if len(y):
        y[:, 2:] -= y.min()
    return y


def parity(x):
    count = (x[:, 0] > 0).sum().item()
    return x + 1 if count % 2 else x[:, :3] * count


@pytest.mark.parametrize(
    "model", [early_return, three_ways, skipped_experts, written_through_a_view, parity]
)
def test_each_way_gives_what_eager_does(model):
    fast = checked(model, with_rows(3))
    for count in (0, 1, 6, 8):
        assert_agrees(fast, model, with_rows(count))


def test_a_mask_that_is_an_argument_is_measured_for_each_way():
    def model(x, mask):
        return x[mask].amax(0) if len(mask.nonzero()) else -x[~mask].amax(0)

    fast = checked(model, randn(5, 2), torch.arange(5) > 2)
    assert_agrees(fast, model, randn(5, 2), torch.zeros(5, dtype=torch.bool))


def test_it_saves_and_exports(tmp_path):
    fast = checked(three_ways, with_rows(3))
    fast.save(tmp_path / "model.egf")
    for run in (eggfuse.load(tmp_path / "model.egf"), Emulated(fast)):
        for x in map(with_rows, (0, 2, 8)):
            assert_matches(run(x), three_ways(x))


def test_a_way_may_raise():
    def model(x):
        if len(y := rows(x)) == 0:
            raise ValueError("nothing was found")
        return y[0] + y

    with pytest.raises(ValueError, match="nothing was found"):
        checked(model, with_rows(3))(with_rows(0))


def test_what_comes_before_the_branch_is_done_once():
    def body(self, x):
        self.calls = self.calls + 1
        y = rows(self.gru(self.layer(x * torch.tensor([1.0, 2, 3, 4])))[0])
        return y - y.amax(0) if len(y) else y

    model = Net(body, layer=nn.Linear(4, 4), gru=nn.GRU(4, 4), calls=torch.zeros(()))
    fast = checked(model, randn(40, 4))
    assert model.calls == 2  # one for each of the two that were compared
    products = [x for x in fast.report.kernels if "matmul" in x.operators]
    assert 0 < len(products) <= 3


def forever(x):
    while len(x := x[x[:, 0] > x[:, 0].mean()]):
        pass
    return x


def assigns(self, x):
    if len(rows(x)):
        self.seen = self.seen + 1
    return x + 1


def assigns_twice(self, x):
    self.seen = self.seen + 1
    return assigns(self, x)


def writes_what_it_assigned(self, x):
    self.seen = self.seen + 1
    return x + (self.seen.add_(1) if len(rows(x)) else 1)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (forever, "more than 3 ways"),
        (lambda x: x + 1 if len(rows(x)) else None, "where the other has None"),
        (lambda x: x + 1 if len(rows(x)) else x.sum(), "where the other has .* 0 axes"),
        (lambda x: x + 1 if len(rows(x)) else x, "an argument or a weight itself"),
        (lambda x: x.add_(1) * 2 if len(rows(x)) else -x, "writes to an argument"),
        (lambda x: torch.rand(4) if len(rows(x)) else -x[0], "aten.rand"),
        (Net(assigns, seen=torch.zeros(())), "changes self.seen afterwards"),
        (Net(assigns_twice, seen=torch.zeros(())), "changes its state afterwards"),
        (Net(writes_what_it_assigned, seen=torch.zeros(())), "changes its state afterwards"),
    ],
)
def test_what_no_program_can_do_is_refused(model, reason, monkeypatch):
    monkeypatch.setattr(paths, "_MOST_PATHS", 3)
    with pytest.raises((eggfuse.CaptureError, eggfuse.UnsupportedError), match=reason):
        eggfuse.optimize(model, (with_rows(3),))
    assert getattr(model, "seen", 0) == 0
