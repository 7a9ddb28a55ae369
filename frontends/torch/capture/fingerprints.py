"""Tells whether two traces of a model compute the same, by numbering their values."""

from typing import Any

import torch
from torch import fx
from torch.export.graph_signature import InputKind

from eggfuse.frontends.torch import internals, tensors
from eggfuse.frontends.torch.capture.tracing import Captured
from eggfuse.frontends.torch.writes import storages, written_by


class Numbering:
    """The same operator on the same operands has one number, in whichever trace."""

    def __init__(self) -> None:
        self._numbers: dict[Any, int] = {}
        self.stands_for: dict[int, Any] = {}  # the numbers of some real tensors, by id

    def of(self, captured: Captured) -> tuple[str, list[Any]]:
        """The results and the writes to tensors; and the values that are assigned."""
        program = captured.program
        owned = {**program.state_dict, **program.constants}
        placeholders = program.graph.find_nodes(op="placeholder")
        specs = dict(zip(placeholders, program.graph_signature.input_specs, strict=True))
        lasting = {each for node in placeholders for each in storages(node)}
        values: dict[fx.Node, Any] = {}
        writes = []
        for node in program.graph.nodes:
            if node.op == "placeholder" and specs[node].kind is not InputKind.USER_INPUT:
                values[node] = self._tensor(owned[specs[node].target], specs[node].kind)
            elif node.op == "get_attr":
                values[node] = self._number(program.graph_module.get_submodule(node.target).code)
            else:
                operands = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = self._number(repr((str(node.target), operands)))
            if node.op == "call_function" and written_by(node) and storages(node) & lasting:
                writes.append(values[node])
        outputs = list(fx.node.map_arg(program.graph.output_node().args[0], values.__getitem__))
        count = len(outputs) - captured.computed
        return repr((outputs[:count], writes)), outputs[count:]

    def _number(self, key: Any) -> str:
        return f"#{self._numbers.setdefault(key, len(self._numbers))}"

    def _tensor(self, x: torch.Tensor, kind: InputKind) -> Any:
        if id(x) in self.stands_for:
            return self.stands_for[id(x)]
        if tensors.type_of(x) == tensors.OBJECT:
            return self._number(id(x))
        # A constant that the call made is a new tensor in each trace.
        is_small = kind is InputKind.CONSTANT_TENSOR or x.numel() < 1024
        content = tensors.to_array(x).tobytes() if is_small else internals.address(x)
        return self._number((content, x.dtype, x.shape))
