"""Non-maximum suppression, as a loop that takes one turn for each box that it keeps."""

from eggfuse.egraph import ops, regions
from eggfuse.egraph.operators import sources
from eggfuse.egraph.regions import Body
from eggfuse.egraph.term import Term
from eggfuse.runtime.types import DType


def kept_boxes(
    boxes: Term,
    candidates: Term,
    threshold: Term,
    most: Term | None = None,
    classes: Term | None = None,
) -> Body:
    """Which candidates no earlier kept box overlaps by more than the threshold; at most so many.

    `candidates` is a mask of `[set, box]`, and each set is in order of merit. `boxes` is
    `[4, set, box]`: the two least coordinates, and then the two greatest. With `classes`, which
    is shaped like `candidates`, a box suppresses only those of its own class.
    """
    count = candidates.shape[1]
    places = sources.iota(length=count)

    def going(alive: Term, turns: Term) -> Term:
        return alive.any() if most is None else alive.any() & (turns < most)

    def turn(carried: list[Term]) -> Body:
        alive, kept, turns = carried
        first = places.where(alive, count).amin(1, True)
        box = boxes.gather(2, first.expand((4, *first.shape)))
        is_first = places.eq(first)
        is_covered = _overlaps(box, boxes).to(threshold.dtype) > threshold
        if classes is not None:
            is_covered &= classes.eq(classes.gather(1, first))
        alive = alive & ~is_first & ~is_covered
        return Body([going(alive, turns + 1), alive, kept | is_first, turns + 1])

    none, zero = ops.full(candidates.shape, False), ops.to(0, DType.int64)
    outer = {boxes, threshold, *(each for each in (most, classes) if each is not None)}
    looped = regions.loop(going(candidates, zero), [candidates, none, zero], turn, outer)
    return looped._replace(results=looped.results[1:2])


def _overlaps(box: Term, boxes: Term) -> Term:
    """Intersection over union."""

    def area(x: Term) -> Term:
        return (x.select(0, 2) - x.select(0, 0)) * (x.select(0, 3) - x.select(0, 1))

    def side(axis: int) -> Term:
        low = boxes.select(0, axis).maximum(box.select(0, axis))
        return (boxes.select(0, axis + 2).minimum(box.select(0, axis + 2)) - low).maximum(0)

    common = side(0) * side(1)
    return common / (area(box) + area(boxes) - common)
