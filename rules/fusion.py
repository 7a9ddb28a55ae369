"""Which operators may share a kernel. The cost model decides which do."""

from eggfuse.egraph.alternatives import Fused
from eggfuse.egraph.term import Role
from eggfuse.rules.placement import Fusion

_POINTWISE = (Role.VIEW, Role.ELEMENTWISE, Role.MOVE)

RULES = (
    Fusion(
        name="fuse_elementwise",
        family="fusion",
        doc="A chain of elementwise operators and moves runs as one loop.",
        producers=(Fused.POINTWISE,),
        readers=_POINTWISE,
    ),
    Fusion(
        name="fuse_into_reduction",
        family="fusion",
        doc="A reduction computes its operand as it goes.",
        producers=(Fused.POINTWISE, Fused.ROWS),
        readers=(Role.REDUCTION,),
    ),
    Fusion(
        name="fuse_after_reduction",
        family="fusion",
        doc="What follows a reduction runs while its row is still in cache.",
        producers=(Fused.ROWS,),
        readers=(Role.VIEW, Role.ELEMENTWISE),
    ),
    Fusion(
        name="fuse_prologue",
        family="fusion",
        doc="A contraction or attention computes its operands as it packs or reads them.",
        producers=(Fused.POINTWISE,),
        readers=(Role.CONTRACTION, Role.COMPOUND),
    ),
    Fusion(
        name="fuse_epilogue",
        family="fusion",
        doc="What follows a contraction runs on each tile before it is stored.",
        producers=(Fused.CONTRACTION,),
        readers=(Role.VIEW, Role.ELEMENTWISE),
    ),
)
