"""The generator of the tensor language, interpreted and compiled."""

import numpy as np
import pytest

from eggfuse import targets
from eggfuse.egraph import interpreter, ops, regions
from eggfuse.egraph.graph import Graph
from eggfuse.egraph.operators import sources
from eggfuse.egraph.operators.random import threefry
from eggfuse.egraph.ops.random import Generator
from eggfuse.extract.choose import extract
from eggfuse.lower.target import prepare
from eggfuse.rules import BUILTIN
from eggfuse.rules.saturate import saturate
from eggfuse.runtime.types import DType


def compiled(graph, threads=1):
    backend = targets.get("cpu").backend(graph, threads)
    lowered = backend.lower(extract(saturate(graph, BUILTIN).alternatives, backend))
    executable = lowered.load()
    prepare(executable, lowered.weights, {})

    def call(*arrays):
        results = [np.empty(x.shape, x.dtype.numpy) for x in graph.outputs]
        executable.run([x.ctypes.data for x in (*arrays, *results)])
        return results

    return executable, call


def test_threefry_gives_the_published_answers():
    """Random123's vectors for threefry2x32 with 20 rounds."""
    keys = np.uint32([[0, 0], [0xFFFFFFFF] * 2, [0x13198A2E, 0x03707344]]).view(np.int64)
    counters = np.uint32([[0, 0], [0xFFFFFFFF] * 2, [0x243F6A88, 0x85A308D3]]).view(np.int64)
    want = [[0x6B200159, 0x99BA4EFE], [0x1CB996FC, 0xBB002BE7], [0xC4923A9C, 0x483DF7A0]]
    inputs = tuple(sources.input_(name=x, dtype=DType.int64, shape=(3, 1)) for x in "kc")
    graph = Graph(inputs, (threefry(*inputs),))
    (interpreted,) = interpreter.run(graph, dict(zip(inputs, (keys, counters), strict=True)))
    assert interpreted.view(np.uint32).tolist() == want
    assert compiled(graph)[1](keys, counters)[0].view(np.uint32).tolist() == want


@pytest.mark.parametrize("threads", [1, 2])
def test_compiled_draws_are_the_interpreters_for_each_seed_and_call(threads):
    random, shape = Generator(), (301, 257)
    draws = random.uniform(shape, DType.float32), random.normal(shape, DType.float32)
    graph = Graph((), (*draws, random.integers(shape, -3, 1000)))
    executable, call = compiled(graph, threads)
    executable.keys.seed(7)
    for number in range(2):
        want = interpreter.run(graph, {sources.KEY: np.int64([7, number])})
        uniform, normal, integers = call()
        assert np.array_equal(uniform, want[0]) and np.array_equal(integers, want[2])
        np.testing.assert_allclose(normal, want[1], atol=1e-5)


def test_draws_calls_and_turns_all_differ():
    random = Generator()
    before = random.bits((50,))

    def step(_, turn):
        with random.in_turn(turn):
            return regions.Body([before, random.bits((50,)), random.seeded(3).bits((50,))])

    (same, *rows), effects = regions.scan(4, [], step, {before})
    _, call = compiled(Graph((), (same, ops.cat([before[None], *rows])), tuple(effects)))
    (repeated, first), (_, second) = call(), call()
    assert (repeated == first[0]).all()
    assert len(np.unique([first, second])) == 2 * first.size


@pytest.mark.parametrize(
    ("low", "high"), [(0, 1), (-3, 4), (0, 2**63 - 1), (-(2**63), 2**62), (-(2**62), 2**62)]
)
def test_integers_are_the_bits_modulo_the_span(low, high):
    graph = Graph((), (Generator().bits((500,)), Generator().integers((500,), low, high)))
    bits, got = interpreter.run(graph, {})
    assert got.tolist() == [x % (high - low) + low for x in bits.view(np.uint64).tolist()]
