"""Imports ONNX models into the tensor language. Needs the `onnx` package."""

from eggfuse.egraph.onnx import translations  # noqa: F401  (importing it enrols them)
from eggfuse.egraph.onnx.boundary import Argument, Bounds, Specialised, import_model
from eggfuse.egraph.onnx.known import NeedsExample
from eggfuse.egraph.onnx.model import Form, Model, Port
from eggfuse.egraph.onnx.schemas import check_operators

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
