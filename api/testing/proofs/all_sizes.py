"""Proves a rewrite for all sizes: on every path of its Python, at each rank and dtype in turn."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from eggfuse.egraph.operators import elementwise
from eggfuse.egraph.patterns import ANY_OF
from eggfuse.egraph.term import flat, subterms
from eggfuse.rules.equation import Rewrite
from eggfuse.rules.variables import Sort
from eggfuse.runtime.types import DType
from eggfuse.testing.mentions import mentioned_by
from eggfuse.testing.proofs.formulas import OutOfReach
from eggfuse.testing.proofs.left_sides import (
    DTYPES,
    Kinds,
    LeftSides,
    LooksInside,
    Setting,
    dtype_settings,
    has_attributes_listed,
    operators_of,
    tensors_of,
)
from eggfuse.testing.proofs.one_path import PathProver
from eggfuse.testing.proofs.solver import Solver
from eggfuse.testing.proofs.tracing import Path, paths

_MOST_RUNS = 4000  # of the rule's Python, in one sweep
_MOST_RUNS_BEYOND, _RUNS_BEYOND_A_CASE = 600, 30
_HIGHEST_RANK = 6  # that is looked at beyond what is claimed, unless the rule names a higher one
_HIGHEST_NAMED_RANK = 12
_LEAST_RANK = 2

DTypes = Mapping[str, DType]


class Reach(NamedTuple):
    """What was shown."""

    rank: int  # in every dtype
    usual_rank: int  # in the usual ones
    usual: DTypes
    paths: int  # on which the rule fires
    over_reals: bool
    reduces: bool


class _Spent(Exception):
    """A sweep has used up its runs."""


class AllSizes:
    def __init__(self, rule: Rewrite, kinds: Kinds, solver: Solver) -> None:
        self._rule, self._solver = rule, solver
        self._left_sides, self._tensors = LeftSides(rule, kinds), tensors_of(rule)
        heads = any(each.sort is Sort.HEAD for each in rule.variables.values())
        # Whether a run depends on the highest rank, and not only on its tensors' own.
        self._reads_rank = heads or any(tuple in each for each in kinds.values())
        self._runs = self._fired = 0
        self._first: Setting | None = None
        self._prover = PathProver(rule, solver)

    def prove(self, rank: int, cases: int) -> Reach:
        """Raises `Refuted` or `OutOfReach` unless it holds, up to a rank that effort decides."""
        nodes = subterms(flat(self._rule.spellings))
        for op in (op for node in nodes if node.op is ANY_OF for op in operators_of(node)):
            if not has_attributes_listed(op):
                raise OutOfReach(f"the attributes of {op.name} have too many cases")
        every = list(itertools.islice(dtype_settings(self._rule), _MOST_RUNS + 1))
        reached = self._climbed(every, -1, rank)
        if self._first is None:
            raise LooksInside(f"it fires on no plain tensors of rank up to {max(reached, 0)}")
        first = self._first
        usual_rank = self._climbed([first.dtypes], reached, rank)
        if usual_rank < min(rank, _LEAST_RANK):
            raise OutOfReach("its ranks, dtypes and attributes have too many cases")
        fired = self._fired
        # The rest is claimed of nothing, but a rule that fails there is not called proved.
        runs = min(cases * _RUNS_BEYOND_A_CASE, _MOST_RUNS_BEYOND)
        pairs = itertools.combinations(self._tensors, 2)
        self._looked_at(runs, (first._replace(twins=pair) for pair in pairs))
        if any(node.op is elementwise.cast for node in nodes):
            self._looked_at(runs, self._mixtures(first))
        self._looked_at(runs, self._beyond([first.dtypes], usual_rank))
        self._looked_at(runs, self._beyond([x for x in every if x != first.dtypes], reached))
        senses = self._prover.over_reals, self._prover.reduces
        return Reach(reached, usual_rank, first.dtypes, fired, *senses)

    def _climbed(self, dtypes: Sequence[DTypes], done: int, most: int) -> int:
        """The highest rank up to which every case was proved."""
        spent = [1, 1]
        for rank in range(done + 1, most + 1):
            if spent[-1] * max(spent[-1] / spent[-2], 2) > _MOST_RUNS and len(spent) > 4:
                break
            ranks = itertools.product(range(rank + 1), repeat=len(self._tensors))
            new = (each for each in ranks if self._reads_rank or max(each, default=0) == rank)
            settings = (
                Setting(each, dict(zip(self._tensors, own, strict=True)), rank)
                for own in new
                for each in dtypes
            )
            try:
                spent.append(max(self._swept(settings, _MOST_RUNS), 1))
            except _Spent:
                break
            done = rank
        return done

    def _looked_at(self, runs: int, settings: Iterable[Setting]) -> None:
        try:
            self._swept(settings, runs)
        except _Spent:
            return

    def _mixtures(self, first: Setting) -> Iterator[Setting]:
        """Two dtypes, which promotion joins."""
        for pair in itertools.combinations(DTYPES, 2):
            for dtypes in itertools.product(pair, repeat=len(self._tensors)):
                if len(set(dtypes)) > 1:
                    yield first._replace(dtypes=dict(zip(self._tensors, dtypes, strict=True)))

    def _beyond(self, dtypes: Sequence[DTypes], done: int) -> Iterator[Setting]:
        """Higher ranks: of all the tensors, and then of each alone. Those that it names first."""
        assert self._first
        mentioned = mentioned_by(self._rule.sides, self._rule.guard)
        named = [rank for rank in range(_HIGHEST_NAMED_RANK) if rank in mentioned]
        wanted = [*named, *(x + 1 for x in named), *range(_HIGHEST_RANK + 1)]
        ranks = [each for each in dict.fromkeys(wanted) if each > done]
        groups = dict.fromkeys((tuple(self._tensors), *zip(self._tensors, strict=True)))
        for raised, rank, each in itertools.product(groups, ranks, dtypes):
            yield Setting(each, {**self._first.ranks, **dict.fromkeys(raised, rank)}, rank)

    def _swept(self, settings: Iterable[Setting], most: int) -> int:
        start = self._runs
        for setting in settings:
            for _ in paths(functools.partial(self._check, setting), self._solver):
                self._runs += 1
                if self._runs - start > most:
                    raise _Spent
        return self._runs - start

    def _check(self, setting: Setting, path: Path) -> None:
        if self._prover.fires(functools.partial(self._left_sides.outcome, setting), path):
            self._fired += 1
            if not self._first or _order(setting) < _order(self._first):
                self._first = setting


def _order(setting: Setting) -> tuple[float, ...]:
    """The likeliest dtypes first, then the lowest rank that has axes."""
    places = sum(map(DTYPES.index, setting.dtypes.values()))
    return places, min(setting.ranks.values(), default=1) == 0, setting.rank
