"""What capture took for granted of symbolic sizes.

It records the branches that it took on sizes, except those that it settles by taking every size to
be at least 2. `comparisons_noted` finds those in the model's own code.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram

from eggfuse.frontends.assumptions import Assumption
from eggfuse.frontends.torch import arithmetic
from eggfuse.frontends.torch.names import name_of, spelled
from eggfuse.frontends.torch.sizes import margin_of, positive_divisors
from eggfuse.runtime.dims import Symbol, evaluate

_TORCH = Path(torch.__file__).parent
COMPARISONS = "eggfuse_comparisons"  # the key of their outcomes in a captured module's `meta`

_METHODS = ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__")


def of_condition(condition: Any, environment: Any) -> Assumption:
    """From one of capture's SymPy conditions."""
    text = spelled(condition, environment)
    if not condition.free_symbols <= environment.backed_var_to_val.keys():
        gap = margin_of(condition, environment)  # while its measured sizes are known
        return Assumption(text, lambda sizes: evaluate(gap, sizes) >= 0, lambda: gap)

    def holds(sizes: Mapping[Symbol, int]) -> bool:
        named = {size.name: value for size, value in sizes.items()}
        symbols = condition.free_symbols
        values = {each: sympy.Integer(named[name_of(each, environment)]) for each in symbols}
        try:
            return bool(condition.xreplace(values))
        except ZeroDivisionError:
            return False

    return Assumption(text, holds, functools.partial(margin_of, condition, environment))


def of_capture(environment: Any, symbols: Any, others: Iterable[Any] = ()) -> list[Assumption]:
    """Its guards and run-time assertions on `symbols`. The rest are on data, or on strides."""
    deferred = [each for some in environment.deferred_runtime_asserts.values() for each in some]
    conditions = [*(each.expr for each in (*environment.guards, *deferred)), *others]
    return [
        of_condition(condition, environment)
        for condition in dict.fromkeys(map(environment.replace, conditions))
        if condition.free_symbols and condition.free_symbols <= symbols
    ]


def of_program(program: ExportedProgram) -> list[Assumption]:
    examples = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")]
    symbolic = [
        size
        for x in examples
        for size in (x.shape if isinstance(x, torch.Tensor) else [x])
        if isinstance(size, torch.SymInt)
    ]
    if not symbolic:
        return []
    environment = symbolic[0].node.shape_env
    if program._guards_code and not environment.guards:
        # A program that was loaded has its guards only as code. Running that records them again.
        given = examples[len(examples) - len(program.graph_signature.user_inputs) :]
        program.module()._guards_fn(*given)  # type: ignore[operator]
    symbols = {each for size in symbolic for each in size.node.expr.free_symbols}
    return of_capture(environment, symbols, program.graph_module.meta.get(COMPARISONS, ()))


def of_number(value: Any) -> list[Assumption]:
    """Of one that is computed from sizes."""
    conditions = [each for each in positive_divisors(value) if each.free_symbols]
    return [of_condition(each, value.node.shape_env) for each in conditions]


@contextlib.contextmanager
def comparisons_noted() -> Iterator[list[Any]]:
    """Fills a list with the outcomes that capture gave, unrecorded, to the model's comparisons.

    Meanwhile, symbolic numbers compute as Python's do.
    """
    made: dict[Any, Any] = {}

    def noting(compare: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        def noted(size: torch.SymInt, other: Any) -> Any:
            result = compare(size, other)
            frame = sys._getframe(1)
            if frame.f_code is torch.SymInt.__bool__.__code__:
                frame = sys._getframe(2)
            if isinstance(result, torch.SymBool) and _is_model_code(frame.f_code.co_filename):
                made[result.node.expr] = result.node.shape_env
            return result

        return noted

    methods = arithmetic.methods()
    for name in _METHODS:
        methods[torch.SymInt, name] = noting(getattr(torch.SymInt, name))
    originals = {place: getattr(*place) for place in methods}
    outcomes: list[Any] = []
    try:
        for (kind, name), method in methods.items():
            setattr(kind, name, method)
        yield outcomes
    finally:
        for (kind, name), method in originals.items():
            setattr(kind, name, method)
    for condition, environment in made.items():
        settled = environment._maybe_evaluate_static(condition)
        if settled is not None:
            outcomes.append(condition if settled else ~condition)


def _is_model_code(filename: str) -> bool:
    """PyTorch's internals compare sizes to choose strides, which mean nothing here."""
    return not filename.startswith(f"{_TORCH}/") or filename.startswith(f"{_TORCH}/nn/")
