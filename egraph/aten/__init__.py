"""Translations of ATen operators into the tensor language, one topic a file."""

from eggfuse.egraph.aten import (  # noqa: F401  (importing one enrols its translations)
    creation,
    layers,
    lookup,
    ordering,
    pointwise,
    pooling,
    quantised,
    recurrent,
    resampling,
    sampling,
    scatter,
    spectral,
    statistics,
    transposed,
    views,
)
from eggfuse.egraph.aten.spectral import Complex
from eggfuse.egraph.aten.table import Call, InTraining, translate

__all__ = ["Call", "Complex", "InTraining", "translate"]
