"""The step between two searches: folds the float model's norms, calibrates, and quantises."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils import _pytree as pytree

from eggfuse.arguments import Arguments, signature_of
from eggfuse.egraph import tensors
from eggfuse.egraph.boundary import Imported
from eggfuse.egraph.graph import Graph
from eggfuse.egraph.quantise import LayerError, float_contractions, quantise
from eggfuse.egraph.quantise.rewrite import with_terms
from eggfuse.egraph.term import Term, replace
from eggfuse.extract.choose import extract
from eggfuse.extract.plan import Plan, Stored
from eggfuse.lower.accelerator.host import Host
from eggfuse.options import Options
from eggfuse.rules import folding
from eggfuse.rules.saturate import saturate
from eggfuse.runtime import dims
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
    arguments = Arguments(imported, signature_of(model))
    batches = [
        _values(imported, arguments, number, piece)
        for number, batch in enumerate(options.calibration)
        for piece in _pieces(batch, graph)
    ]
    # With no fusion, every operator that folds into a weight saves a whole kernel.
    rules = [rule for rule in options.selection.rules if rule in folding.RULES]
    folded = _graph_of(extract(saturate(graph, rules).alternatives, Host()))
    weights = {term: tensors.to_array(value) for term, value in imported.weights.items()}
    quantised = quantise(folded, weights, batches, target.int8)
    added = {term: torch.from_numpy(array) for term, array in quantised.weights.items()}
    imported = dataclasses.replace(
        imported, graph=quantised.graph, weights=imported.weights | added
    )
    return imported, quantised.layers


def _pieces(batch: Any, graph: Graph) -> list[Any]:
    """A batch that holds a multiple of the example's rows is cut into batches like the example."""
    leaves, structure = pytree.tree_flatten(batch)
    given = [each for each in leaves if isinstance(each, torch.Tensor)]
    ratios = {
        len(x) / dims.example(term.shape[0]) if x.ndim and term.ndim and term.shape[0] else 1
        for x, term in zip(given, graph.inputs, strict=False)
    }
    count = ratios.pop() if len(ratios) == 1 else 1
    if count <= 1 or count % 1:
        return [batch]
    columns = [
        x.chunk(int(count)) if isinstance(x, torch.Tensor) else [x] * int(count) for x in leaves
    ]
    return [pytree.tree_unflatten(row, structure) for row in zip(*columns, strict=True)]


def _values(imported: Imported, arguments: Arguments, number: int, batch: Any) -> dict[Term, Array]:
    if isinstance(batch, Mapping):
        args, kwargs = (), dict(batch)
    else:
        args, kwargs = tuple(batch) if isinstance(batch, tuple | list) else (batch,), {}
    try:
        values = [*arguments.tensors(args, kwargs, {}), *imported.state]
    except (TypeError, ValueError) as error:
        raise InputError(f"calibration[{number}] is not like the example: {error}") from None
    return dict(zip(imported.graph.inputs, map(tensors.to_array, values), strict=True))


def _graph_of(plan: Plan) -> Graph:
    values: dict[Stored, Term] = {}
    for step in plan.steps:
        operands = (values.get(each, each.term) for each in step.operands)
        given = dict(zip(step.kernel.parameters, operands, strict=True))
        values[step.result] = replace(step.kernel.body, given)
    origins = {step.result.term: step.origins[-1] for step in plan.steps if step.origins}
    made = {stored.term: value for stored, value in values.items()}
    for root in plan.graph.roots:
        made[root] = values.get(plan.stored[root], plan.stored[root].term)
    return with_terms(plan.graph, made, origins)
