"""A PyTorch whose private parts have changed is refused, rather than trusted."""

import pytest
import torch

import eggfuse
from eggfuse.frontends.torch import internals


@pytest.mark.parametrize(
    ("name", "changed"),
    [
        ("is_marked", lambda _: True),
        ("is_marked", lambda _: False),
        ("dict_version", lambda _: 0),
        ("users", lambda _: 2),
        ("geometry_test", lambda _: lambda _: True),
    ],
)
def test_a_changed_meaning_is_noticed(name, changed, monkeypatch):
    internals.check()
    monkeypatch.setattr(internals, name, changed)
    with pytest.raises(eggfuse.UnsupportedError, match="missing or different in PyTorch"):
        internals.check()


def test_a_missing_name_is_named(monkeypatch):
    monkeypatch.delattr(torch._C, "_is_cow_tensor")
    with pytest.raises(eggfuse.UnsupportedError, match=r"torch\._C\._is_cow_tensor"):
        internals._private("_C._is_cow_tensor")
