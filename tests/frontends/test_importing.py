"""The importer: exported programs become graphs that mean the same."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

from eggfuse import ops
from eggfuse.egraph.graph import Check
from eggfuse.runtime.errors import UnsupportedError
from support.models import Net, assert_matches, residual_block
from support.stages import imported, interpreted, operators_in


def written_through_a_view(x):
    y = x * 2
    y[:, 1:3].zero_()
    return y.add_(x).relu_()


MODELS = {
    "block": lambda: (residual_block(4), randn(1, 4, 5, 5), randn(1, 4, 5, 5)),
    "encoder": lambda: (nn.TransformerEncoderLayer(8, 2, 16).eval(), randn(5, 2, 8)),
    "decomposed": lambda: (lambda x: torch.lerp(F.glu(x), x[:, :2], 0.25), randn(3, 4)),
    "in place": lambda: (written_through_a_view, randn(3, 4)),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_graph_computes_what_the_model_does_with_no_fallback(name):
    model, *args = MODELS[name]()
    program = imported(model, *args)
    assert "opaque" not in operators_in(program.graph)
    assert_matches(interpreted(program, *args), [model(*args)])


def test_it_builds_just_what_ops_builds():
    graph = imported(lambda x, w: F.gelu(F.linear(x, w) * 2), randn(3, 4), randn(5, 4)).graph
    assert graph.outputs[0] is ops.gelu(ops.linear(*graph.inputs) * 2)


def test_weights_are_the_models_own_and_a_written_buffer_is_an_input():
    model = Net(lambda m, x: m.total.add_(x * m.scale), total=torch.zeros(3), scale=randn(3))
    program = imported(model, randn(3))
    (weight,), (state,), (update,) = program.weights.values(), program.state, program.graph.updates
    assert weight is model.scale and state is model.total
    assert update.target is program.graph.inputs[1]


def test_a_lookup_brings_a_check_that_the_interpreter_makes():
    program = imported(nn.Embedding(5, 2), torch.tensor([1]))
    assert [type(effect) for effect in program.graph.effects] == [Check]
    with pytest.raises(IndexError, match="out of range"):
        interpreted(program, torch.tensor([5]))


def test_a_term_remembers_its_operator_module_and_innermost_line():
    def helper(x):
        return x.exp()

    graph = imported(
        Net(lambda m, x: m.inner(x), inner=Net(lambda _, x: helper(x))), randn(3)
    ).graph
    line = f"{__file__}:{helper.__code__.co_firstlineno + 1}"
    assert graph.origins[graph.outputs[0]] == ("aten.exp.default", "inner", line)


def test_an_input_that_the_language_cannot_hold_is_named():
    with pytest.raises(UnsupportedError, match=r"input is torch\.float32 .* on meta"):
        imported(nn.ReLU(), randn(3, device="meta"))
