"""Fusion for a machine that runs nests: several heavy stages, a tile at a time."""

from eggfuse.egraph.alternatives import Fused, Scheduling
from eggfuse.egraph.term import Role
from eggfuse.rules.placement import Fusion, ScheduleRule
from eggfuse.rules.rule import Numerics

stream_stages = ScheduleRule(
    name="stream_stages",
    family="fusion",
    doc="The kernels around a large tensor share its tiles, so that it is never stored.",
    allows=Scheduling.STREAM,
)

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
    stream_stages,
    ScheduleRule(
        name="rescale_sums",
        family="fusion",
        doc="Exponentials are summed a chunk at a time, and rescaled as their maximum grows.",
        numerics=Numerics.rounding,
        allows=Scheduling.RESCALE,
    ),
    ScheduleRule(
        name="skip_masked_chunks",
        family="fusion",
        doc="A chunk of a sum is not computed if a mask discards all of it.",
        numerics=Numerics.rounding,
        allows=Scheduling.SKIP,
    ),
)
