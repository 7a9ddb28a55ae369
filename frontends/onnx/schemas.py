"""What ONNX's own schemas say of a node: its defaults, its results' types and its definition."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx
from onnx import defs, helper, shape_inference

from eggfuse.egraph.term import Term
from eggfuse.frontends.onnx.model import Form, Model, domain_of, nodes_under, opsets_of, unwrapped
from eggfuse.frontends.onnx.table import NEWEST_OPSET, TRANSLATIONS, Value
from eggfuse.runtime import dims
from eggfuse.runtime.dims import Dim
from eggfuse.runtime.errors import UnsupportedError

_Schema = Any  # a `defs.OpSchema`, whose stubs leave out its functions


def find(node: onnx.NodeProto, opsets: Mapping[str, int]) -> defs.OpSchema:
    domain = domain_of(node.domain)
    schema = _schema(node.op_type, opsets.get(domain, 0), domain)
    if schema is None:
        raise NotImplementedError("it is not an operator of the model's opset")
    for attribute in node.attribute:
        if attribute.name not in schema.attributes:
            raise NotImplementedError(f"it has no attribute {attribute.name} in this opset")
    if schema.since_version > NEWEST_OPSET:
        raise NotImplementedError(f"its version {schema.since_version} is newer than eggfuse")
    return schema


@functools.cache
def _schema(name: str, opset: int, domain: str) -> defs.OpSchema | None:
    try:
        return defs.get_schema(name, opset, domain)
    except (defs.SchemaError, TypeError):
        return None


def check_operators(model: Model) -> None:
    """Names at once every operator that the model needs and eggfuse lacks."""
    if (opset := model.opsets.get("", 0)) > defs.onnx_opset_version():
        raise UnsupportedError(
            f"The model has opset {opset}, and onnx {onnx.__version__} knows opsets up to"
            f" {defs.onnx_opset_version()}. Upgrade onnx."
        )
    missing: dict[str, None] = {}
    pending = [(model.proto.graph.node, model.opsets)]
    functions = dict(model.functions)
    while pending:
        nodes, opsets = pending.pop()
        for node in nodes_under(nodes):
            key, domain = (node.domain, node.op_type, node.overload), domain_of(node.domain)
            if function := functions.pop(key, None):
                pending.append((function.node, {**opsets, **opsets_of(function)}))
            schema = _schema(node.op_type, opsets.get(domain, 0), domain)
            if key not in model.functions and not (schema and has_road(schema)):
                missing[f"{domain}.{node.op_type}" if domain else node.op_type] = None
    if missing:
        raise UnsupportedError(
            f"Cannot compile the ONNX operator{'s' * (len(missing) > 1)} {', '.join(missing)}"
        )


def has_road(schema: _Schema) -> bool:
    is_translated = not schema.domain and schema.name in (*TRANSLATIONS, "Constant")
    return is_translated or schema.has_function or schema.has_context_dependent_function


def defaults(schema: defs.OpSchema) -> list[onnx.AttributeProto]:
    return [each.default_value for each in schema.attributes.values() if each.default_value.name]


def attributes(
    schema: defs.OpSchema, node: onnx.NodeProto, signature: inspect.Signature
) -> list[onnx.AttributeProto]:
    """Those that a translation takes. Any other must have its default."""
    usual = {each.name: each for each in defaults(schema)}
    takes_all = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
    taken = []
    for name, each in (usual | {each.name: each for each in node.attribute}).items():
        if takes_all or name in signature.parameters:
            taken.append(each)
        elif name not in usual or helper.get_attribute_value(each) != helper.get_attribute_value(
            usual[name]
        ):
            raise NotImplementedError(f"its attribute {name} has no translation")
    return taken


def result_forms(
    schema: defs.OpSchema,
    node: onnx.NodeProto,
    inputs: Sequence[Value | None],
    opsets: Mapping[str, int],
) -> list[Form | None]:
    """Also checks the node against its schema, at the example's sizes."""
    node = _as_called(node, inputs)
    types = {name: _type(x, dims.example) for name, x in zip(node.input, inputs, strict=True) if x}
    imports = [helper.make_opsetid(*pair) for pair in opsets.items()]
    results = shape_inference.infer_node_outputs(schema, node, types, opset_imports=imports)
    return [unwrapped(results[name])[0] if name else None for name in node.output]


def definition(
    schema: _Schema,
    node: onnx.NodeProto,
    inputs: Sequence[Value | None],
    opsets: Mapping[str, int],
) -> onnx.FunctionProto | None:
    """The operator in terms of others, as the standard gives it."""
    opset = opsets[schema.domain]
    fixed, built = schema.function_opset_versions, schema.context_dependent_function_opset_versions
    if not (versions := [*fixed, *built]):
        return None
    version = max((each for each in versions if each <= opset), default=min(versions))
    if version in fixed:
        body = schema.get_function_with_opset_version(version)
    else:
        types = [(_type(x) if x else onnx.TypeProto()).SerializeToString() for x in inputs]
        text = _as_called(node, inputs).SerializeToString()
        body = schema.get_context_dependent_function_with_opset_version(version, text, types)
    return onnx.FunctionProto.FromString(body) if body else None


def _as_called(node: onnx.NodeProto, inputs: Sequence[Value | None]) -> onnx.NodeProto:
    """Without the inputs that a function's caller left out."""
    called = onnx.NodeProto()
    called.CopyFrom(node)
    called.domain = domain_of(node.domain)
    called.input[:] = [name if x else "" for name, x in zip(node.input, inputs, strict=True)]
    return called


def _type(value: Value, symbolic: Callable[[Dim], int | None] = lambda _: None) -> onnx.TypeProto:
    content, form = value
    shape = None
    if isinstance(content, Term):
        shape = [n if isinstance(n, int) else symbolic(n) for n in content.shape]
    type = helper.make_tensor_type_proto(form.element.code, shape)
    type = helper.make_sequence_type_proto(type) if form.is_sequence else type
    return helper.make_optional_type_proto(type) if form.is_optional else type
