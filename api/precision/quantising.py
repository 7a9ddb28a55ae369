"""The step between two searches: folds the float model's norms, calibrates, and quantises."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, TypeGuard

import torch
from torch.utils import _pytree as pytree

from eggfuse.egraph.alternatives import Alternatives
from eggfuse.egraph.graph import Graph, Origin
from eggfuse.egraph.quantise import LayerError, float_contractions, quantise
from eggfuse.egraph.quantise.rewrite import with_terms
from eggfuse.egraph.quantise.zero_points import with_literal_zero_points, zero_points
from eggfuse.egraph.term import Role, Term, replace
from eggfuse.extract.choose import extract
from eggfuse.extract.plan import Plan, Stored
from eggfuse.frontends.torch import tensors
from eggfuse.frontends.torch.boundary import Imported
from eggfuse.lower.devices.accelerator.host import Host
from eggfuse.model.arguments import Arguments, signature_of
from eggfuse.options import Options
from eggfuse.rules.algebra import folding
from eggfuse.rules.rule import ASSUMING_FINITE
from eggfuse.rules.saturate import saturate
from eggfuse.runtime.dims import Dim
from eggfuse.runtime.errors import InputError, OptionError
from eggfuse.runtime.types import Array


def lower_precision(
    model: Any, imported: Imported, options: Options
) -> tuple[Imported, tuple[LayerError, ...]]:
    """The model in the precision that its target needs, and each quantised layer's error."""
    target, graph = options.target, imported.graph
    if target.int8 is None or not float_contractions(graph):
        return imported, ()
    if options.calibration is None:
        raise OptionError(
            f"{target.name} computes in int8, and this model has float32 products. Pass"
            ' precision="int8" and calibration=[args, ...], with a few typical inputs.'
        )
    if not all(term.type.is_static for term in graph.inputs):
        raise OptionError('precision="int8" needs static shapes: leave out dynamic_shapes')
    batches = calibration_values(model, imported, options.calibration)
    # With no fusion, every operator that folds into a weight saves a whole kernel.
    rules = [rule for rule in options.selection.rules if rule in folding.RULES]
    alternatives = saturate(graph, [ASSUMING_FINITE, *rules]).alternatives
    folded = graph_of(extract(alternatives, Host()), alternatives)
    weights = {term: tensors.to_array(value) for term, value in imported.weights.items()}
    quantised = quantise(folded, weights, batches, target.int8)
    added = {term: torch.from_numpy(array) for term, array in quantised.weights.items()}
    imported = dataclasses.replace(
        imported, graph=quantised.graph, weights=imported.weights | added
    )
    return imported, quantised.layers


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


def graph_of(plan: Plan, alternatives: Alternatives) -> Graph:
    """The operators that the plan chose, with no kernels or layouts."""
    values: dict[Stored, Term] = {}
    products: dict[Term, Origin] = {}
    for step in plan.steps:
        operands = (values.get(each, each.term) for each in step.operands)
        given = dict(zip(step.kernel.parameters, operands, strict=True))
        values.update({stored: replace(body, given) for stored, body in step.results.items()})
        # A layer is named for its product, not for the last operator of its kernel.
        fused = [x for x in step.kernel.terms if x.op.role is Role.CONTRACTION]
        classes = [n for n, x in step.members.items() if x.term.op.role is Role.CONTRACTION]
        for product, number in zip(fused, classes, strict=False):
            if origin := alternatives.classes[number].origin:
                products[replace(product, given)] = origin
    origins = {step.result.term: step.origins[-1] for step in plan.steps if step.origins}
    made = {stored.term: value for stored, value in values.items()}
    for root in plan.graph.roots:
        made[root] = values.get(plan.stored[root], plan.stored[root].term)
    graph = with_terms(plan.graph, made, origins)
    return dataclasses.replace(graph, origins={**graph.origins, **products})
