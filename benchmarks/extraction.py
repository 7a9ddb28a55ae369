"""Measure the extraction solver on extraction-gym files and on problems shaped like models."""

import argparse
import gzip
import json
import random
import time
from collections.abc import Sequence
from pathlib import Path

from eggfuse.extract.solver.gym import parse
from eggfuse.extract.solver.problem import Node, Problem
from eggfuse.extract.solver.search import solve

GYM = Path(__file__).resolve().parents[2] / "shared" / "extraction"
LAYOUTS = range(3)
TRAFFIC = 1e-5

Tensor = list[int]
"""The class that stores a value in each layout."""


class Network:
    """A residual network's kernels, offering layouts, fusion, merged matmuls and slicing."""

    def __init__(self) -> None:
        self.classes: list[list[Node]] = []
        self.random = random.Random(0)

    def add(self, *nodes: Node) -> int:
        self.classes.append(list(nodes))
        return len(self.classes) - 1

    def price(self, typical: float) -> float:
        return typical * self.random.uniform(0.7, 1.3)

    def tensor(self, work: float, *forms: Sequence[Tensor]) -> Tensor:
        """A value that a kernel computes from any one of `forms`, in any layout."""
        made = []
        for layout in LAYOUTS:
            weight = self.add(Node(0.0, ()))
            cost = self.price(work)
            kernels = [
                Node(
                    cost + self.price(TRAFFIC * (1 + len(form) + fused / 3)),
                    (weight, *(operand[layout] for operand in form)),
                )
                for fused, form in enumerate(forms)
            ]
            made.append(kernels)
        # The conversions read classes of their own, which keeps the graph free of cycles.
        direct = [self.add(*kernels) for kernels in made]
        return [
            self.add(
                *made[layout],
                *(Node(self.price(4 * TRAFFIC), (direct[k],)) for k in LAYOUTS if k != layout),
            )
            for layout in LAYOUTS
        ]

    def layer(self, x: Tensor) -> Tensor:
        mean = self.tensor(1e-6, [x])
        norm = self.tensor(1e-6, [x, mean], [x])
        merged = self.tensor(2.7e-4, [norm], [x, mean])
        heads = [self.tensor(1e-4, [norm], [x, mean]) for _ in range(3)]
        for head in heads:
            for layout in LAYOUTS:
                self.classes[head[layout]].append(Node(0.0, (merged[layout],)))
        q, k, v = heads
        scores = self.tensor(5e-5, [q, k])
        mixed = self.tensor(5e-5, [scores, v])
        projected = self.tensor(1e-4, [mixed])
        y = self.tensor(1e-6, [x, projected])
        history = [y]
        for _ in range(6):
            history.append(self.tensor(2e-5, *([earlier] for earlier in history[:-4:-1])))
        gate = self.tensor(2e-4, [history[-1]], [history[-2]], [history[-3]])
        up = self.tensor(2e-4, [history[-1]], [history[-2]], [history[-3]])
        product = self.tensor(1e-6, [gate, up])
        down = self.tensor(2e-4, [product], [gate, up])
        return self.tensor(1e-6, [y, down], [x, projected, down])

    def sliced_tail(self, x: Tensor, length: int) -> Tensor:
        """A slice of the end of a chain, which may be taken before any of its operators."""
        part = self.tensor(1e-6, [x])
        for _ in range(length):
            x = self.tensor(1e-4, [x])
            part = self.tensor(1e-5, [part], [x])
        return part


def network(layers: int, repeated: bool) -> Problem:
    """About 200 classes a layer. The layers' prices are equal if `repeated`, else all differ."""
    builder = Network()
    x = [builder.add(Node(TRAFFIC * layout, ())) for layout in LAYOUTS]
    for layer in range(layers):
        builder.random.seed(0 if repeated else layer)
        x = builder.layer(x)
    return Problem(builder.classes, builder.sliced_tail(x, 30)[:1])


def report(name: str, problem: Problem) -> None:
    began = time.perf_counter()
    choice = solve(problem)
    seconds = time.perf_counter() - began
    sizes = f"{len(problem.classes):,} | {sum(map(len, problem.classes)):,}"
    print(f"| {name} | {sizes} | {problem.cost(choice):.7g} | {seconds:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gym", type=Path, default=GYM, help="a folder of .json.gz e-graphs")
    parser.add_argument("--layers", type=int, nargs="*", default=[5, 50])
    arguments = parser.parse_args()
    print("| Problem | Classes | Nodes | Cost | Seconds |\n|---|---|---|---|---|")
    for path in sorted(arguments.gym.glob("*.json.gz")):
        graph = json.loads(gzip.decompress(path.read_bytes()))
        report(path.name.removesuffix(".json.gz"), parse(graph).problem)
    for layers in arguments.layers:
        report(f"{layers} equal layers", network(layers, repeated=True))
        report(f"{layers} different layers", network(layers, repeated=False))


if __name__ == "__main__":
    main()
