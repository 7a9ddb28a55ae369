"""Strides, views and writes are eager's, for every layout of the arguments."""

import pytest
import torch
import torch.nn.functional as F
from torch import randn
from torch.export import Dim

import eggfuse
from benchmarks.twins import LAYOUTS
from support.models import assert_agrees, assert_matches


def zero_first(x):
    y = x + 1
    y.flatten(1, 2)[:, 0] = 0  # of a copy, if those axes cannot be merged
    return y


def many(x):
    return (
        x * 2,
        x.contiguous(),
        x.mT.sin(),
        x.reshape(2, -1),
        x.sum(1, keepdim=True).expand_as(x),
        (x + 1)[..., ::2],
        (x + 2).contiguous(memory_format=torch.channels_last),
        F.max_pool2d(x, 2),
        torch.cat([x, x], 1),
        zero_first(x),
        x.contiguous().mul_(2) + 1,
    )


def placing(results, x):
    return [(y.stride(), y.untyped_storage() is x.untyped_storage()) for y in results]


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="eggfuse", options={"strict": True})


@pytest.mark.parametrize("entry", [compiled, lambda f: eggfuse.optimize(f, (randn(2, 3, 4, 6),))])
def test_each_layout_gives_eagers_strides_aliases_and_writes(entry):
    fast, values = entry(many), randn(2, 3, 4, 6)
    for name, arrange in LAYOUTS.items():
        ours, theirs = arrange(values.clone()), arrange(values.clone())
        got, want = fast(ours), many(theirs)
        assert_matches((got, ours), (want, theirs))
        assert placing(got, ours) == placing(want, theirs), name


def test_the_example_itself_may_be_a_slice():
    whole = torch.ones(4, 6)
    fast = eggfuse.optimize(lambda x: x.contiguous().mul_(2), (whole[:, :3],))
    assert (fast(whole[:, :3]) == 2).all() and (whole == 1).all()
    assert fast(dense := torch.ones(4, 3)) is dense and (dense == 2).all()


def test_a_view_that_eager_cannot_take_raises_as_eager_does():
    fast = eggfuse.optimize(lambda x: x.view(-1) + 1, (randn(3, 4),))
    with pytest.raises(RuntimeError, match=r"x has strides \(1, 3\).*test_strides\.py"):
        fast(randn(4, 3).T)


def test_layouts_that_only_move_the_results_share_one_program(caplog):
    fast = eggfuse.optimize(lambda x: x.sum(0), (randn(3, 4),))
    assert_agrees(fast, lambda x: x.sum(0), randn(4, 3).T)
    assert not caplog.text


def attend(x):
    heads = x.view(2, 3, 2, 4).transpose(1, 2)
    y = F.scaled_dot_product_attention(heads, heads, heads)
    torch._dynamo.graph_break()
    return y.transpose(1, 2).view(2, 3, 8)


def write_to_a_copy(x):
    y = x.mT + 1
    torch._dynamo.graph_break()
    y.contiguous().zero_()
    return y


@pytest.mark.parametrize("function", [attend, write_to_a_copy])
def test_code_after_a_graph_break_finds_the_strides_that_dynamo_expects(function):
    assert_agrees(compiled(function), function, randn(2, 3, 8))


def test_written_arguments_may_interleave():
    def swap(a, b):
        a.add_(b), b.neg_()
        return a * b

    ours = randn(3, 2, 4)
    theirs, fast = ours.clone(), eggfuse.optimize(swap, ours.unbind(1))
    assert_matches((fast(*ours.unbind(1)), ours), (swap(*theirs.unbind(1)), theirs))


@pytest.mark.parametrize("shapes", [None, [{0: Dim.AUTO}] * 3])
@pytest.mark.parametrize("example", [(0, 0, 0), (0, 1, 2)])
def test_a_model_can_tell_that_two_arguments_are_one_tensor(example, shapes):
    def model(a, b, c):
        return a * 2 if a is b is c else a + b - c if b is not c else a

    values = list(randn(3, 4))
    fast = eggfuse.optimize(model, [values[at] for at in example], dynamic_shapes=shapes)
    for places in ((0, 0, 0), (0, 1, 2), (0, 1, 1), (2, 2, 2)):
        assert_agrees(fast, model, *(values[at] for at in places))


def test_a_view_at_dynamic_sizes_shares_its_memory():
    def model(x):
        return x.view(x.shape[0] * 2, 2)[x.shape[0] :]

    fast, x = eggfuse.optimize(model, (randn(3, 4),), dynamic_shapes=[{0: Dim.AUTO}]), randn(9, 4)
    assert fast(x).is_set_to(model(x))


def test_an_argument_is_reshaped_in_place():
    fast, x = eggfuse.optimize(lambda x: x.t_().unsqueeze_(0) + 1, (randn(2, 3),)), randn(2, 3)
    want = x.T[None] + 1
    assert_matches(fast(x), want)
    assert (x.shape, x.stride()[1:]) == ((1, 3, 2), (1, 3))


def test_a_large_result_is_an_ordinary_tensor():
    x = torch.zeros(5 << 20)
    y = eggfuse.optimize(lambda x: x + 1, (x,))(x).resize_(6 << 20)
    assert (y[: 5 << 20] == 1).all()


def test_a_saved_model_refuses_strides_that_would_change_its_answer(tmp_path):
    x = randn(2, 3, 4, 6)
    eggfuse.optimize(zero_first, (x,)).save(tmp_path / "model.egf")
    loaded = eggfuse.load(tmp_path / "model.egf")
    assert_agrees(loaded, zero_first, x)
    with pytest.raises(eggfuse.InputError, match="contiguous"):
        loaded(LAYOUTS["channels last"](x))
