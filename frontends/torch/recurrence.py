"""Lets PyTorch trace a recurrent layer in a time that does not depend on its length.

To find the shapes of a layer's results, a trace runs every step on fake tensors. So while it runs,
each layer is replaced by an operator with the same schema, which finds them from one step.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode

_LIBRARY = torch.library.Library("eggfuse", "FRAGMENT")


def _stand_in(layer: Any) -> Any:
    name, schema = layer._opname, str(layer._schema)

    def results(x: torch.Tensor, *rest: Any) -> tuple[torch.Tensor, ...]:
        time = int(rest[-1])  # batch_first
        step, *state = layer(x.narrow(time, 0, 1), *rest)
        output = step.new_empty((x.shape[time], x.shape[1 - time], step.shape[2]))
        return output.transpose(0, time), *state

    _LIBRARY.define(name + schema[schema.index("(") :])
    _LIBRARY.impl(name, layer, "CPU")
    torch.library.register_fake(f"eggfuse::{name}", results, lib=_LIBRARY)
    return getattr(torch.ops.eggfuse, name).default


_NAMES = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_LAYERS = {_stand_in(x): x for x in (getattr(torch.ops.aten, name).input for name in _NAMES)}
_STAND_INS = {
    spelling: stand_in
    for stand_in, layer in _LAYERS.items()
    for spelling in (layer, getattr(torch, layer._opname))
}


class _WithStandIns(TorchFunctionMode):
    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        # The overloads for packed sequences end in a flag too, but have weights in fourth place.
        if function in _STAND_INS and len(args) == 9 and isinstance(args[3], bool):
            function = _STAND_INS[function]
        return function(*args, **(kwargs or {}))


def traced(trace: Callable[..., ExportedProgram], *args: Any, **kwargs: Any) -> ExportedProgram:
    """Calls `trace`. The program has PyTorch's own layers, and no other thread sees a stand-in."""
    with _WithStandIns():
        program = trace(*args, **kwargs)
    for module in program.graph_module.modules():
        if isinstance(module, fx.GraphModule):
            nodes = [node for node in module.graph.nodes if node.target in _LAYERS]
            for node in nodes:
                node.target = _LAYERS[node.target]
            if nodes:
                module.recompile()
    return program
