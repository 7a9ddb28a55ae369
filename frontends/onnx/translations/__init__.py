"""Translations of ONNX operators into the tensor language, one topic a file."""

from eggfuse.frontends.onnx.translations import (  # noqa: F401  (importing one enrols it)
    attention,
    contrib,
    control,
    creation,
    lookup,
    norms,
    pointwise,
    products,
    quantised,
    random,
    recurrent,
    reductions,
    resizing,
    sampling,
    selecting,
    sequences,
    spectral,
    views,
    windows,
)
