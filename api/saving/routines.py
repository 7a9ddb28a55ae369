"""Describes one compiled program, with its arguments and results, in terms that need no PyTorch."""

import dataclasses
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from eggfuse.arguments import positional_names
from eggfuse.egraph import assumptions, boundary
from eggfuse.egraph.term import Term
from eggfuse.lower.scratchpad.activity import ClusterActivity
from eggfuse.runner import Runner
from eggfuse.runtime import dims, memory
from eggfuse.runtime.errors import UnsupportedError
from eggfuse.runtime.program import Callback, Home, Launch, Program
from eggfuse.runtime.saved.records import (
    Assumption,
    Constant,
    Container,
    Entry,
    Group,
    Integer,
    Leaf,
    Literal,
    Result,
    Routine,
    Tensor,
    Tree,
)
from eggfuse.runtime.saved.simulation import Saveable
from eggfuse.runtime.types import Array

Names = Sequence[str] | None
Path = tuple[Literal, ...]

_LITERALS = (type(None), bool, int, float, str)


def refuse_fallbacks(runner: Runner) -> None:
    if fallbacks := runner.compiled.report.fallbacks:
        lines = "; ".join(dict.fromkeys(map(str, fallbacks)))
        raise UnsupportedError(
            f"A model that needs PyTorch cannot be saved or exported. PyTorch runs {lines}"
        )


def entry_of(
    routines: tuple[Routine, ...], signature: inspect.Signature | None, names: Names
) -> Entry:
    parameters = signature.parameters if signature and names is None else {}
    return Entry(
        routines,
        tuple(positional_names(signature) if names is None else names),
        {n: each.default for n, each in parameters.items() if type(each.default) in _LITERALS},
    )


def routine_of(
    runner: Runner, first: Runner, state: tuple[int, ...], inputs: Names, outputs: Names
) -> Routine:
    """It is called as `first` is. `inputs` and `outputs` replace the names that Python gives."""
    refuse_fallbacks(runner)
    imported, program = runner.compiled.imported, runner.compiled.lowered.program
    arguments = zip(imported.arguments, first.compiled.imported.arguments, strict=True)
    results, given = iter(imported.results), iter(outputs or ())

    def argument(path: Path) -> Leaf:
        name, (each, usual) = ".".join(map(str, path)), next(arguments)
        if not isinstance(each, boundary.Fixed):
            return Tensor(name, each.type) if isinstance(each, Term) else Integer(name, each)
        if isinstance(usual, dims.Expr):
            return Integer(name, each.value)
        return Constant(_literal(each.value, f"Argument {name}"))

    def result(path: Path) -> Leaf:
        parts = path if path and isinstance(path[0], str) else ("output", *path)
        return _result(next(given, ".".join(map(str, parts))), next(results))

    device = runner.compiled.lowered.device
    weights = [memory.bytes_of(each) for each in runner.executable.weights]
    known = dict(zip(program.at_home(Home.WEIGHT), runner.executable.weights, strict=True))
    names = [*(inputs or ()), *runner.arguments.tops[len(inputs or ()) :]]
    specs = [spec for half in imported.argument_structure.children() for spec in half.children()]
    steps = (_step(step, program, known) for step in program.steps)
    return Routine(
        {name: _tree(spec, (name,), argument) for name, spec in zip(names, specs, strict=False)},
        _tree(imported.result_structure, (), result),
        dataclasses.replace(program, steps=tuple(steps)),
        tuple(weights),
        state,
        tuple(runner.written),
        dict(imported.ranges),
        tuple(_assumptions(imported.assumptions, runner.arguments.symbols)),
        counters=device.counters if isinstance(device, ClusterActivity) else None,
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
        return Constant(_literal(result.value, f"Result {name}"))
    if result.views == (torch.Tensor.item,):
        return Result(name, result.source, is_number=True)
    if result.views and not result.strided:
        raise UnsupportedError(
            f"Result {name} is a view that cannot be saved. Return a clone() of it."
        )
    return Result(name, result.source, result.strided)


def _assumptions(
    assumed: Sequence[assumptions.Assumption], symbols: Sequence[dims.Symbol]
) -> Iterator[Assumption]:
    named = {size.name: dims.of(size) for size in symbols}
    for each in assumed:
        try:
            margin = each.margin()
        except NotImplementedError as error:
            raise UnsupportedError(
                f"The model assumes that {each.text}, which a saved model cannot test: {error}"
            ) from None
        margin = dims.substitute(margin, {size: named[size.name] for size in dims.symbols(margin)})
        if not dims.at_most(0, margin):
            yield Assumption(each.text, margin)


def _literal(value: Any, what: str) -> Literal:
    if type(value) not in _LITERALS:
        raise UnsupportedError(f"{what} is a {type(value).__name__}, which cannot be saved")
    literal: Literal = value
    return literal


def _tree(spec: pytree.TreeSpec, path: Path, leaf: Callable[[Path], Leaf]) -> Tree:
    if spec.is_leaf():
        return leaf(path)
    container, keys, absent = _container(spec)
    keys = tuple(_literal(key, "A key") for key in keys)
    pairs = zip(keys or itertools.count(), spec.children(), strict=False)
    children = [_tree(child, (*path, key), leaf) for key, child in pairs]
    kind = spec.context if container is Container.NAMED_TUPLE else spec.type
    children += [Constant(None)] * len(absent)
    return Group(container, tuple(children), (*keys, *absent), kind.__name__)


def _container(spec: pytree.TreeSpec) -> tuple[Container, Sequence[Any], Sequence[str]]:
    """What stands in for a node's class, its children's keys, and a dataclass's empty fields."""
    is_dict = isinstance(spec.type, type) and issubclass(spec.type, dict)
    is_plain = spec.type.__module__ in ("builtins", "collections")
    match spec.context:
        case type() as kind if hasattr(kind, "_fields"):
            return Container.NAMED_TUPLE, kind._fields, ()
        case [list(keys), list(absent)] if len(keys) == spec.num_children:
            return Container.OBJECT, keys, absent
        case [_, list(keys)] if is_dict:  # a defaultdict
            return Container.DICT, keys, ()
        case list(keys) if len(keys) == spec.num_children and keys:
            return Container.DICT if is_plain else Container.OBJECT, keys, ()
    if is_dict:
        return Container.DICT, (), ()
    return Container.LIST if issubclass(spec.type, list) else Container.TUPLE, (), ()
