"""Local search: switch one class at a time, pricing each switch exactly by reference counts."""

from collections.abc import Iterable, Mapping, Sequence

from eggfuse.extract.solver.presolve import PROHIBITIVE, Core
from eggfuse.extract.solver.problem import components

# How many references one trial may follow. Without a limit, a pass is quadratic in depth.
REACH = 64
# How many classes a search for a cycle may visit before it assumes that there is one.
CYCLE_REACH = 400
PASSES = 3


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

    def cones(self, order: Sequence[int]) -> list[int]:
        """What each class costs to make at best, if the classes that are now shared are free."""
        totals = [0] * len(self.choice)
        shares = [PROHIBITIVE] * len(self.choice)
        share = shares.__getitem__
        for eclass in order:
            costs = [cost + sum(map(share, reads)) for cost, reads in self.core.options[eclass]]
            totals[eclass] = min(PROHIBITIVE, *costs)
            shares[eclass] = 0 if self.references[eclass] > 1 else totals[eclass]
        return totals

    def descend(self) -> None:
        """Take every single switch that pays, for a few passes."""
        for _ in range(PASSES):
            self._prepare_unused()
            switched = [self._improve(eclass) for eclass in range(len(self.choice))]
            if not any(switched):
                break

    def _prepare_unused(self) -> None:
        """Give each unused class the option that adds least to what is already paid for."""
        extras = [0] * len(self.choice)
        extra = extras.__getitem__
        for eclass, options in enumerate(self.core.options):
            if not self.references[eclass]:
                totals = [cost + sum(map(extra, children)) for cost, children in options]
                best = totals.index(min(totals))
                if best != self.choice[eclass] and not self._loops(eclass, options[best][1]):
                    self.choice[eclass], self.chosen[eclass] = best, options[best]
                extras[eclass] = min(totals[self.choice[eclass]], PROHIBITIVE)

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
            self._apply({eclass: best})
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
        while pending and eclass not in seen and len(seen) <= CYCLE_REACH:
            for child in self.chosen[pending.pop()][1]:
                if child in group and child not in seen:
                    seen.add(child)
                    pending.append(child)
        return eclass in seen or bool(pending)

    def adopt(self, other: "Selection") -> None:
        """Take `other`'s options in each region where the two differ and `other` is cheaper.

        Regions meet only at classes that both need, so each can be judged alone, however long.
        """
        mine, theirs = self.references, other.references
        links: list[list[int]] = [[] for _ in mine]
        gains: dict[int, int] = {}
        for eclass, (own, rival) in enumerate(zip(self.chosen, other.chosen, strict=True)):
            if bool(mine[eclass]) == bool(theirs[eclass]) and (own is rival or not mine[eclass]):
                continue
            own_cost, own_reads = own if mine[eclass] else (0, ())
            rival_cost, rival_reads = rival if theirs[eclass] else (0, ())
            gains[eclass] = own_cost - rival_cost
            for child in own_reads + rival_reads:
                if not (mine[child] and theirs[child]):
                    links[eclass].append(child)
                    links[child].append(eclass)
        better = [
            {eclass: other.choice[eclass] for eclass in region if theirs[eclass]}
            for region in components(links, gains)
            if sum(gains[eclass] for eclass in region) > 0
        ]
        for changes in better:
            self.switch(changes)

    def switch(self, changes: Mapping[int, int]) -> None:
        """Give some classes new options, unless that might close a cycle."""
        moved = {c: self.chosen[c] for c, index in changes.items() if index != self.choice[c]}
        for eclass in moved:
            self.chosen[eclass] = self.core.options[eclass][changes[eclass]]
        loops = any(self._loops(eclass, self.chosen[eclass][1]) for eclass in moved)
        for eclass, option in moved.items():
            self.chosen[eclass] = option
        if not loops:
            self._apply({eclass: changes[eclass] for eclass in moved})

    def _apply(self, changes: Mapping[int, int]) -> None:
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
