"""Fusion that only a machine with caches wants: several heavy stages, a band at a time."""

from eggfuse.egraph.alternatives import Fused
from eggfuse.egraph.term import Role
from eggfuse.rules.placement import Fusion

RULES = (
    Fusion(
        name="chain_into_contraction",
        family="fusion",
        doc="A contraction reads a contraction or reduction band by band, while that is in cache.",
        producers=(Fused.ROWS, Fused.CONTRACTION),
        readers=(Role.CONTRACTION,),
    ),
    Fusion(
        name="chain_into_reduction",
        family="fusion",
        doc="A reduction reads a contraction band by band, while that is in cache.",
        producers=(Fused.CONTRACTION,),
        readers=(Role.REDUCTION,),
    ),
)
