"""`eggfuse.rule` and `eggfuse.Family`, for rules that may name a user's PyTorch operators."""

import eggfuse.frontends.torch.custom  # noqa: F401 (it lets those operators take terms)
from eggfuse.rules.rewrite import Family, rule

__all__ = ["Family", "rule"]
