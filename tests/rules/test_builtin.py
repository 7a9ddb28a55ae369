"""Every built-in rule is tested by being registered, and is in the catalogue."""

import runpy
from pathlib import Path

from eggfuse.rules import BUILTIN
from eggfuse.testing import rule_tests

test_rule = rule_tests(BUILTIN, cases=25)


def test_the_catalogue_is_current():
    tool = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "catalogue.py"))
    assert tool["PAGE"].read_text() == tool["page"](), "Run `make catalogue`"
