"""Checks programs of every kind on ftmatrix, at random sizes and on machines of odd shapes.

python -m benchmarks.ftmatrix_sweep [--seeds 3]
"""

import argparse
from random import Random

import torch
import torch.nn.functional as F
from torch import nn

import eggfuse


def _r(*shape):
    return torch.randn(shape)


def _attention(q, k, v, keep):
    return F.scaled_dot_product_attention(q, k, v, keep)


def _rotate(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def _kept(*shape):
    return (torch.rand(shape) < 0.7).index_fill(-1, torch.tensor([0]), True)


# Each makes a function and its arguments from `n(limit)`, which draws a size up to the limit.
CASES = {
    "matmul": lambda n: (torch.matmul, _r(n(150), k := n(300)), _r(k, n(200))),
    "transposed": lambda n: (lambda a, b: a.T @ b.T, _r(k := n(90), n(70)), _r(n(70), k)),
    "linear": lambda n: (
        nn.Sequential(nn.Linear(k := n(200), n(150)), nn.GELU()),
        _r(n(3), n(40), k),
    ),
    "batched": lambda n: (torch.matmul, _r(b := n(4), n(3), n(30), k := n(40)), _r(b, 1, k, n(70))),
    "gemv": lambda n: (torch.mv, _r(n(200), k := n(900)), _r(k)),
    "vector_matrix": lambda n: (torch.matmul, _r(k := n(700)), _r(k, n(300))),
    "dot": lambda n: (torch.dot, _r(k := n(70000)) + 1, _r(k) + 1),
    "conv": lambda n: (
        nn.Sequential(nn.Conv2d(c := n(12), n(40), n(4), n(2), n(3) - 1, n(2)), nn.ReLU()),
        _r(n(2), c, 7 + n(20), 7 + n(20)),
    ),
    "grouped": lambda n: (
        nn.Conv2d((g := n(9)) * (c := n(2)), g * n(2), 3, padding=1, groups=g),
        _r(1, g * c, n(20), n(40)),
    ),
    "conv1d": lambda n: (nn.Conv1d(c := n(9), n(20), n(7), padding=3), _r(n(2), c, n(300))),
    "conv3d": lambda n: (nn.Conv3d(c := n(3), n(9), 3, padding=1), _r(1, c, n(5), n(6), n(9))),
    "upconv": lambda n: (nn.ConvTranspose2d(c := n(6), n(6), 3, 2, 1), _r(1, c, n(9), n(9))),
    "max_pool": lambda n: (nn.MaxPool2d(3, n(2), 1), _r(n(2), n(9), 2 + n(20), 2 + n(20))),
    "mean_pool": lambda n: (nn.AvgPool2d(2), _r(n(2), n(9), 2 + n(30), 2 + n(30))),
    "softmax": lambda n: (lambda x: (3 * x).softmax(-1), _r(n(60), n(700))),
    "softmax_down": lambda n: (lambda x: x.log_softmax(1), _r(n(3), n(30), n(90))),
    "layer_norm": lambda n: (nn.LayerNorm(k := 2 + n(500)), _r(n(5), n(9), k)),
    "group_norm": lambda n: (nn.GroupNorm(g := n(4), 3 * g), _r(n(2), 3 * g, n(9), 1 + n(9))),
    "rms_norm": lambda n: (nn.RMSNorm(k := n(300)), _r(n(40), k)),
    "sums": lambda n: (lambda x: x.sum(0) * x.amax((0, 2))[:, None], _r(n(90), n(9), n(70))),
    "total": lambda n: (lambda x: x.abs().mean() + x.amin(), _r(n(90), n(300))),
    "product": lambda n: (lambda x: (1 + x / 9).prod(-1), _r(n(70), n(20))),
    "chain": lambda n: (
        lambda x, y: torch.tanh(x * y).sigmoid() + F.silu(y) - (x.abs() + 1).log().sqrt(),
        _r(n(70), k := n(300)),
        _r(k),
    ),
    "rounding": lambda n: (
        lambda x, y: torch.where(x > y, x.floor(), y.ceil()).clamp(-1, 1) + torch.maximum(x, -y),
        _r(m := n(70), n(90)),
        _r(m, 1),
    ),
    "transpose": lambda n: (lambda x: x.permute(2, 0, 1) * 2, _r(n(9), n(50), n(70))),
    "slices": lambda n: (lambda x: x[1::2, 1::3].flip(1) + 1, _r(1 + n(70), 1 + n(200))),
    "regrouped": lambda n: (
        lambda x: x.T.reshape(x.shape) + x,
        _r(n(20), n(30)),
    ),
    "pad": lambda n: (lambda x: F.pad(x, (2, 3, 1, 0), value=1.5).relu(), _r(n(4), n(30), n(60))),
    "concat": lambda n: (
        lambda x, y: torch.cat([x, y.exp(), x], 1),
        _r(m := n(30), n(50)),
        _r(m, n(9)),
    ),
    "rotate": lambda n: (_rotate, _r(n(4), m := n(20), k := 2 * n(40)), _r(m, k), _r(m, k)),
    "causal": lambda n: (lambda x: x.tril(), _r(n(3), n(50), n(50))),
    "masked": lambda n: (
        _attention,
        *(_r(2, q := n(20), d := n(40)), _r(2, k := n(50), d), _r(2, k, n(40)), _kept(q, k)),
    ),
    "embedding": lambda n: (nn.Embedding(k := n(99), n(200)), torch.randint(k, (n(3), n(150)))),
    "scalars": lambda n: (lambda a, b: (a * b).exp() + torch.ones(()), _r(), _r()),
    "upsample": lambda n: (nn.Upsample(scale_factor=2), _r(1, n(5), n(9), n(20))),
}

# Small memories send small tensors down the paths of large ones.
MACHINES = {
    "default": {},
    "cramped": {"cores": 3, "scalar_kib": 4, "vector_kib": 28, "shared_kib": 64},
    "narrow": {"cores": 2, "lanes": 8, "scalar_kib": 3, "vector_kib": 12, "shared_kib": 8},
    "one core": {"cores": 1},
    "untiled": {"cores": 3, "without": ["tiling"]},
    "scalar": {"cores": 2, "without": ["vectors", "overlap", "scheduling"]},
    "unblocked": {"shared_kib": 0, "without": ["unrolling", "register_blocking"]},
}


class Together(nn.Module):
    """Several cases as one model, so that they share a compile of the simulator."""

    def __init__(self, names, random):
        super().__init__()
        made = [CASES[name](lambda limit: random.randint(1, limit)) for name in names]
        self.names, self.functions = list(names), [function for function, *_ in made]
        self.parts = nn.ModuleList(each for each in self.functions if isinstance(each, nn.Module))
        self.arguments = tuple(tuple(arguments) for _, *arguments in made)

    def forward(self, *arguments):
        return [function(*own) for function, own in zip(self.functions, arguments, strict=True)]


def check(names, random, machine):
    """Compiles and runs the cases, and compares them with eager. Gives the report."""
    model = Together(names, random).eval()
    target = eggfuse.targets.get("ftmatrix", **MACHINES[machine])
    with torch.no_grad():
        fast = eggfuse.optimize(model, model.arguments, target=target, strict=True, threads=1)
        results = zip(
            names, model.arguments, fast(*model.arguments), model(*model.arguments), strict=True
        )
    for name, arguments, got, want in results:
        scale = max(want.abs().max().item(), 1)
        where = f"{name} on {[tuple(each.shape) for each in arguments]}"
        torch.testing.assert_close(
            got, want, rtol=0, atol=2e-5 * scale, msg=lambda text, where=where: f"{where}: {text}"
        )
    return fast.report


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    for seed in range(parser.parse_args().seeds * len(MACHINES)):
        machine = list(MACHINES)[seed % len(MACHINES)]
        torch.manual_seed(seed)
        report = check(CASES, Random(seed), machine)
        hosted = ", ".join(each.title for each in report.device.on_host)
        print(f"{seed} {machine}: {len(report.layers)} launches agree; on the host: {hosted}")


if __name__ == "__main__":
    main()
