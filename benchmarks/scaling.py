"""Measure the search's time on the suite, and how it grows with the number of layers."""

import argparse
import gc
import time
from collections.abc import Callable

import torch

from benchmarks import method, suite
from eggfuse.egraph import ops
from eggfuse.egraph.graph import Graph
from eggfuse.egraph.term import Term, subterms
from eggfuse.extract.choose import extract
from eggfuse.frontends.torch.boundary import import_program
from eggfuse.frontends.torch.capture import capture
from eggfuse.options import check_options
from eggfuse.rules.samples import given, weight
from eggfuse.rules.saturate import saturate

Weights = Callable[..., Term]  # from a shape to a new weight


def perceptron(x: Term, new: Weights) -> Term:
    return ops.linear(x, new(64, 64), new(64)).relu()


def residual(x: Term, new: Weights) -> Term:
    y = x
    for taps in (1, 3):
        y = ops.conv2d(y, new(32, 32, taps, taps), padding=taps // 2)
        y = (y * new(32, 1, 1) + new(32, 1, 1)).relu()
    return x + y


def transformer(x: Term, new: Weights) -> Term:
    normal = ops.layer_norm(x, [64], new(64), new(64))
    q, k, v = (
        ops.linear(normal, new(64, 64), new(64)).reshape(32, 4, 16).transpose(0, 1) for _ in "qkv"
    )
    mixed = (q @ k.mT / 4).softmax(-1) @ v
    x = x + ops.linear(mixed.transpose(0, 1).reshape(32, 64), new(64, 64), new(64))
    hidden = ops.linear(ops.layer_norm(x, [64], new(64), new(64)), new(256, 64), new(256)).gelu()
    return x + ops.linear(hidden, new(64, 256), new(64))


def elementwise(x: Term, new: Weights) -> Term:
    return (x * new(64)).tanh() + x


LAYERS = {
    perceptron: (32, 64),
    residual: (1, 32, 16, 16),
    transformer: (32, 64),
    elementwise: (32, 64),
}


def stacked(layer: Callable[[Term, Weights], Term], layers: int) -> Graph:
    names = (f"w{number}" for number in range(1 << 30))
    x = y = given("x", *LAYERS[layer])
    for _ in range(layers):
        y = layer(y, lambda *shape: weight(next(names), *shape))
    return Graph((x,), (y,))


def operators_in(graph: Graph) -> int:
    return sum(not term.is_constant for term in subterms(graph.roots)) - len(graph.inputs)


def search_seconds(graph: Graph) -> tuple[float, float]:
    """Of saturation and of extraction, in processor time, from nothing remembered."""
    options = check_options()
    gc.collect()
    gc.disable()  # as a compile makes collections rare
    start = time.process_time()
    saturation = saturate(graph, options.selection.rules)
    middle = time.process_time()
    extract(saturation.alternatives, options.target.backend(graph, options.threads))
    end = time.process_time()
    gc.enable()
    if saturation.over_budget:
        print(f"Stopped by the budget: {', '.join(saturation.over_budget)}")
    return middle - start, end - middle


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", default=list(suite.SUITE), choices=suite.SUITE)
    parser.add_argument("--operators", type=int, default=10_000, help="in the larger graphs")
    arguments = parser.parse_args()
    search_seconds(stacked(transformer, 2))  # imports what the search needs
    rows = []
    for name in arguments.models:
        workload = suite.load(name)
        with torch.no_grad():
            graph = import_program(capture(workload.model, workload.inputs(1), {})).graph
        seconds = search_seconds(graph)
        rows.append([name, *(f"{each:.2f}" for each in (*seconds, sum(seconds)))])
    print(method.markdown(["Model", "Saturation, s", "Extraction, s", "Both, s"], rows), end="\n\n")
    rows = []
    for layer in LAYERS if arguments.operators else ():
        layers = max(arguments.operators // operators_in(stacked(layer, 1)) // 10, 1)
        graphs = [stacked(layer, count) for count in (layers, 10 * layers)]
        small, large = (sum(search_seconds(graph)) for graph in graphs)
        size = f"{operators_in(graphs[1]):,}"
        rows.append([layer.__name__, size, f"{small:.2f}", f"{large:.2f}", f"{large / small:.1f}"])
    print(method.markdown(["Layers", "Operators", "A tenth of them, s", "All, s", "Ratio"], rows))


if __name__ == "__main__":
    main()
