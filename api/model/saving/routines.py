"""Describes one compiled program, with its arguments and results, in terms that need no PyTorch."""

import dataclasses
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from eggfuse.frontends.torch import boundary
from eggfuse.lower.devices.scratchpad.activity import ClusterActivity
from eggfuse.model.arguments import Path, tree_of
from eggfuse.model.runner import Runner
from eggfuse.runtime import dims, memory
from eggfuse.runtime.errors import UnsupportedError
from eggfuse.runtime.program import Callback, Home, Launch, Program
from eggfuse.runtime.saved.records import Entry, Routine
from eggfuse.runtime.saved.simulation import Saveable
from eggfuse.runtime.signature import Constant, Group, Leaf, Result, Tree
from eggfuse.runtime.types import Array

Names = Sequence[str] | None
T = TypeVar("T", bound=Tree)

_LITERALS = (type(None), bool, int, float, str)


def refuse_fallbacks(runner: Runner) -> None:
    if fallbacks := runner.compiled.report.fallbacks:
        lines = "; ".join(dict.fromkeys(map(str, fallbacks)))
        raise UnsupportedError(
            f"A model that needs PyTorch cannot be saved or exported. PyTorch runs {lines}"
        )


def entry_of(routines: tuple[Routine, ...], first: Runner, names: Names) -> Entry:
    signature = first.arguments.signature
    defaults = {name: x for name, x in signature.defaults.items() if type(x) in _LITERALS}
    return Entry(routines, signature.positional if names is None else tuple(names), defaults)


def routine_of(
    runner: Runner, first: Runner, state: tuple[int, ...], inputs: Names, outputs: Names
) -> Routine:
    """It is called as `first` is. `inputs` and `outputs` replace the names that Python gives."""
    refuse_fallbacks(runner)
    imported, program = runner.compiled.imported, runner.compiled.lowered.program
    arguments, results, given = runner.arguments, iter(imported.results), iter(outputs or ())
    for each in arguments.unspelled:
        raise UnsupportedError(
            f"The model assumes that {each.text}, which a saved model cannot test"
        )
    needs_row_major = bool(imported.strides and imported.strides.decide_values)
    if needs_row_major and not runner.is_row_major:
        raise UnsupportedError("A saved model takes row-major arguments, and this one cannot")

    def result(path: Path) -> Leaf:
        parts = path if path and isinstance(path[0], str) else ("output", *path)
        return _result(next(given, _dotted(parts)), next(results))

    device = runner.compiled.lowered.device
    weights = [memory.bytes_of(each) for each in runner.executable.weights]
    known = dict(zip(program.at_home(Home.WEIGHT), runner.executable.weights, strict=True))
    names = [*(inputs or ()), *arguments.names[len(inputs or ()) :]]
    trees = arguments.trees(names, _dotted, first.compiled.imported)
    steps = (_step(step, program, known) for step in program.steps)
    return Routine(
        {name: _checked(tree, f"Argument {name}") for name, tree in trees.items()},
        _checked(tree_of(imported.result_structure, (), result), "A result"),
        dataclasses.replace(program, steps=tuple(steps)),
        tuple(weights),
        state,
        tuple(runner.written),
        dict(imported.ranges),
        arguments.signature.assumptions,
        counters=device.counters if isinstance(device, ClusterActivity) else None,
        needs_row_major=needs_row_major,
    )


def _step(
    step: Launch | Callback, program: Program, weights: dict[int, Array]
) -> Launch | Callback:
    if isinstance(step, Launch):
        return step
    if not isinstance(step.function, Saveable):
        raise UnsupportedError("This target runs a step in Python, which cannot be saved")
    operands = []
    for place in step.operands:
        dtype, shape = program.buffers[place].type
        zeros = np.zeros(list(map(dims.example, shape)), dtype.numpy)
        operands.append(weights.get(place, zeros).reshape(zeros.shape))
    saved: Any = step.function.saved(operands, [place in weights for place in step.operands])
    return dataclasses.replace(step, function=saved)


def _result(name: str, result: boundary.Result | boundary.Fixed) -> Leaf:
    if isinstance(result, boundary.Fixed):
        return _checked(Constant(result.value), f"Result {name}")
    if not result.is_describable or not isinstance(result.source, int):
        raise UnsupportedError(
            f"Result {name} is a view that cannot be saved. Return a clone() of it."
        )
    return Result(name, result.source, result.strided, result.is_number)


def _dotted(path: Path) -> str:
    return ".".join(map(str, path))


def _checked(tree: T, what: str) -> T:
    """Raises unless its constants and keys can be spelled in a file."""
    values = [tree.value] if isinstance(tree, Constant) else []
    if isinstance(tree, Group):
        values += tree.keys
        for child in tree.children:
            _checked(child, what)
    for value in values:
        if type(value) not in _LITERALS:
            raise UnsupportedError(f"{what} holds a {type(value).__name__}, which cannot be saved")
    return tree
