"""Finds the first rule or kernel of an optimized model that is wrong on some input."""

from typing import Any

from eggfuse.custom_costs import with_custom_costs
from eggfuse.extract.choose import extract
from eggfuse.frontends.torch import tensors
from eggfuse.frontends.torch.boundary import import_program
from eggfuse.frontends.torch.capture import capture
from eggfuse.model.arguments import Arguments
from eggfuse.model.module import Optimized
from eggfuse.rules.saturate import saturate
from eggfuse.runtime.errors import Error
from eggfuse.testing.plans import faulty_kernel, faulty_rule


def blame(fast: Optimized, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """None if every rule and kernel is right. The search is repeatable, so it is run again."""
    try:
        runner, options = fast._covering(args, kwargs), fast._options
    except Error:  # it refuses the call
        return None
    imported, rules = runner.compiled.imported, options.selection.rules
    # No kernel can be run alone at symbolic sizes, but the rules can be tried at this call's.
    if is_dynamic := bool(runner.arguments.signature.symbols):
        if not fast._recaptures:
            return None
        imported = import_program(capture(fast._model, args, kwargs, None))
    graph = imported.graph
    given = (*Arguments(imported, fast._signature).tensors(args, kwargs, {}), *imported.state)
    values = dict(zip(graph.inputs, given, strict=True)) | imported.weights
    arrays = {term: tensors.to_array(value) for term, value in values.items()}
    saturation = saturate(graph, rules)
    if (fault := faulty_rule(saturation, arrays)) or is_dynamic:
        return fault
    backend = options.target.backend(graph, options.threads)
    plan = extract(saturation.alternatives, with_custom_costs(backend, rules))
    return faulty_kernel(plan, backend, arrays)
