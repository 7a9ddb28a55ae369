"""Opens an ONNX model: its declared inputs and outputs, its functions and its tensors."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message
from onnx import external_data_helper, numpy_helper

from eggfuse.frontends.onnx.elements import Element, element
from eggfuse.runtime import writing
from eggfuse.runtime.errors import CaptureError, UnsupportedError
from eggfuse.runtime.types import Array

_NAMELESS = ("", "?", "-1", "None")  # what converters write for a size that is simply unknown
_HOLDING_TENSORS: dict[type, tuple[str, ...]] = {
    onnx.ModelProto: ("graph", "functions"),
    onnx.GraphProto: ("initializer", "sparse_initializer", "node"),
    onnx.FunctionProto: ("attribute_proto", "node"),
    onnx.NodeProto: ("attribute",),
    onnx.AttributeProto: ("t", "tensors", "sparse_tensor", "sparse_tensors", "g", "graphs"),
    onnx.SparseTensorProto: ("values", "indices"),
}


class Form(NamedTuple):
    """A value's type, less its shape."""

    element: Element
    is_sequence: bool = False
    is_optional: bool = False


class Port(NamedTuple):
    """An input of the model. In its shape, a string names a size that may vary."""

    name: str
    form: Form
    shape: tuple[int | str, ...] | None

    def __str__(self) -> str:
        shape = "..." if self.shape is None else ", ".join(map(str, self.shape))
        tensor = f"{self.form.element}[{shape}]"
        return f"a list of {tensor}" if self.form.is_sequence else tensor


def unwrapped(type: onnx.TypeProto) -> tuple[Form, onnx.TypeProto.Tensor]:
    """Raises NotImplementedError for maps, nested sequences and unsupported elements."""
    if is_optional := type.HasField("optional_type"):
        type = type.optional_type.elem_type
    if is_sequence := type.HasField("sequence_type"):
        type = type.sequence_type.elem_type
    if not type.HasField("tensor_type"):
        kind = (type.WhichOneof("value") or "UNDEFINED").removesuffix("_type")
        raise NotImplementedError(f"the type {'sequence of ' * is_sequence}{kind} is not supported")
    return Form(element(type.tensor_type.elem_type), is_sequence, is_optional), type.tensor_type


def opsets_of(owner: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {domain_of(each.domain): each.version for each in owner.opset_import}


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def nodes_under(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """With those of their branches and bodies."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from nodes_under(attribute.g.node)


def _tensors_under(message: Message) -> Iterator[onnx.TensorProto]:
    """Initializers and attributes, in graphs, their bodies and functions, dense or sparse."""
    for name in _HOLDING_TENSORS.get(type(message), ()):
        held: Any = getattr(message, name)
        if isinstance(held, Message):
            held = [held] * message.HasField(name)
        for each in held:
            yield from [each] if isinstance(each, onnx.TensorProto) else _tensors_under(each)


class Model:
    """It reads all that it needs at once, so later compiles do not depend on the files."""

    def __init__(self, source: str | os.PathLike[str] | onnx.ModelProto) -> None:
        self._folder: Path | None = None
        if isinstance(source, onnx.ModelProto):
            self.proto, name = onnx.ModelProto(), "The ModelProto"
            self.proto.CopyFrom(source)  # a later compile must not see the caller's later edits
        else:
            self.proto, name = _read(Path(source)), os.fspath(source)
            self._folder = Path(source).absolute().parent
        graph = self.proto.graph
        if not graph.output or not self.proto.opset_import:
            raise CaptureError(f"{name} is not an ONNX model: it lacks outputs or an opset")
        self.opsets = opsets_of(self.proto)
        self.functions = {(f.domain, f.name, f.overload): f for f in self.proto.functions}
        self._arrays: dict[str, Array] = {}
        fixed = {each.name for each in graph.initializer}
        fixed |= {each.values.name for each in graph.sparse_initializer}
        self.inputs = tuple(_port(each) for each in graph.input if each.name not in fixed)
        self.outputs = tuple(each.name for each in graph.output)
        external = list(filter(external_data_helper.uses_external_data, _tensors_under(self.proto)))
        files = dict.fromkeys(map(self._location, external))
        self._external = {
            each.SerializeToString(): np.require(self._decoded(each), requirements="W")
            for each in external
        }
        self._files = writing.Inputs(
            [] if isinstance(source, onnx.ModelProto) else [source, *files]
        )

    def initializer(self, tensor: onnx.TensorProto) -> Array:
        """One of the main graph's, which every program for the model shares."""
        if tensor.name not in self._arrays:
            self._arrays[tensor.name] = np.require(self.array(tensor), requirements="W")
        return self._arrays[tensor.name]

    def array(self, tensor: onnx.TensorProto | onnx.SparseTensorProto) -> Array:
        if isinstance(tensor, onnx.SparseTensorProto):
            values, places = self.array(tensor.values), self.array(tensor.indices)
            dense = np.zeros(tuple(tensor.dims), values.dtype)
            flat = places if places.ndim == 1 else np.ravel_multi_index(places.T, dense.shape)
            dense.flat[flat] = values
            return dense
        element(tensor.data_type)
        if external_data_helper.uses_external_data(tensor):
            return self._external[tensor.SerializeToString()]
        return self._decoded(tensor)

    def _decoded(self, tensor: onnx.TensorProto) -> Array:
        try:
            return numpy_helper.to_array(tensor, str(self._folder))
        except (KeyError, TypeError, ValueError, OSError, onnx.checker.ValidationError) as error:
            raise CaptureError(f"Cannot read the tensor {tensor.name!r}: {error}") from None

    def _location(self, tensor: onnx.TensorProto) -> Path:
        where = {each.key: each.value for each in tensor.external_data}.get("location", "")
        about = f"The tensor {tensor.name!r} has external data in {where!r}"
        if self._folder is None:
            raise CaptureError(f"{about}, but a ModelProto has no folder. Pass the model's path.")
        path = Path(os.path.realpath(self._folder / where.replace("\0", "")))
        if not path.is_relative_to(os.path.realpath(self._folder)):
            raise CaptureError(f"{about}, which is outside the model's folder")
        if not path.is_file():
            raise CaptureError(f"{about}, but {self._folder} has no such file")
        return path


def _read(path: Path) -> onnx.ModelProto:
    try:
        return onnx.load_model_from_string(path.read_bytes())
    except OSError as error:
        raise CaptureError(f"Cannot read {path}: {error.strerror}") from None
    except DecodeError:
        raise CaptureError(f"{path} is not an ONNX model, or is damaged") from None


def _port(declared: onnx.ValueInfoProto) -> Port:
    try:
        form, tensor = unwrapped(declared.type)
    except NotImplementedError as error:
        raise UnsupportedError(f"Cannot compile the input {declared.name!r}: {error}") from None
    shape = tuple(
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else dim.dim_param
        if dim.dim_param not in _NAMELESS
        else f"{declared.name}_{axis}"
        for axis, dim in enumerate(tensor.shape.dim)
    )
    return Port(declared.name, form, shape if tensor.HasField("shape") else None)
