"""Tests, before a chunk is computed, whether a mask leaves it nothing to add.

A mask of zeros or of minus infinity settles that alone. One that only lowers the scores, as -1e9
does, settles it once the row has a maximum far enough above them that their powers are zero. So
such chunks are deferred until the others are done, and tested then.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from eggfuse.egraph import interpreter
from eggfuse.egraph.formula import Apply, Choice, Formula, Literal, Node, Read, Reduce
from eggfuse.egraph.operators import elementwise as op
from eggfuse.egraph.operators import reductions
from eggfuse.egraph.term import Operator, Term
from eggfuse.lower.schedule.nests.intervals import Interval, Intervals, scalar
from eggfuse.runtime.dims import Symbol
from eggfuse.runtime.types import DType

_FILLS = ((0.0, -0.0), (-math.inf,), (math.inf,))
_LOW = -5e3  # scores lowered by more are taken to be masked
_VANISHING = 110  # in float32, the exponential of a gap this wide is zero
_SLACK = 2.0**-18  # for rounding, as a share of each magnitude


class Tests(NamedTuple):
    """Each is one bool."""

    discarded: Term
    deferred: Term | None
    negligible: Term | None  # if it was deferred
    tables: dict[Term, Term]  # the recipe of each table that they read
    is_pattern: bool  # whether the mask has a shape, and is no mere padding


def tests_of(
    partials: Sequence[Formula], peak: tuple[Formula, Term] | None, counters: frozenset[Symbol]
) -> Tests | None:
    """`peak` is the maximum that all the other sums are relative to, with its least so far."""
    tables: dict[Term, Term] = {}
    masks = [_Masks(each, counters, tables) for each in partials]
    proofs = [each.is_neutral() for each in masks]
    discarded = None if None in proofs else _all(dict.fromkeys(proofs))
    deferred = negligible = None
    if peak:
        guess, sure = (_Masks(peak[0], counters, tables) for _ in range(2))
        least = peak[1].to(DType.float64)
        deferred = guess.is_below(scalar(_LOW, DType.float64), False)
        negligible = deferred and sure.is_below(least - least.abs() * _SLACK - _VANISHING, True)
        masks += [guess] if negligible else []
    if not discarded and not negligible:
        return None
    return Tests(
        discarded or scalar(False, DType.bool),
        negligible and deferred,
        negligible,
        tables,
        any(each.is_pattern for each in masks),
    )


def _all(tests: Iterable[Term | None]) -> Term:
    return functools.reduce(op.bitwise_and, filter(None, tests))


def _both(a: Term | None, b: Term | None) -> Term | None:
    return a and b and a & b


def _either(*tests: Term | None) -> Term | None:
    return functools.reduce(op.bitwise_or, known) if (known := [x for x in tests if x]) else None


@functools.cache
def _gives(operator: Operator, dtype: DType, operands: str) -> float:
    """The operands are spelled, since the two zeros are equal as keys."""
    given = (scalar(float(each), dtype) for each in operands.split())
    (value,) = interpreter.evaluate([operator(*given)], {})
    return float(value)


def _absorbs(operator: Operator, place: int, value: float) -> bool:
    """Whether this operand decides the result, whatever finite value the other has."""
    both, first = (op.mul, op.div) if value == 0 else (op.add, op.sub)
    return value in (0, -math.inf) and (operator is both or (operator is first and place == 0))


def _is_low(magnitude: float) -> bool:
    return -_LOW <= magnitude < math.inf


def _high(interval: Interval) -> Term:
    high = interval.high.to(DType.float64)
    return high * (1 - _SLACK) + high.maximum(0) * (2 * _SLACK)


class _Masks:
    """Conditions on the terms of one reduction, over a whole chunk."""

    def __init__(
        self, formula: Formula, counters: frozenset[Symbol], tables: dict[Term, Term]
    ) -> None:
        self._formula, self._intervals = formula, Intervals(formula, counters, tables)
        root = formula.root
        self._root = root if isinstance(root, Reduce) and root.dtype.is_float else None
        self._chunk = set(self._root.variables if self._root else ())
        self._equals = functools.cache(self._test_for)
        self._heavy: set[Node] = set()
        for node in formula.nodes:
            if isinstance(node, Reduce) or not self._heavy.isdisjoint(formula.children(node)):
                self._heavy.add(node)
        self.is_pattern = False

    def is_neutral(self) -> Term | None:
        if (root := self._root) is None:
            return None
        test = self._equals(root.operands[0], reductions.neutral(root.kind, root.dtype))
        return test and _all([test, *self._intervals.assumed])

    def is_below(self, limit: Term, is_sure: bool) -> Term | None:
        """Unless it `is_sure`, the scores are taken to be zero before the mask."""
        test = self._below(self._root.operands[0], limit, is_sure) if self._root else None
        return test and _all([test, *self._intervals.assumed])

    def _selected(self, where: Apply, chosen: Term | None, otherwise: Term | None) -> Term | None:
        mask = self._mask(where.operands[0]) if chosen or otherwise else None
        sides = (_both(mask.low, chosen), _both(~mask.high, otherwise)) if mask else ()
        return _either(*sides, _both(chosen, otherwise))

    def _test_for(self, node: Node, value: float) -> Term | None:
        """That the node has this value."""
        if isinstance(node, Literal):
            return scalar(True, DType.bool) if node.value == value else None
        if isinstance(node, Choice) and node.is_domain and value == 0:
            return self._equals(node.operands[0], value)
        if node.dtype is DType.bool and value == 0:  # under a cast
            mask = self._mask(node)
            return mask and ~mask.high
        if not isinstance(node, Apply) or not node.dtype.is_float:
            return None
        operands, equals = node.operands, self._equals
        if node.op is op.where:
            return self._selected(node, equals(operands[1], value), equals(operands[2], value))
        if node.op in (op.cast, op.watch):
            return equals(operands[0], value)
        tests = []
        for place, operand in enumerate(operands):
            others = operands[:place] + operands[place + 1 :]
            if all(isinstance(each, Literal) for each in others):
                call = " ".join(str(getattr(each, "value", "{0}")) for each in operands)
                for fill in _FILLS:
                    if all(_gives(node.op, node.dtype, call.format(x)) == value for x in fill):
                        tests.append(equals(operand, fill[0]))
            elif _absorbs(node.op, place, value):
                tests += [equals(operand, value), self._filled(operand, value, others[0])]
        return _either(*tests)

    def _filled(self, mask: Node, value: float, masked: Node) -> Term | None:
        """For a factor of zeros or a bias of minus infinity. A zero among the data is no mask."""
        if masked not in self._heavy or not set(mask.free) <= set(masked.free):
            return None
        reads = [x for x in self._formula.below(mask) if isinstance(x, Read) and x.dtype.is_float]
        if value == 0 and not all(x.parameter.is_constant for x in reads):
            return None
        if value and not self._may_hold(mask, lambda literal: literal == math.inf):
            return None
        found = self._mask(mask)
        return found and found.low.eq(value) & found.high.eq(value)

    def _below(self, node: Node, limit: Term, is_sure: bool) -> Term | None:
        if isinstance(node, Literal):
            return scalar(node.value, DType.float64) < limit if _is_low(-node.value) else None
        if not isinstance(node, Apply) or node not in self._heavy or not node.dtype.is_float:
            return None
        operands = node.operands
        if node.op is op.where:
            return self._selected(node, *(self._below(x, limit, is_sure) for x in operands[1:]))
        if node.op is op.watch:
            return self._below(operands[0], limit, is_sure)
        light = [x for x in operands if x not in self._heavy]
        if node.op not in (op.add, op.sub) or len(light) != 1:
            return None
        (bias,), scores = light, operands[operands[0] in light]
        found = self._intervals.of(bias)
        if found is None or (node.op is op.sub and scores is not operands[0]):
            return None
        limit -= _high(found if node.op is op.add else Interval(-found.high, -found.low))
        test = None
        if self._may_hold(bias, _is_low) and self._mask(bias):
            unmasked = self._intervals.of(scores) if is_sure else None
            test = unmasked and _high(unmasked) < limit if is_sure else limit > 0
        return _either(test, self._below(scores, limit, is_sure))

    def _may_hold(self, mask: Node, is_fill: Callable[[float], bool]) -> bool:
        """Whether it reads a table along the chunk, or has a literal of such a magnitude."""
        return any(
            is_fill(abs(x.value))
            if isinstance(x, Literal)
            else isinstance(x, Read) and x.dtype.is_float and not self._chunk.isdisjoint(x.free)
            for x in self._formula.below(mask)
        )

    def _mask(self, node: Node) -> Interval | None:
        if node in self._heavy or self._chunk.isdisjoint(node.free):
            return None
        reads = [x for x in self._formula.below(node) if isinstance(x, Read)]
        # One that is as large as the scores and comes with the call may be mere padding.
        is_given = any(not x.parameter.is_constant and len(x.free) > 1 for x in reads)
        found = self._intervals.of(node)
        if found and not self._chunk.issuperset(node.free) and not is_given:
            self.is_pattern = True
        return found
