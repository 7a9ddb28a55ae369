"""Saved and exported models that draw random numbers."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch._higher_order_ops import scan, while_loop
from torch.export import Dim

import eggfuse

pytestmark = pytest.mark.filterwarnings("ignore:PyTorch will run")

COUNT = 20_000
WEIGHTS = torch.tensor([0.0, 5, 1, 0, 2.5, 0.1, 0])


def saved(folder, model, *args, **options):
    fast = eggfuse.optimize(model, args, **options)
    fast.save(folder / "model.egf")
    return fast, eggfuse.load(folder / "model.egf", seed=1)


def distance(a, b):
    """Kolmogorov and Smirnov's, scaled so that one distribution exceeds 2.3 once in 20,000."""
    a, b = (np.sort(each.double().flatten().numpy()) for each in (a, b))
    both = np.concatenate([a, b])
    gaps = np.searchsorted(a, both, "right") / a.size - np.searchsorted(b, both, "right") / b.size
    return np.abs(gaps).max() * np.sqrt(a.size * b.size / both.size)


def continuous(x):
    def filled(method, *args):
        return getattr(torch.empty_like(x), method)(*args)

    return {
        "rand": torch.rand(COUNT),
        "rand_like": torch.rand_like(x, dtype=torch.float64),
        "rand in half": torch.rand_like(x, dtype=torch.float16),
        "randn": torch.randn(COUNT // 4, 4),
        "randn_like": torch.randn_like(x.double()),
        "normal": torch.normal(x * 3, x + 1),
        "normal of a size": torch.normal(2.0, 3.0, (COUNT,)),
        "normal_": filled("normal_", -1, 0.5),
        "uniform_": filled("uniform_", -2, 5),
        "exponential_": filled("exponential_", 3),
        "cauchy_": filled("cauchy_", 1, 2),
        "log_normal_": filled("log_normal_", 0, 0.5),
        "gumbel_softmax": F.gumbel_softmax(x.view(-1, 4))[:, 0],
        "rrelu": F.rrelu(x - 0.7, training=True),
    }


def discrete(x):
    rows = WEIGHTS.expand(COUNT, -1)
    ones = torch.ones(500, 1, 4, 8)
    return {
        "randint": torch.randint(7, (COUNT,)),
        "randint from": torch.randint(-5, 2**40, (COUNT,)),
        "randint_like": torch.randint_like(x, 3, 9),
        "random_": torch.empty(COUNT, dtype=torch.int8).random_(),
        "random_ to": torch.empty(COUNT, dtype=torch.int32).random_(5),
        "bernoulli": torch.bernoulli(x * x),
        "bernoulli_": torch.empty_like(x).bernoulli_(0.2),
        "geometric_": torch.empty_like(x).geometric_(0.3),
        "dropout": F.dropout(torch.ones_like(x), 0.75, training=True),
        "dropout2d": F.dropout2d(torch.ones(COUNT, 1, 2, 2), 0.5, training=True).sum((1, 2, 3)),
        "attention": F.scaled_dot_product_attention(ones, ones, ones, dropout_p=0.5)[..., 0],
        "multinomial": torch.multinomial(rows, 1),
        "with replacement": torch.multinomial(WEIGHTS, COUNT, True),
        "without replacement": torch.multinomial(rows, 3)[:, 1],
        "randperm": torch.randperm(COUNT)[: COUNT // 10],
    }


@pytest.mark.parametrize("model", [continuous, discrete])
def test_draws_are_distributed_as_eagers(tmp_path, model):
    x = torch.linspace(0, 1, COUNT)
    got, want = saved(tmp_path, model, x)[1](x), model(x)
    for name, each in want.items():
        assert (got[name].dtype, got[name].shape) == (each.dtype, each.shape), name
        assert distance(got[name], each) < 2.3, name
    if model is discrete:
        assert WEIGHTS[got["with replacement"]].all() and WEIGHTS[got["without replacement"]].all()
        assert len(got["randperm"].unique()) == len(got["randperm"])


def noisy(x):
    return x + torch.randn_like(x), x + torch.randn_like(x)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("noisy")
    shapes = ({0: Dim("n", max=10**6)},)
    fast, _ = saved(folder, noisy, torch.zeros(COUNT), threads=2, dynamic_shapes=shapes)
    fast.export(folder / "libnoisy.so")
    torch.manual_seed(5)
    live = fast(torch.zeros(9))
    torch.manual_seed(5)
    assert all(map(torch.equal, live, noisy(torch.zeros(9))))
    return folder


def calls(model, count=2):
    return np.array([model(np.zeros(COUNT, np.float32)) for _ in range(count)]).reshape(-1, COUNT)


def in_a_fork(function):
    read, write = os.pipe()
    if not (child := os.fork()):
        os.write(write, function())
        os._exit(0)
    os.waitpid(child, 0)
    with open(read, "rb") as reader:
        os.close(write)
        return reader.read()


def test_a_seed_repeats_at_any_thread_count_and_all_else_is_independent(folder):
    loaded = eggfuse.load(folder / "model.egf", seed=2**64 - 1)
    assert "random" in repr(loaded)
    first, single = calls(loaded), eggfuse.load(folder / "model.egf", threads=1)
    unseeded = calls(single), calls(eggfuse.load(folder / "model.egf"))
    single.seed(2**64 - 1)
    assert np.array_equal(calls(single), first)
    single.seed(0)
    rows = np.concatenate([first, calls(single), *unseeded, np.roll(first, 1, 1)])
    assert np.abs(np.corrcoef(rows) - np.eye(len(rows))).max() < 6 / COUNT**0.5


def test_calls_that_overlap_take_a_key_each(folder):
    loaded = eggfuse.load(folder / "model.egf", seed=3)
    want = {row.tobytes() for row in calls(loaded, 40)}
    loaded.seed(3)
    with ThreadPoolExecutor(4) as pool:
        got = np.concatenate(list(pool.map(calls, [loaded] * 20)))
    assert {row.tobytes() for row in got} == want


def test_forks_differ_unless_seeded(folder):
    loaded = eggfuse.load(folder / "model.egf", threads=1)

    def drawn():
        return calls(loaded)[0, :8].tobytes()

    assert len({in_a_fork(drawn), in_a_fork(drawn), drawn()}) == 3
    loaded.seed(1)
    assert in_a_fork(drawn) == drawn()


def test_c_draws_what_a_loaded_model_does(folder):
    library = ctypes.CDLL(folder / "libnoisy.so")
    assert "void noisy_seed(uint64_t seed);" in (folder / "noisy.h").read_text()

    def run(x):
        results = np.empty((2, COUNT), np.float32)
        pointers = [ctypes.c_void_p(each.ctypes.data) for each in (x, *results)]
        assert library.noisy_run(ctypes.c_int64(COUNT), *pointers, None) == 0
        return results

    assert len({in_a_fork(lambda: calls(run)[0, :8].tobytes()) for _ in range(2)}) == 2
    for seed in (0, 2**63 + 9):
        library.noisy_seed(ctypes.c_uint64(seed))
        assert np.array_equal(calls(run), calls(eggfuse.load(folder / "model.egf", seed=seed)))


@pytest.mark.parametrize("seed", [-1, 2**64, 1.5, "1", True])
def test_a_bad_seed_is_refused(folder, seed):
    with pytest.raises(eggfuse.OptionError, match="seed"):
        eggfuse.load(folder / "model.egf", seed=seed)


def test_the_turns_of_loops_differ(tmp_path):
    def model(x):
        def turn(at, rows):
            _, inner = scan(lambda c, row: (c.clone(), row + torch.rand(5)), x[0].clone(), x)
            return at + 1, torch.cat([rows[3:], inner])

        return while_loop(lambda at, _: at < 4, turn, (torch.tensor(0), torch.zeros(12, 5)))[1]

    x = torch.zeros(3, 5)
    loaded = saved(tmp_path, model, x)[1]
    assert len(torch.cat([loaded(x), loaded(x)]).unique()) == 120


def test_bad_probabilities_raise_as_in_eager(tmp_path):
    def model(p, weights, std):
        return torch.bernoulli(p), torch.multinomial(weights, 1), torch.normal(0.0, std)

    good = [torch.rand(3) for _ in range(3)]
    loaded = saved(tmp_path, model, *good)[1]
    for place, value in [(0, 1.5), (0, torch.nan), (1, 0), (1, -1), (1, torch.inf), (2, -1)]:
        for each in (model, loaded):
            with pytest.raises(RuntimeError):
                each(*good[:place], torch.full((3,), float(value)), *good[place + 1 :])
