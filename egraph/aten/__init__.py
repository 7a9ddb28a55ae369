"""Translations of ATen operators into the tensor language, one topic a file."""

from eggfuse.egraph.aten import creation, layers, lookup, pointwise, statistics, views
from eggfuse.egraph.aten.table import Call, translation_of

__all__ = [
    "Call",
    "creation",
    "layers",
    "lookup",
    "pointwise",
    "statistics",
    "translation_of",
    "views",
]
