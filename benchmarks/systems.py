"""The DIANA-like system against each unit alone: `python -m benchmarks.systems [MODEL ...]`.

Cycles are simulated. A model is `resnet18`, or one of the suite.
"""

import argparse
from collections import Counter
from typing import Any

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


def compare(name: str, explain: bool) -> None:
    workload: Any = None if name == "resnet18" else suite.load(name)
    model = workload.model if workload else resnet18()
    calibration = [
        workload.inputs(1) if workload else (torch.randn(1, 3, 224, 224),) for _ in "1234"
    ]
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
    parser.add_argument("models", nargs="*", default=["resnet18", "resnet50"])
    parser.add_argument("--explain", action="store_true", help="print every layer and the schedule")
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    for name in arguments.models:
        compare(name, arguments.explain)


if __name__ == "__main__":
    main()
