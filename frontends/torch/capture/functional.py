"""Rewrites a graph whose writes can be seen into one that the importer can read as pure."""

from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from eggfuse.frontends.torch import recurrence
from eggfuse.frontends.torch.capture.isolation import global_hooks_for_the_model_alone, quietly
from eggfuse.frontends.torch.capture.lines import refuse_in_a_layer, summary
from eggfuse.frontends.torch.writes import gathers_statistics, has_visible_write, overwritten
from eggfuse.runtime.errors import CaptureError

_WRITABLE = (InputKind.USER_INPUT, InputKind.BUFFER)


def is_mapped(graph: fx.Graph) -> bool:
    """Whether the model uses `torch.vmap`."""
    return any(getattr(node.target, "__name__", "") == "_add_batch_dim" for node in graph.nodes)


def without_visible_writes(program: ExportedProgram) -> tuple[ExportedProgram, dict[Any, fx.Node]]:
    """A graph that can be read as pure, and the new value of each argument or buffer, by name.

    Functionalising takes longer than capture, so it is left for writes through views.
    """
    if not is_mapped(program.graph):  # which only functionalising turns into plain operators
        last, specs = overwritten(program.graph_module), program.graph_signature.input_specs
        pairs = zip(program.graph.find_nodes(op="placeholder"), specs, strict=True)
        names = {
            x: spec.target or x.name for x, spec in pairs if x in last and spec.kind in _WRITABLE
        }
        if not has_visible_write(program.graph_module, names):
            return program, {name: last[node] for node, name in names.items()}
    hiding = set()  # operators whose writes show only once they are taken apart
    for node in filter(gathers_statistics, program.graph.nodes):
        refuse_in_a_layer(node, "A norm is in training mode. Call model.eval() first")
        hiding.add(node.target)
    try:
        with torch.no_grad(), quietly(), global_hooks_for_the_model_alone():
            usual = torch.export.default_decompositions() if hiding else {}
            table = {op: usual[op] for op in hiding if op in usual}
            program = recurrence.traced(program.run_decompositions, table)
    except Exception as error:
        raise CaptureError(f"Cannot follow the model's writes: {summary(error)}") from error
    return program, {}
