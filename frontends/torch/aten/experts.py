"""The products of a mixture of experts, in which each group of rows has a weight of its own."""

from typing import Any

from eggfuse.egraph import ops, regions
from eggfuse.egraph.graph import Check
from eggfuse.egraph.operators import indexing, ordering, sources
from eggfuse.egraph.ops import selecting
from eggfuse.egraph.regions import Body
from eggfuse.egraph.term import Term
from eggfuse.frontends.torch.aten.table import AtenCall, translates
from eggfuse.runtime import dims
from eggfuse.runtime.types import DType


@translates("_grouped_mm", "transformers:grouped_mm_fallback")
def _grouped_mm(call: AtenCall, x: Term, weights: Term, ends: Term | None, *others: Any) -> Term:
    """A loop over the groups that have rows. Rows past the last group are zeros."""
    if ends is None or (x.ndim, weights.ndim) != (2, 3) or others.count(None) < len(others):
        raise NotImplementedError("only the rows of its first operand can be in groups")
    ends, (length, _), (groups, _, width) = ends.to(DType.int64), x.shape, weights.shape
    starts = ops.pad(ends, (1, -1))
    call.raises(RuntimeError, "the offsets must not fall", ends < starts)
    chosen = selecting.true_places(ends > starts, call.measure)
    typical = dims.example(dims.ceildiv(length, groups))

    def turn(carried: list[Term], at: Term) -> Body:
        group, effects = regions.row(chosen, at), list[Check | Term]()
        start, end = (regions.row(each, group).minimum(length) for each in (starts, ends))
        count = call.measurer.size(end - start, length, effects, typical=typical)
        rows = sources.iota(length=count) + start
        product = indexing.gather(x, rows) @ regions.row(weights, group)
        return Body([ordering.scatter(*carried, rows, product, kind="set", axis=0)], effects)

    zeros = ops.full((length, width), 0, dtype=x.dtype)
    outer = {x, weights, starts, ends, chosen}
    (result,), effects = regions.scan(chosen.shape[0], [zeros], turn, outer)
    call.checks += effects
    return result
