"""The operators of the tensor language. `ops` builds PyTorch's functions from them."""

from eggfuse.egraph.operators import (
    contractions,
    elementwise,
    indexing,
    random,
    reductions,
    sources,
)
from eggfuse.egraph.operators.declare import OPERATORS

__all__ = [
    "OPERATORS",
    "contractions",
    "elementwise",
    "indexing",
    "random",
    "reductions",
    "sources",
]
