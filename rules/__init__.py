"""What a rule is, and the built-in rules, one topic a file."""

from eggfuse.rules import (
    attention,
    folding,
    fusion,
    growing,
    im2col,
    layout,
    linear,
    merge,
    norms,
    products,
    shrinking,
    splitting,
    views,
    winograd,
)
from eggfuse.rules.rule import Rule

_TOPICS = (
    views,
    folding,
    products,
    linear,
    shrinking,
    growing,
    merge,
    norms,
    attention,
    fusion,
    layout,
    im2col,
    winograd,
    splitting,
)

BUILTIN: tuple[Rule, ...] = tuple(rule for topic in _TOPICS for rule in topic.RULES)

__all__ = ["BUILTIN", "Rule"]
