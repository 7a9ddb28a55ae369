"""Finds the first rule or kernel of an optimized model that is wrong on some input."""

from typing import Any

from eggfuse.custom_costs import with_custom_costs
from eggfuse.extract.choose import extract
from eggfuse.frontends.torch import tensors
from eggfuse.model.module import Optimized
from eggfuse.rules.saturate import saturate
from eggfuse.testing.plans import faulty_kernel, faulty_rule


def blame(fast: Optimized, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """None if every rule and kernel is right. The search is repeatable, so it is run again."""
    runner, options = fast._runner, fast._options
    imported, rules = runner.compiled.imported, options.selection.rules
    graph = imported.graph
    if not all(each.type.is_static for each in graph.inputs):
        return None
    given = (*runner.arguments.tensors(args, kwargs, {}), *imported.state)
    values = dict(zip(graph.inputs, given, strict=True)) | imported.weights
    arrays = {term: tensors.to_array(value) for term, value in values.items()}
    saturation = saturate(graph, rules)
    backend = options.target.backend(graph, options.threads)
    plan = extract(saturation.alternatives, with_custom_costs(backend, rules))
    return faulty_rule(saturation, arrays) or faulty_kernel(plan, backend, arrays)
