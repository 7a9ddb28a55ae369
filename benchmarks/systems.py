"""The DIANA-like system against each unit alone: `python -m benchmarks.systems [MODEL ...]`.

Cycles are simulated. A model is `vgg`, `resnet18`, or one of the suite.
"""

import argparse
from collections import Counter

import torch
from torch import nn

import eggfuse
from benchmarks import suite

_UNITS = (("digital",), ("analog",), ("digital", "analog"))


def _unit(channels: int, width: int, size: int, stride: int = 1, relu: bool = True) -> nn.Module:
    conv = nn.Conv2d(channels, width, size, stride, size // 2)
    return nn.Sequential(conv, nn.ReLU()) if relu else conv


class _Residual(nn.Module):
    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        stride = width // channels
        self.body = nn.Sequential(
            _unit(channels, width, 3, stride), _unit(width, width, 3, 1, False)
        )
        self.skip = _unit(channels, width, 1, stride, False) if stride > 1 else nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.body(x) + self.skip(x))


def resnet18() -> nn.Module:
    """Its layers, with random weights and its norms folded."""
    widths = (64, 64, 64, 128, 128, 256, 256, 512, 512)
    return nn.Sequential(
        _unit(3, 64, 7, 2),
        nn.MaxPool2d(3, 2, 1),
        *map(_Residual, widths, widths[1:]),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(512, 1000),
    ).eval()


def vgg() -> nn.Module:
    """A small one for 32 x 32 images, with random weights."""
    layers: list[nn.Module] = []
    for channels, width in ((3, 64), (64, 128), (128, 256)):
        layers += [_unit(channels, width, 3), _unit(width, width, 3), nn.MaxPool2d(2)]
    head = nn.Flatten(), nn.Linear(4096, 1024), nn.ReLU(), nn.Linear(1024, 10)
    return nn.Sequential(*layers, *head).eval()


def _workload(name: str) -> suite.Workload:
    if name not in (own := {"vgg": (vgg, 32), "resnet18": (resnet18, 224)}):
        return suite.load(name)
    make, size = own[name]
    return suite.Workload(make(), lambda batch: (torch.randn(batch, 3, size, size),))


def compare(name: str, explain: bool) -> None:
    workload = _workload(name)
    model, calibration = workload.model, [workload.inputs(1) for _ in range(4)]
    results = []
    for units in _UNITS:
        target = eggfuse.targets.get("diana", units=units)
        fast = eggfuse.optimize(
            model, calibration[0], target=target, precision="int8", calibration=calibration
        )
        results.append(fast(*calibration[0]))
        report, busy = fast.report, Counter[str]()
        for layer in report.layers:
            busy[layer.device] += layer.cycles
        launches = Counter(layer.device for layer in report.layers)
        print(
            f"{name} on {' + '.join(units)}: {report.total_cycles:,} cycles in all;"
            f" devices {report.cycles:,}; host {report.host_cycles:,} (estimated);",
            ", ".join(f"{unit} {busy[unit]:,} in {n} launches" for unit, n in launches.items()),
        )
        if explain:
            print(report.device)
    difference = max(float((each - results[0]).abs().max()) for each in results)
    print(f"  the three results differ by at most {difference:.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["vgg", "resnet18"])
    parser.add_argument("--explain", action="store_true", help="print every layer and the schedule")
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    for name in arguments.models:
        compare(name, arguments.explain)


if __name__ == "__main__":
    main()
