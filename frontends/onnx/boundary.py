"""Imports an ONNX model for calls like an example, specialised no further than it must be."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from torch.utils import _pytree as pytree

from eggfuse.egraph import ops
from eggfuse.egraph.fences import fenced
from eggfuse.egraph.graph import Check, Graph
from eggfuse.egraph.operators import sources
from eggfuse.egraph.term import Term, flat, subterms
from eggfuse.frontends import limits
from eggfuse.frontends.onnx.known import Knowledge, NeedsExample, NeedsSizes
from eggfuse.frontends.onnx.model import Form, Model, Port
from eggfuse.frontends.onnx.reader import Reader
from eggfuse.frontends.onnx.table import Tensors, Value
from eggfuse.frontends.torch import assumptions, tensors
from eggfuse.frontends.torch.boundary import Fixed, Imported, Result
from eggfuse.runtime import dims
from eggfuse.runtime.dims import Dim
from eggfuse.runtime.errors import InputError
from eggfuse.runtime.program import Failure
from eggfuse.runtime.types import Array

Argument: TypeAlias = Array | list[Array] | None
Bounds: TypeAlias = Mapping[str, tuple[int, int | None]]  # of sizes, by the model's names

# With no example, tiles and threading are chosen for these.
_TYPICAL_BATCH, _TYPICAL_EXTENT = 1, 128


class Specialised(NamedTuple):
    imported: Imported
    pinned: Mapping[int, Array]  # inputs whose values were compiled in, by place among the graph's
    results: tuple[Form, ...]


def import_model(model: Model, example: Sequence[Argument] | None, bounds: Bounds) -> Specialised:
    """The example has been checked, and its arrays have the types that hold the model's."""
    sizes = _example_sizes(model.inputs, example, bounds)
    fixed = {name for name, n in sizes.items() if n == 0 or bounds.get(name) == (n, n)}
    names = _identifiers(list(sizes))
    asked = {names[name]: bounds.get(name, (0, None)) for name in sizes}
    ranges = {
        name: (low, math.inf if high is None else high) for name, (low, high) in asked.items()
    }
    while True:
        extents: dict[str, Dim] = {}
        for name, n in sizes.items():
            low, high = bounds.get(name, (1, None))
            extents[name] = n if name in fixed else dims.symbol(names[name], max(low, 1), high, n)
        try:
            return _import(model, example, extents, ranges)
        except NeedsSizes as needs:
            wanted = {size.name for size in needs.sizes}
            more = {name for name in sizes if names[name] in wanted}
            if example is None:
                raise NeedsExample(f"the graph depends on the size {min(more)!r}") from None
            assert more - fixed
            fixed |= more


def _example_sizes(
    ports: Sequence[Port], example: Sequence[Argument] | None, bounds: Bounds
) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for place, port in enumerate(ports):
        given = example[place] if example else None
        if example is None and (port.shape is None or port.form != Form(port.form.element)):
            raise NeedsExample(f"the shape of {port.name!r} is not known")
        if port.form.is_sequence or (example and given is None):
            continue
        for axis, name in enumerate(port.shape or ()):
            if isinstance(name, str):
                low, high = bounds.get(name, (1, None))
                typical = max(_TYPICAL_EXTENT if axis else _TYPICAL_BATCH, low)
                typical = typical if high is None else min(typical, high)
                sizes.setdefault(name, typical if given is None else given.shape[axis])  # type: ignore[union-attr]
    return sizes


def _identifiers(names: Sequence[str]) -> dict[str, str]:
    """A size's name may be any text, but a symbol's reaches generated code."""
    made: dict[str, str] = {}
    for name in names:
        word = re.sub(r"^(?=\d)|\W+", "_", name, flags=re.ASCII)
        while word in made.values():
            word += "_"
        made[name] = word
    return made


def _import(
    model: Model,
    example: Sequence[Argument] | None,
    extents: Mapping[str, Dim],
    ranges: Mapping[str, tuple[float, float]],
) -> Specialised:
    examples: dict[Term, Array | None] = {}

    def source(port: Port, name: str, given: Any) -> Term:
        if port.shape is None or port.form.is_sequence:
            shape = given.shape
        else:
            shape = tuple(extents[n] if isinstance(n, str) else n for n in port.shape)
        term = sources.input_(name=name, dtype=port.form.element.held, shape=shape)
        limits.check_tensor(term.type)
        examples[term] = given
        return term

    arguments: dict[str, Value] = {}
    for port, given in zip(model.inputs, example or [None] * len(model.inputs), strict=True):
        content: Term | Tensors | None = None
        if isinstance(given, list):
            content = Tensors(source(port, f"{port.name}[{at}]", x) for at, x in enumerate(given))
        elif given is not None or not port.form.is_optional:
            content = source(port, port.name, given)
        arguments[port.name] = Value(content, port.form)

    known = Knowledge(examples)
    reader = Reader(model, known)
    results = reader.read(arguments)
    given_leaves, argument_structure = pytree.tree_flatten((_plain(arguments.values()), {}))
    returned = _plain(results)
    leaves, result_structure = pytree.tree_flatten(returned if len(returned) > 1 else returned[0])
    inputs = tuple(x for x in given_leaves if x is not None)
    outputs = tuple(x for x in leaves if x is not None)
    checks = [*(_unchanged(known, *pin) for pin in known.pinned.items()), *reader.effects]
    graph = fenced(Graph(inputs, outputs, tuple(dict.fromkeys(checks)), (), reader.origins))
    sizes = {size: size.example for n in flat(extents.values()) for size in dims.symbols(n)}
    assumed = [*known.assumptions, *(assumptions.of_terms(graph.terms) if sizes else ())]
    if not all(each.holds(sizes) for each in assumed):  # as when a size less one is empty
        raise NeedsSizes([size for size, n in sizes.items() if n == 1] or sizes)
    places = iter(range(len(inputs), len(inputs) + len(outputs)))
    weights = [term for term in subterms(graph.roots) if term.op is sources.weight]
    imported = Imported(
        graph,
        {term: tensors.to_tensor(known.weights[term], borrow=True) for term in weights},
        (),
        tuple(Fixed(None) if x is None else x for x in given_leaves),
        argument_structure,
        tuple(Fixed(None) if x is None else Result(next(places)) for x in leaves),
        result_structure,
        {size.name: ranges[size.name] for size in sizes},
        tuple({each.text: each for each in assumed}.values()),
    )
    pinned = {inputs.index(term): value for term, value in known.pinned.items()}
    return Specialised(imported, pinned, tuple(x.form for x in results))


def _plain(values: Any) -> tuple[Any, ...]:
    return tuple(list(x.content) if isinstance(x.content, Tensors) else x.content for x in values)


def _unchanged(known: Knowledge, term: Term, value: Array) -> Check:
    """The program itself refuses another value, so that it is safe when saved."""
    wanted = known.constant(value)
    message = f"The input {term.attrs['name']!r} decides a shape, and was compiled in as {value}"
    return Check(
        ops.any(term.ne(wanted) & ~(term.isnan() & wanted.isnan())), Failure(InputError, message)
    )
