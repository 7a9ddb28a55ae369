"""Tracing a recurrent layer takes the same work at any length."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode

from eggfuse.frontends.torch import recurrence
from support.models import assert_matches

pytestmark = pytest.mark.filterwarnings("ignore:The tensor attributes")


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(3, 4, batch_first=True, bidirectional=True),
        lambda: nn.GRU(3, 4),
        lambda: nn.RNN(3, 4),
        lambda: nn.RNN(3, 4, nonlinearity="relu"),
    ],
)
def test_a_long_sequence_takes_no_more_fake_operators(make):
    layer, counts = make().eval(), []
    for length in (5, 200):
        FakeTensorMode.cache_clear()
        x = torch.randn(2, length, 3).transpose(0, int(not layer.batch_first)).contiguous()
        with mock.patch.object(
            FakeTensorMode, "dispatch", autospec=True, side_effect=FakeTensorMode.dispatch
        ) as dispatch:
            program = recurrence.traced(torch.export.export, layer, (x,))
        counts.append(dispatch.call_count)
    assert 0 < counts[1] <= counts[0]
    assert "eggfuse" not in program.graph_module.code
    output = program.graph.output_node().args[0][0].meta["val"]
    assert (output.shape, output.stride()) == (layer(x)[0].shape, layer(x)[0].stride())
    assert_matches(program.module()(x), layer(x))
