"""Which programs a check tries first, and what it lets an overflow do."""

import numpy as np

from eggfuse.rules.samples import given, weight
from eggfuse.runtime.types import DType
from eggfuse.testing.bounds import Bounds, Leeway, enclose
from eggfuse.testing.variety import facts_of, most_varied_first


def test_the_odd_program_out_comes_first_and_none_is_lost():
    programs = [given("x", 4, n).sum(0, True) for n in range(2, 9)]
    programs.insert(5, given("x", 4, 4).sum(0))
    order = list(most_varied_first([facts_of([x], []) for x in programs], [1] * 8))
    assert order[0] == 5 and sorted(order) == list(range(8))


def test_what_a_cast_flushes_to_zero_was_rounded():
    x = given("x", 1)
    scaled, leeway = x.half().float() * 1e4, Leeway(loose_casts=frozenset([DType.float16]))
    low, high = enclose([scaled], {x: Bounds.at(np.full(1, 5e-9))}, leeway)[scaled]
    assert low <= 5e-5 <= high < 1e-3


def test_only_what_can_join_a_contraction_may_overflow_differently():
    x, y, w, s = given("x", 1, 1), given("y", 1, 1), weight("w", 1, 1), weight("s", 1)
    values = {x: 3e38, y: 3e38, w: 0.6, s: -1.2}
    points = {term: Bounds.at(np.full(term.shape, value)) for term, value in values.items()}
    joining, apart = x @ w + x * s, x @ w + y * s
    known = enclose([joining, apart], points, Leeway())
    assert known[joining].free.all()
    assert known[apart].low == known[apart].high == -np.inf
