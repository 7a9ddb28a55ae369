"""What the plan would cost if one of its tensors were made in another way."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from eggfuse.extract.candidates import Candidate, Candidates, Place

_MOST_RIVALS = 3
_MOST_TRIED = 8
_MOST_KERNELS = 48  # that one change may bring in


class Change(NamedTuple):
    """A plan's extra time, and the kernels that it would gain. The last gives the tensor."""

    seconds: float
    added: tuple[Candidate, ...]

    @property
    def is_as_written(self) -> bool:
        return not any(map(_is_rewritten, self.added))


def _is_rewritten(candidate: Candidate) -> bool:
    return any(node.rule for node in candidate.members.values())


class Comparison:
    def __init__(
        self, candidates: Candidates, chosen: Mapping[Place, Candidate], roots: Iterable[Place]
    ) -> None:
        self._candidates, self._chosen = candidates, chosen
        self._readers = Counter([*roots, *(x for each in chosen.values() for x in each.operands)])
        self._stand_ins: dict[tuple[Place, bool], Candidate | None] = {}

    def of(self, place: Place) -> list[Change]:
        """The cheapest few, and the cheapest that keeps the model's own form."""
        changes = self._changes(place, self._candidates.at(place), written=False)
        found = changes[:_MOST_RIVALS]
        if not found or _is_rewritten(self._chosen[place]):
            offered = [*self._candidates.at(place), *self._candidates.unfused(place)]
            offered = [each for each in offered if not _is_rewritten(each)]
            written = [x for x in self._changes(place, offered, written=True) if x.is_as_written]
            found += written[:1] * all(not each.is_as_written for each in found)
        return found

    def _changes(self, place: Place, offered: Iterable[Candidate], written: bool) -> list[Change]:
        chosen = self._chosen[place]
        others = [x for x in offered if (x.kernel, x.operands) != (chosen.kernel, chosen.operands)]
        others = sorted(others, key=self._candidates.score)[:_MOST_TRIED]
        changes = filter(None, (self._change(place, each, written) for each in others))
        return sorted(changes, key=lambda change: change.seconds)

    def _change(self, place: Place, candidate: Candidate, written: bool) -> Change | None:
        added, gained = [candidate], Counter[Place]()
        for kernel in added:
            for operand in kernel.operands:
                gained[operand] += 1
                made = self._chosen.get(operand)
                if operand == place or (made and place in made.operands):
                    return None  # a copy of the tensor itself
                if gained[operand] == 1 and not made and not self._candidates.is_given(operand):
                    stand_in = self._stand_in(operand, written)
                    if stand_in is None or len(added) == _MOST_KERNELS:
                        return None
                    added.append(stand_in)
        dropped = [self._chosen[place]]
        for kernel in dropped:
            for operand in kernel.operands:
                gained[operand] -= 1
                if self._readers[operand] + gained[operand] == 0 and operand in self._chosen:
                    dropped.append(self._chosen[operand])
        seconds = sum(x.seconds for x in added) - sum(x.seconds for x in dropped)
        return Change(seconds, tuple(reversed(added)))

    def _stand_in(self, place: Place, written: bool) -> Candidate | None:
        """How to make a tensor that the plan does without."""
        if (place, written) not in self._stand_ins:
            self._stand_ins[place, written] = min(
                self._candidates.at(place),
                key=lambda x: (
                    not x.members,
                    written and _is_rewritten(x),
                    self._candidates.score(x),
                ),
                default=None,
            )
        return self._stand_ins[place, written]
