"""Which kernels are extracted: by the real costs, and by costs that favour something else."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import eggfuse
from eggfuse.targets.cpu import Cpu
from support.models import Net, checked, residual_block

IMAGE = (1, 32, 14, 14)


class Biased(Cpu):
    """The host, with each kernel's price multiplied by `factor(kernel)`."""

    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def backend(self, graph, threads):
        real, factor = super().backend(graph, threads), self.factor

        class Backend:
            lower = real.lower

            def price(self, kernel):
                return real.price(kernel) * factor(kernel)

        return Backend()


def kernels(model, *shapes, **options):
    return checked(model, *map(randn, shapes), **options).report.kernels


def operators(found):
    return {name for kernel in found for name in kernel.operators}


def stack():
    layers = (nn.Conv2d(32, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 32, 3, padding=1))
    return nn.Sequential(*layers)


def test_convolution_norm_residual_and_relu_are_one_kernel():
    (kernel,) = kernels(residual_block(32, 1), IMAGE, IMAGE)
    assert kernel.operators[-1] == "relu" and kernel.operators.count("add") == 2
    assert "mul" not in kernel.operators, "the norm's scale belongs in the weights"


def test_they_are_for_a_3x3_convolution_inside_a_network_too():
    def body(m, x):
        x = m.stem(x).relu()
        return m.head(m.block(x.tanh(), x))

    model = Net(body, stem=nn.Conv2d(3, 64, 1), block=residual_block(64), head=nn.Conv2d(64, 8, 1))
    found = kernels(model, (1, 3, 14, 14), disable="winograd")
    (kernel,) = [each for each in found if "aten.batch_norm.default" in each.sources]
    assert {"conv", "matmul"} & set(kernel.operators)
    assert {"aten.add.Tensor", "aten.relu.default"} <= set(kernel.sources)


@pytest.mark.parametrize(("channels", "size"), [(32, 14), (64, 56)])
def test_an_epilogue_that_a_change_of_layout_cuts_off_stays_in_one_piece(channels, size):
    shape = (1, channels, size, size)
    found = kernels(residual_block(channels), shape, shape, disable="winograd")
    assert sum(bool(k.operators) and set(k.operators) <= {"add", "relu"} for k in found) <= 1


def test_an_elementwise_chain_is_one_kernel_unless_fusion_is_off():
    def chain(x, y):
        return ((x * y).tanh() + x).relu()

    assert len(kernels(chain, (64, 64), (64,))) == 1
    assert len(kernels(chain, (64, 64), (64,), disable="fusion")) == 4


def test_a_reduction_takes_in_its_neighbours():
    assert len(kernels(lambda x, y: (x + y).softmax(-1) * 2, (64, 256), (256,))) == 1


def test_written_attention_stores_no_scores():
    found = kernels(lambda q, k, v: (q @ k.mT * 0.125).softmax(-1) @ v, *[(2, 512, 32)] * 3)
    assert "attention" in operators(found)
    assert not any("512, 512" in kernel.result for kernel in found)


def test_views_and_work_on_weights_alone_take_no_kernel():
    def body(m, x):
        return F.linear(x.T.T.reshape(4, 16).reshape(8, 8), m.weight.softmax(0).exp())

    (kernel,) = kernels(Net(body, weight=randn(8, 8)), (8, 8))
    assert not {"softmax", "exp"} & set(kernel.operators)


def test_a_costly_value_with_two_readers_is_computed_once():
    def shared(x, w):
        product = x @ w
        return product.relu(), product.tanh()

    assert sum("matmul" in each.operators for each in kernels(shared, (64, 64), (64, 64))) == 1


@pytest.mark.parametrize("layout", ["channels-last", "row-major"])
def test_the_cost_model_decides_the_layout(layout):
    def factor(kernel):
        if not {"conv", "matmul"} & set(kernel.operators):
            return 1
        return 1 if "conv" in kernel.operators and str(kernel.layout) == layout else 1000

    found = kernels(stack(), IMAGE, target=Biased(factor))
    assert [each.layout for each in found if "conv" in each.operators] == [layout] * 2


@pytest.mark.parametrize(("wanted", "other"), [("conv", "matmul"), ("matmul", "conv")])
def test_the_cost_model_decides_the_form_of_a_convolution(wanted, other):
    target = Biased(lambda kernel: 1000 if other in kernel.operators else 1)
    found = kernels(stack(), IMAGE, target=target, disable="winograd")
    assert operators(found) & {wanted, other} == {wanted}


def test_the_cost_model_decides_what_is_fused():
    target = Biased(lambda kernel: 1000 if {"exp", "add"} <= set(kernel.operators) else 1)
    assert len(kernels(lambda x: x.exp() + 1, (64,), target=target)) == 2


def test_an_operator_that_the_target_cannot_run_is_named():
    target = Biased(lambda kernel: math.inf if "erf" in kernel.operators else 1)
    with pytest.raises(eggfuse.UnsupportedError, match=r"aten\.erf.*test_plans\.py"):
        eggfuse.optimize(lambda x: torch.erf(x) + 1, randn(4), target=target)


def test_repeated_layers_share_their_code():
    model = nn.Sequential(*[part for _ in range(6) for part in (nn.Linear(32, 32), nn.ReLU())])
    found = kernels(model, (16, 32))
    assert len(found) == 6 and len({kernel.name for kernel in found}) == 1


def test_the_report_tells_what_each_kernel_is():
    fast = checked(residual_block(32, 1), randn(IMAGE), randn(IMAGE), disable="winograd")
    report, text = fast.report, fast.explain()
    assert report.predicted_seconds == pytest.approx(
        sum(k.predicted_seconds for k in report.kernels)
    )
    assert report.predicted_seconds > 0 and report.rules["fuse_epilogue"] > 0
    assert {"aten.conv2d.default", "aten.relu.default"} <= {
        source for kernel in report.kernels for source in kernel.sources
    }
    for kernel in report.kernels:
        assert all(part in text for part in (kernel.result, kernel.layout, *kernel.rules))
