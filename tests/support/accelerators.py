"""Accelerator targets, built once each, and checks of what is compiled for them."""

import base64
import functools

import torch

import eggfuse
from eggfuse.egraph import interpreter
from eggfuse.frontends.torch import tensors

SMALL = {
    "gemmini": {"dim": 4, "scratchpad_kib": 1, "accumulator_kib": 1, "bus_bytes": 4},
    "vta": {"block": 4, "input_kib": 1, "weight_kib": 1, "accumulator_kib": 1},
}


@functools.cache
def machine(name, small=False):
    """VTA is held to its hardware's limits, as compiled streams must be."""
    limits = {"hardware_limits": True} if name == "vta" else {}
    return eggfuse.targets.get(name, **limits, **(SMALL[name] if small else {}))


def int8(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


def quantised(model, example, target, batches=4, **options):
    calibration = [(torch.randn_like(example),) for _ in range(batches)]
    return eggfuse.optimize(
        model, (example,), target=target, precision="int8", calibration=calibration, **options
    )


def interpreted(fast, *args):
    """What the quantised graph means."""
    imported = fast._runner.compiled.imported
    values = {**imported.weights, **dict(zip(imported.graph.inputs, args, strict=True))}
    given = {term: tensors.to_array(value) for term, value in values.items()}
    return torch.from_numpy(interpreter.run(imported.graph, given)[0])


def similarity(ours, theirs):
    centred = [(each - each.mean(-1, keepdim=True)).flatten() for each in (ours, theirs)]
    return torch.cosine_similarity(*centred, 0).item()


def replays(target, trace):
    run = target.simulate(trace["program"], base64.b64decode(trace["memory_before"]))
    return run.memory == base64.b64decode(trace["memory_after"])
