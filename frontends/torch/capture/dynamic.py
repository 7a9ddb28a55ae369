"""Exports a model with the sizes that may vary left symbolic.

Export refuses a graph that holds for only part of a range. Here that is no fault, since each call
checks what the graph assumes.
"""

import contextlib
import inspect
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import sympy
import torch
from torch import nn
from torch._subclasses import FakeTensor
from torch.export import Dim, ExportedProgram, _trace
from torch.export.dynamic_shapes import _DimHint, _tree_map_with_path
from torch.fx.experimental.symbolic_shapes import ConstraintViolationError
from torch.utils import _pytree as pytree
from torch.utils._sympy.functions import Mod, PythonMod
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

from eggfuse.frontends.torch import assumptions, layouts
from eggfuse.frontends.torch.capture import marks
from eggfuse.frontends.torch.capture.isolation import ThisThread
from eggfuse.frontends.torch.capture.marks import Linear, Loosened, Marks

MARKS = "eggfuse_marks"  # the key of each argument's in a captured module's `meta`

_LEAST = 2  # export takes an example's size below this to be fixed
_WIDEST_PINNED = 256


def export(
    run: Callable[..., ExportedProgram],
    model: Any,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    shapes: Any,
    keeps_repeats: bool = False,
) -> ExportedProgram:
    """`run` is `torch.export.export`, with a signature in place of its module.

    It gets stand-ins for the examples. `shapes` is what `marks.by_name` returns.
    """
    made: dict[tuple[int, Any], Any] = {}

    def once(x: Any, shape: Any = None) -> Any:
        """Export takes two examples that are one tensor to be so in every call."""
        new = example_of(x) if shape is None else layouts.like(x, shape)
        return made.setdefault((id(x), shape), new) if keeps_repeats else new

    args, kwargs = pytree.tree_map_only(torch.Tensor, once, (args, dict(kwargs)))
    if not shapes:
        return run(marks.signature_of(model), args, kwargs)
    is_loose = isinstance(shapes, Loosened)
    named = shapes.shapes if is_loose else shapes
    leaves, structure = pytree.tree_flatten((args, kwargs))
    entries = marks.of_leaves([*args, *kwargs.values()], named)
    marked = list(map(marks.marks_of, leaves, entries))
    signature = _flat_signature(list(named), len(args))
    entries = _loosened(leaves, marked) if is_loose else list(map(_from_the_front, leaves, entries))

    def attempt(examples: list[Any]) -> ExportedProgram:
        args, kwargs = pytree.tree_unflatten(examples, structure)
        given, arguments = iter(entries), dict(signature.bind(*args, **kwargs).arguments)
        wanted = _tree_map_with_path(lambda *_: next(given), arguments)
        with assumptions.comparisons_noted() as outcomes, _any_part_of_a_range(is_loose):
            program = run(signature, args, kwargs, dynamic_shapes=wanted)
        program.graph_module.meta.update({assumptions.COMPARISONS: outcomes, MARKS: marked})
        _restore_hinted_ranges(program, marked)
        return program

    if is_loose:
        return attempt(leaves)
    first, second = (_grown(leaves, marked, together) for together in (False, True))
    if first != second:
        with contextlib.suppress(Exception):  # the model's own, if its sizes no longer agree
            return attempt(
                [x if n is None else once(x, n) for x, n in zip(leaves, first, strict=True)]
            )
    return attempt([x if n is None else once(x, n) for x, n in zip(leaves, second, strict=True)])


def example_of(x: Any) -> Any:
    """A plain value like a symbolic one, or a tensor's like with memory that is never touched."""
    if isinstance(x, torch.SymInt | torch.SymFloat | torch.SymBool):
        return x.node.pytype(x.node.hint or 0)
    if not isinstance(x, torch.Tensor):
        return x
    is_plain = type(x) in (torch.Tensor, nn.Parameter, FakeTensor)
    if not is_plain or x.layout is not torch.strided or x.is_nested or x.is_quantized:
        return x.detach().clone()
    shape, strides = (list(map(example_of, each)) for each in (x.shape, x.stride()))
    return torch.empty_strided(shape, strides, dtype=x.dtype, device=x.device)


def _flat_signature(names: Sequence[str], positional: int) -> inspect.Signature:
    """Export cannot match shapes with keywords that a signature gathers."""
    kind = inspect.Parameter
    words = (re.sub(r"\[(\d+)]", r"_\1", name) for name in names[:positional])
    return inspect.Signature(
        [kind(name, kind.POSITIONAL_OR_KEYWORD) for name in (*words, *names[positional:])]
    )


def _from_the_front(x: Any, entry: Any) -> Any:
    """Export forgets the range of an axis that is counted from the end."""
    if not (isinstance(x, torch.Tensor) and isinstance(entry, dict)):
        return entry
    return {at % x.ndim if at in range(-x.ndim, 0) else at: dim for at, dim in entry.items()}


def _axes(leaves: Sequence[Any], marked: Sequence[Marks]) -> Iterator[tuple[int, Any]]:
    """The example's size of each axis that is marked, and its mark."""
    for x, axes in zip(leaves, marked, strict=True):
        if isinstance(x, torch.Tensor):
            yield from ((x.shape[axis], dim) for axis, dim in axes.items())


def _shortfalls(leaves: Sequence[Any], marked: Sequence[Marks]) -> dict[str, int]:
    """How much each root must grow, for it and all sizes that are derived from it to vary."""
    found: dict[str, int] = defaultdict(int)
    for size, dim in _axes(leaves, marked):
        if isinstance(dim, Dim):
            root, factor, offset = Linear.of(dim)
            needs = -((size - _LEAST) // factor), _LEAST - (size - offset) // factor
            found[root.__name__] = max(found[root.__name__], *needs)
    return found


def _grown(
    leaves: Sequence[Any], marked: Sequence[Marks], together: bool
) -> list[tuple[int, ...] | None]:
    """Other shapes for the examples, where a size that must vary is too small for export.

    Hints do not say how sizes are related. If one is 0, they may all grow `together`, which keeps
    a mask as long as an empty cache and the new tokens.
    """
    shortfalls = _shortfalls(leaves, marked)
    hinted = (
        n for n, dim in _axes(leaves, marked) if not (isinstance(dim, Dim) or marks.is_auto(dim))
    )
    step = _LEAST if together and 0 in hinted else 0

    def grown(size: int, dim: Any) -> int:
        if isinstance(dim, Dim):
            root, factor, _ = Linear.of(dim)
            return size + factor * shortfalls[root.__name__]
        return size if dim is None or marks.is_auto(dim) else max(size + step, _LEAST)

    def shape_of(x: Any, axes: Marks) -> tuple[int, ...] | None:
        if not (axes and isinstance(x, torch.Tensor)):
            return None
        shape = tuple(grown(n, axes.get(axis)) for axis, n in enumerate(x.shape))
        return None if shape == x.shape else shape

    return list(map(shape_of, leaves, marked))


def _loosened(leaves: Sequence[Any], marked: Sequence[Marks]) -> list[Any]:
    """A `Dim` stays, for its name and its relations, unless export is sure to fix it."""
    shortfalls = _shortfalls(leaves, marked)

    def loose(dim: Any) -> Any:
        stays = isinstance(dim, Dim) and not shortfalls[Linear.of(dim).root.__name__]
        return dim if stays else Dim.AUTO

    found = [{axis: loose(dim) for axis, dim in axes.items()} or None for axes in marked]
    return [
        each[0] if each and type(x) is int else each for x, each in zip(leaves, found, strict=True)
    ]


@contextlib.contextmanager
def _any_part_of_a_range(may_fix: bool) -> Iterator[None]:
    """Replaces export's last step, which equates the sizes of one `Dim` and then solves guards."""
    name, here = "produce_guards_and_solve_constraints", ThisThread()
    usual = getattr(_trace, name)

    def settle(**given: Any) -> None:
        if not here:
            return usual(**given)  # type: ignore[no-any-return]
        environment = given["fake_mode"].shape_env
        fakes = environment.tracked_fakes
        try:
            environment.produce_guards(
                [each.fake for each in fakes],
                [each.source for each in fakes],
                input_contexts=[each.symbolic_context for each in fakes],
                equalities_inputs=given["equalities_inputs"],
                ignore_static=False,
            )
        except ConstraintViolationError as error:
            is_fixed = "to be a constant" in str(error) and not may_fix
            if is_fixed or not str(error).startswith("Constraints violated"):
                raise
        environment.frozen = True
        _narrow_pinned(environment)
        return None

    with mock.patch.object(_trace, name, settle):
        yield


def _narrow_pinned(environment: Any) -> None:
    """Once `(n + 1) // 2 == 50` has narrowed the range of n, what is made from that is constant."""
    for guard in (environment.replace(each.expr) for each in environment.guards):
        if not isinstance(guard, sympy.Eq) or len(guard.free_symbols) != 1:
            continue
        (symbol,) = guard.free_symbols
        if guard.has(Mod, PythonMod) or not any(side.is_Integer for side in guard.args):
            continue
        if (example := environment.backed_var_to_val.get(symbol)) is None:
            continue
        bounds = environment.var_to_range[symbol]

        def holds(n: int, guard: Any = guard, symbol: Any = symbol, bounds: Any = bounds) -> bool:
            return n in bounds and guard.xreplace({symbol: sympy.Integer(n)}) is sympy.true

        below, above = (
            len(
                [
                    *itertools.takewhile(
                        holds, range(example + way, example + way * _WIDEST_PINNED, way)
                    )
                ]
            )
            for way in (-1, 1)
        )
        if 0 < below + above < _WIDEST_PINNED - 1:
            environment.var_to_range[symbol] = ValueRanges(example - below, example + above)


def _restore_hinted_ranges(program: ExportedProgram, axes: Sequence[Marks]) -> None:
    """Export narrows a hint's range to what its graph covers, which is not what was asked for."""
    nodes = program.graph.find_nodes(op="placeholder")
    found: dict[Any, list[Any]] = defaultdict(list)
    for node, marked in zip(nodes[len(nodes) - len(axes) :], axes, strict=True):
        for axis, dim in marked.items():
            value = node.meta["val"]
            size = value.shape[axis] if isinstance(value, torch.Tensor) else value
            if isinstance(size, torch.SymInt):
                for symbol in size.node.expr.free_symbols:
                    found[symbol].append(dim)
    for symbol, (first, *others) in found.items():
        if isinstance(first, _DimHint) and all(first == other for other in others):
            low = -int_oo if first.min is None else first.min
            program.range_constraints[symbol] = ValueRanges(low, first.max or int_oo)
