"""Loops and branches: native, optimized inside, and failing only where eager does."""

import pytest
import torch
from torch import nn, randn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan
from torch.export import Dim

import eggfuse
from eggfuse.runtime.program import Launch
from support.models import Net, assert_agrees, assert_matches, checked
from support.stages import imported, interpreted


def while_loop(test, turn, carried):
    """Eager's own compiles itself for each call, which takes seconds."""
    if torch.compiler.is_compiling():
        return torch.while_loop(test, turn, carried)
    while test(*carried):
        carried = turn(*carried)
    return carried


def cond(condition, then, otherwise, operands):
    if torch.compiler.is_compiling():
        return torch.cond(condition, then, otherwise, operands)
    return (then if condition else otherwise)(*operands)


def is_native(fast):
    return all(isinstance(step, Launch) for step in fast._runner.executable.program.steps)


def test_a_loop_takes_as_many_turns_as_its_data_asks_for():
    def body(x):
        start = x.abs() + 1, x.flip(0), torch.tensor(0)
        a, b, turns = while_loop(
            lambda a, b, i: a.sum() < 99, lambda a, b, i: (a * 2 + b.abs(), a.clone(), i + 1), start
        )
        return a - 1, b, turns

    fast, program = checked(body, randn(3)), imported(body, randn(3))
    for x in (randn(3) * 9, randn(3) + 500):
        assert_agrees(fast, body, x)
        assert_matches(tuple(interpreted(program, x)), body(x))
    assert is_native(fast)


def test_a_body_is_rewritten_packed_and_threaded_and_sees_new_weights():
    def body(m, x, turns):
        def turn(i, h):
            return i + 1, torch.tanh(m.second(m.first(h)) + m.skip(x))

        return while_loop(lambda i, h: i < turns, turn, (torch.tensor(0), x * 2))[1]

    model = Net(body, first=nn.Linear(96, 400), second=nn.Linear(400, 96), skip=nn.Linear(96, 96))
    args = randn(200, 96), torch.tensor(50)
    fast = checked(model, *args, threads=2)
    products = [each for each in fast.report.kernels if "matmul" in each.operators]
    assert [each.result for each in products] == ["float32[200, 96]"] * 2
    assert "tanh" in products[1].operators and "pack_weights" in products[1].rules
    with torch.no_grad():
        model.first.weight.mul_(0.5)
    assert_agrees(fast, model, *args)
    assert all(step.seconds >= 0 for step in fast.profile(*args).steps)


def test_integers_index_inside_a_loop_and_a_bad_one_names_its_line():
    def body(table, turns):
        def turn(i, total, seen):
            seen = seen.clone()
            seen[i] = total
            return i + 1, total + table[i].sum(), seen

        start = 0, torch.zeros(()), torch.zeros(9)
        return while_loop(lambda i, *_: i < turns, turn, start)

    fast = checked(body, randn(5, 4), torch.tensor(4))
    with pytest.raises(IndexError, match="test_control_flow"):
        fast(randn(5, 4), torch.tensor(10**12))
    assert_agrees(fast, body, randn(5, 4), torch.tensor(5))


def test_loops_and_branches_nest_over_dynamic_sizes():
    def body(x, w):
        def shrink(y):
            return while_loop(lambda z: z.abs().max() > 1, lambda z: (z / 2,), (y @ w,))[0]

        def turn(i, y):
            return i + 1, cond(i % 2 == 0, shrink, lambda y: y.softmax(0) * 9, (y,))

        return while_loop(lambda i, y: i < 5, turn, (torch.tensor(0), x))[1]

    fast = checked(body, randn(6, 4), randn(4, 4), dynamic_shapes=({0: Dim("n", min=2)}, None))
    assert_agrees(fast, body, randn(33, 4), randn(4, 4))
    assert is_native(fast)


def test_only_the_branch_that_is_taken_runs():
    def body(x):
        def endless(x):
            return while_loop(lambda y: y.sum() != 0, lambda y: (y.abs(),), (x,))[0] + 1

        return cond(x.sum() == 0, endless, lambda x: x.cumsum(0), (x,))

    assert_agrees(checked(body, torch.ones(4)), body, torch.zeros(4))


def test_scan_and_map():
    def body(h, xs):
        last, ys = scan(lambda h, x: (h + x, h * x), h, xs)
        return last, ys, map_rows(lambda x, h: x.softmax(0) + h, xs, h)

    h, xs = randn(3), randn(7, 3)
    fast = eggfuse.optimize(body, (h, xs), strict=True)
    sums = h + xs.cumsum(0)
    assert_matches(fast(h, xs), (sums[-1], (sums - xs) * xs, xs.softmax(1) + h))


def test_a_long_recurrence_is_a_loop():
    fast = checked(nn.LSTM(3, 5, bidirectional=True).eval(), randn(33, 2, 3))
    assert any("loop" in each.operators for each in fast.report.kernels)


def test_a_loop_with_a_fallback_inside_runs_in_pytorch():
    def body(x):
        return while_loop(lambda x: x.sum() < 99, lambda x: (x.i0() + x,), (x.abs(),))[0] - 1

    with pytest.warns(UserWarning, match="while_loop"):
        fast = eggfuse.optimize(body, randn(3))
    assert_agrees(fast, body, randn(3))
    assert "i0" in fast.report.fallbacks[0].reason


def test_a_loop_comes_back_from_the_disk_cache_and_from_a_file(monkeypatch, tmp_path):
    monkeypatch.setenv("EGGFUSE_DISABLE_CACHE", "0")
    monkeypatch.setenv("EGGFUSE_CACHE_DIR", str(tmp_path))
    first, second = (checked(nn.RNN(3, 4).eval(), randn(33, 1, 3)) for _ in range(2))
    assert "lower" in first.report.compile_seconds and "lower" not in second.report.compile_seconds
    second.save(tmp_path / "loop")
    assert_agrees(eggfuse.load(tmp_path / "loop"), second, randn(33, 1, 3))
