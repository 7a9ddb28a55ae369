"""What a compile stores and prices is in proportion to the model, not to its inputs."""

import pytest
import torch
from torch import nn

from eggfuse import targets
from eggfuse.egraph import ops
from eggfuse.egraph.elements import formula
from eggfuse.egraph.graph import Graph
from eggfuse.egraph.operators import sources
from eggfuse.egraph.term import subterms
from eggfuse.extract.choose import extract
from eggfuse.rules import BUILTIN
from eggfuse.rules.samples import given, weight
from eggfuse.rules.saturate import saturate
from eggfuse.runtime import dims
from support.models import Net, checked

SIDE = 512
ROWS = torch.arange(SIDE).flip(0)

TABLES = {
    "argmax": lambda x: x.argmax(),
    "cummax": lambda x: x.flatten().cummax(0)[1],
    "arange": lambda x: x + torch.arange(SIDE * SIDE).view(SIDE, SIDE),
    "mask": lambda x: (x + torch.full((SIDE, SIDE), -torch.inf).triu(1)).softmax(-1),
    "zeros": lambda x: (torch.zeros_like(x).index_add(0, ROWS, x), torch.ones_like(x)),
}


def planned(*outputs):
    """The plan, and every kernel that was priced for it."""
    inputs = tuple(term for term in subterms(outputs) if term.op is sources.input_)
    graph, priced = Graph(inputs, outputs), []
    backend = targets.get("cpu").backend(graph, 1)

    class Costs:
        def price(self, kernel):
            priced.append(kernel)
            return backend.price(kernel)

    return extract(saturate(graph, BUILTIN).alternatives, Costs()), priced


def made_ahead(plan):
    """The largest tensor, in elements, that preparing the weights would hold."""
    constants = [x.term for step in plan.steps for x in step.operands if x.constant]
    return max((term.type.elements for term in subterms(constants)), default=0)


@pytest.mark.parametrize("name", TABLES)
def test_a_table_as_large_as_the_input_is_not_saved(name, tmp_path):
    x = torch.randn(SIDE, SIDE)
    checked(TABLES[name], x).save(tmp_path / "model.egf")
    assert (tmp_path / "model.egf").stat().st_size < x.nbytes / 16


def test_no_table_is_made_for_an_input_of_billions():
    x = given("x", 2**31 + 5)
    positions = sources.iota(length=2**31 + 5)
    plan, _ = planned(x.argmax(), x * positions.sin(), x[:3] + positions[-3:])
    assert made_ahead(plan) <= 64


def test_tables_that_save_work_are_still_made_ahead():
    x, angles = given("x", SIDE, SIDE), sources.iota(length=SIDE * SIDE).reshape(SIDE, SIDE)
    triangle = ops.tril(ops.full((SIDE, SIDE), 1.0), SIDE // 2)
    for output in (x * angles.sin(), x @ triangle, x + weight("w", SIDE, SIDE) * triangle):
        plan, _ = planned(output)
        assert [len(step.kernel.operators) for step in plan.steps] == [1]


def test_a_loops_results_are_not_saved_as_zeros(tmp_path):
    x = torch.randn(40, 256, 2)
    checked(Net(lambda m, x: m.layer(x)[0], layer=nn.RNN(2, 8)), x).save(tmp_path / "model.egf")
    assert (tmp_path / "model.egf").stat().st_size < 40 * 256 * 8 * 4 / 4


def test_the_largest_kernel_priced_does_not_grow_with_a_dense_block():
    def largest(count):
        features = ops.cat([given(f"x{at}", 1, 8, 8, 8) for at in range(count)], 1)
        _, priced = planned(features.relu().conv2d(weight("w", 8, 8 * count, 3, 3), padding=1))
        return max(len(formula(kernel.body).nodes) for kernel in set(priced))

    assert largest(30) <= largest(4)


def test_a_tensor_that_grows_by_cat_is_priced_a_few_pieces_at_a_time():
    y = given("x0", 1, 8)
    for at in range(1, 30):
        y = ops.cat([y, given(f"x{at}", 1, 8)])
    _, priced = planned(y)
    assert max(len(kernel.parameters) for kernel in priced) <= 8


def test_indices_do_not_grow_with_a_chain_of_transposes_and_reshapes():
    def shuffled(x, count):
        for _ in range(count):
            x = x.permute(1, 0).reshape(6, 4)
        return x + 1

    def longest(count):
        _, priced = planned(shuffled(given("x", 6, 4), count))
        nodes = (node for kernel in set(priced) for node in formula(kernel.body).nodes)
        return max(len(repr(index)) for node in nodes for index in node.indices)

    assert longest(16) <= longest(12)
    checked(lambda x: shuffled(x, 24), torch.randn(6, 4))


def test_many_pieces_of_symbolic_sizes_are_joined_before_they_are_read():
    def readers(count):
        pieces = [given(f"x{at}", dims.symbol(f"n{at}", 1, 99, 5), 4) for at in range(count)]
        _, priced = planned(ops.cat(pieces).softmax(0))
        return max(len(x.parameters) for x in priced if "softmax" in x.operators)

    assert (readers(3), readers(20)) == (3, 1)
