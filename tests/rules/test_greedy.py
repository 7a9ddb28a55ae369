import pytest
import torch

import eggfuse
from benchmarks import experts, greedy
from support.models import assert_agrees


@pytest.mark.parametrize("name", ["last_token", "adapter", "all_pairs"])
def test_the_greedy_order_is_correct_and_never_predicted_to_win(name):
    written, _, shapes = experts.PAIRS[name]()
    inputs = [torch.randn(shape) for shape in shapes]
    with greedy.instead_of_search():
        baseline = eggfuse.optimize(written, inputs, threads=1)
    assert_agrees(baseline, written, *inputs)
    searched = eggfuse.optimize(written, inputs, threads=1)
    assert searched.report.predicted_seconds <= baseline.report.predicted_seconds * 1.001
