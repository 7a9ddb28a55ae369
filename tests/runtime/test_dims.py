"""Symbolic integers, against plain ones."""

import functools
import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eggfuse.runtime import dims

N = dims.symbol("n", 1, None, example=7)
ROW = dims.symbol("row", 0, N - 1)
LANE = dims.symbol("lane", 0, 7)
SHIFT = dims.symbol("shift", -5, 5)
SYMBOLS = (N, ROW, LANE, SHIFT)
POSITIVE = (1, 2, 3, 4, 8, 12, 16, N, N + 1, 2 * N, N * N, LANE + 1)


@st.composite
def points(draw):
    n = draw(st.integers(1, 40))
    values = n, draw(st.integers(0, n - 1)), draw(st.integers(0, 7)), draw(st.integers(-5, 5))
    return dict(zip(map(dims.as_symbol, SYMBOLS), values, strict=True))


def _plain(dim):
    """A leaf, with a function that computes it from a point."""
    return dim, functools.partial(dims.evaluate, dim)


def _combined(how, left, right):
    symbolic, plain = how
    return symbolic(left[0], right[0]), lambda point: plain(left[1](point), right[1](point))


def _grown(smaller):
    anywhere = [(f, f) for f in (operator.add, operator.add, operator.sub, operator.mul)]
    anywhere += [(dims.minimum, min), (dims.maximum, max)]
    dividing = [(f, f) for f in (operator.floordiv, operator.mod)]
    dividing += [(dims.ceildiv, lambda a, b: -(-a // b))]
    return st.builds(_combined, st.sampled_from(anywhere), smaller, smaller) | st.builds(
        _combined, st.sampled_from(dividing), smaller, st.sampled_from(POSITIVE).map(_plain)
    )


_scaled = st.builds(operator.mul, st.sampled_from(SYMBOLS), st.sampled_from([1, -1, 2, 4, 8, 12]))
expressions = st.recursive((_scaled | st.integers(-9, 33)).map(_plain), _grown, max_leaves=6)


@settings(max_examples=500)
@given(expressions, points())
def test_simplifying_keeps_the_value_and_bounds_it(expression, point):
    dim, plain = expression
    low, high = dims.interval(dim)
    assert dims.evaluate(dim, point) == plain(point)
    assert dims.evaluate(dims.without_remainders(dim), point) == plain(point)
    assert low <= plain(point) <= high


@settings(max_examples=200)
@given(expressions, expressions, points())
def test_what_is_called_certain_is_true(left, right, point):
    assert not dims.at_most(left[0], right[0]) or left[1](point) <= right[1](point)


@given(expressions, points())
def test_a_coefficient_is_the_step_between_neighbours(expression, point):
    (dim, plain), lane = expression, dims.as_symbol(LANE)
    if (step := dims.coefficient(dim, lane)) is not None:
        assert plain(point) == plain({**point, lane: 0}) + dims.evaluate(step, point) * point[lane]


@given(st.lists(st.integers(1, 9), min_size=1, max_size=4), st.data())
def test_a_position_splits_as_in_numpy_and_joins_again(shape, data):
    count = int(np.prod(shape))
    position = dims.symbol("position", 0, count - 1)
    at = data.draw(st.integers(0, count - 1))
    point = {dims.as_symbol(position): at}
    index = dims.unflatten(position, tuple(shape))
    assert tuple(dims.evaluate(each, point) for each in index) == np.unravel_index(at, shape)
    assert dims.evaluate(dims.flatten(index, shape), point) == at


@pytest.mark.parametrize(
    ("written", "canonical"),
    [
        ((N + 1) * (N - 1), N * N - 1),
        (N - N, 0),
        ((8 * ROW + LANE) // 8, ROW),
        ((8 * ROW + LANE) % 8, LANE),
        ((LANE * N + ROW) // N, LANE),
        (N // 2 // 4, N // 8),
        (dims.minimum(ROW, N), ROW),
        (dims.flatten(dims.unflatten(ROW, (N, 3, 5)), (N, 3, 5)), ROW),
    ],
)
def test_equal_expressions_have_one_form(written, canonical):
    assert (type(written), written, hash(written)) == (type(canonical), canonical, hash(canonical))


def test_an_unknown_is_never_taken_for_a_number():
    assert dims.example(2 * N + 1) == 15
    assert not dims.at_most(N, 1000)
    with pytest.raises(TypeError, match="not known"):
        bool(N - 1)
    with pytest.raises(KeyError, match="No value for n"):
        dims.evaluate(N, {})
