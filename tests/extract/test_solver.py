"""The solver against brute force, and on the coordinated changes that models need."""

import itertools
import math
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import eggfuse.extract.solver.windows
from eggfuse.extract.solver.greedy import critical_path
from eggfuse.extract.solver.ilp import Window, beat
from eggfuse.extract.solver.local import Selection
from eggfuse.extract.solver.orders import by_level
from eggfuse.extract.solver.presolve import Presolved
from eggfuse.extract.solver.problem import ExtractionError, Node, Problem, Unsolvable
from eggfuse.extract.solver.search import solve
from eggfuse.extract.solver.windows import improve_windows


class Builder:
    def __init__(self):
        self.classes = []

    def add(self, *nodes):
        """Add a class, each of whose nodes is written (cost, child, child, ...)."""
        self.classes.append([Node(cost, tuple(children)) for cost, *children in nodes])
        return len(self.classes) - 1

    def best(self, *roots):
        problem = Problem(self.classes, roots)
        return problem.cost(solve(problem))


def solutions(problem):
    for indices in itertools.product(*(range(len(nodes) or 1) for nodes in problem.classes)):
        try:
            choice = problem.reached(dict(enumerate(indices)))
        except ExtractionError:
            continue
        if problem.cost(choice) < math.inf:
            yield choice


def tangle(seed, size, width, reach):
    """A solvable problem with many cycles: only each class's first node must read downwards."""
    rng = random.Random(seed)

    def node(low, high):
        pool = range(max(low, 0), min(high, size))
        children = tuple(rng.choices(pool, k=rng.randint(1, 3))) if pool else ()
        return Node(rng.choice([0, 1, 2, 3, 20 * rng.random(), 20 * rng.random()]), children)

    classes = [
        [Node(10 + 10 * rng.random(), node(c - reach, c).children)]
        + [node(c - reach, c + reach // 2) for _ in range(width - 1)]
        for c in range(size)
    ]
    return Problem(classes, [size - 1, rng.randrange(size)])


@st.composite
def problems(draw):
    size = draw(st.integers(1, 6))
    eclass = st.integers(0, size - 1)
    cost = st.sampled_from([0.0, 0.5, 1.0, 2.0, 3.0, 7.0, 100.0, math.inf])
    node = st.builds(Node, cost, st.lists(eclass, max_size=3).map(tuple))
    classes = draw(st.lists(st.lists(node, max_size=3), min_size=size, max_size=size))
    return Problem(classes, draw(st.lists(eclass, max_size=3)))


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(problems())
def test_agrees_with_brute_force(problem):
    valid = sorted(solutions(problem), key=problem.cost)
    if not valid:
        with pytest.raises(Unsolvable):
            solve(problem)
        return
    for start in None, valid[-1]:
        choice = solve(problem, start)
        assert choice == problem.reached(choice)
        assert problem.cost(choice) == problem.cost(valid[0])


@pytest.mark.parametrize("seed", range(30))
def test_agrees_with_brute_force_when_dense_with_cycles(seed):
    problem = tangle(seed, size=7, width=3, reach=6)
    assert problem.cost(solve(problem)) == pytest.approx(min(map(problem.cost, solutions(problem))))


@pytest.mark.parametrize("seed", range(3))
def test_large_cyclic_problems_are_solved_repeatably_and_never_get_worse(seed):
    problem = tangle(seed, size=300, width=4, reach=12)
    choice = solve(problem)
    assert solve(problem) == choice
    assert problem.cost(choice) < problem.cost(dict.fromkeys(range(300), 0))
    assert problem.cost(solve(problem, choice)) <= problem.cost(choice)


@pytest.mark.parametrize("unit", [1e-7, 1e9])
def test_the_unit_of_cost_does_not_matter(unit):
    problem = tangle(0, size=100, width=4, reach=12)
    scaled = [[Node(cost * unit, children) for cost, children in c] for c in problem.classes]
    assert solve(Problem(scaled, problem.roots)) == solve(problem)


def test_a_huge_cost_does_not_hide_small_differences():
    graph = Builder()
    shared = graph.add((3e-7,))
    readers = [graph.add((2e-7,), (0, shared)) for _ in range(2)]
    assert graph.best(graph.add((0, *readers), (1e300,))) == 3e-7


def merged_layers(graph, layers):
    x = graph.add((1,))
    for _ in range(layers):
        merged = graph.add((28, x))
        siblings = [graph.add((10, x), (0, merged)) for _ in range(3)]
        x = graph.add((1, x, *siblings))
    return x


def test_siblings_switch_together_in_a_deep_residual_chain():
    graph = Builder()
    assert graph.best(merged_layers(graph, 1500)) == 1 + 1500 * 29


def test_siblings_switch_together_in_many_parallel_branches():
    graph = Builder()
    branches = [merged_layers(graph, 2) for _ in range(600)]
    assert graph.best(graph.add((0, *branches))) == 600 * 59


def test_a_long_chain_changes_layout_for_a_small_gain_at_each_step():
    graph = Builder()
    rows = graph.add((1,))
    columns = graph.add((100, rows))
    for _ in range(300):
        rows = graph.add((10, rows, graph.add((10, rows))))
        columns = graph.add((10, columns, graph.add((9, columns))), (100, rows))
    assert graph.best(graph.add((0, rows), (100, columns))) == 201 + 300 * 19


def test_a_slice_moves_up_a_chain():
    graph = Builder()
    whole = graph.add((1,))
    part = graph.add((1, whole))
    for _ in range(30):
        whole = graph.add((10, whole))
        part = graph.add((1, whole), (9, part))
    assert graph.best(part) == 2 + 30 * 9


@pytest.mark.parametrize(("store", "expected"), [(7, 48), (9, 49)])
def test_a_value_is_stored_once_or_recomputed_by_every_reader(store, expected):
    graph = Builder()
    x = graph.add((1,))
    stored = graph.add((store, x))
    assert graph.best(*(graph.add((10, stored), (12, x)) for _ in range(4))) == expected


def test_the_integer_program_bars_cycles():
    window = Window((((0, (1,)), (10, ())), ((1, (0,)), (7, ()))), roots=2)
    assert beat(window, 100, relaxations=10) == {0: 0, 1: 1}
    assert beat(window, 7, relaxations=10) == {}


def test_equal_windows_are_solved_once(monkeypatch):
    graph = Builder()
    core = Presolved(Problem(graph.classes, [merged_layers(graph, 400)])).core
    selection = Selection(core, critical_path(core))
    before = selection.cost()
    calls = []
    monkeypatch.setattr(
        eggfuse.extract.solver.windows, "beat", lambda *args: calls.append(args) or beat(*args)
    )
    improve_windows(selection, by_level(selection))
    assert len(calls) < eggfuse.extract.solver.windows.WINDOWS
    assert selection.cost() < 0.95 * before


@pytest.mark.parametrize(
    ("classes", "roots", "start", "message"),
    [
        ([[Node(1, (0,))]], [0], None, "Root class 0 cannot be made"),
        ([[]], [0], None, "Root class 0 cannot be made"),
        ([[Node(math.inf, ())]], [0], None, "Root class 0 cannot be made"),
        ([[Node(1, ())]], [1], None, "Root 1 is not"),
        ([[Node(1, (-1,))]], [0], None, "reads -1"),
        ([[Node(-1, ())]], [0], None, "zero or more"),
        ([[Node(math.nan, ())]], [0], None, "zero or more"),
        ([[Node(1, ())]], [0], {}, "needs class 0"),
        ([[Node(1, ()), Node(1, (0,))]], [0], {0: 1}, "cycle through class 0"),
    ],
)
def test_errors(classes, roots, start, message):
    with pytest.raises(ExtractionError, match=message):
        solve(Problem(classes, roots), start)
