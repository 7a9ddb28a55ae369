"""The ablation: its greedy baseline follows the target's prices, and no variant gets another's."""

import pytest
import torch
import torch.nn.functional as F

import eggfuse
from benchmarks import ablation, greedy, programs
from eggfuse.cache import entries
from eggfuse.egraph.term import subterms
from eggfuse.frontends.torch.boundary import import_program
from eggfuse.frontends.torch.capture import capture
from eggfuse.options import check_options


def imported(model, *inputs):
    return import_program(capture(model, inputs, {}))


def chain(q, k, v):
    return q @ k.mT @ v


@pytest.mark.parametrize("make", [programs.last_token, programs.adapter, programs.all_pairs])
def test_the_greedy_order_is_correct_and_not_predicted_to_win(make):
    written, _, inputs = make()
    _, ratio = ablation.measure(written, inputs, ["greedy"], threads=1, rounds=0)
    assert ratio == "=" or float(ratio) >= 1


@pytest.mark.parametrize("is_dear", [False, True])
def test_the_greedy_order_follows_prices_rather_than_counts(is_dear):
    graph, options = imported(chain, *torch.randn(3, 256, 8)).graph, check_options()
    backend = options.target.backend(graph, 1)

    class Prices:
        def price(self, kernel):
            is_regrouped = any(term.shape == (8, 8) for term in subterms([kernel.body]))
            return backend.price(kernel) + is_dear * is_regrouped

    rewritten = greedy.rewritten(graph, options.selection.rules, Prices())
    assert any(term.shape == (256, 256) for term in subterms(rewritten.roots)) == is_dear


def test_variants_neither_read_nor_write_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("EGGFUSE_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("EGGFUSE_DISABLE_CACHE")
    w, x = torch.randn(64, 64), torch.randn(96, 64)

    def model(x):
        return F.linear(F.linear(x, w), w).relu()

    eggfuse.optimize(model, x, threads=1)
    assert list(entries.folder().iterdir())
    touched = []
    monkeypatch.setattr(entries, "read", touched.append)
    monkeypatch.setattr(entries, "write", lambda key, data: touched.append(key))
    graph, variants = imported(model, x), ("all", "greedy", "fusion", "all")
    first, baseline, unfused, again = (ablation.compile_variant(v, graph, 1) for v in variants)
    assert not touched
    assert first.lowered is not again.lowered and ablation.is_same(first, again)
    assert not ablation.is_same(first, unfused)
    assert len(baseline.plan.steps) == 1 and not baseline.plan.steps[0].rewrites
