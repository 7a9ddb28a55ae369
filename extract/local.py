"""Local search: switch one class at a time, pricing each switch exactly by reference counts."""

from collections.abc import Iterable, Mapping, Sequence

from eggfuse.extract.presolve import Core

# How many references one trial may follow. Without a limit, a sweep is quadratic in depth.
REACH = 400
SWEEPS = 4


class Selection:
    """A choice for every class, with the number of needed readers that each one has."""

    def __init__(self, core: Core, choice: Sequence[int]) -> None:
        self.core = core
        self.choice = list(choice)
        self.chosen = [options[index] for options, index in zip(core.options, choice, strict=True)]
        self.references = core.references(choice)

    def cost(self) -> int:
        """The sum of the chosen options that the roots need."""
        rows = zip(self.chosen, self.references, strict=True)
        return sum(cost for (cost, _), count in rows if count)

    def descend(self) -> None:
        """Take every single switch that pays, for a few sweeps."""
        for _ in range(SWEEPS):
            self._prepare_unused()
            switched = [self._improve(eclass) for eclass in range(len(self.choice))]
            if not any(switched):
                break

    def _prepare_unused(self) -> None:
        """Give each unused class the option that adds least to what is already paid for."""
        extras = [0.0] * len(self.choice)
        extra = extras.__getitem__
        for eclass, options in enumerate(self.core.options):
            if not self.references[eclass]:
                totals = [cost + sum(map(extra, children)) for cost, children in options]
                best = totals.index(min(totals))
                if best != self.choice[eclass] and not self._loops(eclass, options[best][1]):
                    self.choice[eclass], self.chosen[eclass] = best, options[best]
                extras[eclass] = totals[self.choice[eclass]]

    def _improve(self, eclass: int) -> bool:
        options = self.core.options[eclass]
        if not self.references[eclass] or len(options) == 1:
            return False
        best, best_gain = self.choice[eclass], 0
        for index, (_, children) in enumerate(options):
            if index != self.choice[eclass]:
                gain = self._gain(eclass, index)
                if gain > best_gain and not self._loops(eclass, children):
                    best, best_gain = index, gain
        if best_gain:
            self.switch({eclass: best})
        return best_gain > 0

    def _gain(self, eclass: int, index: int) -> int:
        """What a switch saves, or less if its effects spread too far to follow."""
        chosen, references = self.chosen, self.references
        old_cost, old_children = chosen[eclass]
        new_cost, new_children = self.core.options[eclass][index]
        gain = old_cost - new_cost
        counts: dict[int, int] = {}
        # Taking before releasing stops both walks where the old and the new option meet.
        taken = list(new_children)
        for child in taken:
            count = counts.get(child, references[child])
            counts[child] = count + 1
            if not count:
                if len(taken) > REACH:
                    return 0
                gain -= chosen[child][0]
                taken += chosen[child][1]
        released = list(old_children)
        for child in released:
            counts[child] = count = counts.get(child, references[child]) - 1
            if not count:
                gain += chosen[child][0]
                if len(released) > REACH:
                    break
                released += chosen[child][1]
        return gain

    def _loops(self, eclass: int, children: Iterable[int]) -> bool:
        """Whether reading `children` might close a cycle through `eclass`."""
        group = self.core.groups[eclass]
        pending = [child for child in children if child in group]
        seen = set(pending)
        while pending and eclass not in seen and len(seen) <= REACH:
            for child in self.chosen[pending.pop()][1]:
                if child in group and child not in seen:
                    seen.add(child)
                    pending.append(child)
        return eclass in seen or bool(pending)

    def switch(self, changes: Mapping[int, int]) -> None:
        """Give some classes new options, which together must leave no cycle."""
        chosen, references = self.chosen, self.references
        taken: list[int] = []
        released: list[int] = []
        for eclass, index in changes.items():
            option = self.core.options[eclass][index]
            if references[eclass]:
                released += chosen[eclass][1]
                taken += option[1]
            self.choice[eclass], chosen[eclass] = index, option
        for child in taken:
            references[child] += 1
            if references[child] == 1:
                taken += chosen[child][1]
        for child in released:
            references[child] -= 1
            if not references[child]:
                released += chosen[child][1]
