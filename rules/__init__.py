"""What a rule is, and the built-in rules, one topic a file."""

from eggfuse.rules import attention, folding, fusion, im2col, layout, views
from eggfuse.rules.rule import Rule

BUILTIN: tuple[Rule, ...] = tuple(
    rule for topic in (views, folding, attention, fusion, layout, im2col) for rule in topic.RULES
)

__all__ = ["BUILTIN", "Rule"]
