"""The step between two searches: calibrates, and quantises for an accelerator."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeGuard

import torch
from torch.utils import _pytree as pytree

from eggfuse.egraph.graph import Graph
from eggfuse.egraph.quantise import LayerError, float_contractions, quantise
from eggfuse.egraph.quantise.zero_points import with_literal_zero_points, zero_points
from eggfuse.egraph.term import Term
from eggfuse.frontends.torch import tensors
from eggfuse.frontends.torch.boundary import Imported
from eggfuse.model.arguments import Arguments, signature_of
from eggfuse.options import Options
from eggfuse.precision.settling import (
    Settled,
    Settling,
    cheapest_quantised,
    float_costs,
    float_forms,
    may_quantise,
)
from eggfuse.runtime.dims import Dim
from eggfuse.runtime.errors import InputError, OptionError
from eggfuse.runtime.types import Array


class InPrecision(NamedTuple):
    imported: Imported
    layers: Sequence[LayerError] = ()
    settling: Settling = Settling()

    @property
    def graph(self) -> Graph:
        return self.imported.graph


def lower_precision(model: Any, imported: Imported, options: Options) -> InPrecision:
    """The model in the precision that its target needs."""
    graph, scheme = imported.graph, options.target.int8
    assert scheme
    is_static = all(term.type.is_static for term in graph.inputs)
    if float_contractions(graph) and options.calibration is None:
        raise OptionError(
            f"{options.target.name} computes in int8, and this model has float32 products. Pass"
            ' precision="int8" and calibration=[args, ...], with a few typical inputs.'
        )
    if float_contractions(graph) and not is_static:
        raise OptionError('precision="int8" needs static shapes: leave out dynamic_shapes')
    if options.calibration is None or not is_static or not may_quantise(graph, options):
        return InPrecision(imported)
    batches = calibration_values(model, imported, options.calibration)
    weights = {term: tensors.to_array(value) for term, value in imported.weights.items()}

    def quantised(form: Settled) -> InPrecision:
        if not float_contractions(graph) and not float_contractions(form.graph):
            return InPrecision(imported)
        made = quantise(form.graph, weights, batches, scheme)
        added = {term: torch.from_numpy(array) for term, array in made.weights.items()}
        narrow = dataclasses.replace(imported, graph=made.graph, weights=imported.weights | added)
        return InPrecision(narrow, made.layers, form.how)

    forms = float_forms(imported, options, float_costs(graph, options))
    return cheapest_quantised(forms, quantised, options) if forms else InPrecision(imported)


def fix_zero_points(imported: Imported) -> tuple[Imported, bool]:
    """The model with its zero points compiled in, and whether it has any."""
    if not zero_points(imported.graph):
        return imported, False
    weights = {term: tensors.to_array(value) for term, value in imported.weights.items()}
    graph = with_literal_zero_points(imported.graph, weights)
    return dataclasses.replace(imported, graph=graph), True


def calibration_values(
    model: Any, imported: Imported, calibration: Iterable[Any]
) -> list[dict[Term, Array]]:
    """The values of the graph's inputs, for each batch."""
    arguments = Arguments(imported, signature_of(model))
    return [
        _values(imported, arguments, number, piece)
        for number, batch in enumerate(calibration)
        for piece in _pieces(batch, imported.graph)
    ]


def example_values(imported: Imported, example: Any) -> dict[Term, Array]:
    with torch.no_grad():
        given = Arguments(imported, None).tensors(example[0], dict(example[1]), {})
    values = dict(zip(imported.graph.inputs, (*given, *imported.state), strict=True))
    return {term: tensors.to_array(value) for term, value in (values | imported.weights).items()}


def _pieces(batch: Any, graph: Graph) -> list[Any]:
    """A batch that holds a multiple of the example's rows is cut into batches like the example."""
    leaves, structure = pytree.tree_flatten(batch)
    given = [each for each in leaves if isinstance(each, torch.Tensor)]
    ratios = {
        len(x) / term.shape[0] if x.ndim and term.ndim and _is_fixed(term.shape[0]) else 1
        for x, term in zip(given, graph.inputs, strict=False)
    }
    count = ratios.pop() if len(ratios) == 1 else 1
    if count <= 1 or count % 1:
        return [batch]
    columns = [
        x.chunk(int(count)) if isinstance(x, torch.Tensor) else [x] * int(count) for x in leaves
    ]
    return [pytree.tree_unflatten(row, structure) for row in zip(*columns, strict=True)]


def _is_fixed(extent: Dim) -> TypeGuard[int]:
    return isinstance(extent, int) and extent > 0


def _values(imported: Imported, arguments: Arguments, number: int, batch: Any) -> dict[Term, Array]:
    if isinstance(batch, Mapping):
        args, kwargs = (), dict(batch)
    else:
        args, kwargs = tuple(batch) if isinstance(batch, tuple | list) else (batch,), {}
    try:
        values = [*arguments.tensors(args, kwargs, {}), *imported.state]
    except (TypeError, ValueError) as error:
        raise InputError(f"calibration[{number}] is not like the example: {error}") from None
    # A mask may well hold minus infinity; ranges that it reaches are refused when they are seen.
    if any(x.is_floating_point() and (x.isnan() | x.isposinf()).any() for x in values):
        raise InputError(f"calibration[{number}] is not finite")
    return dict(zip(imported.graph.inputs, map(tensors.to_array, values), strict=True))
