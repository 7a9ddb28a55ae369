"""Casts give PyTorch's bits, whether or not the CPU has instructions for half types."""

import itertools

import pytest
import torch

import eggfuse
from support.machines import CPUS
from support.models import checked

HALVES = (torch.float16, torch.bfloat16)


def assert_same_bits(got, want):
    bits = {2: torch.int16, 4: torch.int32}[want.element_size()]
    assert torch.equal(got.isnan(), want.isnan())
    assert torch.equal(got.view(bits)[~want.isnan()], want.view(bits)[~want.isnan()])


@pytest.mark.parametrize("half", HALVES)
@pytest.mark.parametrize("cpu", CPUS)
def test_every_half_widens_and_every_tie_rounds_to_even(cpu, half):
    halves = torch.arange(-(2**15), 2**15).to(torch.int16).view(half)
    wide = halves.double()
    ties = ((wide[1:] + wide[:-1]) / 2).float()
    around = [(ties.view(torch.int32) + step).view(torch.float32) for step in (-1, 0, 1)]
    everywhere = torch.arange(-(2**31), 2**31, 65_537).to(torch.int32).view(torch.float32)
    floats = torch.cat([wide.float(), *around, everywhere, torch.tensor([65519.996, 65520.0])])

    def casts(halves, floats):
        return halves.float(), floats.to(half), floats.to(half).float()

    fast = eggfuse.optimize(casts, (halves, floats), target=CPUS[cpu], strict=True)
    for got, want in zip(fast(halves, floats), casts(halves, floats), strict=True):
        assert_same_bits(got, want)


def test_every_pair_of_types():
    integers = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
    dtypes = (torch.bool, *integers, *HALVES, torch.float32, torch.float64)
    values = torch.tensor([0, 1, 0.5, 1.5, 2.75, 100, 127, 99.9, 64] * 3)
    inputs = [values.to(dtype) for dtype in dtypes]
    checked(lambda *xs: [x.to(dtype) for x, dtype in itertools.product(xs, dtypes)], *inputs)


def test_integers_wrap_and_floats_round_towards_zero():
    integers = torch.tensor([-1, -129, 255, 256, 2**31, -(2**40) - 3, 2**24 + 1] * 3)
    floats = torch.tensor([-0.9, -1.5, -127.9, 126.9, -0.0] * 4)
    narrow = (torch.int8, torch.int16, torch.int32, torch.bool)
    checked(lambda *xs: [x.to(dtype) for x in xs for dtype in narrow], integers, floats)
