"""ONNX Runtime's own operators, which its optimizer and its quantisers write into files.

Each is spelled as the standard operators that it fuses are, so that the same rules apply.
"""

from eggfuse.frontends.onnx.translations.contrib import (  # noqa: F401  (importing one enrols it)
    attention,
    blocks,
    fused,
    norms,
    quantised,
)
