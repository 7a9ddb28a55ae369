"""Times one dynamic program, and `torch.compile`, against programs compiled for each size."""

import argparse
import functools

import torch
from torch.export import Dim

import eggfuse
from benchmarks import method, suite


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="minilm")
    parser.add_argument("--axis", type=int, default=1, help="the axis of the inputs that varies")
    parser.add_argument("--batch", type=int, default=1)
    options = parser.parse_args()
    workload, axis = suite.load(options.model), options.axis
    example = workload.inputs(options.batch)
    usual = example[0].shape[axis]
    shapes = [{axis: Dim("size", max=4 * usual)}] * len(example)
    dynamic = eggfuse.optimize(workload.model, example, dynamic_shapes=shapes, strict=True)
    for size in (usual, max(usual // 4, 1), 4 * usual):
        inputs = [x.index_select(axis, torch.arange(size) * usual // size) for x in example]
        static = eggfuse.optimize(workload.model, inputs, strict=True)
        models = {"static": static, "dynamic": dynamic}
        if size == usual:
            models["torch.compile"] = torch.compile(workload.model, backend="eggfuse")
        want = workload.model(*inputs)
        errors = {name: method.error(model(*inputs), want) for name, model in models.items()}
        calls = {name: functools.partial(model, *inputs) for name, model in models.items()}
        seconds = method.median_seconds(calls, rounds=3, block_seconds=0.2)
        for name in models:
            ratio = seconds[name] / seconds["static"]
            print(f"size {size:4} {name:14} {ratio:.2f} times static, error {errors[name]:.0e}")


if __name__ == "__main__":
    main()
