"""Orders of a problem's classes in which each comes after those that its chosen option reads."""

from eggfuse.extract.solver.local import Selection
from eggfuse.extract.solver.problem import components


def by_branch(selection: Selection) -> list[int]:
    """Depth first, which keeps each of many parallel branches in one piece."""
    order: list[int] = []
    for eclass, group in enumerate(selection.core.groups):
        if len(group) == 1:
            order.append(eclass)
        elif eclass == group.start:
            reads = [[c - eclass for c in selection.chosen[m][1] if c in group] for m in group]
            order += [eclass + member for (member,) in components(reads, range(len(group)))]
    return order


def by_level(selection: Selection) -> list[int]:
    """By the longest way down from a root, which keeps a chain beside its alternatives."""
    order = by_branch(selection)
    levels = [0] * len(order)
    placed = [False] * len(order)
    for eclass in reversed(order):
        placed[eclass] = True
        below = levels[eclass] - 1
        for _, children in selection.core.options[eclass]:
            for child in children:
                if levels[child] > below and not placed[child]:
                    levels[child] = below
    return sorted(order, key=levels.__getitem__)
