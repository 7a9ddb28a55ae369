"""Translations of ATen operators into the tensor language, one topic a file."""

from eggfuse.frontends.torch.aten import (  # noqa: F401  (importing one enrols it)
    boxes,
    creation,
    layers,
    lookup,
    ordering,
    pointwise,
    pooling,
    quantised,
    random,
    recurrent,
    resampling,
    sampling,
    scatter,
    spectral,
    statistics,
    transposed,
    views,
)
from eggfuse.frontends.torch.aten.spectral import Complex
from eggfuse.frontends.torch.aten.table import AtenCall, InTraining, translate

__all__ = ["AtenCall", "Complex", "InTraining", "translate"]
