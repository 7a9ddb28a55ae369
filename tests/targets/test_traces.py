"""The simulators against the records of the official functional models."""

import functools
import json
from pathlib import Path

import pytest

import eggfuse
from support.accelerators import replays

TRACES = Path(__file__).parents[3] / "shared" / "hardware" / "traces"
ABSENT = pytest.param(None, marks=pytest.mark.skip(reason=f"{TRACES} is absent"))

official = functools.cache(eggfuse.targets.get)


@pytest.mark.parametrize(
    "path",
    sorted(TRACES.glob("*/*.json")) or [ABSENT],
    ids=lambda path: path and f"{path.parent.name}-{path.stem}",
)
def test_trace_is_reproduced_and_survives_a_listing(path):
    target, trace = official(path.parent.name), json.loads(path.read_text())
    assert replays(target, trace)
    assert target.assemble(target.disassemble(trace["program"])) == trace["program"]
