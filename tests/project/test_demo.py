"""The demo, as it runs where the model hub cannot be reached."""

import functools
import runpy

import pytest

from support.processes import ROOT


def test_the_demo_says_that_it_uses_random_weights_and_checks_them(monkeypatch, capsys):
    transformers = pytest.importorskip("transformers")

    def unreachable(*_):
        raise OSError("no connection")

    small = functools.partial(
        transformers.ResNetConfig, embedding_size=4, hidden_sizes=[8], depths=[1]
    )
    monkeypatch.setattr(transformers.ResNetForImageClassification, "from_pretrained", unreachable)
    monkeypatch.setattr("transformers.ResNetConfig", small)
    runpy.run_path(str(ROOT / "examples" / "demo.py"), run_name="__main__")
    output = capsys.readouterr().out
    assert "using random weights" in output
    assert "differs from PyTorch by" in output and "times as fast" in output
