"""The disk cache: when it is used, what it holds, and how it survives damage."""

import dataclasses
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn, randn

import eggfuse
from eggfuse.cache import entries, keys
from eggfuse.lower.machine import Rates
from eggfuse.targets.cpu import Cpu
from support.machines import reshaped
from support.models import Net, assert_agrees, checked, residual_block
from support.processes import python


@pytest.fixture(autouse=True)
def _cache(tmp_path, monkeypatch):
    monkeypatch.setenv("EGGFUSE_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("EGGFUSE_DISABLE_CACHE")


def hit(fast):
    return "saturate" not in fast.report.compile_seconds


def scaled(scale=2.0, shape=(4, 8), dtype=torch.float32, **options):
    model = Net(lambda m, x: m.linear(x) * scale, linear=nn.Linear(8, 8, dtype=dtype))
    return checked(model, randn(shape, dtype=dtype), **{"threads": 1, **options})


def test_a_second_compile_reuses_the_code_with_its_own_weights():
    x = randn(1, 16, 9, 9)
    first, second = (checked(residual_block(16), x, x * 2) for _ in range(2))
    assert (hit(first), hit(second)) == (False, True)
    assert second.explain() == first.explain()


def test_a_new_process_finds_it_with_dynamic_sizes_checks_and_fallbacks():
    program = """
        import torch, eggfuse
        from torch import nn

        @torch.library.custom_op("cache_tests::scale", mutates_args=())
        def scale(x: torch.Tensor, by: float) -> torch.Tensor:
            return x * by
        scale.register_fake(lambda x, by: torch.empty_like(x))

        table, linear = nn.Embedding(9, 8), nn.Linear(8, 5)
        def model(ids):
            return scale(linear(table(ids)), 3.0).softmax(0)

        sizes = [{0: torch.export.Dim("length", max=99)}]
        fast = eggfuse.optimize(model, torch.arange(4), dynamic_shapes=sizes)
        torch.testing.assert_close(fast(torch.arange(7)), model(torch.arange(7)))
        try:
            fast(torch.arange(10))
        except IndexError:
            print("saturate" in fast.report.compile_seconds, len(fast.report.fallbacks))
    """
    runs = [python(program, PYTHONHASHSEED=seed).split() for seed in "12"]
    assert runs == [["True", "1"], ["False", "1"]]


def test_a_hit_still_warns_of_fallbacks_and_refuses_them_when_strict():
    def model(x):
        return x + torch.rand(3)

    for expected in (False, True):
        with pytest.warns(UserWarning, match="PyTorch will run"):
            assert hit(eggfuse.optimize(model, randn(3))) == expected
    with pytest.raises(eggfuse.UnsupportedError):
        eggfuse.optimize(model, randn(3), strict=True)


CHANGES = {
    "literal": {"scale": 2.0000002},
    "shape": {"shape": (5, 8)},
    "dtype": {"dtype": torch.float64},
    "threads": {"threads": 2},
    "rules": {"disable": ["fusion"]},
    "numerics": {"numerics": "exact"},
    "features": {"target": eggfuse.targets.get("cpu", isa="portable")},
    "fitted costs": {"target": reshaped(rates=dataclasses.replace(Rates(), memory=1))},
}


def test_everything_that_matters_is_in_the_key(monkeypatch):
    assert [hit(scaled()) for _ in range(2)] == [False, True]
    assert [name for name, change in CHANGES.items() if hit(scaled(**change))] == []
    monkeypatch.setattr(keys, "software", lambda: ["another version"])
    assert not hit(scaled())


def test_a_users_rule_or_target_is_never_cached(monkeypatch):
    class Own(Cpu):
        pass

    @eggfuse.rule()
    def double_by_adding(x):
        return x * 2, x + x

    scaled(rules=[double_by_adding])
    scaled(target=Own())
    monkeypatch.setenv("EGGFUSE_DISABLE_CACHE", "1")
    scaled()
    assert not list(entries.folder().glob("*"))


def test_an_entry_does_not_depend_on_the_weights():
    model, x = Net(lambda m, x: m.linear(x), linear=nn.Linear(512, 512)), randn(8, 512)
    model.linear.weight.data.fill_(1.2345678)
    fast = checked(model, x)
    (path,) = entries.folder().iterdir()
    content = entries.read(path.name)
    assert model.linear.weight[0, :1].detach().numpy().tobytes() not in content
    assert len(content) < model.linear.weight.nbytes / 8
    fast = checked(model, x)
    nn.init.normal_(model.linear.weight)
    assert hit(fast)
    assert_agrees(fast, model, x)


DAMAGE = {
    "empty": lambda path: path.write_bytes(b""),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "overwritten": lambda path: path.write_bytes(path.read_bytes()[:-200] + bytes(200)),
    "sound but senseless": lambda path: entries.write(path.name, b"not a pickle"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_rebuilt(damage):
    scaled()
    (path,) = entries.folder().iterdir()
    DAMAGE[damage](path)
    assert [hit(scaled()) for _ in range(2)] == [False, True]


def test_a_folder_that_cannot_be_made_is_no_error(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()  # permissions would not stop root
    monkeypatch.setenv("EGGFUSE_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert [hit(scaled()) for _ in range(2)] == [False, False]
    assert not [record for record in caplog.records if record.name == "eggfuse"]


def test_the_least_recently_used_entries_go_first(monkeypatch):
    monkeypatch.setattr(entries, "MOST_BYTES", 700_000)
    for age, name in enumerate("abc"):
        entries.write(name, os.urandom(200_000))
        os.utime(entries.folder() / name, (age, age))
    assert entries.read("a")
    entries.write("d", os.urandom(200_000))
    assert sorted(path.name for path in entries.folder().iterdir()) == ["a", "c", "d"]


def test_a_reader_among_writers_sees_a_whole_entry():
    versions = [os.urandom(50_000) for _ in range(4)]

    def churn(version):
        for _ in range(25):
            entries.write("shared", version)
            assert entries.read("shared") in versions

    with ThreadPoolExecutor(len(versions)) as pool:
        list(pool.map(churn, versions))
    assert [path.name for path in entries.folder().iterdir()] == ["shared"]
