"""Every built-in rule is tested by being registered, and the catalogue says what is proved."""

import re
import runpy
from pathlib import Path

import pytest

from eggfuse.rules import BUILTIN
from eggfuse.rules.equation import Equation
from eggfuse.testing import rule_tests

TOOL = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "catalogue.py"))
PAGE = TOOL["PAGE"].read_text()
CLAIMED = dict(re.findall(r"^\| `(\w+)` \| \w+ \| ([^|]+) \|", PAGE, re.MULTILINE))
EQUATIONS = [rule for rule in BUILTIN if isinstance(rule, Equation)]

test_rule = rule_tests(BUILTIN, cases=25)


@pytest.mark.parametrize("rule", BUILTIN, ids=lambda rule: rule.name)
def test_what_the_catalogue_claims_is_proved(rule):
    assert TOOL["evidence"](rule) == CLAIMED.get(rule.name), "Run `make catalogue`"


def test_three_quarters_of_the_equations_are_proved():
    proved = [rule for rule in EQUATIONS if CLAIMED[rule.name].startswith("proved")]
    assert len(proved) >= 0.75 * len(EQUATIONS)


def test_the_catalogue_is_current():
    assert TOOL["page"](lambda rule: CLAIMED.get(rule.name, "")) == PAGE, "Run `make catalogue`"
