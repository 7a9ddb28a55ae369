"""Imports ONNX models into the tensor language. Needs the `onnx` package."""

from eggfuse.frontends.onnx import translations  # noqa: F401  (importing it enrols them)
from eggfuse.frontends.onnx.boundary import Argument, Bounds, Specialised, import_model
from eggfuse.frontends.onnx.known import NeedsExample
from eggfuse.frontends.onnx.model import Form, Model, Port
from eggfuse.frontends.onnx.obstacles import check_operators

__all__ = [
    "Argument",
    "Bounds",
    "Form",
    "Model",
    "NeedsExample",
    "Port",
    "Specialised",
    "check_operators",
    "import_model",
]
