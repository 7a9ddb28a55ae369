"""Low precision on a CPU: settles the float algebra, then gives each layer the type that pays."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from eggfuse.cache import cached
from eggfuse.custom_costs import with_custom_costs
from eggfuse.egraph.graph import Graph
from eggfuse.egraph.quantise import LayerError, float_contractions, mixed
from eggfuse.egraph.quantise.layers import Form
from eggfuse.egraph.term import Term
from eggfuse.extract.plan import CostModel
from eggfuse.frontends.torch import tensors
from eggfuse.frontends.torch.boundary import Imported
from eggfuse.options import Options
from eggfuse.precision.narrowing.errors import Entry, LayerErrors, most_sensitive
from eggfuse.precision.narrowing.prices import cheapest_forms
from eggfuse.precision.quantising import calibration_values, example_values, graph_of
from eggfuse.progress import Progress
from eggfuse.rules.rule import ASSUMING_FINITE
from eggfuse.runtime.types import Array
from eggfuse.search import cheapest, plans, saturations, standard

__all__ = ["narrow"]

# These choose how a layer is computed, which depends on its type.
_AFTER_NARROWING = ("im2col", "winograd", "narrow")


class _Narrowed(NamedTuple):
    graph: Graph
    entries: tuple[Entry, ...]
    weights: Mapping[Term, Array]


def narrow(
    model: Any, imported: Imported, example: Any, options: Options, progress: Progress
) -> tuple[Imported, Sequence[LayerError]]:
    """The model in the precision that the options allow, and each layer's type and error."""
    batches = calibration_values(model, imported, options.calibration or ())
    if not float_contractions(imported.graph):
        return imported, ()
    weights = {term: tensors.to_array(value) for term, value in imported.weights.items()}
    batches = [weights | batch for batch in batches]

    def make() -> _Narrowed:
        # A fallback may draw random numbers, which the user's own calls must not miss.
        with progress.stage("quantise"), torch.random.fork_rng([]):
            return _narrowed(imported.graph, batches, options)

    graph, entries, added = cached(imported.graph, options, progress, make)
    if not batches:
        given = example_values(imported, example)
        batches = [weights | {term: np.array(given[term]) for term in imported.graph.inputs}]
    errors = LayerErrors(entries, {**batches[0], **added})
    new = {term: torch.from_numpy(array) for term, array in added.items()}
    return dataclasses.replace(imported, graph=graph, weights=imported.weights | new), errors


def _narrowed(graph: Graph, batches: Sequence[Mapping[Term, Array]], options: Options) -> _Narrowed:
    """Where added rules change the float algebra, each form of it is narrowed and priced."""
    rules, target = options.selection.rules, options.target
    costs = with_custom_costs(target.backend(graph, options.threads), rules)
    early = [rule for rule in rules if rule.family not in _AFTER_NARROWING]
    settled: dict[tuple[Term, ...], Graph] = {}
    for alternatives, plan in plans(saturations(graph, [ASSUMING_FINITE, *early], target), costs):
        chosen = mixed.with_weights_last(graph_of(plan, alternatives))
        settled.setdefault(tuple(chosen.roots), chosen)
    found = [_with_forms(graph, each, batches, options, costs) for each in settled.values()]
    if len(found) == 1:
        return found[0]
    return min(found, key=lambda x: cheapest(saturations(x.graph, rules, target), costs)[1].seconds)


def _with_forms(
    graph: Graph,
    settled: Graph,
    batches: Sequence[Mapping[Term, Array]],
    options: Options,
    costs: CostModel,
) -> _Narrowed:
    assert options.precision
    rules = standard(options.selection.rules, options.target)
    is_static = bool(batches) and options.precision == "int8"
    calibration = mixed.calibrate(settled, batches) if is_static else mixed.UNCALIBRATED
    forms = cheapest_forms(settled, options.precision, calibration, rules, costs)
    sensitive: list[Term] = []
    if options.max_error is not None:
        batches = [{**batch, **calibration.weights} for batch in batches]
        sensitive = most_sensitive(settled, forms, calibration, batches, options.max_error)
        forms = {layer: form for layer, form in forms.items() if layer not in sensitive}

    def entry(layer: Term, form: Form | None) -> Entry:
        origin = settled.origins.get(layer)
        why = "kept wide by max_error" if layer in sensitive else "narrowing would not pay"
        kind = (form.scales, 0.0, form.precision) if form else (why, 0.0, "float32")
        narrow = form and mixed.alone(layer, form, calibration.fixed.get(mixed.channels_of(layer)))
        return Entry(
            LayerError(origin.module if origin else "", layer.op.name, *kind), layer, narrow
        )

    entries = tuple(entry(layer, forms.get(layer)) for layer in mixed.layers_of(settled))
    if not forms:
        return _Narrowed(graph, entries, {})
    return _Narrowed(mixed.narrowed(settled, forms, calibration), entries, calibration.weights)
