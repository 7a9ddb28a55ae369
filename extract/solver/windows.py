"""Improve a selection one window of classes at a time, solving equal windows once."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate, chain

from eggfuse.extract.solver.ilp import Window, beat
from eggfuse.extract.solver.local import Selection
from eggfuse.extract.solver.presolve import PROHIBITIVE, Core, Option

# A chunk holds between this many options and twice as many. A window is two chunks.
# The linear relaxation loses strength with depth, so larger windows find less.
CHUNK = 50
# How many distinct windows are solved, and how many relaxations each gets. Small problems get
# more of those, sharing out a fixed number of options.
WINDOWS = 16
RELAXATIONS = 16
RELAXED_OPTIONS = 20_000


def improve_windows(selection: Selection, order: list[int]) -> None:
    """Re-solve overlapping runs of `order`, dearest first, holding the rest of the graph still."""

    def spent(members: Sequence[int]) -> int:
        return sum(selection.chosen[c][0] for c in members if selection.references[c])

    size = sum(map(len, selection.core.options))
    relaxations = max(RELAXATIONS, RELAXED_OPTIONS // max(size, 1))
    answers: dict[tuple[Window, int], dict[int, int]] = {}
    for members in sorted(_runs(selection.core, order), key=spent, reverse=True):
        bound = spent(members)
        if not bound:
            continue
        classes, window = _cut_out(selection, members)
        if (window, bound) not in answers:
            if len(answers) == WINDOWS:
                break
            answers[window, bound] = beat(window, bound, relaxations)
        changes = {classes[c]: index for c, index in answers[window, bound].items()}
        selection.switch({eclass: changes[eclass] for eclass in members if eclass in changes})


def _runs(core: Core, order: list[int]) -> list[list[int]]:
    """Split `order` into runs that overlap by about half.

    Each cut falls on the highest mark in reach. Marks depend only on costs, so repeated layers
    are cut in the same places and give equal windows.
    """
    marks = [hash(tuple([cost for cost, _ in core.options[eclass]])) for eclass in order]
    sizes = list(accumulate((len(core.options[eclass]) for eclass in order), initial=0))
    cuts = [0]
    while sizes[-1] - sizes[cuts[-1]] > 2 * CHUNK:
        first, last = (bisect_left(sizes, sizes[cuts[-1]] + step) for step in (CHUNK, 2 * CHUNK))
        reach = range(first, min(last + 1, len(order)))
        if not reach:
            break
        cuts.append(max(reach, key=marks.__getitem__))
    cuts.append(len(order))
    return [order[start:stop] for start, stop in zip(cuts, cuts[2:], strict=False)] or [order]


def _cut_out(selection: Selection, members: Sequence[int]) -> tuple[list[int], Window]:
    """The problem of re-choosing `members`, and the class that each of its classes stands for.

    Whatever is needed outside stays so: it is free to read, and what it reads inside is a root.
    An unused class outside may be read too, at the price of the option that it has now.
    """
    chosen, references = selection.chosen, selection.references
    inside = set(members)
    own = Counter(chain.from_iterable([chosen[c][1] for c in members if references[c]]))
    classes = [eclass for eclass in members if references[eclass] > own.get(eclass, 0)]
    roots = len(classes)
    numbers = {eclass: number for number, eclass in enumerate(classes)}
    rows: list[tuple[Option, ...]] = []
    spare = CHUNK
    for eclass in classes:
        if eclass in inside:
            options = selection.core.options[eclass]
        else:
            spare -= 1
            options = [chosen[eclass] if spare > 0 else (PROHIBITIVE, ())]
        row = []
        for cost, children in options:
            reads = []
            for child in children:
                if child in numbers:
                    reads.append(numbers[child])
                elif child in inside or not references[child]:
                    numbers[child] = len(classes)
                    reads.append(len(classes))
                    classes.append(child)
            row.append((cost, tuple(reads)))
        rows.append(tuple(row))
    return classes, Window(tuple(rows), roots)
