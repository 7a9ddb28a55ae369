"""The vector math functions, against float64, over the whole range of float32."""

import pytest
import torch

import eggfuse
from support.machines import CPUS

# Units in the last place of the true result.
LIMITS = {torch.exp: 3, torch.log: 3, torch.erf: 8, torch.tanh: 8}
INF, NAN = float("inf"), float("nan")
SPECIAL = [0.0, -0.0, 1.0, INF, -INF, NAN, 1e-45, 3.4e38, -3.4e38, 88.8, -104.5, 20.0, -20.0]


@pytest.fixture(scope="module")
def x():
    everywhere = torch.arange(-(2**31), 2**31, 20_011).to(torch.int32).view(torch.float32)
    dense = [torch.linspace(-reach, reach, 100_001) for reach in (2, 10, 105)]
    return torch.cat([torch.tensor(SPECIAL), everywhere, *dense, torch.tensor(SPECIAL)])


@pytest.fixture(scope="module", params=CPUS)
def results(request, x):
    fast = eggfuse.optimize(
        lambda x: [function(x) for function in LIMITS], x, target=CPUS[request.param], strict=True
    )
    return dict(zip(LIMITS, fast(x), strict=True))


@pytest.mark.parametrize("function", LIMITS, ids=lambda function: function.__name__)
def test_the_error_is_a_few_units_in_the_last_place(function, x, results):
    got, true = results[function], function(x.double())
    size = true.float().abs()
    finite = size.isfinite()
    unit = (torch.nextafter(size, torch.tensor(INF)) - size).double()
    assert ((got - true).abs() / unit)[finite].max() <= LIMITS[function]
    torch.testing.assert_close(got[~finite], true.float()[~finite], equal_nan=True)


@pytest.mark.parametrize("function", LIMITS, ids=lambda function: function.__name__)
def test_zeros_and_limits_are_exact(function, x, results):
    got, want = results[function], function(x)
    exact = (x == 0) | x.isinf() | (x.abs() > 20) & ((want == 0) | (want.abs() == 1))
    exact &= ~want.isnan()
    assert torch.equal(got[exact].view(torch.int32), want[exact].view(torch.int32))
