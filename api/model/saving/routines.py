"""Describes one compiled program, with its arguments and results, in terms that need no PyTorch."""

from typing import TypeVar

from eggfuse.deployment import standing_alone
from eggfuse.frontends.torch import boundary
from eggfuse.model.arguments import Path, tree_of
from eggfuse.model.runner import Runner
from eggfuse.runtime.errors import UnsupportedError
from eggfuse.runtime.saved.records import Entry, Routine
from eggfuse.runtime.signature import Constant, Group, Leaf, Result, Tree

T = TypeVar("T", bound=Tree)

_LITERALS = (type(None), bool, int, float, str)


def refuse_fallbacks(runner: Runner) -> None:
    if fallbacks := runner.compiled.report.fallbacks:
        lines = "; ".join(dict.fromkeys(map(str, fallbacks)))
        raise UnsupportedError(
            f"A model that needs PyTorch cannot be saved or exported. PyTorch runs {lines}"
        )


def entry_of(routines: tuple[Routine, ...], first: Runner) -> Entry:
    signature = first.arguments.signature
    defaults = {name: x for name, x in signature.defaults.items() if type(x) in _LITERALS}
    return Entry(routines, signature.positional, defaults)


def routine_of(runner: Runner, first: Runner, state: tuple[int, ...]) -> Routine:
    """It is called as `first` is."""
    refuse_fallbacks(runner)
    imported, program = runner.compiled.imported, runner.compiled.lowered.program
    arguments, results = runner.arguments, iter(imported.results)
    for each in arguments.unspelled:
        raise UnsupportedError(
            f"The model assumes that {each.text}, which a saved model cannot test"
        )
    needs_row_major = bool(imported.strides and imported.strides.decide_values)
    if needs_row_major and not runner.is_row_major:
        raise UnsupportedError("A saved model takes row-major arguments, and this one cannot")

    def result(path: Path) -> Leaf:
        parts = path if path and isinstance(path[0], str) else ("output", *path)
        return _result(_dotted(parts), next(results))

    trees = arguments.trees(arguments.names, _dotted, first.compiled.imported)
    routine = Routine(
        {name: _checked(tree, f"Argument {name}") for name, tree in trees.items()},
        _checked(tree_of(imported.result_structure, (), result), "A result"),
        program,
        (),
        state,
        tuple(runner.written),
        dict(imported.ranges),
        arguments.signature.assumptions,
        needs_row_major=needs_row_major,
    )
    return standing_alone(routine, runner.compiled.lowered, runner.executable)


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
