"""Finds all that stands in the way of a model, so that one refusal can name it."""

from collections.abc import Iterable, Iterator, Mapping

import onnx
from onnx import defs

from eggfuse.frontends.onnx import schemas
from eggfuse.frontends.onnx.elements import element
from eggfuse.frontends.onnx.model import (
    Model,
    domain_of,
    nodes_under,
    opsets_of,
    tensors_under,
    unwrapped,
)
from eggfuse.frontends.onnx.table import TRANSLATIONS
from eggfuse.runtime.errors import UnsupportedError

_TYPE_ATTRIBUTES = ("dtype", "output_datatype", "output_dtype", "to")


class Obstacles:
    """One that many nodes share is named once."""

    def __init__(self) -> None:
        self.operators: dict[str, None] = {}  # that have no translation at all
        self._places: dict[tuple[str, str], list[str]] = {}

    def add(self, kind: str, place: str, reason: object) -> None:
        self._places.setdefault((kind, " ".join(str(reason).split())), []).append(place)

    def refuse(self) -> None:
        """Raises UnsupportedError if there are any."""
        names = list(self.operators)
        parts = [f"the ONNX operator{'s' * (len(names) > 1)} {', '.join(names)}"] * bool(names)
        for (_, reason), (first, *others) in self._places.items():
            parts.append(f"{first}{f' and {len(others)} more' * bool(others)}: {reason}")
        if parts:
            raise UnsupportedError(f"Cannot compile {'; '.join(parts)}")


def check_operators(model: Model) -> None:
    """Refuses for what the file alone shows: its operators, their attributes, and its types."""
    if (opset := model.opsets.get("", 0)) > defs.onnx_opset_version():
        raise UnsupportedError(
            f"The model has opset {opset}, and onnx {onnx.__version__} knows opsets up to"
            f" {defs.onnx_opset_version()}. Upgrade onnx."
        )
    found, graph = Obstacles(), model.proto.graph
    for kind, ports in (("input", model.declared), ("output", graph.output)):
        for port in (each for each in ports if kind == "input" or _is_typed(each.type)):
            try:
                unwrapped(port.type)
            except NotImplementedError as error:
                found.add(kind, f"the {kind} {port.name!r}", error)
    for tensor in tensors_under(model.proto):
        try:
            element(tensor.data_type)
        except NotImplementedError as error:
            found.add("tensor", f"the tensor {tensor.name!r}", error)
    for node, opsets in _nodes(model):
        try:
            if not _has_road(node, opsets):
                found.operators[f"{domain_of(node.domain)}.{node.op_type}".lstrip(".")] = None
        except NotImplementedError as error:
            name = node.name or next(iter(node.output), "")
            found.add(node.op_type, f"{node.op_type} at node {name!r}", error)
    found.refuse()


def _is_typed(type: onnx.TypeProto) -> bool:
    return bool(type.tensor_type.elem_type) or type.HasField("map_type")


def _nodes(model: Model) -> Iterator[tuple[onnx.NodeProto, Mapping[str, int]]]:
    """In the graph, its bodies and the functions that they call, less those calls."""
    pending: list[tuple[Iterable[onnx.NodeProto], Mapping[str, int]]] = []
    pending.append((model.proto.graph.node, model.opsets))
    functions = dict(model.functions)
    while pending:
        nodes, opsets = pending.pop()
        for node in nodes_under(nodes):
            key = node.domain, node.op_type, node.overload
            if function := functions.pop(key, None):
                pending.append((function.node, {**opsets, **opsets_of(function)}))
            if key not in model.functions:
                yield node, opsets


def _has_road(node: onnx.NodeProto, opsets: Mapping[str, int]) -> bool:
    """Raises NotImplementedError if the operator has one, but not with these attributes."""
    if schemas.contrib(node, opsets):
        return True
    if (schema := schemas.schema_of(node, opsets)) is None:
        return False
    translation = None if schema.domain else TRANSLATIONS.get(node.op_type)
    if not (translation or schemas.has_definition(schema) or node.op_type == "Constant"):
        return False
    schemas.find(node, opsets)
    if any(each.ref_attr_name for each in node.attribute):
        return True
    for each in node.attribute:
        if each.name in _TYPE_ATTRIBUTES and each.i:
            element(each.i)
        elif each.name.startswith("value_string"):
            element(onnx.TensorProto.STRING)
    if translation and not schemas.has_definition(schema):
        schemas.attributes(schema, node, translation.signature)
    return True
